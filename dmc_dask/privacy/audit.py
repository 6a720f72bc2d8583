"""What a release reveals about a site's records. All of it is for the owner, and stays there."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dmc_dask.errors import TooFewRecords
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import m_step, over
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.gate import record_bits
from dmc_dask.privacy.local import Request, fit_and_release
from dmc_dask.privacy.release import Release
from dmc_dask.records.blocks import Block
from dmc_dask.records.source import Source

MAX_TESTED = 100_000  # records in the membership test
_ENOUGH = 4000  # smaller sites are split again and again, up to _MAX_SPLITS times
_MAX_SPLITS = 6
_FOLDS = 5


class Exposed(NamedTuple):
    """row: counts the site's records from 1. bits: log2 of its privacy, 1 / p(record)."""

    row: int
    id: str | None
    bits: float


class Membership(NamedTuple):
    """The chance that a member outscores a non-member, under two scores; 0.5 is guessing.

    plain: by the likelihood under the release.
    calibrated: by that, less the likelihood after one EM step on other non-members.
    """

    plain: float
    calibrated: float
    standard_error: float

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


def membership(model: Model, members: Block, others: Block) -> Membership:
    """How well a model tells the records behind it from others of the same population."""
    members, others = (_usable(model, block) for block in (members, others))
    if min(len(members), len(others)) < 2 * _FOLDS:
        raise TooFewRecords(f"The membership test needs {2 * _FOLDS} records of each kind.")
    inside, outside = model.log_likelihood(members), model.log_likelihood(others)
    # No record helps to make the reference under which it is scored.
    folds, calibrated = np.arange(len(others)) % _FOLDS, []
    for fold in range(_FOLDS):
        tested = folds == fold
        reference = m_step(model, over(Source.of(others[~tested]))(model))
        ours = inside - reference.log_likelihood(members)
        calibrated.append(auc(ours, outside[tested] - reference.log_likelihood(others[tested])))
    error = np.sqrt((1 / len(members) + 1 / len(others)) / 12)
    return Membership(auc(inside, outside), float(np.mean(calibrated)), float(error))


def membership_by_refitting(release: Release, records: Block, seed: int) -> Membership:
    """Release a random half with the same settings, and test it against the other half."""
    clusters, components = release.asked
    if release.privacy.min_bits is not None:
        components = release.model.n_components
    policy = replace(release.privacy, min_bits=None)
    request = Request(release.model.family, clusters, components, policy, seed)
    rng, tests = generator(seed, "audit"), []
    for _ in range(min(-(-_ENOUGH // len(records)), _MAX_SPLITS)):
        half = rng.permutation(len(records)) % 2 == 0
        trial, _ = fit_and_release(release.site, Source.of(records[half]), request)
        tests.append(membership(trial.model, records[half], records[~half]))
    plain, calibrated, error = np.mean(tests, axis=0).tolist()
    return Membership(plain, calibrated, error / len(tests) ** 0.5)


def auc(members: np.ndarray, others: np.ndarray) -> float:
    """The share of pairs in which the member scores higher; a tie counts half."""
    ordered = np.sort(others)
    below = np.searchsorted(ordered, members, "left") + np.searchsorted(ordered, members, "right")
    return float(below.mean() / (2 * len(others)))


def _usable(model: Model, block: Block) -> Block:
    block = model.prepare(block)
    return block[block.record_weights() > 0]
