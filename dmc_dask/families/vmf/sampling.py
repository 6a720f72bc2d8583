"""Exact draws, by Wood's (1994) rejection method, at a cost linear in the dimension."""

import numpy as np

from dmc_dask.kernels.draws import normals
from dmc_dask.kernels.jit import kernel, plain


def draw(
    directions: np.ndarray, concentrations: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A unit row from component labels[i] for each i."""
    d = directions.shape[1]
    drops = _drops(d, concentrations[labels], rng)
    values = normals(len(labels), d, rng)
    _tilt(values, plain(directions), labels.astype(np.int64), drops)
    return values


def _drops(d: int, concentrations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws of 1 - cosine, which keeps its digits in a tight cluster where the cosine does not."""
    drops, waiting, m = np.empty(len(concentrations)), np.arange(len(concentrations)), d - 1
    while len(waiting):
        kappa = concentrations[waiting]
        b = m / (2 * kappa + np.hypot(2 * kappa, m))
        z = rng.beta(m / 2, m / 2, len(waiting))
        drop, mode = 2 * b * z / (1 - z + b * z), 2 * b / (1 + b)
        envelope = m * np.log((drop + mode - drop * mode) / (mode * (2 - mode)))
        drops[waiting] = drop
        waiting = waiting[kappa * (mode - drop) + envelope < -rng.exponential(size=len(waiting))]
    return drops


@kernel
def _tilt(
    values: np.ndarray, directions: np.ndarray, labels: np.ndarray, drops: np.ndarray
) -> None:
    """Turn normal rows into unit rows at the given angles to their directions."""
    for i in range(len(values)):
        row, direction, along, across = values[i], directions[labels[i]], 0.0, 0.0
        for t in range(len(row)):
            along += row[t] * direction[t]
        for t in range(len(row)):
            row[t] -= along * direction[t]
            across += row[t] * row[t]
        scale, cosine = np.sqrt(drops[i] * (2 - drops[i]) / across), 1 - drops[i]
        for t in range(len(row)):
            row[t] = scale * row[t] + cosine * direction[t]
