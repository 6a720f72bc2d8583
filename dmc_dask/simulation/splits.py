"""Ways to deal records to sites. Each takes the records' classes and gives their site numbers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


def even(classes: np.ndarray, rng: np.random.Generator, n_sites: int = 5) -> np.ndarray:
    """Equal sites, at random."""
    return rng.permutation(len(classes)) % n_sites


def unequal(
    classes: np.ndarray, rng: np.random.Generator, n_sites: int = 5, skew: float = 10.0
) -> np.ndarray:
    """At random, with sizes in a geometric series: the first site is `skew` times the last."""
    return _deal(len(classes), np.geomspace(skew, 1, n_sites), rng)


def dirichlet(
    classes: np.ndarray, rng: np.random.Generator, n_sites: int = 5, skew: float = 0.2
) -> np.ndarray:
    """Each class in Dirichlet shares of concentration `skew`: the lower, the more sites differ."""
    return _by_class(classes, rng, lambda *_: rng.dirichlet(np.full(n_sites, skew)))


def paper(
    classes: np.ndarray, rng: np.random.Generator, n_sites: int = 5, skew: float = 20 / 7.5
) -> np.ndarray:
    """Merugu and Ghosh's skew: each site gets `skew` times the usual share of its own classes.

    With ten equal classes and five sites, two classes are 20% of a site and the others 7.5%.
    """

    def shares(index: int, n_classes: int) -> np.ndarray:
        period = min(n_classes, n_sites)
        return np.where(np.arange(n_sites) % period == index % period, skew, 1.0)

    return _by_class(classes, rng, shares)


SPLITS: dict[str, Callable[..., np.ndarray]] = {
    split.__name__: split for split in (even, dirichlet, unequal, paper)
}
BY_CLASS = ("dirichlet", "paper")


def _by_class(
    classes: np.ndarray, rng: np.random.Generator, shares: Callable[[int, int], np.ndarray]
) -> np.ndarray:
    sizes = np.unique(classes, return_counts=True)[1]
    dealt = [_deal(size, shares(index, len(sizes)), rng) for index, size in enumerate(sizes)]
    homes = np.empty(len(classes), int)
    homes[np.argsort(classes, kind="stable")] = np.concatenate(dealt)
    return homes


def _deal(n: int, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """n site numbers in random order, as near to the shares as whole numbers allow."""
    marks = (rng.permutation(n) + rng.random()) / n
    return np.searchsorted(np.cumsum(shares / shares.sum())[:-1], marks)
