"""Random generators that follow from a seed and a purpose."""

import hashlib
from typing import Any

import numpy as np


def generator(seed: int, *path: str | int) -> np.random.Generator:
    """An independent generator for each path, whatever the order in which they are asked for."""
    digest = hashlib.sha256(repr((int(seed), *map(str, path))).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def as_seed(random_state: Any) -> int:
    """An integer as it is; one drawn from a Generator or RandomState; for None, a fresh one."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(np.random.default_rng(random_state).integers(1 << 31))
