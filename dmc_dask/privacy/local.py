"""A site's half of the method: fit in place, and pass the result through the gate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError, TooFewRecords
from dmc_dask.families.base import Family
from dmc_dask.families.vmf import VonMisesFisher
from dmc_dask.families.vmf.parameters import VmfComponents
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import m_step, over
from dmc_dask.mixture.fitting import CACHED_CELLS
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.shapes import fine_size
from dmc_dask.mixture.starts import best, sample_size, search, start, survey, trial
from dmc_dask.privacy import differential, support
from dmc_dask.privacy.blur import seeded
from dmc_dask.privacy.gate import STRICTER, Gate, Withheld, record_bits
from dmc_dask.privacy.outliers import cropped, outlying, winsorised
from dmc_dask.privacy.people import People
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.precision import Ladder
from dmc_dask.privacy.release import Release
from dmc_dask.privacy.steps import PrivateRecords
from dmc_dask.privacy.synthesis import noisy_base, without_rare_frequencies
from dmc_dask.records.blocks import Block, Table, concatenate
from dmc_dask.records.declared import Column
from dmc_dask.records.schema import Schema
from dmc_dask.records.source import Source

FINER = 3  # local components per global one, where the site has the records for them
_GATED = 3  # times the local fit's sample; with more, the coordinator's own sampling sets the error
_DRAWN, _TRACED = 3, 24  # In so few columns, so many components can trace the clusters' shapes.
MAX_STARTS = 4
_DEAR = 1 << 20  # cells, from which further starts would take most of a whole fit's time
UNKNOWN_K = 12  # stands in for the number of global components while that is yet to be chosen


@dataclass(frozen=True)
class Request:
    """What a site is asked for.

    n_components: the number of global clusters in view; None if it is yet to be chosen.
    local_components: None lets the site choose.
    fitted: another library's model, to use instead of fitting one.
    declared: the columns and levels of a study, so that all of them may be named.
    terms: the columns are terms, even if the request has left few of them.
    n_starts: the most that the local fit tries.
    """

    family: Family
    n_components: int | None
    local_components: int | None = None
    privacy: Privacy = field(default_factory=Privacy)
    seed: int = 0
    fitted: Any = field(default=None, repr=False)
    terms: bool = False
    declared: tuple[Column, ...] = ()
    n_starts: int = MAX_STARTS


def fit_and_release(site: str, source: Source, request: Request) -> tuple[Release, Withheld]:
    k, policy, withheld = request.local_components, request.privacy, Withheld()
    most, wanted = finest(request.n_components, k)
    if not policy.epsilon:
        release, withheld = _fit_and_release(site, source, request, most)
    elif request.fitted is None:
        records = PrivateRecords(source, request.family, policy, request.declared, CACHED_CELLS)
        release = differential.release_model(site, records, request.family, most, wanted, policy)
    else:
        raise DmcError("A model fitted elsewhere cannot be made differentially private.")
    components = k if request.fitted is None else release.model.n_components
    return replace(release, asked=(request.n_components, components)), withheld


def finest(clusters: int | None, components: int | None) -> tuple[int, int]:
    """The most components of a local model, and how many of them are needed."""
    return components or FINER * (clusters or UNKNOWN_K), components or clusters or 1


def _fit_and_release(
    site: str, source: Source, request: Request, most: int
) -> tuple[Release, Withheld]:
    policy, family, rng = request.privacy, request.family, generator(request.seed, "site", site)
    if policy.gated:
        people = People.of(source)
        if people.count < policy.min_records:
            raise policy.too_few_records()
        raw = people.sample(source, sample_size(most) * _GATED, rng)
        schema, base, sample = _survey_for_gate(raw, request, people.checksum)
        far = _far_beyond(people, source, raw, base, policy.min_records)
    else:
        raw, n_records = source.sample(sample_size(most), rng)
        schema, (base, sample) = raw.schema, survey(family, raw.conform(raw.schema.sorted()))
    ladder, prepared = (
        Ladder(base, sample.n_cells / len(sample), policy.leak),
        source.through(base.prepare),
    )

    def release(local: Model) -> tuple[Release, Withheld]:
        if policy.gated:
            return Gate(site, people, raw, schema, sample, far, ladder, policy).release(local)
        local = replace(local, family=family, components=family.adopt(local.components))
        model = m_step(local, over(prepared)(local))
        bits = float(record_bits(model, sample).mean())
        return Release(site, n_records, model.conform(schema), policy, bits), Withheld()

    if len(base.schema.columns) <= _DRAWN:
        size = fine_size(base, request.n_components or 1, len(sample), "auto")
        most = max(most, min(size, _TRACED))
    if request.fitted is None:
        inliers = _inliers(base, _at_most(sample, sample_size(most), rng), policy)
        made, withheld = _finest(
            lambda k: release(_fit(ladder, inliers, k, request, rng, source.threads)),
            request.local_components or _resolution(ladder, sample, most, request),
            source,
        )
    else:
        own = base.conform(schema).components
        counts, components = family.from_external(request.fitted, own, schema)
        local = Model.of_counts(family, schema, counts, components)
        local = local[np.flatnonzero(counts)].conform(base.schema)
        made, withheld = _finest(lambda _: release(local), 1, source)
    names = (
        len(raw.schema.slots) + len(raw.schema.numeric) - len(schema.slots) - len(schema.numeric)
    )
    return made, replace(withheld, levels=names)


def _survey_for_gate(sample: Block, request: Request, checksum: int) -> tuple[Schema, Model, Block]:
    """The names that may leave, the base and the prepared sample, free of what only a few hold."""
    family, least, rare = request.family, request.privacy.min_records, None
    schema = sample.schema if request.declared else support.common_levels(sample, least, checksum)
    surveyed = sample = cropped(sample.conform(schema.sorted()), least)
    if request.terms or support.counts_terms(sample):
        rare = support.rare_terms(sample, least, checksum)
        whole, sample = sample, support.with_columns(sample, rare, 0)
        surveyed = whole if isinstance(family, VonMisesFisher) else sample
        if not request.declared:
            schema = support.without_columns(schema, sample.schema, rare)
    elif family.allows_missing:
        # A variance floor would show the few values that differ in an otherwise constant column.
        surveyed, constant = winsorised(sample, least // 2)
        sample = support.with_columns(sample, constant, support.rows_of(surveyed)[0].values)
    if not (any(schema.levels.values()) or (schema.numeric and (rare is None or not rare.all()))):
        raise TooFewRecords(
            f"No level, symbol or term is held by well over {least} people, so there is nothing "
            "to release. For free text, count its terms and use the vmf family."
        )
    base = family.survey(surveyed)
    if isinstance(base, VmfComponents) and rare is not None:
        base = without_rare_frequencies(base, rare)
    return schema, *survey(family, sample, noisy_base(base, seeded("base", str(checksum))))


def _finest(
    release: Callable[[int], tuple[Release, Withheld]], most: int, source: Source
) -> tuple[Release, Withheld]:
    """The release of `most` components or, by bisection, of as many as `min_bits` allows."""
    finest, low, high, k = None, 0, most + 1, most
    while high - low > 1:
        made, withheld = release(k)
        bound, stated = made.privacy.min_bits, made.log_privacy
        # The stated figure leaves out far records, so that none can buy bits for the rest.
        if bound is None or (
            stated is not None and min(stated, _log_privacy(made.model, source)) >= bound
        ):
            finest, low = (made, withheld), k
        else:
            high = k
        k = (low + high) // 2
    if finest is None:
        raise TooFewRecords(
            f"Even its coarsest model has less log-privacy than the min_bits of {bound:g}. "
            "Lower that bound, which depends on the columns' units."
        )
    return finest


def _log_privacy(model: Model, source: Source) -> float:
    def sums(block: Block) -> np.ndarray:
        weights = block.record_weights()
        return np.array([record_bits(model, block) @ weights, weights.sum()])

    bits, count = np.sum(list(source.through(model.prepare).map(sums)), axis=0)
    return float(bits / count)


def _far_beyond(people: People, source: Source, raw: Block, base: Model, least: int) -> Block:
    """The outlying records that the sample missed. At a large site they may be a rare cluster."""
    found = [raw[:0]]
    if len(raw) < people.count and isinstance(raw, Table) and not support.counts_terms(raw):
        judge = outlying(raw, STRICTER * least)  # Fewer would get no component of their own.
        for block in people.weighted(source).read():
            block = block.conform(raw.schema)
            if sum(map(len, found)) < len(raw) and (rows := np.flatnonzero(judge(block))).size:
                assert block.ids is not None and raw.ids is not None
                found.append(block[rows[~np.isin(block.ids[rows], raw.ids)]])
    return base.prepare(concatenate(found))


def _at_most(sample: Block, size: int, rng: np.random.Generator) -> Block:
    return sample if len(sample) <= size else sample[np.sort(rng.choice(len(sample), size, False))]


def _inliers(base: Model, sample: Block, policy: Privacy) -> Block:
    """Without the few that lie far out in a column: components spent on them would be withheld."""
    if not policy.gated or base.family.has_terms(base.components):
        return sample
    far = outlying(sample, policy.min_records)(sample)
    return sample[~far] if 0 < far.mean() < 0.25 else sample


def _resolution(ladder: Ladder, sample: Block, most: int, request: Request) -> int:
    """Finer than the global model, as far as each component still has people enough."""
    policy, wanted = request.privacy, request.n_components or UNKNOWN_K
    n_people = round(sample.record_weights().sum()) if policy.gated else len(sample)
    least = max(policy.min_records, ladder.smallest(wanted, -1))
    # Even a small site tries for the global resolution; the gate merges what is too small.
    coarse = min(wanted, max(n_people // max(least * 5 // 4, 5), min(n_people // least, 2)))
    return max(
        1,
        coarse,
        min(
            most,
            n_people
            // max(_ample(ladder, most), ladder.smallest(most, 0) * 3 // 2, least * 3 // 2),
        ),
    )


def _ample(ladder: Ladder, k: int) -> int:
    """How many people a component should have on average, so that EM does not overfit them."""
    return 20 + 2 * replace(ladder, leak=np.inf).smallest(k, 0)


def _fit(
    ladder: Ladder, sample: Block, k: int, request: Request, rng: np.random.Generator, threads: int
) -> Model:
    base, size = ladder.base, sample.record_weights().sum() / k
    as_asked = request.local_components and not request.privacy.gated
    if size < _ample(ladder, k) and not as_asked and len(ladder.rungs) > 1:
        # So few records would overfit. Each group is still released as finely as it allows.
        allowed = ladder.draws(np.full(k, size))[1:, 0] > 0
        rung = ladder.rungs[1 + allowed.argmax() if allowed.any() else -1]
        base = replace(base, family=rung, components=rung.adopt(base.components))
    # Which optimum a fine model finds hardly matters, since its components are merged anyway.
    fine = k >= 2 * (request.n_components or UNKNOWN_K)
    n_starts = 1 if fine or sample.n_cells > _DEAR else request.n_starts
    if base.family != ladder.base.family and k >= 8:
        # The gate's noise on so many small groups hides what a longer search would gain.
        starts = (start(base, sample, k, own) for own in rng.spawn(min(n_starts, 2)))
        return best(trial(model, sample, threads, max_iter=3) for model in starts).model
    return search(base, sample, k, n_starts, rng, threads).model
