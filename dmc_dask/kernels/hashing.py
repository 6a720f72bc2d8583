"""Fast fingerprints, to recognise repeated records and to draw a number per record."""

import numpy as np

from dmc_dask.kernels.jit import kernel, plain

_ODD = np.uint64(0x9E3779B97F4A7C15)
_UNSIGNED = np.uint64(2**63 - 1)
_NAN_BITS, _INFINITY_BITS = np.array([np.nan, np.inf]).view(np.uint64)


@kernel
def _mix(word: np.uint64) -> np.uint64:
    word = (word ^ (word >> np.uint64(32))) * _ODD
    word = (word ^ (word >> np.uint64(29))) * _ODD
    return word ^ (word >> np.uint64(32))


@kernel
def hash_runs(words: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """One uint64 for each run words[offsets[i]:offsets[i + 1]]."""
    prints = np.empty(len(offsets) - 1, np.uint64)
    for i in range(len(prints)):
        run = words[offsets[i] : offsets[i + 1]]
        total = np.uint64(0)
        for j in range(len(run)):
            total += _mix(run[j] + np.uint64(j + 1) * _ODD)
        prints[i] = _mix(total)
    return prints


def hash_rows(values: np.ndarray) -> np.ndarray:
    """One uint64 for each row of a float array."""
    return _hash_rows(plain(values).view(np.uint64))


@kernel
def _hash_rows(words: np.ndarray) -> np.ndarray:
    prints = np.empty(len(words), np.uint64)
    for i in range(len(words)):
        total = np.uint64(0)
        for j in range(words.shape[1]):
            # Every NaN is one value, and so are 0.0 and -0.0.
            size = words[i, j] & _UNSIGNED
            word = _NAN_BITS if size > _INFINITY_BITS else words[i, j] if size else size
            total += _mix(word + np.uint64(j + 1) * _ODD)
        prints[i] = _mix(total)
    return prints


def scramble(words: np.ndarray) -> np.ndarray:
    return hash_runs(words, np.arange(len(words) + 1))
