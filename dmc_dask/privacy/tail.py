"""The gate's last step: one broad component for far records that no group could speak for.

Without it, a model of heavy-tailed data takes each such record for all but impossible. Beyond what
the release already says, it tells two numbers: roughly how many they are, and roughly how far out.
It tells nothing of their columns or directions, and needs `min_records` distinct ones.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np

from dmc_dask.mixture.model import Model
from dmc_dask.privacy.gate import SiteRecords
from dmc_dask.privacy.release import Release

_FAR = 10.0  # in the site's standard deviations, from every released component
_CLIP = 5.0  # no record counts as farther than this many times the min_records-th farthest
_NOISE = 0.5  # on the log of their distance, which one clipped record moves by about as much


def with_tail(release: Release, records: SiteRecords) -> Release:
    model, least, sample = release.model, release.privacy.min_records, records.sample
    if not release.privacy.gated:
        return release
    far, distances = model.family.remote(model.components, model.weights, sample, _FAR)
    distinct = np.unique(sample[far].fingerprints(), return_index=True)[1]
    if len(distinct) < least:
        return release
    # The noisy weights make this differ between any two requests, so that no noise cancels.
    secret = hashlib.sha256(sample.fingerprints().tobytes() + model.weights.tobytes()).digest()
    rng, ordered = np.random.default_rng(int.from_bytes(secret)), np.sort(distances[distinct])
    clipped = np.minimum(ordered, _CLIP * ordered[-least])
    reach = np.sqrt(np.mean(clipped**2)) * rng.lognormal(0, _NOISE)
    count = rng.normal(len(distinct), np.sqrt(len(distinct))) * release.n_records / len(sample)
    count = max(count, least)
    surplus = model.weights * release.n_records - least
    if count > surplus.sum():
        return release
    counts = np.append(least + surplus * (1 - count / surplus.sum()), count)
    broad = model.family.broadened(model.components, model.weights, reach)
    components = model.components.pool([model.components, broad], [1, 0])
    return replace(release, model=Model.of_counts(model.family, model.schema, counts, components))
