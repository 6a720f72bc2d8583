"""The gate: every number in a site's release is made here, in the same way for every family.

1. Group: records are sorted into groups of at least `min_records` people (groups.py).
2. Clip: far records count for less, and outliers not at all (outliers.py). Columns and levels
   that too few of a group hold are blanked (support.py).
3. Add noise: each person gets a lasting random weight, and each component is refitted to virtual
   records of its group (synthesis.py), as few as `max_auc` demands (precision.py).

Beside these, a release holds the site's name, size, columns, common levels and settings. With an
epsilon, differential.py takes this file's place.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dmc_dask.families import Components
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.starts import search
from dmc_dask.privacy.blur import lasting_weights, leading_bits, seeded
from dmc_dask.privacy.groups import Groups, group
from dmc_dask.privacy.outliers import one_row_each
from dmc_dask.privacy.people import People
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.precision import LASTING, Ladder
from dmc_dask.privacy.release import Release
from dmc_dask.privacy.support import censored
from dmc_dask.privacy.synthesis import noisy_fit, without
from dmc_dask.records.blocks import Block
from dmc_dask.records.schema import Schema

STRICTER = 3  # times min_records, for groups of outliers
_SCORED = 4000  # the most records behind the stated log-privacy
_VAGUE = 0.1  # a log-privacy with a larger relative error, beyond a bit, is not stated


@dataclass(frozen=True)
class Withheld:
    """What the gate kept back. It is for the site's owner, and stays at the site.

    people: the true number behind each component of the release.
    """

    records: int = 0
    components: int = 0
    levels: int = 0
    people: tuple[int, ...] = ()


class Gate(NamedTuple):
    """raw: some of the records as they were read, weighted by `people`.

    sample: the same, prepared for the ladder's base. schema: the names that may leave.
    far: the outlying records beyond the sample, prepared likewise.
    """

    site: str
    people: People
    raw: Block
    schema: Schema
    sample: Block
    far: Block
    ladder: Ladder
    policy: Privacy

    def release(self, local: Model) -> tuple[Release, Withheld]:
        """Sort the records by a local model, and release a component for each group."""
        least, sample, rng = self.policy.min_records, self.sample, self._generator(local)
        groups = group(local, sample, self.ladder, least, self._secrets[0], rng)
        if groups is None:
            raise self.policy.too_few_records()
        components, sizes = self._components(groups, rng), groups.sizes
        weights, outliers = sample.record_weights(), groups.factors == 0
        left_out = np.bincount(groups.labels, weights * outliers, len(sizes))

        # Outliers that are enough to hide each other pass the gate again, so that a rare cluster
        # or a heavy tail is not taken for impossible.
        rate, counts = weights.sum() / self.people.count, sizes + left_out
        for own, scale in (sample[outliers], 1), (self.far, rate):
            if (n_people := own.record_weights().sum()) < STRICTER * least:
                continue
            k = int(np.clip(n_people // (2 * STRICTER * least), 1, 4))
            model = search(self.ladder.base, own, k, 1, rng).model
            if more := group(model, own, self.ladder, STRICTER * least, self._secrets[0], rng):
                added = self._replace(sample=own)._components(more, rng)
                components = components.pool([components, added], [1, 0])
                if own is not self.far:
                    counts[: len(left_out)] -= left_out * more.sizes.sum() / n_people
                counts, sizes = np.r_[counts, more.sizes * scale], np.r_[sizes, more.sizes]

        # The rest count for their group's share, which then does not tell how many they are.
        counts = np.maximum(rng.normal(counts, counts / np.sqrt(sizes)) / rate - least, 0) + 0.5
        n_records = self.people.n_records
        counts = least + counts / counts.sum() * (n_records - len(counts) * least)
        model = replace(self.ladder.base, weights=counts / counts.sum(), components=components)
        model = model.conform(self.schema)
        if len(model.absent_columns()) == len(self.schema.columns):
            raise self.policy.too_few_records()
        log_privacy = _stated_log_privacy(model, self.raw, least, rng)
        withheld = Withheld(
            records=max(round(left_out.sum() / rate - (sizes[len(left_out) :]).sum()), 0),
            components=local.n_components - len(groups.sizes),
            people=tuple(round(size) for size in sizes),
        )
        return Release(self.site, n_records, model, self.policy, log_privacy), withheld

    def _components(self, groups: Groups, rng: np.random.Generator) -> Components:
        counted = groups.factors > 0
        members, labels = self.sample.reweighted(groups.factors)[counted], groups.labels[counted]
        members, absent = censored(members, labels, self.policy.min_records)
        # No number of requests averages these weights away, and one more record draws them anew.
        assert members.ids is not None
        members = members.reweighted(
            lasting_weights(members.ids.astype(np.uint64), LASTING, self._secrets)
        )
        # Two requests that sort one record differently must not share their noise.
        own = seeded(rng.bytes(32), np.where(counted, groups.labels, -1).tobytes())
        return without(
            noisy_fit(self.ladder, members, labels, groups.judged, own).components, absent
        )

    @property
    def _secrets(self) -> list[bytes]:
        """The second follows from the size alone, and so holds for other choices of columns too."""
        return [str(key).encode() for key in (self.people.checksum, len(self.people.weights))]

    def _generator(self, model: Model) -> np.random.Generator:
        """Repeats for the same records and request, and cannot be derived without the records.

        The model is part of it, since equal noise on two different answers would cancel. Its last
        bits, which may depend on the thread count, are not.
        """
        settings = repr(
            (self.site, self.people.checksum, model.family, model.schema.levels, self.policy)
        )
        values = np.concatenate(
            [model.weights, *(a for _, a in model.components.items())], axis=None
        )
        held = np.flatnonzero(values != 0)
        rounded = leading_bits(values[held])
        return seeded(settings, *(a.tobytes() for a in (self.sample.fingerprints(), held, rounded)))


def _stated_log_privacy(
    model: Model, raw: Block, least: int, rng: np.random.Generator
) -> float | None:
    """With one standard error of noise. None where a few people would decide it."""
    scored = model.prepare(one_row_each(raw[:: len(raw) // _SCORED + 1]))
    usual = winsorised_mean(record_bits(model, scored)[scored.record_weights() > 0], least)
    return round(float(rng.normal(*usual)), 2) if usual else None


def winsorised_mean(values: np.ndarray, least: int) -> tuple[float, float] | None:
    """A mean in which no few far values show, and its standard error; None if that is large."""
    values = np.sort(values)
    trim = min(max(least, len(values) // 100), len(values) // 4)
    values = np.clip(values, values[trim], values[-1 - trim])
    mean, error = float(values.mean()), float(values.std() / np.sqrt(len(values)))
    return (mean, error) if error < max(1, _VAGUE * abs(mean)) else None


def record_bits(model: Model, sample: Block) -> np.ndarray:
    """The papers' privacy of each prepared record, 1 / p(record), as its logarithm."""
    return -model.log_likelihood(sample) / np.log(2)
