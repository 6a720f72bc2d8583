"""The methods by name, the choice of k, and the choice among candidates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from dmc_dask.consensus.information import Information
from dmc_dask.consensus.linkage import MAX_LEAVES, Tree
from dmc_dask.consensus.partition import cspa, hgpa, mcla
from dmc_dask.consensus.problem import Inputs, Problem
from dmc_dask.consensus.refine import coarsen, refine
from dmc_dask.consensus.settings import MAX_K, Settings
from dmc_dask.consensus.spectral import hbgf
from dmc_dask.consensus.votes import Votes, through_core
from dmc_dask.errors import DmcError
from dmc_dask.mixture.starts import stream

MAX_TABLE = 50_000_000  # input clusters times clusters
_CUTS = {"cspa": cspa, "hgpa": hgpa, "mcla": mcla}
_GROUPS = {"supra": ("cspa", "hgpa", "mcla")}
_MAX_SPARE = 200  # clusters beyond k in a start that is merged down
_SHAKES = 5
_ALIKE = 0.95  # the Jaccard similarity of two clusters that count as one
_SAME = 2e-5  # an ANMI this close means that the search came back to the same optimum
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
    if settings.method == "auto":
        return solver.search(k)
    found = {name: solver.run(name, k) for name in _GROUPS.get(settings.method, [settings.method])}
    if settings.refine:
        found |= {f"{name}+refine": refine(problem, labels) for name, labels in found.items()}
    return found


def choose(scores: Mapping[str, Information], inputs: Inputs, k: int, method: str) -> str:
    """The candidate with the highest ANMI. "auto" also allows for two biases of that measure."""
    best = max(scores, key=lambda name: scores[name].anmi)
    if method != "auto":
        return best
    # Almost any grouping of fine, nesting clusters agrees with them, so ANMI rewards little but
    # equal sizes. The linkage follows the gaps between groups instead.
    if "lwea" in scores and _finer(inputs, k) and scores["lwea"].nesting > 0.7:
        return "lwea"
    # ANMI gains a little from putting doubtful objects in the largest cluster; a vote does not.
    (voted,) = (name for name in scores if name.endswith("+vote"))
    return voted if 0.999 < scores[voted].anmi / (scores[best].anmi or 1) < 1 else best


def _finer(inputs: Inputs, k: int) -> bool:
    return bool(np.average(np.diff(inputs.starts), weights=inputs.weights) > 1.25 * k)


def _alike(a: np.ndarray, b: np.ndarray, counts: np.ndarray, k: int) -> bool:
    """Whether both have k clusters, and each of them, however small, has its like in the other."""
    shared = np.bincount(a * k + b, counts, k * k).reshape(k, k)
    either = shared.sum(axis=0) + shared.sum(axis=1, keepdims=True) - shared
    return bool((shared > _ALIKE * either).sum() == k)


class _Solver:
    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem, self.seed = problem, seed

    @cached_property
    def tree(self) -> Tree:
        return Tree.grow(self.problem)

    def score(self, labels: np.ndarray) -> Information:
        return Information.of(self.problem.inputs, self.problem.table(labels))

    def anmi(self, labels: np.ndarray) -> float:
        return self.score(labels).anmi

    def run(self, method: str, k: int) -> np.ndarray:
        n = len(self.problem)
        if n <= k or k == 1:
            return np.arange(n) % k
        if method == "lwea":
            return self.tree.cut(k)
        if method == "hbgf":
            return hbgf(self.problem, k, stream(self.seed, method))
        return _CUTS[method](self.problem, k)

    def search(self, k: int) -> dict[str, np.ndarray]:
        """The candidates of "auto". The costly ones are left out if two cheap ones agree."""
        problem, leaves = self.problem, max(400, 25 * k)
        found = {"hbgf": self.run("hbgf", k)}
        found["hbgf+refine"] = refine(problem, found["hbgf"])
        if leaves < min(len(problem), MAX_LEAVES) and not _finer(problem.inputs, k):
            voted = self.revote(found["hbgf+refine"])
            sketch = through_core(problem, leaves, lambda core: Tree.grow(core).cut(k))
            if _alike(voted, sketch := self.revote(sketch), problem.counts, k):
                return found | {"hbgf+refine+vote": voted, "small-lwea": sketch}
        found["lwea"] = self.run("lwea", k)
        found["lwea+refine"] = refine(problem, found["lwea"])
        found["greedy"] = self.greedy(k, found.values())
        return found | {"greedy+vote": self.revote(found["greedy"])}

    def greedy(self, k: int, rivals: Iterable[np.ndarray]) -> np.ndarray:
        """A search for the highest ANMI: coarsen a fine linkage, then random splits of the best."""
        rng, rival = stream(self.seed, "greedy"), max(rivals, key=self.anmi)
        best = coarsen(self.problem, self.run("lwea", k + min(3 * k, _MAX_SPARE)), k)
        top, other = self.anmi(best), self.anmi(rival)
        for _ in range(_SHAKES):
            if abs(top - other) < _SAME:
                break
            split = (rng.permutation(k) < _MAX_SPARE)[best] & (rng.random(len(best)) < 0.5)
            tried = coarsen(self.problem, best + k * split, k)
            other = self.anmi(tried)
            if other > top:
                best, top, other = tried, other, top
        return max(best, rival, key=self.anmi)

    def revote(self, labels: np.ndarray) -> np.ndarray:
        """Put each pattern where its labels are likeliest, unless that empties a cluster."""
        votes = Votes.learn(self.problem, labels)
        voted = votes.complete(self.problem.patterns, np.full(len(labels), -1))
        return voted if len(np.unique(voted)) == len(np.unique(labels)) else labels

    def choose_k(self) -> int:
        """The k at which ANMI levels off, unless the labelings only subdivide fewer, clear groups.

        It is at most that of the finest labeling: ANMI always gains from crossing two of them.
        """
        widest = min(int(np.diff(self.problem.inputs.starts).max()), MAX_K)
        if widest == 1 or len(self.problem) == 1:
            return 1
        labels = self.greedy(widest, [self.run("hbgf", widest)])
        curve = {}
        while (k := len(np.unique(labels))) > 1:
            curve[k] = self.anmi(labels)
            labels = coarsen(self.problem, labels, int(0.98 * k))
        k = max(curve, key=lambda k: curve[k] / k**_PRICE, default=1)
        lifetimes = self.tree.lifetimes()[:k]
        coarse = int(lifetimes.argmax()) + 1
        clear = lifetimes[coarse - 1] > 3 * lifetimes[-1]
        return coarse if clear and self.score(self.tree.cut(coarse)).nesting > 0.9 else k
