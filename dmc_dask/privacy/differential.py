"""The gate under differential privacy: EM in which each step sees only noisy sums.

Records are touched in `_step`, `_observed` and `_common_columns` alone. Every decision is made on
their noisy answers or on public settings. docs/privacy.md has the argument.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from dmc_dask.errors import TooFewRecords
from dmc_dask.families.base import Family
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.bounded import bounded_sums
from dmc_dask.privacy.bounded.base import SENSITIVITY
from dmc_dask.privacy.bounds import column_bounds
from dmc_dask.privacy.gate import implied_statistics
from dmc_dask.privacy.noise import MAX_SUMS, Allowance
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release, RoundRelease
from dmc_dask.privacy.support import WIDE
from dmc_dask.records.blocks import Block, SparseRows, Table
from dmc_dask.records.schema import Schema, positions
from dmc_dask.records.source import Source

# Each query's share of the privacy loss: early steps have large groups, and so need less.
_NAMES = 0.4  # of what all the other queries get together
_COLUMNS = (0.1,)
_ZOOM = (0.1, 0.1, 0.2, 0.2)
_GROW = (0.5, 0.5, 0.5)
_SETTLE = (1.0, 1.0, 2.0, 3.0)


def release_model(
    site: str, source: Source, family: Family, k: int, exactly: bool, policy: Privacy, public: bool
) -> Release:
    """Grow one component into k by splitting. Unless `exactly`, small ones are not split.

    public: whether the columns come from a study.
    """
    bounded, rng = bounded_sums(family), np.random.default_rng()
    head = next(iter(source.read()))[:0]
    # The header of a wide table may list terms, some of which only one record holds.
    selects = head.schema.named and len(head.schema.columns) > WIDE
    selects = selects and not (public or isinstance(policy.bounds, Mapping))
    stages, shown, limits = _stages(k), head.schema, None
    allowance = _allowance(policy, _shares(family, k), selects)
    if selects:
        shown = _common_columns(source, shown, allowance, policy)
    schema = shown.sorted()
    if policy.bounds is not None:
        limits = column_bounds(policy.bounds, head.schema)[
            :, positions(schema.columns, head.schema.columns)
        ]
    source = source.through(lambda block: bounded.prepare(block.conform(schema), limits))
    model = Model(
        family, schema, np.ones(1), bounded.first(schema, limits, isinstance(head, SparseRows))
    )

    observed = _observed(source, allowance) if family.allows_missing else None
    least = bounded.least_count(model.components, allowance.last_noise)
    totals, precisions = list[float](), list[float]()
    for stage, shares in enumerate(stages):
        if 0 < stage < len(stages) - 1:
            so_far = float(np.average(totals, weights=precisions))
            model = _split(model, k, 0 if exactly else 2 * least / max(so_far, 1), limits, rng)
        for _ in shares:
            counts, error, components = _step(source, model, allowance)
            components = bounded.within(components, limits)
            totals.append(counts.sum())
            precisions.append(1 / (len(counts) * error**2))
            model = Model.of_counts(family, schema, np.maximum(counts, error), components)

    n_records = max(1, round(np.average(totals, weights=precisions)))
    model = model[
        np.flatnonzero((counts >= max(error, policy.min_records)) | (counts == counts.max()))
    ]
    if observed is not None:
        absent = observed < min(n_records / 4, observed.max())
        model = replace(model, components=bounded.without(model.components, absent))
    return Release(site, n_records, model.conform(shown), policy, None)


def release_round(
    site: str, source: Source, model: Model, policy: Privacy, number: int
) -> RoundRelease:
    """One private step from the global model, as the statistics that would have led to it."""
    bounded = bounded_sums(model.family)
    source = source.through(lambda block: bounded.prepare(block.conform(model.schema), None))
    counts, error, components = _step(source, model, _allowance(policy, (1.0,)))
    counts = np.where(counts >= max(3 * error, policy.min_records), counts.round(), 0)
    return RoundRelease(site, number, counts, implied_statistics(model, components, counts), policy)


def records_needed(model: Model, policy: Privacy) -> float:
    """About how many records one component needs to stand out from the noise of a release."""
    noise = _allowance(policy, _shares(model.family, model.n_components)).last_noise
    return bounded_sums(model.family).least_count(model.components, noise)


def _stages(k: int) -> list[tuple[float, ...]]:
    return [_ZOOM, *[_GROW] * (k - 1).bit_length(), _SETTLE]


def _shares(family: Family, k: int) -> tuple[float, ...]:
    return sum(_stages(k), _COLUMNS if family.allows_missing else ())


def _allowance(policy: Privacy, shares: tuple[float, ...], selects: bool = False) -> Allowance:
    assert policy.epsilon and policy.delta
    if selects:  # The other half of delta is the chance of naming a term of one record.
        return Allowance(policy.epsilon, policy.delta / 2, (_NAMES * sum(shares), *shares))
    return Allowance(policy.epsilon, policy.delta, shares)


def _step(source: Source, model: Model, allowance: Allowance) -> tuple[np.ndarray, float, Any]:
    """Noisy counts, their error, and the components that the noisy sums give."""
    bounded = bounded_sums(model.family)

    def sums(block: Block) -> np.ndarray:
        scores = model.family.log_density(model.components, block) + model.log_weights[:, None]
        scores += np.random.default_rng().gumbel(size=scores.shape)  # a draw from the posterior
        return bounded.sums(model.components, block, scores.argmax(axis=0))

    noisy, noise = allowance.answer(_total(source, sums))
    counts, error = bounded.counts(noisy, noise)
    return counts, error, bounded.update(model.components, np.maximum(counts, error), noisy, noise)


def _observed(source: Source, allowance: Allowance) -> np.ndarray:
    """For each column, about the most records that may hold a value in it."""

    def sums(block: Block) -> np.ndarray:
        assert isinstance(block, Table)
        unit = int(SENSITIVITY / np.sqrt(block.values.shape[1]))
        return (~np.isnan(block.values)).sum(axis=0) * unit

    noisy, noise = allowance.answer(_total(source, sums))
    return (noisy + 4 * noise) * np.sqrt(len(noisy))


def _common_columns(
    source: Source, schema: Schema, allowance: Allowance, policy: Privacy
) -> Schema:
    """Those in which many records have something but 0 (Gopi et al. 2020, weighted Gaussian)."""

    def sums(block: Block) -> np.ndarray:
        assert isinstance(block, Table | SparseRows)
        held = block.matrix if isinstance(block, SparseRows) else np.nan_to_num(block.values)
        records, terms = held.nonzero()
        votes = np.floor(SENSITIVITY / np.sqrt(np.bincount(records)[records]) * (1 - 1e-9))
        return np.bincount(terms, votes, len(schema.columns)).astype(np.int64)

    noisy, noise = allowance.answer(_total(source, sums))
    # Discrete Gaussian noise exceeds z deviations with a chance of at most exp(-z^2 / 2).
    assert policy.delta
    common = noisy > 1 + noise * np.sqrt(2 * np.log(2 * MAX_SUMS / policy.delta))
    if common.sum() < 2:
        raise TooFewRecords(
            "At this epsilon, too few records hold any two columns for them to be named. Make the "
            "columns public, by a study or by --bounds for each, or use a larger epsilon."
        )
    return replace(schema, columns=tuple(compress(schema.columns, common)))


def _total(source: Source, sums: Callable[[Block], np.ndarray]) -> np.ndarray:
    # Within a piece the sums stay below 2^53, and so are exact in floating point too.
    return np.asarray(sum(source.map(lambda block: sum(map(sums, block.split())))))


def _split(
    model: Model, k: int, least_weight: float, limits: np.ndarray | None, rng: np.random.Generator
) -> Model:
    """Halve the largest components, up to k in all."""
    order = model.size_order()
    n_split = min(k - len(order), int((model.weights >= least_weight).sum()))
    if not n_split:
        return model
    chosen, rest = order[:n_split], order[n_split:]
    halves = bounded_sums(model.family).halves(model.components[chosen], limits, rng)
    weights = np.r_[model.weights[chosen] / 2, model.weights[chosen] / 2, model.weights[rest]]
    components = halves.pool([halves, model.components[rest]], [1, 0])
    return replace(model, weights=weights, components=components)
