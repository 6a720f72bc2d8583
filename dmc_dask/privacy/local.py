"""A site's half of the method: fit in place, and pass the result through the gate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError, TooFewRecords
from dmc_dask.families.base import Family
from dmc_dask.families.blocks import Block
from dmc_dask.mixture.em import Totals, m_step
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.source import Source
from dmc_dask.mixture.starts import sample_size, search, stream, survey
from dmc_dask.privacy import differential
from dmc_dask.privacy.gate import (
    SiteRecords,
    Withheld,
    record_bits,
    release_model,
    release_round,
    too_few,
)
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release, RoundRelease
from dmc_dask.privacy.support import common_levels
from dmc_dask.privacy.tail import with_tail

FINER = 3  # local components per global one, where the site has the records for them
UNKNOWN_K = 12  # stands in for the number of global components while that is yet to be chosen


@dataclass(frozen=True)
class Request:
    """What a site is asked for.

    n_components: the number of global clusters in view; None if it is yet to be chosen.
    local_components: None lets the site choose.
    fitted: another library's model, to use instead of fitting one.
    """

    family: Family
    n_components: int | None
    local_components: int | None = None
    privacy: Privacy = field(default_factory=Privacy)
    seed: int = 0
    fitted: Any = field(default=None, repr=False)


def fit_and_release(site: str, source: Source, request: Request) -> tuple[Release, Withheld]:
    make = _private_release if request.privacy.epsilon else _gated_release
    release, withheld = make(site, source, request)
    components = request.local_components if request.fitted is None else release.model.n_components
    return replace(release, asked=(request.n_components, components)), withheld


def _private_release(site: str, source: Source, request: Request) -> tuple[Release, Withheld]:
    if request.fitted is not None:
        raise DmcError("A model fitted elsewhere cannot be made differentially private.")
    k = request.local_components or FINER * (request.n_components or UNKNOWN_K)
    exactly = request.local_components is not None
    release = differential.release_model(site, source, request.family, k, exactly, request.privacy)
    return release, Withheld()


def _gated_release(site: str, source: Source, request: Request) -> tuple[Release, Withheld]:
    policy, rng = request.privacy, stream(request.seed, "site", site)
    most = request.local_components or FINER * (request.n_components or UNKNOWN_K)
    sample, n_records = source.sample(sample_size(most), rng)
    if n_records < policy.min_records:
        raise too_few(policy)

    schema = common_levels(sample, policy.support)
    n_rare = len(sample.schema.slots) - len(schema.slots)
    base, sample = survey(request.family, sample.conform(schema.sorted()), policy.support.site)
    records = SiteRecords(site, source.through(base.prepare), sample, n_records)

    def gated(local: Model) -> tuple[Release, Withheld]:
        release, withheld = release_model(records, local, policy)
        return with_tail(release, records), withheld

    def attempt(k: int) -> tuple[Release, Withheld]:
        return gated(_fit(base, sample, k, request, rng, source.threads))

    if request.fitted is None:
        k = request.local_components or _resolution(base, len(sample), most, request)
        release, withheld = _finest(attempt, k, records)
    else:
        own = base.conform(schema).components
        counts, components = request.family.from_external(request.fitted, own, schema)
        local = Model.of_counts(request.family, schema, counts, components)
        local = local[np.flatnonzero(counts)].conform(base.schema)
        release, withheld = _finest(lambda _: gated(local), 1, records)
    return replace(release, model=release.model.conform(schema)), replace(withheld, levels=n_rare)


def answer_round(
    site: str, source: Source, model: Model, policy: Privacy, number: int, seed: int
) -> tuple[RoundRelease, Withheld]:
    if not 0 < number <= policy.max_rounds:
        raise policy.too_many_rounds()
    if policy.epsilon:
        return differential.release_round(site, source, model, policy, number), Withheld()
    prepared = source.through(model.prepare)
    size = sample_size(FINER * model.n_components)
    sample, n_records = prepared.sample(size, stream(seed, "round", number, site))
    records = SiteRecords(site, prepared, sample, n_records)
    release, withheld = release_round(records, model, policy, number)
    if policy.min_bits is not None and release.counts.any():
        # The statistics amount to a local model, which may be finer than the owner allows.
        implied = m_step(model, Totals(release.counts, 0.0, release.statistics))
        if _log_privacy(implied, records) < policy.min_bits:
            nothing = np.zeros(model.n_components)
            release = replace(
                release, counts=nothing, statistics=release.statistics.scaled(nothing)
            )
            withheld = Withheld(n_records, model.n_components)
    return release, withheld


def _finest(
    attempt: Callable[[int], tuple[Release, Withheld]], most: int, records: SiteRecords
) -> tuple[Release, Withheld]:
    """The release of `most` components or, by bisection, of as many as `min_bits` allows."""
    best, low, high, k = None, 0, most + 1, most
    while high - low > 1:
        release, _ = made = attempt(k)
        bound, stated = release.privacy.min_bits, release.log_privacy or 0.0
        # The stated figure leaves out far records, so that none can buy bits for the rest.
        if bound is None or min(stated, _log_privacy(release.model, records)) >= bound:
            best, low = made, k
        else:
            high = k
        k = (low + high) // 2
    if best is None:
        raise TooFewRecords(
            f"Even its coarsest model has less log-privacy than the min_bits of {bound:g}. "
            "Lower that bound, which depends on the columns' units."
        )
    return best


def _log_privacy(model: Model, records: SiteRecords) -> float:
    def sums(block: Block) -> np.ndarray:
        weights = block.record_weights()
        return np.array([record_bits(model, block) @ weights, weights.sum()])

    bits, count = np.sum(list(records.source.map(sums)), axis=0)
    return float(bits / count)


def _resolution(base: Model, n_records: int, most: int, request: Request) -> int:
    """Finer than the global model, as far as each component still has records enough."""
    policy = request.privacy
    fewest = max(policy.min_records * 3 // 2, 5)
    hidden = n_records // max(base.family.records_per_component(base.components), fewest)
    # Even a small site tries for the global resolution; the gate merges what is too small.
    coarse = min(request.n_components or UNKNOWN_K, n_records // fewest)
    return max(1, coarse, min(most, hidden))


def _fit(
    base: Model, sample: Block, k: int, request: Request, rng: np.random.Generator, threads: int
) -> Model:
    family = base.family
    as_asked = request.local_components and not request.privacy.gated
    if len(sample) < k * family.records_per_component(base.components) and not as_asked:
        # So few records would overfit. The gate still estimates each group in the full family.
        base = replace(base, family=family.frugal())
    # Which optimum a fine model finds hardly matters, since its components are merged anyway.
    n_starts = 1 if k >= 2 * (request.n_components or UNKNOWN_K) else 4
    if base.family != family and k >= 8:
        n_starts = min(n_starts, 2)  # the gate's noise on so many small groups hides the rest
    return replace(search(base, sample, k, n_starts, rng, threads).model, family=family)
