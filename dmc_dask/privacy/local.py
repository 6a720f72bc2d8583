"""A site's half of the method: fit in place, and pass the result through the gate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError, TooFewRecords
from dmc_dask.families.base import Family
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.starts import best, sample_size, search, start, survey, trial
from dmc_dask.privacy import differential
from dmc_dask.privacy.gate import Withheld, record_bits, release_model
from dmc_dask.privacy.outliers import outlier_bounds
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.protections import protection_of
from dmc_dask.privacy.records import SiteRecords
from dmc_dask.privacy.release import Release
from dmc_dask.privacy.support import common_levels
from dmc_dask.records.blocks import Block, Table
from dmc_dask.records.source import Source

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
    k, policy, withheld = request.local_components, request.privacy, Withheld()
    most = k or FINER * (request.n_components or UNKNOWN_K)
    if not policy.epsilon:
        release, withheld = _gated_release(site, source, request, most)
    elif request.fitted is None:
        release = differential.release_model(site, source, request.family, most, bool(k), policy)
    else:
        raise DmcError("A model fitted elsewhere cannot be made differentially private.")
    components = k if request.fitted is None else release.model.n_components
    return replace(release, asked=(request.n_components, components)), withheld


def _gated_release(
    site: str, source: Source, request: Request, most: int
) -> tuple[Release, Withheld]:
    policy, family, rng = request.privacy, request.family, generator(request.seed, "site", site)
    records = SiteRecords.sampled(site, source, sample_size(most), rng, policy)
    if records.n_records < policy.min_records:
        raise policy.too_few_records()

    schema = common_levels(records.sample, policy.support)
    n_listed, n_common = (sum(map(len, s.levels.values())) for s in (records.sample.schema, schema))
    if policy.gated and not n_common and len(schema.levels) == len(schema.columns):
        raise TooFewRecords(
            f"No level or symbol is held by {policy.support.site} records, so there is nothing to "
            "release. For free text, count its terms and use the vmf family."
        )
    sample = records.sample.conform(schema.sorted())
    base, sample = survey(family, sample, protection_of(family).survey(sample, policy.support))
    records = replace(records, source=source.through(base.prepare), sample=sample)

    if request.fitted is None:
        inliers = _inliers(base, sample, policy)
        k = request.local_components or _resolution(base, records, most, request)
        release, withheld = _finest(
            lambda k: _fit(base, inliers, k, request, rng, source.threads), k, records, policy
        )
    else:
        own = base.conform(schema).components
        counts, components = family.from_external(request.fitted, own, schema)
        local = Model.of_counts(family, schema, counts, components)
        local = local[np.flatnonzero(counts)].conform(base.schema)
        release, withheld = _finest(lambda _: local, 1, records, policy)
    if policy.gated and schema.named and family.has_terms(base.components):
        # A header may list the site's rare terms, which `prepare` has zeroed.
        assert isinstance(sample, Table)
        held = {base.schema.columns[j] for j in np.flatnonzero(sample.values.any(axis=0))}
        schema = replace(schema, columns=tuple(name for name in schema.columns if name in held))
    release = replace(release, model=release.model.conform(schema))
    return release, replace(withheld, levels=n_listed - n_common)


def _finest(
    fit: Callable[[int], Model], most: int, records: SiteRecords, policy: Privacy
) -> tuple[Release, Withheld]:
    """The release of `most` components or, by bisection, of as many as `min_bits` allows."""
    finest, low, high, k = None, 0, most + 1, most
    while high - low > 1:
        release, _ = made = release_model(records, fit(k), policy)
        bound, stated = policy.min_bits, release.log_privacy or 0.0
        # The stated figure leaves out far records, so that none can buy bits for the rest.
        if bound is None or min(stated, _log_privacy(release.model, records)) >= bound:
            finest, low = made, k
        else:
            high = k
        k = (low + high) // 2
    if finest is None:
        raise TooFewRecords(
            f"Even its coarsest model has less log-privacy than the min_bits of {bound:g}. "
            "Lower that bound, which depends on the columns' units."
        )
    return finest


def _log_privacy(model: Model, records: SiteRecords) -> float:
    def sums(block: Block) -> np.ndarray:
        weights = block.record_weights()
        return np.array([record_bits(model, block) @ weights, weights.sum()])

    bits, count = np.sum(list(records.source.map(sums)), axis=0)
    return float(bits / count)


def _inliers(base: Model, sample: Block, policy: Privacy) -> Block:
    """Without the few that lie far out in a column: components spent on them would be withheld."""
    if not (policy.gated and isinstance(sample, Table)) or base.family.has_terms(base.components):
        return sample
    low, high = outlier_bounds(sample.values, policy.support)
    far = ((sample.values < low) | (sample.values > high)).any(axis=1)
    return sample[~far] if 0 < far.mean() < 0.25 else sample


def _resolution(base: Model, records: SiteRecords, most: int, request: Request) -> int:
    """Finer than the global model, as far as each component still has records enough."""
    policy = request.privacy
    n_records = int(records.counted.sum()) if policy.gated else len(records.sample)
    fewest = max(policy.min_records * 3 // 2, 5)
    hidden = n_records // max(
        protection_of(base.family).records_per_component(base.components), fewest
    )
    # Even a small site tries for the global resolution; the gate merges what is too small.
    coarse = min(request.n_components or UNKNOWN_K, n_records // fewest)
    if policy.gated and n_records >= 2 * policy.min_records:
        coarse = max(coarse, min(request.n_components or UNKNOWN_K, 2))
    return max(1, coarse, min(most, hidden))


def _fit(
    base: Model, sample: Block, k: int, request: Request, rng: np.random.Generator, threads: int
) -> Model:
    family = base.family
    as_asked = request.local_components and not request.privacy.gated
    if (
        len(sample) < k * protection_of(family).records_per_component(base.components)
        and not as_asked
    ):
        # So few records would overfit. The gate still estimates each group in the full family.
        base = replace(base, family=family.constrained())
    # Which optimum a fine model finds hardly matters, since its components are merged anyway.
    n_starts = 1 if k >= 2 * (request.n_components or UNKNOWN_K) else 4
    if base.family != family and k >= 8:
        # The gate's noise on so many small groups hides what a longer search would gain.
        starts = (start(base, sample, k, own) for own in rng.spawn(min(n_starts, 2)))
        fit = best(trial(model, sample, threads, max_iter=3) for model in starts)
    else:
        fit = search(base, sample, k, n_starts, rng, threads)
    return replace(fit.model, family=family)
