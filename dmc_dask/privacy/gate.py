"""The gate: every number that leaves a site is made here.

1. Records are sorted into groups of at least `min_records`; far ones are left out (groups.py).
2. Columns, levels and terms that too few of a group hold are blanked (support.py).
3. Each group's statistics and count get about one standard error of noise.
4. Enough very far records are covered by one broad component (tail.py).

With an epsilon, differential.py takes this file's place.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from dmc_dask.errors import TooFewRecords
from dmc_dask.families.arrays import Components, Statistics
from dmc_dask.families.blocks import Block, concatenate
from dmc_dask.families.posterior import one_hot
from dmc_dask.mixture.em import Totals, m_step, over, tally
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.source import Source
from dmc_dask.mixture.starts import search
from dmc_dask.privacy.groups import Grouping, group
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release, RoundRelease

_MAX_STRAYS = 10_000
_SCORED = 4000  # the most records behind the stated log-privacy


@dataclass(frozen=True, eq=False)
class SiteRecords:
    """A site's records, prepared for a model: all of them, and a sample of the usable ones."""

    site: str
    source: Source
    sample: Block
    n_records: int


@dataclass(frozen=True)
class Withheld:
    """What the gate kept back. It is for the site's owner, and stays at the site."""

    records: int = 0
    components: int = 0
    levels: int = 0
    smallest_group: int = 0


class _Tally(NamedTuple):
    """Exact sums over the groups, a hash of every record, and some of those left out."""

    totals: Totals
    sizes: np.ndarray
    digest: bytes
    strays: list[Block]
    n_strays: int

    def joined(self, other: _Tally) -> _Tally:
        more = other.strays if self.n_strays < _MAX_STRAYS else []
        return _Tally(
            self.totals + other.totals,
            self.sizes + other.sizes,
            _digest(self.digest, other.digest),
            self.strays + more,
            self.n_strays + other.n_strays,
        )

    def noise(self) -> np.random.Generator:
        return np.random.default_rng(int.from_bytes(self.digest))


