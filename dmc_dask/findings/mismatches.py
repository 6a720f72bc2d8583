"""Whether the sites seem to record their columns alike, to judge by their summaries.

Sites differ for good reasons too: they may hold different clusters. So a difference counts only if
it has the shape of a known mistake, and if it stands out from the site's other columns. Other
people differ in many columns at once, while a mistake affects one or two.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmc_dask.findings.features import OTHER
from dmc_dask.findings.summaries import SHARES, ColumnSummary
from dmc_dask.records.schema import column_key

_LEAST_FACTOR = 1.7  # Pounds against kilograms, at 2.2, is about the smallest change of units.
_SURE = 2.5  # noise levels: two samples of one distribution are this far apart once in 100,000
_APART = 5  # deviations of the other sites; a site that is nearer may be the end of a continuum
_CANDIDATES = 11  # of the largest sites, among which the most typical is the reference for levels
_MIDDLE = len(SHARES) // 2


class Mismatch(NamedTuple):
    """kind: "units", "code", "shift" or "spelling". clear: whether a fit should stop for it."""

    site: str
    column: str
    kind: str
    text: str
    clear: bool


def mismatches(
    summaries: Mapping[str, Sequence[ColumnSummary]], allowed: Collection[str] = ()
) -> list[Mismatch]:
    """allowed: the columns whose differences are real."""
    by_column: dict[str, dict[str, ColumnSummary]] = {}
    for site, columns in sorted(summaries.items()):
        for column in columns:
            if column.people and column.worth:
                by_column.setdefault(column_key(column.name), {})[site] = column
    compared = {key: _Compared(sites) for key, sites in by_column.items()}
    suspects = [(key, each) for key, column in compared.items() for each in column.suspects()]
    suspected = {(key, each.site) for key, each in suspects}
    found: dict[tuple[str, str], Mismatch] = {}
    for key, each in suspects:
        if key in map(column_key, allowed):
            continue
        rest = [
            column.distances[near]
            for other, column in compared.items()
            if (near := column.stand_in(each.site)) and (other, near) not in suspected
        ]
        # The upper quartile forgives a few columns in which the site really differs.
        excess = sorted(distance - noise for distance, noise in rest)
        others = excess[len(rest) * 3 // 4] if rest else _UNKNOWN
        if others < each.doubtful_under or others < each.clear_under:
            name, clear = by_column[key][each.site].name, bool(others < each.clear_under)
            made = Mismatch(each.site, name, each.kind, f"Column {name!r} {each.text}", clear)
            if clear or (key, each.site) not in found:
                found[key, each.site] = made
    return sorted(found.values(), key=lambda each: not each.clear)


# How far a site's other columns may lie from the usual, beyond chance, in a share of its people.
_NEVER, _CLOSE, _NEAR, _UNKNOWN, _ALWAYS = -1.0, 0.05, 0.3, 0.5, 2.0


class _Suspect(NamedTuple):
    """It is clear, or doubtful, if the site's other columns differ by less than these limits."""

    site: str
    kind: str
    text: str
    clear_under: float
    doubtful_under: float = _NEVER


