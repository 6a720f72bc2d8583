from itertools import pairwise

import numpy as np
import pytest
from scipy.special import logsumexp

from dmc_dask.privacy.clipping import clip_responsibilities


@pytest.mark.parametrize("n", [1, 7, 128, 333])
@pytest.mark.parametrize("by_record", [False, True])
def test_clipped_responsibilities_agree_with_the_formulas(n, by_record):
    rng, bounds = np.random.default_rng(n), np.array([0, 3, 4, 9])
    scores, weights = -rng.gamma(2, 8, (9, n)), rng.random(n)
    scores[0, 0], scores[4:, -1] = -np.inf, -1e6 * np.arange(1, 6)
    levels, reach = rng.normal(-3, 1, (9, n if by_record else 1)), rng.uniform(5, 20, 9)
    reach[1], log_weights = np.inf, np.log(rng.uniform(0.1, 0.5, 9))

    joint = scores + log_weights[:, None]
    wholes = np.vstack([[logsumexp(joint[a:b], axis=0)] * (b - a) for a, b in pairwise(bounds)])
    shares, radius = np.exp(joint - wholes) * weights, reach[:, None]
    with np.errstate(all="ignore"):
        ratios = (levels - scores) / radius
        spared = levels - scores - radius * (1 + np.log(ratios).clip(max=3))
        nats = np.where(shares > 0, shares * (wholes + np.where(ratios > 1, spared, 0)), 0)
    clipped = shares / np.fmax(ratios, 1)

    sums = clip_responsibilities(scores, levels, reach, log_weights, bounds, weights)
    assert (ratios > 1).any()
    np.testing.assert_allclose(scores, clipped, atol=1e-12)
    np.testing.assert_allclose(sums, np.sum([shares, clipped, nats], axis=2), atol=1e-8)
