"""Labelings with a known truth, and ANMI by scikit-learn."""

import numpy as np
from sklearn.metrics import normalized_mutual_info_score

EVEN = [0.1] * 10
UNEVEN = [0.5, 0.15, 0.15, 0.08] + [0.02] * 6


def noisy(n, shares=EVEN, width=20, noise=0.3, seed=0):
    """Renamed copies of the truth, in which a share of the labels is drawn at random."""
    rng, k = np.random.default_rng(seed), len(shares)
    truth = rng.choice(k, n, p=shares)
    copies = np.where(rng.random((width, n)) < noise, rng.integers(k, size=(width, n)), truth)
    return np.column_stack([rng.permutation(k)[copy] for copy in copies]), truth


def ragged(n, seed=0):
    """Weak labelings with different k and missing labels, on which answers are fragile."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(n, 2))
    columns = [
        np.linalg.norm(points[:, None] - rng.normal(size=(k, 2)), axis=2).argmin(axis=1)
        for k in (3, 7, 4, 5, 2, 6)
    ]
    labelings = np.column_stack(columns)
    labelings[:, 1:][rng.random((n, 5)) < np.linspace(0, 0.5, 5)] = -1
    return labelings


def reference_nmi(a, b):
    both = (a >= 0) & (b >= 0)
    return normalized_mutual_info_score(a[both], b[both], average_method="geometric")


def reference_anmi(labelings, labels, weights=1):
    scores = [reference_nmi(column, labels) for column in labelings.T]
    return np.average(scores, weights=(labelings >= 0).sum(axis=0) * weights)
