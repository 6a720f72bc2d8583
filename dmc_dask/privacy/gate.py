"""The gate: every number that leaves a site is made here.

1. Records are sorted into groups of at least `min_records`; far ones are left out (groups.py).
2. Columns, levels and terms that too few of a group hold are blanked (support.py).
3. Each group's statistics and count get about one standard error of noise.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from dmc_dask.errors import DmcError, TooFewRecords
from dmc_dask.families.blocks import Block
from dmc_dask.families.posterior import one_hot
from dmc_dask.mixture.em import Totals, m_step, over, tally
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.source import Source
from dmc_dask.privacy.groups import Grouping, group
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release, RoundRelease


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


def release_model(records: SiteRecords, local: Model, policy: Privacy) -> tuple[Release, Withheld]:
    """Re-estimate a local model from the site's groups, and release it."""
    family, n_records = local.family, records.n_records
    if not policy.gated:
        model = m_step(local, over(records.source)(local))
        bits = _bits(model, records.sample)
        return Release(records.site, n_records, model, policy, float(bits.mean())), Withheld()

    secret = _secret(records, local, policy, 0)
    grouping = group(local, records.sample, policy.support, _salt(secret), merge=True)
    if grouping is None:
        raise too_few(policy)
    sample, groups = grouping(records.sample, records.sample.fingerprints())
    model = replace(
        grouping.model, components=family.reset(grouping.model.components, sample, groups)
    )
    totals, sizes, rng = _tally_groups(records.source, grouping, model, secret)

    statistics = family.protect(model.components, totals.counts, totals.statistics, rng)
    components = family.maximise(model.components, totals.counts, statistics)
    components = family.disclose(components, statistics, rng)
    # The shares are of all the records, so that they do not tell how many were left out.
    surplus = _noisy(sizes, policy, rng) - policy.min_records + 0.5
    counts = policy.min_records + surplus / surplus.sum() * (
        n_records - len(sizes) * policy.min_records
    )
    model = Model.of_counts(family, model.schema, counts, components)

    bits = _bits(model, records.sample[sample.record_weights() > 0])
    bits = np.clip(bits, *np.quantile(bits, [0.01, 0.99], method="nearest"))
    log_privacy = round(float(rng.normal(bits.mean(), bits.std() / np.sqrt(len(bits)))), 2)
    withheld = Withheld(
        records=n_records - int(sizes.sum()),
        components=local.n_components - len(sizes),
        smallest_group=int(sizes.min()),
    )
    return Release(records.site, n_records, model, policy, log_privacy), withheld


def release_round(
    records: SiteRecords, model: Model, policy: Privacy, number: int
) -> tuple[RoundRelease, Withheld]:
    """Release the site's statistics under a global model, less those of its small components."""
    if number > policy.max_rounds:
        raise DmcError(f"Its owner's policy allows {policy.max_rounds} further rounds at most.")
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
    else:
        kept = model[grouping.kept]
        totals, sizes, rng = _tally_groups(records.source, grouping, kept, secret)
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


def too_few(policy: Privacy) -> TooFewRecords:
    return TooFewRecords(
        f"Too few records to release: a component must rest on {policy.min_records} that are "
        "distinct and not far from the rest."
    )


def _tally_groups(
    source: Source, grouping: Grouping, model: Model, secret: bytes
) -> tuple[Totals, np.ndarray, np.random.Generator]:
    """Exact totals and sizes of the groups, and a stream of noise that depends on every record."""
    k = model.n_components

    def one_block(block: Block) -> tuple[Totals, np.ndarray, bytes]:
        prints = block.fingerprints()
        block, groups = grouping(block, prints)
        sizes = np.bincount(groups[block.record_weights() > 0], minlength=k)
        return tally(model, block, one_hot(groups, k)), sizes, _digest(secret, prints.tobytes())

    add: Callable = lambda a, b: (a[0] + b[0], a[1] + b[1], _digest(a[2], b[2]))  # noqa: E731
    totals, sizes, digest = reduce(add, source.map(one_block))
    return totals, sizes, np.random.default_rng(int.from_bytes(digest))


def _secret(records: SiteRecords, model: Model, policy: Privacy, number: int) -> bytes:
    """Repeats for the same records and request, and cannot be derived without the records.

    The model is part of it, since equal noise on two different answers would cancel. Its last
    bits, which may depend on the thread count, are not.
    """
    settings = repr((records.site, model.family, policy, number)).encode()
    arrays = [model.weights, *(array for _, array in model.components.items())]
    rounded = [(np.ascontiguousarray(a).view(np.uint64) >> np.uint64(36)).tobytes() for a in arrays]
    return _digest(settings, records.sample.fingerprints().tobytes(), *rounded)


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _salt(secret: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(secret[:8]))


def _noisy(sizes: np.ndarray, policy: Privacy, rng: np.random.Generator) -> np.ndarray:
    return np.maximum(np.round(rng.normal(sizes, np.sqrt(sizes))), policy.min_records)


def _bits(model: Model, sample: Block) -> np.ndarray:
    return -model.log_likelihood(sample) / np.log(2)
