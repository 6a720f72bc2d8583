"""The normaliser and the concentration, in any dimension.

Both rest on g(v) = I_v(kappa) / kappa^v at the order v = d/2 - 1, where I_v itself would overflow
or underflow. Debye's expansion (DLMF 10.41) gives g at a high order, for every kappa. The usual
recurrence, which is stable in this direction, then steps down to a low one.
"""

import numpy as np
from numpy.polynomial import Polynomial

from dmc_dask.kernels.jit import kernel

_HIGH_ORDER = 30  # from here the expansion is exact to rounding
_N_TERMS = 10


def _debye_polynomials() -> np.ndarray:
    """[i, p] is the coefficient of t^p in U_i(t)."""
    t, u = Polynomial([0, 1]), Polynomial([1])
    table = np.zeros((_N_TERMS, 3 * _N_TERMS))
    for row in table:
        row[: len(u.coef)] = u.coef
        u = t**2 * (1 - t**2) * u.deriv() / 2 + ((1 - 5 * t**2) * u).integ() / 8
    return table


_DEBYE = _debye_polynomials()


def log_normaliser(d: int, concentrations: np.ndarray) -> np.ndarray:
    """log C, where the density on the unit sphere in d dimensions is C exp(kappa mu.x)."""
    return -d / 2 * np.log(2 * np.pi) - _evaluate(d, np.array(concentrations, float))[0]


def mean_length(d: int, concentrations: np.ndarray) -> np.ndarray:
    """The length of the mean record, A(kappa) = I_{d/2}(kappa) / I_{d/2-1}(kappa)."""
    return _evaluate(d, np.array(concentrations, float))[1]


def concentration(d: int, lengths: np.ndarray) -> np.ndarray:
    """The inverse of `mean_length`, for lengths from 0 to just under 1."""
    return _invert(d, np.array(lengths, float))


@kernel
def _evaluate(d: int, concentrations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """log g(v), and kappa g(v + 1) / g(v), which is its derivative in kappa."""
    steps = max(_HIGH_ORDER - (d - 2) // 2, 0)
    order = d / 2 - 1 + steps
    coefficients = np.zeros(_DEBYE.shape[1])
    for i in range(_N_TERMS - 1, -1, -1):
        for p in range(len(coefficients)):
            coefficients[p] = coefficients[p] / order + _DEBYE[i, p]
    logs, lengths = np.zeros(len(concentrations)), np.zeros(len(concentrations))
    for j in range(len(concentrations)):
        kappa = concentrations[j]
        s = np.sqrt(order * order + kappa * kappa)
        series = slope = 0.0
        for p in range(len(coefficients) - 1, -1, -1):
            slope = slope * (order / s) + series
            series = series * (order / s) + coefficients[p]
        log_g = s - order * np.log(order + s) + np.log(series / np.sqrt(2 * np.pi * s))
        ratio = 1 / (order + s) - (0.5 + order * slope / (series * s)) / (s * s)
        for step in range(steps):
            ratio = 1 / (2 * (order - step) + kappa * kappa * ratio)
            log_g -= np.log(ratio)
        logs[j], lengths[j] = log_g, kappa * ratio
    return logs, lengths


@kernel
def _invert(d: int, lengths: np.ndarray) -> np.ndarray:
    # The approximation of Banerjee et al. (2005), corrected again and again by its own error.
    # Newton's method would need a derivative that cancels for tight clusters.
    found = np.zeros(len(lengths))
    for j in range(len(found)):
        found[j] = _approximate(d, lengths[j])
    for _ in range(16):
        reached, moved = _evaluate(d, found)[1], 0.0
        for j in range(len(found)):
            if reached[j] > 0:
                found[j] *= _approximate(d, lengths[j]) / _approximate(d, reached[j])
                moved = max(moved, abs(reached[j] / lengths[j] - 1))
        if moved < 1e-14:
            break
    return found


@kernel
def _approximate(d: int, length: float) -> float:
    return length * (d - length * length) / ((1 - length) * (1 + length))