def release_model(records: SiteRecords, local: Model, policy: Privacy) -> tuple[Release, Withheld]:
    """Re-estimate a local model from the site's groups, and release it."""
    n_records = records.n_records
    if not policy.gated:
        model = m_step(local, over(records.source)(local))
        bits = record_bits(model, records.sample)
        return Release(records.site, n_records, model, policy, float(bits.mean())), Withheld()

    secret = _secret(records, local, policy, 0)
    gated = _gate_components(records.source, records.sample, local, policy, secret)
    if gated is None:
        raise too_few(policy)
    components, found = gated
    sizes, rng, n_merged = found.sizes, found.noise(), local.n_components - len(components)
    if extra := _gate_strays(found, local, policy):
        components = components.pool([components, extra[0]], [1, 0])
        sizes = np.append(sizes, extra[1])

    # The shares are of all the records, so that they do not tell how many were left out.
    surplus = _noisy(sizes, policy, rng) - policy.min_records + 0.5
    spare = n_records - len(sizes) * policy.min_records
    counts = policy.min_records + surplus / surplus.sum() * spare
    model = Model.of_counts(local.family, local.schema, counts, components)

    bits = np.sort(record_bits(model, records.sample[:: len(records.sample) // _SCORED + 1]))
    trim = min(max(policy.min_records, len(bits) // 100), len(bits) // 4)
    bits = np.clip(bits, bits[trim], bits[-1 - trim])
    log_privacy = round(float(rng.normal(bits.mean(), bits.std() / np.sqrt(len(bits)))), 2)
    withheld = Withheld(n_records - int(sizes.sum()), n_merged, smallest_group=int(sizes.min()))
    return Release(records.site, n_records, model, policy, log_privacy), withheld


def _gate_components(
    source: Source, sample: Block, local: Model, policy: Privacy, secret: bytes
) -> tuple[Components, _Tally] | None:
    grouping = group(local, sample, policy.support, _salt(secret), merge=True)
    if grouping is None:
        return None
    return _gate_groups(source, grouping, secret)


def _gate_groups(source: Source, grouping: Grouping, secret: bytes) -> tuple[Components, _Tally]:
    """Components estimated afresh from the groups, with noise."""
    family, model = grouping.model.family, grouping.model[grouping.kept]
    components = family.reset(model.components, *grouping.members)
    found = _tally_groups(source, grouping, replace(model, components=components), secret)
    counts, (rng,) = found.totals.counts, found.noise().spawn(1)
    statistics = family.protect(components, counts, found.totals.statistics, rng)
    return family.disclose(family.maximise(components, counts, statistics), statistics, rng), found


def _gate_strays(
    found: _Tally, local: Model, policy: Privacy
) -> tuple[Components, np.ndarray] | None:
    """Components for the records left out, where there are enough to hide each other.

    They hold what the local fit's sample missed: a heavy tail, or a rare cluster at a large site.
    """
    stricter = replace(policy, min_records=3 * policy.min_records)
    if found.n_strays < stricter.min_records:
        return None
    strays = concatenate(found.strays)
    n_held = len(strays)
    strays = strays[np.sort(np.unique(strays.fingerprints(), return_index=True)[1])]
    if len(strays) < stricter.min_records:
        return None
    base, secret = local[np.arange(1)], _digest(found.digest, b"strays")
    k = int(np.clip(len(strays) // local.family.records_per_component(base.components), 1, 4))
    model = search(base, strays, k, 1, np.random.default_rng(int.from_bytes(secret))).model
    gated = _gate_components(Source.of(strays), strays, model, stricter, secret)
    return gated and (gated[0], gated[1].sizes * found.n_strays // n_held)


def release_round(
    records: SiteRecords, model: Model, policy: Privacy, number: int
) -> tuple[RoundRelease, Withheld]:
    """Release the site's statistics under a global model, less those of its small components."""
    if not policy.gated:
        totals = over(records.source)(model)
        return RoundRelease(
            records.site, number, totals.counts, totals.statistics, policy
        ), Withheld()

    k, secret = model.n_components, _secret(records, model, policy, number)
    grouping = group(model, records.sample, policy.support, _salt(secret), merge=False)
    counts, sizes = np.zeros(k), np.zeros(0, int)
    if grouping is None:
        statistics = tally(model, records.sample[:1], np.zeros((k, 1))).statistics
    elif model.family.allows_missing and model.family.closed_form:
        # Missing cells would enter the statistics as the coordinator's model predicts them, and
        # a hostile one could magnify a single record that way.
        components, found = _gate_groups(records.source, grouping, secret)
        counts[grouping.kept] = _noisy(sizes := found.sizes, policy, found.noise())
        position = np.maximum(np.cumsum(grouping.kept) - 1, 0)
        statistics = implied_statistics(model, components[position], counts)
    else:
        kept = model[grouping.kept]
        found = _tally_groups(records.source, grouping, kept, secret)
        totals, sizes, rng = found.totals, found.sizes, found.noise()
        statistics = model.family.protect(kept.components, totals.counts, totals.statistics, rng)
        counts[grouping.kept] = _noisy(sizes, policy, rng)
        position = np.maximum(np.cumsum(grouping.kept) - 1, 0)
        statistics = statistics[position].scaled(counts / totals.counts[position])
    withheld = Withheld(
        records=records.n_records - int(sizes.sum()),
        components=k - len(sizes),
        smallest_group=int(min(sizes, default=0)),
    )
    return RoundRelease(records.site, number, counts, statistics, policy), withheld


def implied_statistics(model: Model, components: Components, counts: np.ndarray) -> Statistics:
    """The statistics, under `model`, of counts[j] records from components[j]; in closed form."""
    points, m = model.family.representatives(components, model.schema, np.random.default_rng(0))
    shares = one_hot(np.arange(len(counts)).repeat(m), len(counts)) * counts[:, None] / m
    return tally(model, points, shares).statistics


def too_few(policy: Privacy) -> TooFewRecords:
    return TooFewRecords(
        f"Too few records to release: a component must rest on {policy.min_records} that are "
        "distinct and not far from the rest."
    )


def _tally_groups(source: Source, grouping: Grouping, model: Model, secret: bytes) -> _Tally:
    k = model.n_components

    def one_block(block: Block) -> _Tally:
        prints = block.fingerprints()
        screened, groups = grouping(block, prints)
        counted = screened.record_weights() > 0
        stray = np.flatnonzero(~counted & (block.record_weights() > 0))
        statistics = model.family.group_statistics(model.components, screened, groups)
        return _Tally(
            Totals(np.bincount(groups, screened.record_weights(), k), 0.0, statistics),
            np.bincount(groups[counted], minlength=k),
            _digest(secret, prints.tobytes()),
            [block[stray]] if len(stray) else [],
            len(stray),
        )

    return reduce(_Tally.joined, source.map(one_block))


def _secret(records: SiteRecords, model: Model, policy: Privacy, number: int) -> bytes:
    """Repeats for the same records and request, and cannot be derived without the records.

    The model is part of it, since equal noise on two different answers would cancel. Its last
    bits, which may depend on the thread count, are not.
    """
    settings = repr((records.site, model.family, policy, number)).encode()
    arrays = [model.weights, *(array for _, array in model.components.items())]
    values = np.concatenate([array.ravel() for array in arrays])
    held = np.flatnonzero(values != 0)
    rounded = held.tobytes(), (values[held].view(np.uint64) >> np.uint64(36)).tobytes()
    return _digest(settings, records.sample.fingerprints().tobytes(), *rounded)


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _salt(secret: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(secret[:8]))


def _noisy(sizes: np.ndarray, policy: Privacy, rng: np.random.Generator) -> np.ndarray:
    return np.maximum(np.round(rng.normal(sizes, np.sqrt(sizes))), policy.min_records)


def record_bits(model: Model, sample: Block) -> np.ndarray:
    """The papers' privacy of each prepared record, 1 / p(record), as its logarithm."""
    return -model.log_likelihood(sample) / np.log(2)