@dataclass(frozen=True, eq=False)
class _Compared:
    """One column at the sites that have it."""

    sites: Mapping[str, ColumnSummary]

    def suspects(self) -> Iterator[_Suspect]:
        yield from self._codes()
        yield from self._spellings()
        yield from self._unlisted()
        for site, (distance, noise) in self.distances.items():
            if site in self._shares and distance > noise:
                yield from self._other_levels(site)
            if site in self._quantiles and distance > _SURE * noise and not self._are_scores(site):
                yield from self._other_units(site)

    @cached_property
    def distances(self) -> dict[str, tuple[float, float]]:
        """For each site, the share of its people who would have to move, and the level of noise."""
        found = {}
        for site, own in self._quantiles.items():
            found[site] = _distance(own, self._usual), self._noise(site, self._middle_site)
        for site, shares in self._shares.items():
            usual = self._shares[self._typical_site]
            found[site] = _moved(shares, usual), self._noise(site, self._typical_site)
        return found

    def stand_in(self, site: str) -> str | None:
        """Whose distance tells how usual the site is, since the reference's own is always zero."""
        if site not in self.distances:
            return None
        if site != (self._typical_site if site in self._shares else self._middle_site):
            return site
        others = sorted(self.distances.keys() - {site}, key=lambda s: (self.distances[s], s))
        return others[(len(others) - 1) // 2] if others else None

    def _noise(self, site: str, reference: str) -> float:
        return float(np.sqrt(1 / self.sites[site].worth + 1 / self.sites[reference].worth))

    def _elsewhere(self, site: str) -> str:
        others = [name for name in self.sites if name != site]
        return f"at site {others[0]!r}" if len(others) == 1 else "at most sites"

    # Numbers

    @cached_property
    def _quantiles(self) -> dict[str, np.ndarray]:
        known = ((site, c.quantiles) for site, c in self.sites.items() if c.quantiles)
        return {site: np.array(own, float) for site, own in known if own[_MIDDLE] is not None}

    @cached_property
    def _middle_site(self) -> str:
        """The one with the median of the medians. A large site counts more, but not much more."""
        order = sorted(self._quantiles, key=lambda site: self._quantiles[site][_MIDDLE])
        weights = np.cumsum([self.sites[site].people ** 0.25 for site in order])
        at = int(np.searchsorted(weights, weights[-1] / 2))
        near = order[max(at - len(order) // 8, 0) : at + len(order) // 8 + 1]
        return max(near, key=lambda site: self.sites[site].people)

    @property
    def _usual(self) -> np.ndarray:
        return self._quantiles[self._middle_site]

    def _are_scores(self, site: str) -> bool:
        """Whether it holds a few small whole numbers, as the usual site does."""
        both = self._quantiles[site], self._usual
        return {site, self._middle_site} <= self._shares.keys() and np.nanmax(np.abs(both)) < 20

    def _other_units(self, site: str) -> Iterator[_Suspect]:
        """One factor must turn the whole distribution into the usual one, its spread included."""
        own, usual, (before, noise) = self._quantiles[site], self._usual, self.distances[site]
        both = ~np.isnan(own + usual)
        with np.errstate(all="ignore"):
            ratios, stretch = (own / usual)[both], np.std(own[both]) / np.std(usual[both])
        factors = ratios[(ratios > 0) & np.isfinite(ratios)]
        if not (len(factors) and 0 < stretch < np.inf):
            return
        factors = sorted(factors, key=lambda f: abs(np.log(f / np.median(factors))))
        factor = min(factors, key=lambda f: _distance(own / f, usual))
        size, after = abs(np.log(factor)), _distance(own / factor, usual)
        error = noise * np.sqrt(len(SHARES) / both.sum()) * 0.8  # of the stretch's logarithm
        # A spread that changes by even more than the factor is no sign of a mere shift.
        beyond = np.log(stretch / factor) * np.sign(np.log(factor))
        if (
            size < max(np.log(_LEAST_FACTOR), 3 * error, self._usual_factor)
            or after > min(0.03 + 1.2 * noise, before / 3)
            or abs(beyond) > 0.3 + 2.5 * error
            or beyond < -size / 2
        ):
            return
        # A long tail times two is still much like itself, as real differences between sites are.
        sharp = _distance(usual * 1.25, usual) >= 0.2
        limit = max(before / 3, _CLOSE) if sharp or size > np.log(5) else _NEVER
        text = (
            f"may be in other units at site {site!r}: its values are "
            f"{_short(np.exp(size), 2)} times {'larger' if factor > 1 else 'smaller'} than "
            f"{self._elsewhere(site)} (median {_short(own[_MIDDLE])} against "
            f"{_short(usual[_MIDDLE])})."
        )
        doubtful = _CLOSE if sharp or before > 3.3 * noise else _NEVER
        doubtful = _UNKNOWN + 1e-9 if size > np.log(8) else doubtful
        apart = size > _APART * self._spread_without(site)
        # A site that holds both these values and the usual ones shows them to be two clusters,
        # unless the column's tail is so long that it would reach them anyway.
        low, high = sorted((own[_MIDDLE], usual[_MIDDLE]))
        skewed = all(np.nanmax(q) + 2 * np.nanmin(q) > 3 * q[_MIDDLE] for q in (own, usual))
        if not (apart and skewed) and any(
            np.nanmin(each) <= low and high <= np.nanmax(each) for each in self._quantiles.values()
        ):
            return
        if apart or size > np.log(8):
            clear = apart and size > max(3.5 * error, 2 * beyond)
            yield _Suspect(site, "units", text, limit if clear else _NEVER, doubtful)

    @cached_property
    def _sizes(self) -> dict[str, float]:
        """The logarithm of the values' size at each site."""
        return {s: np.log(np.nanmean(np.abs(own)) + 1e-300) for s, own in self._quantiles.items()}

    def _spread_without(self, site: str) -> float:
        """How far the usual sites differ in size among themselves. Other odd ones do not count."""
        sizes = np.array([*self._sizes.values()]) - self._sizes[self._middle_site]
        usual = sizes[np.abs(sizes) < abs(self._sizes[site] - self._sizes[self._middle_site]) / 2]
        return float(np.std(usual, ddof=1)) if len(usual) > 1 else 0.0

    @cached_property
    def _usual_factor(self) -> float:
        """The logarithm of a factor by which many sites are seen to differ anyway."""
        sizes = np.array([*self._sizes.values()])
        return 7 * float(np.median(np.abs(sizes - np.median(sizes)))) if len(sizes) > 7 else 0.0

    def _codes(self) -> Iterator[_Suspect]:
        for site, column in self.sites.items():
            for code, share in column.codes:
                far = [name for name, own in self._quantiles.items() if _far(code, own)]
                if len(far) * 2 <= len(self._quantiles):
                    continue
                without = [
                    name
                    for name in far
                    if code not in dict(self.sites[name].codes)
                    and self.sites[name].people * share >= 25
                ]
                text = (
                    f"is {code:g} for {share:.0%} of the people at site {site!r}, far from its "
                    "usual values. If that stands for a gap, give "
                    f"--missing '{column.name}={code:g}'."
                )
                if abs(code) > 900:
                    yield _Suspect(site, "code", text, _ALWAYS)
                elif code:
                    limit = _NEAR if without and share >= 0.05 else _NEVER
                    yield _Suspect(site, "code", text, limit, _NEAR)
                elif share >= 0.08 and any(not self.sites[name].levels for name in without):
                    # Zero is often a true value, so it counts only where other sites never have it.
                    limit = max(share / 3, 0.2)
                    yield _Suspect(site, "code", text, limit if share > 0.15 else _NEVER, limit)

    # Levels

    @cached_property
    def _shares(self) -> dict[str, dict[str, float]]:
        return {site: dict(column.levels) for site, column in self.sites.items() if column.levels}

    @cached_property
    def _typical_site(self) -> str:
        largest = sorted(self._shares, key=lambda site: -self.sites[site].people)[:_CANDIDATES]
        each = {site: self._shares[site] for site in largest}
        apart = {s: sum(_moved(each[s], other) for other in each.values()) for s in each}
        return min(each, key=lambda site: (len(each[site]) == 1, round(apart[site], 9)))

    def _spellings(self) -> Iterator[_Suspect]:
        holders: dict[str, list[str]] = {}
        for site in sorted(self._shares, key=lambda site: -self.sites[site].people):
            for level in self._shares[site]:
                holders.setdefault(level, []).append(site)
        usual: dict[str, str] = {}
        for level in sorted(holders, key=lambda level: -len(holders[level])):
            other = usual.setdefault(word := bare_word(level), level)
            if other != level and not {*holders[level]} & {*holders[other]}:
                for site in holders[level]:
                    text = (
                        f"has the level {level!r} at site {site!r}, but {other!r} at site "
                        f"{holders[other][0]!r}."
                    )
                    # Short codes such as Aa and AA may differ on purpose.
                    yield _Suspect(site, "spelling", text, _ALWAYS if len(word) > 2 else _NEAR)

    def _unlisted(self) -> Iterator[_Suspect]:
        """Under a study, another spelling shows only as unknown values in the place of a level."""
        clean = [set(shares) for shares in self._shares.values() if OTHER not in shares]
        usual = set.intersection(*clean) if clean else set()
        for site, own in self._shares.items():
            if OTHER in own and (gone := sorted(usual - own.keys())):
                text = (
                    f"has a level that the study lacks for {own[OTHER]:.0%} of the people at site "
                    f"{site!r}, where few or none have {_listed(gone)}."
                )
                yield _Suspect(site, "spelling", text, _ALWAYS)

    def _other_levels(self, site: str) -> Iterator[_Suspect]:
        own, usual = self._shares[site], self._shares[self._typical_site]
        before, noise = self.distances[site]
        gone, new = _lacking(own, usual, noise), _lacking(usual, own, noise)
        alike = sum(shares.keys() == usual.keys() for shares in self._shares.values())
        where = "at other sites" if alike > 1 else f"at site {self._typical_site!r}"
        there = f"at site {site!r}, but {_listed(usual)} {where}."
        if all(re.fullmatch(r"-?\d{1,9}", level) for level in (*own, *usual)) and len(own) > 1:
            for step in 1, -1:
                shifted = {str(int(level) - step): share for level, share in own.items()}
                same = shifted.keys() == usual.keys() and (gone or new)
                if same and _moved(shifted, usual) < before / 2 + noise:
                    text = f"has the codes {_listed(own)} {there}"
                    yield _Suspect(site, "shift", text, max(0.55 * before, 0.25))
                    return
        if gone and new and not self.sites[site].quantiles:
            renamed = own.keys().isdisjoint(usual) and len(own) == len(usual) > 1
            text = f"has the levels {_listed(own)} {there}"
            yield _Suspect(site, "spelling", text, _NEAR if renamed else _NEVER, _CLOSE)


def bare_word(level: str) -> str:
    """Without the differences of case, spacing and final points that typists make, or Y for yes."""
    word = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
    word = re.sub(r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])", "", word)
    return {"y": "yes", "n": "no"}.get(word, word)


def _distance(own: np.ndarray, usual: np.ndarray) -> float:
    """The least Kolmogorov distance that two sets of quantiles allow."""
    ours, theirs = ~np.isnan(own), ~np.isnan(usual)
    bounds = np.r_[0, SHARES[theirs], 1]
    low = bounds[np.searchsorted(usual[theirs], own[ours], "left")]
    high = bounds[np.searchsorted(usual[theirs], own[ours], "right") + 1]
    return float(np.maximum(low - SHARES[ours], SHARES[ours] - high).max(initial=0))


def _moved(own: Mapping[str, float], usual: Mapping[str, float]) -> float:
    """The least total variation, given that some levels go unnamed at either site."""

    def excess(first: Mapping[str, float], second: Mapping[str, float]) -> float:
        over = sum(
            max(share - second[level], 0) for level, share in first.items() if level in second
        )
        apart = sum(share for level, share in first.items() if level not in second)
        return over + max(apart - max(1 - sum(second.values()), 0), 0)

    return max(excess(own, usual), excess(usual, own))


def _lacking(own: Mapping[str, float], usual: Mapping[str, float], noise: float) -> list[str]:
    """Usual levels that are too common to be among those that the site leaves unnamed."""
    unnamed = max(1 - sum(own.values()), 0)
    return [
        level
        for level, share in usual.items()
        if level not in own and share - unnamed > 3 * noise * np.sqrt(share * (1 - share)) + 0.03
    ]


def _far(code: float, quantiles: np.ndarray) -> bool:
    """Whether it lies beyond the known quantiles by a good part of their range."""
    low, high = np.nanmin(quantiles), np.nanmax(quantiles)
    known = np.ptp(SHARES[~np.isnan(quantiles)])
    return bool(max(low - code, code - high) > 0.35 * (high - low) / max(known, 0.1) ** 2)


def _listed(levels: Collection[str]) -> str:
    names = [repr(level[:40]) for level in levels]
    return ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")


def _short(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):g}"
