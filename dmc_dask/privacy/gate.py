"""The gate: every number that leaves a site is made here.

1. Records are sorted into groups of at least `min_records`, and far ones left out (groups.py).
2. Columns, levels and terms that too few of a group hold are blanked (support.py).
3. Each group's exact sums (sums.py) and its count get about one standard error of noise.
4. Where enough records were left out, a few coarse components cover them.

Beside these, a release holds the site's name, record count, columns, common levels and settings.
With an epsilon, differential.py takes this file's place.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dmc_dask.families.arrays import Components, Statistics
from dmc_dask.families.posterior import one_hot
from dmc_dask.mixture.em import m_step, over, tally
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.starts import search, start
from dmc_dask.privacy.groups import Grouping, group
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.protections import protection_of
from dmc_dask.privacy.records import SiteRecords
from dmc_dask.privacy.release import Release
from dmc_dask.privacy.sums import Sums, secret_of, sum_groups
from dmc_dask.records.blocks import Block, concatenate
from dmc_dask.records.source import Source

_SCORED = 4000  # the most records behind the stated log-privacy
_REMOTE = 10.0  # in the site's standard deviations, from its mean
_CLIP = 5.0  # no record counts as farther than this many times the min_records-th farthest
_REACH_NOISE = 0.5  # on the log of their distance, which one clipped record moves by about as much


@dataclass(frozen=True)
class Withheld:
    """What the gate kept back. It is for the site's owner, and stays at the site."""

    records: int = 0
    components: int = 0
    levels: int = 0
    smallest_group: int = 0


class _Groups(NamedTuple):
    """Noisy components, and the exact number of records behind each."""

    components: Components
    sizes: np.ndarray

    def joined(self, other: _Groups) -> _Groups:
        components = self.components.pool([self.components, other.components], [1, 0])
        return _Groups(components, np.append(self.sizes, other.sizes))


def release_model(records: SiteRecords, local: Model, policy: Privacy) -> tuple[Release, Withheld]:
    """Re-estimate a local model from the site's groups, and release it."""
    n_records = records.n_records
    if not policy.gated:
        model = m_step(local, over(records.source)(local))
        bits = record_bits(model, records.sample)
        return Release(records.site, n_records, model, policy, float(bits.mean())), Withheld()

    secret = secret_of(records, local, policy, 0)
    grouping = group(local, records, policy.support, secret, merge=True)
    if grouping is None and local.n_components > 1:  # the last one left may not suit the others
        whole = start(local[np.arange(1)], records.sample, 1, np.random.default_rng(0))
        grouping = group(whole, records, policy.support, secret, merge=True)
    if grouping is None:
        raise policy.too_few_records()
    groups, sums = _estimate(records, grouping, secret)
    rng, n_merged = sums.noise(), local.n_components - len(groups.sizes)
    groups = _cover_outliers(records, local, groups, sums, policy, rng)

    # The shares are of all the records, so that they do not tell how many were left out. Those
    # that no component covers count for the group that they were drawn for.
    sizes, k = groups.sizes.astype(float), len(sums.sizes)
    sizes[:k] += (sums.drawn - sums.sizes) * (1 - sizes[k:].sum() / max(sums.n_outliers, 1))
    surplus = _noisy(sizes, policy, rng) - policy.min_records + 0.5
    spare = n_records - len(surplus) * policy.min_records
    counts = policy.min_records + surplus / surplus.sum() * spare
    model = Model.of_counts(local.family, local.schema, counts, groups.components)
    log_privacy = _stated_log_privacy(model, records.sample, policy, rng)
    withheld = Withheld(n_records - int(groups.sizes.sum()), n_merged, 0, int(groups.sizes.min()))
    return Release(records.site, n_records, model, policy, log_privacy), withheld


def _add_noise(
    records: SiteRecords, grouping: Grouping, model: Model, secret: bytes
) -> tuple[Statistics, Sums, np.random.Generator]:
    """Each group's statistics under its component of `model`, with noise."""
    sums = sum_groups(records, grouping, model, secret)
    (rng,) = sums.noise().spawn(1)
    return (
        protection_of(model.family).protect(
            model.components, sums.counts, sums.statistics, model.schema, rng
        ),
        sums,
        rng,
    )


