"""Outcomes by cluster, corrected for uncertain membership.

Counting people in their likeliest cluster mixes the clusters, and so shrinks their differences.
The method of Bolck, Croon and Hagenaars, in Vermunt's form, undoes that by weights from the inverse
of the classification errors. A person's weights depend only on the likeliest cluster, so sums by
that cluster are all that it needs. Standard errors are sandwich estimates, with the noise added.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmc_dask.findings.crosstab import Cells
from dmc_dask.findings.features import OTHER
from dmc_dask.findings.frames import down, frame
from dmc_dask.findings.outcomes import Measured
from dmc_dask.findings.tables import Counts
from dmc_dask.privacy.cells import shown

_Z = 1.959964  # for 95% intervals
_REMAINING = 0.08  # "About a tenth", so that chance alone seldom cuts a curve's last interval off.
_INTERVAL = ("estimate", "low", "high", "se")
OUTCOMES = ("outcome", "level", "cluster", *_INTERVAL, "n", "treatment", "measure")
EFFECTS = ("outcome", "level", "cluster", "treatment", "reference", *_INTERVAL, "measure")
SURVIVAL = ("outcome", "cluster", "treatment", "time", "at_risk", *_INTERVAL)


class Estimates(NamedTuple):
    """Each is (levels or times, clusters). n: the people behind it, or at risk."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray
    se: np.ndarray
    n: np.ndarray


def outcome_frames(counts: Counts, closed: Collection[str]) -> dict[str, pd.DataFrame]:
    """closed: the outcomes in which a value outside the levels is unknown."""
    table, cells = counts.plan.outcomes, counts.outcomes
    if table is None or cells is None:
        return {"outcomes": frame(OUTCOMES, [])}
    arms = {name: Arm(counts, cells, slice(i, i + 1)) for i, name in enumerate(table.arms)}
    # Where next to nobody lacks an arm, that group would add only its noise to the margins.
    unarmed = cells.sizes.reshape(table.n_clusters, -1)[:, -1]
    armed = len(arms) if arms and unarmed.max() < counts.least else None
    arms = {"": Arm(counts, cells, slice(armed)), **arms}
    rows: dict[str, list[dict[str, Any]]] = {"outcomes": [], "effects": [], "survival": []}
    for each in table.each:
        common = {"outcome": each.outcome.name, "cluster": np.arange(table.n_clusters)}
        listed_all = each.outcome.name in closed or arms[""].has_no_others(each)
        found = {name: arm.estimates(each, listed_all) for name, arm in arms.items()}
        if each.times:
            each = replace(each, times=each.times[: arms[""].n_followed(each)])
            found = {a: _rows(own, [*range(len(each.times) + 1)]) for a, own in found.items()}
            for name, curve in found.items():
                own = {"time": np.array([0, *each.times])[:, None], "at_risk": curve.n}
                rows["survival"].append(common | own | {"treatment": name} | curve._asdict())
        measure, listed = _listed(each, found[""])
        common |= {"measure": measure, "level": down(list(listed))}
        found = {name: _rows(own, list(listed.values())) for name, own in found.items()}
        rows["outcomes"] += [common | {"treatment": a} | own._asdict() for a, own in found.items()]
        mirrored = measure == "share" and len(listed) == 2
        rows["effects"] += [common | part for part in _effects(found, table.arms, mirrored)]
    headings = {"outcomes": OUTCOMES, "effects": EFFECTS, "survival": SURVIVAL}
    return {name: frame(headings[name], parts) for name, parts in rows.items() if parts}


def _listed(each: Measured, everyone: Estimates) -> tuple[str, dict[str, int]]:
    """The measure, and the rows that the table of outcomes lists, by their level."""
    if each.times:
        marks = np.arange(1, 5)[:, None] / 4 * each.times[-1]
        quarters = np.abs(each.times - marks).argmin(axis=1) + 1
        return "survival", {f"{each.times[i - 1]:g}": i for i in quarters}
    if each.outcome.type == "number":
        return "mean", {"": 0}
    others = np.nansum(everyone.estimate[len(each.levels) :])
    levels = (*each.levels, OTHER) if others > 0 else each.levels
    return "share", {level: i for i, level in enumerate(levels)}


def _rows(estimates: Estimates, rows: list[int]) -> Estimates:
    return Estimates(*(np.broadcast_to(a, estimates.estimate.shape)[rows] for a in estimates))


