"""The parameters and statistics of hidden Markov models."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.arrays import Components, Statistics, axes
from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.families.hmm import lengths

_LEAST_MASS = 1e-6  # what a distribution keeps, in all, for outcomes that were never seen


@dataclass(frozen=True, eq=False)
class Chains(Components):
    """lengths: the share of sequences in each bin of `lengths.EDGES`."""

    starts: np.ndarray = axes("component", "state")
    transitions: np.ndarray = axes("component", "state", "state")
    lengths: np.ndarray = axes("component", "length")


@dataclass(frozen=True, eq=False)
class ChainCounts(Statistics):
    starts: np.ndarray = axes("component", "state")
    transitions: np.ndarray = axes("component", "state", "state")
    lengths: np.ndarray = axes("component", "length", sparse=True)


@dataclass(frozen=True, eq=False)
class SymbolChains(Chains):
    """emissions: each state's probability of each symbol, and last of any other."""

    emissions: np.ndarray = axes("component", "state", "slot", absent=1e-10)


@dataclass(frozen=True, eq=False)
class SymbolCounts(ChainCounts):
    emissions: np.ndarray = axes("component", "state", "slot")


@dataclass(frozen=True, eq=False)
class NormalChains(Chains):
    """Each state mixes normals with independent columns. The rest is as in GaussianComponents."""

    mixing: np.ndarray = axes("component", "state", "mix")
    means: np.ndarray = axes("component", "state", "mix", "column", absent=np.nan)
    variances: np.ndarray = axes("component", "state", "mix", "column", absent=np.nan)
    floor: np.ndarray = axes("column")
    constant: np.ndarray = axes("column")

    @cached_property
    def normals(self) -> GaussianComponents:
        """The normals of all states and components, one after another."""
        means, variances = (a.reshape(-1, len(self.floor)) for a in (self.means, self.variances))
        return GaussianComponents(means, variances, self.floor, self.constant)

    @property
    def filled(self) -> tuple[np.ndarray, np.ndarray]:
        means, variances = self.normals.filled
        return means.reshape(self.means.shape), variances.reshape(self.means.shape)


@dataclass(frozen=True, eq=False)
class NormalMoments(ChainCounts):
    """Visits to each normal, and the sums of `Moments` over them."""

    mixing: np.ndarray = axes("component", "state", "mix")
    first: np.ndarray = axes("component", "state", "mix", "column")
    second: np.ndarray = axes("component", "state", "mix", "column")
    observed: np.ndarray = axes("component", "state", "mix", "column")


def divide(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """The ratio, or 0 where the denominator is 0."""
    return top / np.where(bottom > 0, bottom, np.inf)


def mixed_moments(
    shares: np.ndarray, means: np.ndarray, variances: np.ndarray, axis: int | tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of a mixture along some axes, which are kept."""
    mean = (shares * means).sum(axis=axis, keepdims=True)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(axis=axis, keepdims=True)


def shares_of_normals(observed: np.ndarray) -> np.ndarray:
    """Each normal's share of its component's cells in each column; 0 if only rounding is left."""
    shares = divide(observed, observed.sum(axis=(1, 2), keepdims=True))
    return shares * (shares > 1e-12)


def distributions(counts: np.ndarray) -> np.ndarray:
    """The likeliest distributions along the last axis among those that rule nothing out."""
    shares = divide(counts, counts.sum(axis=-1, keepdims=True))
    shares = np.maximum(shares, _LEAST_MASS / counts.shape[-1])
    return shares / shares.sum(axis=-1, keepdims=True)


def check_distributions(name: str, array: np.ndarray) -> None:
    if not ((array >= 0).all() and (np.abs(array.sum(axis=-1) - 1) < 1e-4).all()):
        raise DmcError(f"{name} are not probabilities that sum to 1")


def occupancy(components: Chains) -> np.ndarray:
    """The share of its steps that a sequence of typical length spends in each state."""
    shares = []
    for j, steps in enumerate(np.rint(lengths.typical(components.lengths)).astype(int)):
        # A power of this matrix holds the sum of the transition matrix's lower powers.
        n = len(components.starts[j])
        summing = np.block([[components.transitions[j], np.eye(n)], [np.zeros((n, n)), np.eye(n)]])
        shares.append(components.starts[j] @ np.linalg.matrix_power(summing, steps)[:n, n:] / steps)
    return np.array(shares)