def _estimate(records: SiteRecords, grouping: Grouping, secret: bytes) -> tuple[_Groups, Sums]:
    """Components that owe nothing to any record but their group's."""
    model = grouping.model[grouping.kept]
    family, fresh = (
        model.family,
        protection_of(model.family).reset(model.components, *grouping.members),
    )
    statistics, sums, rng = _add_noise(records, grouping, replace(model, components=fresh), secret)
    components = protection_of(family).disclose(
        family.maximise(fresh, sums.counts, statistics), statistics, rng
    )
    return _Groups(components, sums.sizes), sums


def _cover_outliers(
    records: SiteRecords,
    local: Model,
    groups: _Groups,
    sums: Sums,
    policy: Privacy,
    rng: np.random.Generator,
) -> _Groups:
    """Add components for the records left out, where there are enough to hide each other.

    Without them, a model takes a rare cluster or a heavy tail for all but impossible.
    """
    if sums.n_outliers < policy.min_records:
        return groups
    family, outliers = local.family, concatenate(sums.outliers)
    scale = sums.n_outliers / len(outliers)
    outliers = outliers[np.sort(np.unique(outliers.fingerprints(), return_index=True)[1])]

    # Those that form groups pass the gate again, with three times its support.
    stricter = replace(policy, min_records=3 * policy.min_records).support
    if len(outliers) >= stricter.records:
        base, secret = local[np.arange(1)], rng.bytes(32)
        k = int(
            np.clip(
                len(outliers) // protection_of(family).records_per_component(base.components), 1, 4
            )
        )
        model = search(base, outliers, k, 1, rng).model
        own = replace(records, source=Source.of(outliers), sample=outliers, n_records=len(outliers))
        if grouping := group(model, own, stricter, secret, merge=True):
            more, sums = _estimate(own, grouping, secret)
            groups = groups.joined(more._replace(sizes=more.sizes * scale))
            outliers = concatenate([outliers[:0], *sums.outliers])

    # For the remote ones, one broad component tells roughly how many they are and how far out,
    # and the columns in which several of them are remote; not their directions.
    weights = _noisy(groups.sizes, policy, rng)
    weights /= weights.sum()
    deviations = protection_of(family).deviations(groups.components, weights, outliers)
    columns = (deviations > _REMOTE).sum(axis=0) >= policy.support.site
    distances = np.sort(deviations[:, columns].max(axis=1, initial=0))
    distances = distances[distances > _REMOTE]
    if len(distances) < policy.min_records:
        return groups
    clipped = np.minimum(distances, _CLIP * distances[-policy.min_records])
    reach = np.sqrt(np.mean(clipped**2)) * rng.lognormal(0, _REACH_NOISE)
    broad = protection_of(family).broadened(groups.components, weights, np.where(columns, reach, 1))
    return groups.joined(_Groups(broad, np.array([len(distances) * scale])))


def _stated_log_privacy(
    model: Model, sample: Block, policy: Privacy, rng: np.random.Generator
) -> float:
    """A mean in which no far record shows, with one standard error of noise."""
    bits = np.sort(record_bits(model, sample[:: len(sample) // _SCORED + 1]))
    trim = min(max(policy.min_records, len(bits) // 100), len(bits) // 4)
    bits = np.clip(bits, bits[trim], bits[-1 - trim])
    return round(float(rng.normal(bits.mean(), bits.std() / np.sqrt(len(bits)))), 2)


def _noisy(sizes: np.ndarray, policy: Privacy, rng: np.random.Generator) -> np.ndarray:
    return np.maximum(np.round(rng.normal(sizes, np.sqrt(sizes))), policy.min_records)


def implied_statistics(model: Model, components: Components, counts: np.ndarray) -> Statistics:
    """The statistics, under `model`, of counts[j] records from components[j]; in closed form."""
    points, m = model.family.representatives(components, model.schema, np.random.default_rng(0))
    shares = one_hot(np.arange(len(counts)).repeat(m), len(counts)) * counts[:, None] / m
    return tally(model, points, shares).statistics


def record_bits(model: Model, sample: Block) -> np.ndarray:
    """The papers' privacy of each prepared record, 1 / p(record), as its logarithm."""
    return -model.log_likelihood(sample) / np.log(2)
