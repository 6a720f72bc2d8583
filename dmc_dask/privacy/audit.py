"""What a release reveals about a site's records. All of it is for the owner, and stays there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dmc_dask.errors import TooFewRecords
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import m_step, over
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.gate import Withheld, record_bits, winsorised_mean
from dmc_dask.privacy.local import Request, fit_and_release
from dmc_dask.privacy.release import Release
from dmc_dask.records.blocks import Block, concatenate
from dmc_dask.records.declared import Column
from dmc_dask.records.schema import Schema
from dmc_dask.records.source import Source

MAX_TESTED = 100_000  # records in the membership test
_ENOUGH = 4000  # smaller sites are split again and again, up to _MAX_SPLITS times
_MAX_SPLITS = 6
_FOLDS = 5
FALSE_ALARMS = 0.01


class Exposed(NamedTuple):
    """row: counts the site's records from 1. bits: log2 of its privacy, 1 / p(record)."""

    row: int
    id: str | None
    bits: float


class Membership(NamedTuple):
    """The chance that a member outscores a non-member, under two scores; 0.5 is guessing.

    plain: by the likelihood under the release.
    calibrated: by that, less the likelihood after one EM step on other non-members.
    found: the share of the members whom the better score picks out at 1% false alarms.
    """

    plain: float
    calibrated: float
    standard_error: float
    found: float

    @property
    def auc(self) -> float:
        return max(self.plain, self.calibrated)


@dataclass(frozen=True)
class Exposure:
    """log_privacy: the mean of the records' bits, and so log2 of their privacy's geometric mean."""

    n_records: int
    log_privacy: float
    most_exposed: list[Exposed]


def exposure(model: Model, source: Source, top: int = 5) -> Exposure:
    n_records, n_scored, total, worst = 0, 0, 0.0, list[Exposed]()
    for block in source.through(model.prepare).read():
        bits, scored = record_bits(model, block), np.flatnonzero(block.record_weights())
        for i in scored[np.argsort(bits[scored], kind="stable")[:top]].tolist():
            name = None if block.ids is None else str(block.ids[i])
            worst.append(Exposed(n_records + i + 1, name, float(bits[i])))
        worst = sorted(worst, key=lambda record: record.bits)[:top]
        n_records, n_scored = n_records + len(bits), n_scored + len(scored)
        total += float(bits[scored].sum())
    if not n_scored:
        raise TooFewRecords("No record carries any information under this release.")
    return Exposure(n_records, total / n_scored, worst)


def telling_log_privacy(mean: float, bits: np.ndarray, min_records: int) -> float | None:
    """The mean of the records' bits, unless a few records decide it."""
    usual = winsorised_mean(bits, min_records)
    return mean if usual and abs(mean - usual[0]) < max(1, abs(usual[0]) / 10) else None


def density_unit(family_name: str, sequential: bool, schema: Schema) -> str:
    """What p(record) is the probability of, since log-privacy depends on it."""
    if family_name == "vmf":
        return "a patch of area 1 on the unit sphere"
    if not schema.numeric:
        return "the exact record"
    return "a cell one unit wide in each column" + " at each step" * sequential


def membership(models: Model | Sequence[Model], members: Block, others: Block) -> Membership:
    """How well models tell the records behind them from others of the same population.

    The scores under several models are added, as someone who holds them all would do.
    """
    models = [models] if isinstance(models, Model) else models
    members, others = (b[models[0].prepare(b).record_weights() > 0] for b in (members, others))
    if min(len(members), len(others)) < 2 * _FOLDS:
        raise TooFewRecords(f"The membership test needs {2 * _FOLDS} records of each kind.")
    both, folds = concatenate([members, others]), np.arange(len(others)) % _FOLDS
    scores, n = np.zeros((1 + _FOLDS, len(both))), len(members)
    for model in models:
        block = model.prepare(both)
        scores += model.log_likelihood(block)
        for fold in range(_FOLDS):
            # No record helps to make the reference under which it is scored.
            reference = m_step(model, over(Source.of(block[n:][folds != fold]))(model))
            scores[1 + fold] -= reference.log_likelihood(block)
    # A non-member's rank among the members is comparable from fold to fold, and its score is not.
    calibrated = [_ranks(own[:n], own[n:][folds == fold]) for fold, own in enumerate(scores[1:])]
    tests = _ranks(scores[0, :n], scores[0, n:]), np.concatenate(calibrated)
    found = max(np.quantile(ranks, FALSE_ALARMS, method="weibull") for ranks in tests)
    error = np.sqrt((1 / n + 1 / len(others)) / 12)
    return Membership(float(tests[0].mean()), float(tests[1].mean()), float(error), float(found))


def membership_by_refitting(
    releases: Sequence[Release], records: Block, seed: int, declared: tuple[Column, ...] = ()
) -> Membership:
    """Release a random half with each release's settings, and test it against the other half.

    records: their ids number the people, each of whom goes wholly into one half.
    """
    rng, tests = generator(seed, "audit"), []
    assert records.ids is not None
    people, person = np.unique(records.ids, return_inverse=True)
    for _ in range(min(-(-_ENOUGH // len(records)), _MAX_SPLITS)):
        half = (rng.permutation(len(people)) % 2 == 0)[person]
        source = Source.of(replace(records[half], weights=None))
        again = (release_again(made, source, seed + i, declared) for i, made in enumerate(releases))
        trials = [made.model for made, _ in again]
        tests.append(membership(trials, records[half], records[~half]))
    plain, calibrated, error, found = np.mean(tests, axis=0).tolist()
    return Membership(plain, calibrated, error / len(tests) ** 0.5, found)


def release_again(
    release: Release, source: Source, seed: int, declared: tuple[Column, ...] = ()
) -> tuple[Release, Withheld]:
    clusters, components = release.asked
    if release.privacy.min_bits is not None:
        components = release.model.n_components
    policy = replace(release.privacy, min_bits=None)
    request = Request(release.model.family, clusters, components, policy, seed, declared=declared)
    return fit_and_release(release.site, source, request)


def _ranks(members: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of the others, the share of the members who score higher; a tie counts half."""
    ordered = np.sort(members)
    below = np.searchsorted(ordered, others, "left") + np.searchsorted(ordered, others, "right")
    return np.asarray(1 - below / (2 * len(members)))
