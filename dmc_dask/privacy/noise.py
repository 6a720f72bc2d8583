"""Noise and its accounting, from OpenDP. Nothing here can be seeded."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.privacy.bounded.base import SENSITIVITY

MAX_SUMS = 2_000_000  # exact noise for so many takes about a minute


class Allowance:
    """Answers a fixed series of queries that together are (epsilon, delta)-private.

    shares: how the privacy loss is divided among the queries, in their order.
    """

    def __init__(self, epsilon: float, delta: float, shares: tuple[float, ...]) -> None:
        self._scales = list(scales(epsilon, delta, shares))

    @property
    def last_noise(self) -> float:
        return self._scales[-1] / SENSITIVITY

    def answer(self, sums: np.ndarray) -> tuple[np.ndarray, float]:
        """Noisy sums and the noise's deviation, both in units of SENSITIVITY."""
        if sums.size > MAX_SUMS:
            raise DmcError(
                f"Differential privacy allows {MAX_SUMS:,} sums in a step. Use fewer columns or "
                "local components, or a diag covariance."
            )
        scale = self._scales.pop(0)
        noisy = _gaussian(scale)(sums.ravel().tolist())
        return np.reshape(noisy, sums.shape) / SENSITIVITY, scale / SENSITIVITY


@lru_cache(maxsize=32)
def scales(epsilon: float, delta: float, shares: tuple[float, ...]) -> tuple[float, ...]:
    """The least noise for each query under which OpenDP certifies the whole series."""
    relative = SENSITIVITY * np.sqrt(sum(shares) / np.array(shares))
    # The textbook conversion from zCDP is safe; OpenDP's tighter one allows less noise.
    log = math.log(1 / delta)
    safe = (math.sqrt(log + epsilon) + math.sqrt(log)) / (math.sqrt(2) * epsilon)
    unsafe = safe / 2
    for _ in range(12):
        middle = (safe + unsafe) / 2
        if _epsilon((middle * relative).tolist(), delta) <= epsilon:
            safe = middle
        else:
            unsafe = middle
    return tuple((safe * relative).tolist())


def _epsilon(scales: list[float], delta: float) -> float:
    queries = [_gaussian(scale) for scale in scales]
    from opendp.combinators import make_composition, make_fix_delta, make_zCDP_to_approxDP
    from opendp.mod import OpenDPException

    series = make_fix_delta(make_zCDP_to_approxDP(make_composition(queries)), delta)
    try:
        return float(series.map(float(SENSITIVITY))[0])
    except OpenDPException:  # it overflows at an epsilon of some hundreds
        return math.inf


def _gaussian(scale: float) -> Any:
    try:
        from opendp.domains import atom_domain, vector_domain
        from opendp.measurements import make_gaussian
        from opendp.metrics import l2_distance
        from opendp.mod import enable_features
    except ImportError:
        raise DmcError(
            "Differential privacy needs OpenDP. Install it with: pip install opendp"
        ) from None
    enable_features("contrib")
    return make_gaussian(vector_domain(atom_domain(T="i64")), l2_distance(T="f64"), scale)
