"""Noise and its accounting, from OpenDP. Nothing here can be seeded.

Privacy loss is counted as rho, of zero-concentrated privacy, which adds up over queries.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.privacy.bounded.base import SENSITIVITY
from dmc_dask.privacy.roster import FEWEST_SITES

MAX_SUMS = 2_000_000  # exact noise for so many takes about half a minute
# Discrete Gaussians of this scale add up to one, but for a loss below 1e-1000 in each sum
# (Kairouz, Liu and Steinke 2021). The margin covers that, and the rounding of floats.
_LEAST_SCALE, _MARGIN = 16.0, 1 + 1e-9


def honest_sites(n_sites: int, n_listed: int = 0) -> int:
    """How many of a sum's sites add the whole noise between them.

    n_listed: the sites of their study, of which a coordinator may have picked the dishonest half.
    """
    return 1 if n_sites < FEWEST_SITES else max(n_sites - max(n_sites, n_listed) // 2, 1)


def scale(rho: float, honest: int) -> float:
    """Of one site's share of the noise, for a query that may lose `rho`."""
    return max(_MARGIN * SENSITIVITY / math.sqrt(2 * rho * honest), _LEAST_SCALE)


def deviation(rho: float, honest: int = 1, n_sites: int = 1) -> float:
    """Of the noise of all the sites together, in units of SENSITIVITY."""
    return scale(rho, honest) * math.sqrt(n_sites) / SENSITIVITY


def with_noise(sums: np.ndarray, rho: float, honest: int) -> np.ndarray:
    return np.array(_gaussian(scale(rho, honest))(sums.ravel()), np.int64)


@lru_cache(maxsize=32)
def allowance(epsilon: float, delta: float) -> float:
    """The largest rho that OpenDP certifies as (epsilon, delta)-private."""
    # The textbook conversion is safe; OpenDP's tighter one allows more.
    log = math.log(1 / delta)
    safe = (epsilon / (math.sqrt(log + epsilon) + math.sqrt(log))) ** 2
    unsafe = 4 * safe
    for _ in range(14):
        middle = (safe + unsafe) / 2
        if _epsilon(middle, delta) <= epsilon:
            safe = middle
        else:
            unsafe = middle
    return safe


def _epsilon(rho: float, delta: float) -> float:
    query = _gaussian(1 / math.sqrt(2 * rho))
    from opendp.combinators import make_fix_delta, make_zCDP_to_approxDP
    from opendp.mod import OpenDPException

    try:
        return float(make_fix_delta(make_zCDP_to_approxDP(query), delta).map(1.0)[0])
    except OpenDPException:  # it overflows at an epsilon of some hundreds
        return math.inf


@lru_cache(maxsize=2)  # Every site of a process is asked for the same scale.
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
