"""A site's half of the method: fit in place, and pass the result through the gate."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dmc_dask.families.base import Family
from dmc_dask.families.blocks import Block
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.source import Source
from dmc_dask.mixture.starts import sample_size, search, stream, survey
from dmc_dask.privacy.gate import SiteRecords, Withheld, release_model, release_round, too_few
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release, RoundRelease
from dmc_dask.privacy.support import common_levels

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
    policy, rng = request.privacy, stream(request.seed, "site", site)
    most = request.local_components or FINER * (request.n_components or UNKNOWN_K)
    sample, n_records = source.sample(sample_size(most), rng)
    if n_records < policy.min_records:
        raise too_few(policy)

    schema = common_levels(sample, policy.support)
    n_rare = len(sample.schema.slots) - len(schema.slots)
    base, sample = survey(request.family, sample.conform(schema.sorted()), policy.support.site)
    if request.fitted is None:
        k = request.local_components or _resolution(base, len(sample), most, request)
        local = _fit(base, sample, k, request, rng, source.threads)
    else:
        own = base.conform(schema).components
        counts, components = request.family.from_external(request.fitted, own, schema)
        local = Model.of_counts(request.family, schema, counts, components)
        local = local[np.flatnonzero(counts)].conform(base.schema)

    records = SiteRecords(site, source.through(base.prepare), sample, n_records)
    release, withheld = release_model(records, local, policy)
    return replace(release, model=release.model.conform(schema)), replace(withheld, levels=n_rare)


def answer_round(
    site: str, source: Source, model: Model, policy: Privacy, number: int, seed: int
) -> tuple[RoundRelease, Withheld]:
    prepared = source.through(model.prepare)
    size = sample_size(FINER * model.n_components)
    sample, n_records = prepared.sample(size, stream(seed, "round", number, site))
    return release_round(SiteRecords(site, prepared, sample, n_records), model, policy, number)


def _resolution(base: Model, n_records: int, most: int, request: Request) -> int:
    """Finer than the global model, as far as each component still has records enough."""
    policy = request.privacy
    hidden = n_records // max(
        base.family.records_per_component(base.components), 2 * policy.min_records
    )
    # Even a small site tries for the global resolution; the gate merges what is too small.
    coarse = min(
        request.n_components or UNKNOWN_K, n_records // max(policy.min_records * 3 // 2, 5)
    )
    return max(1, coarse, min(most, hidden))


def _fit(
    base: Model, sample: Block, k: int, request: Request, rng: np.random.Generator, threads: int
) -> Model:
    family = base.family
    if len(sample) < k * family.records_per_component(base.components):
        # So few records would overfit. The gate still estimates each group in the full family.
        base = replace(base, family=family.frugal())
    # Which optimum a fine model finds hardly matters, since its components are merged anyway.
    n_starts = 1 if k >= 2 * (request.n_components or UNKNOWN_K) else 4
    return replace(search(base, sample, k, n_starts, rng, threads).model, family=family)
