"""Sorting a site's records into groups that are large enough to speak for.

Each record joins one component, drawn from its posterior. That keeps the fits unbiased and, unlike
responsibilities, lets the gate say how many people stand behind each number.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from dmc_dask.families.posterior import posterior
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.blur import lasting_weights
from dmc_dask.privacy.outliers import clipping_factors
from dmc_dask.privacy.precision import Ladder
from dmc_dask.privacy.support import level_shares, nearly_uniform
from dmc_dask.records.blocks import Block

_SIZE_NOISE = 0.1  # variance for each person, which is about three people in a group of 100
_NEVER_FEWER = 11  # the noise takes no group below the default threshold


class Groups(NamedTuple):
    """kept: which of the model's components became groups.

    labels, factors: each record's group, and how much it counts there; 0 for an outlier.
    sizes: the people in each group, without its outliers. judged: the same, with lasting noise.
    """

    kept: np.ndarray
    labels: np.ndarray
    factors: np.ndarray
    sizes: np.ndarray
    judged: np.ndarray


def group(
    model: Model,
    sample: Block,
    ladder: Ladder,
    min_records: int,
    secret: bytes,
    rng: np.random.Generator,
) -> Groups | None:
    """The records of a component that may not be released join others. None if none is left.

    secret: lasts as long as the site's records do.
    """
    scores, uniforms = model.family.log_density(model.components, sample), rng.random(len(sample))
    kept, weights = np.arange(model.n_components), sample.record_weights()
    assert sample.ids is not None
    votes = lasting_weights(sample.ids.astype(np.uint64), _SIZE_NOISE, [secret + b"size"])

    def judge(labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """With exact sizes, raising a threshold until a group goes would tell the group's size."""
        sizes, judged = (np.bincount(labels, w, len(kept)) for w in (weights, weights * votes))
        least = np.minimum(sizes, np.maximum(judged, _NEVER_FEWER))
        return sizes, judged, (least < min_records - 1e-6) | ~ladder.draws(judged).any(axis=0)

    while len(kept):
        chances = scores[kept]
        posterior(chances, model.log_weights[kept])
        labels = (chances[:-1].cumsum(axis=0) <= uniforms).sum(axis=0)
        sizes, judged, unfit = judge(labels, weights)
        if not unfit.any():
            fit = partial(
                ladder.fit, groups=labels, rungs=(ladder.draws(judged) > 0).argmax(axis=0)
            )
            factors = clipping_factors(fit, sample, labels, min_records)
            sizes, judged, unfit = judge(labels, weights * (factors > 0))
        if not unfit.any():
            shares = level_shares(sample[factors > 0], labels[factors > 0])[1]
            unfit = nearly_uniform(shares, sizes, min_records).sum(axis=1) > 0
        if not unfit.any():
            return Groups(kept, labels, factors, sizes, judged)
        # Only the smaller half go at once, since their records may lift the others.
        order = np.flatnonzero(unfit)[np.argsort(sizes[unfit], kind="stable")]
        kept = np.delete(kept, order[: -(-len(order) // 2)])
    return None
