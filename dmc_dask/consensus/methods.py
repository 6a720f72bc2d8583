"""The methods by name, the choice of k, and the choice among candidates."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from dmc_dask.consensus.information import Information
from dmc_dask.consensus.linkage import Tree
from dmc_dask.consensus.partition import cspa, hgpa, mcla
from dmc_dask.consensus.problem import Inputs, Problem
from dmc_dask.consensus.refine import descend, refine
from dmc_dask.consensus.settings import MAX_K, Settings
from dmc_dask.consensus.spectral import hbgf
from dmc_dask.errors import DmcError
from dmc_dask.mixture.starts import stream

MAX_TABLE = 50_000_000  # input clusters times clusters
_CUTS = {"cspa": cspa, "hgpa": hgpa, "mcla": mcla}
_GROUPS = {"supra": ("cspa", "hgpa", "mcla"), "auto": ("hbgf", "lwea")}
_MAX_SPARE = 200  # clusters beyond k in a start that is merged down
_PRICE = 0.02  # doubling k must raise ANMI by 1.4%


def candidates(problem: Problem, settings: Settings) -> dict[str, np.ndarray]:
    """Each candidate's label for each pattern."""
    width = settings.k or int(np.diff(problem.inputs.starts).max())
    if problem.inputs.n_clusters * width > MAX_TABLE:
        raise DmcError(
            f"{problem.inputs.n_clusters:,} input clusters times {width:,} clusters is above the "
            f"limit of {MAX_TABLE:,}. Use fewer labelings, or ask for fewer clusters."
        )
    solver = _Solver(problem, settings.seed)
    k = settings.k or solver.choose_k()
    auto = settings.method == "auto"
    found = {name: solver.run(name, k) for name in _GROUPS.get(settings.method, [settings.method])}
    if auto or settings.refine:
        found |= {f"{name}+refine": refine(problem, labels) for name, labels in found.items()}
    if auto:
        found["greedy"] = solver.greedy(k)
    return found


def choose(scores: Mapping[str, Information], inputs: Inputs, k: int, method: str) -> str:
    """The candidate with the highest ANMI, except where ANMI cannot tell.

    If the labelings are finer than k and mostly nest in the clusters, almost any grouping of
    their clusters agrees with them, and ANMI rewards little but equal sizes. The linkage,
    which follows the gaps between groups, is then the better guide.
    """
    finer = np.average(np.diff(inputs.starts), weights=inputs.weights) > 1.25 * k
    if method == "auto" and finer and scores["lwea"].nesting > 0.7:
        return "lwea"
    return max(scores, key=lambda name: scores[name].anmi)


class _Solver:
    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem, self.seed = problem, seed

    @cached_property
    def tree(self) -> Tree:
        return Tree.grow(self.problem)

    def score(self, labels: np.ndarray) -> Information:
        return Information.of(self.problem.inputs, self.problem.table(labels))

    def best(self, options: list[np.ndarray]) -> np.ndarray:
        return max(options, key=lambda labels: self.score(labels).anmi)

    def run(self, method: str, k: int) -> np.ndarray:
        n = len(self.problem)
        if n <= k or k == 1:
            return np.arange(n) % k
        if method == "lwea":
            return self.tree.cut(k)
        if method == "hbgf":
            return hbgf(self.problem, k, stream(self.seed, method))
        return _CUTS[method](self.problem, k)

    def greedy(self, k: int) -> np.ndarray:
        """The better of two starts with too many clusters, each merged down by ANMI."""
        starts = (
            self.run("lwea", k + min(3 * k, _MAX_SPARE)),
            self.run("hbgf", k + min(k, _MAX_SPARE)),
        )
        return self.best([deque(descend(self.problem, start, k), 1).pop() for start in starts])

    def choose_k(self) -> int:
        """The k at which ANMI levels off, unless the labelings only subdivide fewer, clear groups.

        It is at most that of the finest labeling: ANMI always gains from crossing two of them.
        """
        widest = min(int(np.diff(self.problem.inputs.starts).max()), MAX_K)
        if widest == 1 or len(self.problem) == 1:
            return 1
        path = descend(self.problem, self.greedy(widest), 2, pace=0.98)
        curve = {int(labels.max()) + 1: self.score(labels).anmi for labels in path}
        k = max(curve, key=lambda k: curve[k] / k**_PRICE)
        lifetimes = self.tree.lifetimes()[:k]
        coarse = int(lifetimes.argmax()) + 1
        clear = lifetimes[coarse - 1] > 3 * lifetimes[-1]
        return coarse if clear and self.score(self.tree.cut(coarse)).nesting > 0.9 else k
