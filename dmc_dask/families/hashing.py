"""Fast fingerprints, to recognise repeated records and to draw a number per record."""

import numpy as np

from dmc_dask.families.jit import kernel

_ODD = np.uint64(0x9E3779B97F4A7C15)
_NAN_BITS = np.float64(np.nan).view(np.uint64)
_PATTERN = 0.25  # a record that this share of a site repeats is a pattern, not a person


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
    words = (values + 0.0).view(np.uint64)  # the sum turns -0.0 into 0.0
    words[np.isnan(values)] = _NAN_BITS
    return hash_runs(words.ravel(), np.arange(len(values) + 1) * values.shape[1])


def scramble(words: np.ndarray) -> np.ndarray:
    return hash_runs(words, np.arange(len(words) + 1))


def count_votes(prints: np.ndarray) -> np.ndarray:
    """1 for each record that counts towards a group's size.

    Where most records are unique, copies of one are the same person, and count once.
    """
    if np.diff(np.sort(prints)).all():
        return np.ones(len(prints))
    _, first, inverse, copies = np.unique(prints, True, True, True)
    if (copies == 1).sum() < len(prints) / 2:
        return np.ones(len(prints))
    votes = (copies[inverse] >= _PATTERN * len(prints)).astype(float)
    votes[first] = 1
    return votes
