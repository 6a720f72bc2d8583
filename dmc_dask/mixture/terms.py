"""Sums of terms, freed of most of their noise by empirical Bayes.

Most sums of a term in a component are zero or close to it, and noise outweighs them. To keep only
those that stand out would cost a small component most of its terms, and its documents would leave
for a large one. So each sum is replaced by its posterior mean, under a prior that is fitted to the
component's terms of a like frequency in the other components (Kiefer and Wolfowitz 1956).
"""

from __future__ import annotations

import numpy as np

# All of these are in deviations of the noise.
_STEP = 0.25
_GRID = np.arange(-32, 33) * _STEP
_CLEAR = 6.0  # A sum beyond this stands as it is.
_FAINT = 0.1  # A mean below this becomes zero, which keeps the directions sparse.
_FREQUENCIES = np.array([0, 1, 2, 3, 5, 8, 16, 32])  # edges of the classes of terms
_ITERATIONS = 60


def denoised(sums: np.ndarray, error: float) -> np.ndarray:
    """sums: (components, terms), each with independent normal noise of deviation `error`."""
    k, n_classes, scaled = len(sums), len(_FREQUENCIES) + 1, sums / error
    elsewhere = (scaled.sum(axis=0) - scaled) / np.sqrt(max(k - 1, 1))
    classes = np.arange(k)[:, None] * n_classes + np.digitize(elsewhere, _FREQUENCIES)
    places = np.rint((np.clip(scaled, _GRID[0], _GRID[-1]) - _GRID[0]) / _STEP).astype(np.intp)
    cells = classes * len(_GRID) + places
    seen = np.bincount(cells.ravel(), minlength=k * n_classes * len(_GRID)).reshape(-1, len(_GRID))
    chances = np.exp(-((_GRID[:, None] - _GRID) ** 2) / 2)
    # Terms are seldom negative, so those values start with a weight that the sums must earn.
    least = np.where(_GRID < 0, 1e-4, 1) / (1 + _GRID**2)
    priors = np.tile(least, (len(seen), 1))
    for _ in range(_ITERATIONS):
        priors = priors * ((seen / (priors @ chances)) @ chances) + 1e-6 * least
    means = (priors * _GRID) @ chances / (priors @ chances)
    means[np.abs(means) < _FAINT] = 0
    return np.where(np.abs(scaled) > _CLEAR, sums, means.ravel()[cells] * error)