def _effects(
    found: dict[str, Estimates], arms: tuple[str, ...], mirrored: bool
) -> Iterator[dict[str, Any]]:
    """Each arm less the first. The interval combines the arms' own, as in Newcombe's method.

    mirrored: whether there are two levels, whose effects are then shown or withheld together.
    """
    for name in arms[1:]:
        own, base = found[name], found[arms[0]]
        change = own.estimate - base.estimate
        if mirrored:
            change += 0 * change[::-1]
        # Of an estimate that is withheld, the interval is still known.
        a, b = (
            np.where(np.isnan(e.estimate), (e.low + e.high) / 2, e.estimate) for e in (own, base)
        )
        yield {
            "treatment": name,
            "reference": arms[0],
            "estimate": change,
            "low": a - b - np.hypot(a - own.low, base.high - b),
            "high": a - b + np.hypot(own.high - a, b - base.low),
            "se": np.hypot(own.se, base.se) + 0 * change,
        }


@dataclass(frozen=True, eq=False)
class Arm:
    """The people of some of the treatment's levels."""

    counts: Counts
    cells: Cells
    levels: slice

    def estimates(self, each: Measured, closed: bool) -> Estimates:
        if each.outcome.type == "number":
            return self._mean(each)
        tallies = self._summed(self.cells.of_levels(each.outcome.name))
        return self._survival(tallies, each) if each.times else self._shares(tallies, closed)

    def has_no_others(self, each: Measured) -> bool:
        """Whether noise explains all who seem to hold a level without a name."""
        if each.outcome.type != "category":
            return False
        others = self._summed(self.cells.of_levels(each.outcome.name))[:, -1]
        return bool(len(each.levels) > 1 and others.sum() < 3 * np.sqrt(self._noise * len(others)))

    def n_followed(self, each: Measured) -> int:
        """How many of a time's intervals to show. The census knew only roughly where to end."""
        t, tallies = len(each.times), self.cells.of_levels(each.outcome.name).sum(axis=0)
        remaining = 1 - (tallies[:t] + tallies[t : 2 * t]).cumsum() / tallies.sum()
        last = np.flatnonzero(remaining >= _REMAINING).max(initial=0)
        return t if each.outcome.until else int(last) + 1

    @cached_property
    def _weights(self) -> np.ndarray:
        """[s, c]: what someone whose likeliest cluster is s counts for cluster c."""
        confusion = self.counts.confusion
        return np.linalg.pinv((confusion / np.maximum(confusion.sum(axis=0), 1e-300)).T)

    @cached_property
    def _noise(self) -> float:
        """The variance of the noise on a tally of these people."""
        return float(self.cells.variance * self._summed(np.ones(len(self.cells.sizes)))[0])

    @property
    def _least(self) -> float:
        return max(self.counts.least, 1e-6)

    def _summed(self, by_group: np.ndarray) -> np.ndarray:
        by_arm = by_group.reshape(len(self._weights), -1, *by_group.shape[1:])
        return np.asarray(by_arm[:, self.levels].sum(axis=1))

    def _variances(self, tallies: np.ndarray) -> np.ndarray:
        """Of the weighted tallies, (clusters, cells), as if each were a Poisson count."""
        return np.asarray(
            self._weights.T**2 @ (tallies.clip(0) * self.counts.inflation + self._noise)
        )

    def _mean(self, measured: Measured) -> Estimates:
        cells, weights = self.cells, self._weights
        j = cells.table.schema.numeric.index(measured.outcome.name)
        each = cells.observed, cells.sums, cells.squares, cells.noise_on(1) ** 2, cells.noise_on(2)
        n, sums, squares, noise, floor = (self._summed(a[:, j])[:, None] for a in each)
        people = (weights * n).sum(axis=0)
        offsets = (weights * sums).sum(axis=0) / people
        residuals = np.maximum(squares - 2 * offsets * sums + offsets**2 * n, floor)
        spread = residuals * self.counts.inflation + noise + offsets**2 * self._noise
        error = np.sqrt((weights**2 * spread).sum(axis=0)) / people
        unknown = (people < self._least) | measured.is_cut_off(cells)
        mean = np.where(unknown, np.nan, cells.table.rulers.centres[0, j] + offsets)
        reach = (_Z + 3.5 / people) * error  # about Student's t, for an error that is estimated
        found = mean, mean - reach, mean + reach, error + 0 * mean, people.round() + 0 * mean
        return Estimates(*(array[None] for array in found))

    def _shares(self, tallies: np.ndarray, closed: bool) -> Estimates:
        named = tallies.shape[1] - 1
        tallies = tallies[:, :named] if closed else tallies
        least, weighted = self.counts.least, (self._weights.T @ tallies)
        holders, people = (
            shown(weighted, least, spare=not closed) if least else (weighted, weighted.sum(axis=1))
        )
        people = np.where(people < self._least, np.nan, people)[:, None]
        shares, variances = (holders / people).clip(0, 1), self._variances(tallies)
        # A level's own tally pulls its share up, and all other tallies pull it down.
        spread = variances * (1 - 2 * shares) + variances.sum(axis=1, keepdims=True) * shares**2
        small = np.isnan(holders)
        withheld = small[:, :named].any(axis=1, keepdims=True)
        spread += withheld * (shares * least / 4) ** 2
        found = _with_interval(shares, np.sqrt(spread) / people, people)
        # Of a small cell, one may say that it is small.
        most = np.minimum((least + _Z * np.sqrt(least + self._noise)) / people, 1)
        # A lone share beside it would be only its complement.
        lone = ~small & withheld & ((~small).sum(axis=1, keepdims=True) == 1)
        low = np.select([small, lone], [0 * most, np.minimum(1 - most, found.low)], found.low)
        high = np.select([small, lone], [most, 1 + 0 * most], found.high)
        estimate, se = (np.where(lone, np.nan, a) for a in (found.estimate, found.se))
        return Estimates(estimate.T, low.T, high.T, se.T, found.n.T)

    def _survival(self, tallies: np.ndarray, each: Measured) -> Estimates:
        """A weighted Kaplan-Meier curve, from time 0. Its error reduces to Greenwood's."""
        t, widths = len(each.times), np.diff([0, *each.times])
        later = np.tri(t)
        # Those censored within an interval were at risk for about half of it.
        part = np.where(widths > 0, 1 - each.step / widths, 0).clip(0) / 2
        exposure = np.vstack([later, later - np.diag(1 - part), np.ones(t)])
        weighted, variances = self._weights.T @ tallies, self._variances(tallies)
        at_risk, events = weighted @ exposure, weighted[:, :t]
        entering = weighted @ np.vstack([later, later, np.ones(t)])
        known = np.logical_and.accumulate(np.minimum(at_risk, entering) >= self._least, axis=1)
        left = np.maximum(at_risk - events, 1e-9)
        curves = np.cumprod(np.where(known, left / at_risk, np.nan), axis=1)
        errors = np.empty_like(curves)
        for c, curve in enumerate(curves):
            slopes = (exposure * events[c] / at_risk[c] - np.eye(2 * t + 1, t)) / left[c]
            errors[c] = curve * np.sqrt(variances[c] @ slopes.cumsum(axis=1) ** 2)
        # Noise and negative weights can make a curve rise. The mean of its envelopes cannot.
        upper = np.fmax.accumulate(curves[:, ::-1], axis=1)[:, ::-1]
        curves = ((np.minimum.accumulate(curves, axis=1) + upper) / 2).clip(0, 1)
        found = _with_interval(curves, errors, np.where(known, entering, np.nan))
        one = np.where(known[:, :1], 1.0, np.nan)
        start = one, one, one, 0 * one, found.n[:, :1]
        # At an interval's end, those of its events that fall on that very time are still at risk.
        last = np.where(widths > each.step, each.step / widths, 1)
        staying = found.n * 0 + entering - events * (1 - last) - weighted[:, t : 2 * t]
        found = found._replace(n=np.where(staying < self._least, np.nan, staying.round()))
        if self.counts.least:
            hidden = np.where(self._vague(curves, events), np.nan, 0)
            found = found._replace(estimate=curves + hidden, se=errors + hidden)
        return Estimates(*(np.hstack(pair).T for pair in zip(start, found, strict=True)))

    def _vague(self, curves: np.ndarray, events: np.ndarray) -> np.ndarray:
        """Where the events so far are too few, or no more than noise alone would give."""
        noise = self._noise * np.outer(
            (self._weights**2).sum(axis=0), range(1, curves.shape[1] + 1)
        )
        enough = events.cumsum(axis=1) >= np.maximum(self._least, _Z * np.sqrt(noise))
        return np.asarray(~np.logical_or.accumulate(enough, axis=1) | (curves % 1 == 0))


def _with_interval(shares: np.ndarray, errors: np.ndarray, people: np.ndarray) -> Estimates:
    """Wilson's interval, widened by the variance that a plain share of the people would not have.

    That part, from noise and weights, does not vanish at 0 and 1 as a share's own variance does.
    """
    plain = shares * (1 - shares)
    z2 = _Z**2 * np.fmin(1 / people, errors**2 / plain)
    further = np.maximum((_Z * errors) ** 2 - z2 * plain, 0)
    middle, reach = shares + z2 / 2, np.sqrt(z2 * plain + z2**2 / 4 + (1 + z2) * further)
    low, high = ((middle + sign * reach) / (1 + z2) for sign in (-1, 1))
    return Estimates(shares, low.clip(0, shares), high.clip(shares, 1), errors, people.round())
