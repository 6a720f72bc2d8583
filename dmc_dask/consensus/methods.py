"""The methods by name, the choice of k, and the choice among candidates."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dmc_dask.consensus.information import Information
from dmc_dask.consensus.linkage import MAX_NODES, Tree
from dmc_dask.consensus.partition import cspa, hgpa, mcla
from dmc_dask.consensus.problem import Inputs, Problem
from dmc_dask.consensus.refine import coarsen, merge_down, refine
from dmc_dask.consensus.settings import MAX_K, Settings
from dmc_dask.consensus.spectral import MAX_AXES, hbgf
from dmc_dask.consensus.votes import revote
from dmc_dask.errors import DmcError
from dmc_dask.kernels.seeds import generator

MAX_TABLE = 50_000_000  # input clusters times singular vectors
_CUTS = {"cspa": cspa, "hgpa": hgpa, "mcla": mcla}
_MAX_SPARE = 200  # clusters beyond k in a start that is merged down
_PERTURBATIONS = 8
_LEAVES = 10  # per cluster; a linkage of fewer patterns misses clusters
_NESTED = 0.7  # the nesting from which fine labelings count as subdividing a clustering
_ALIKE = 0.95  # the Jaccard similarity of two clusters that count as one
_SAME = 2e-5  # an ANMI this close means that the search came back to the same optimum
_PRICE = 0.02  # doubling k must raise ANMI by 1.4%


def candidates(problem: Problem, settings: Settings) -> dict[str, np.ndarray]:
    """Each candidate's label for each pattern."""
    width = settings.k or int(problem.inputs.widths.max())
    if problem.inputs.n_clusters > (limit := MAX_TABLE // min(width, MAX_AXES)):
        raise DmcError(
            f"{problem.inputs.n_clusters:,} input clusters are above the limit of {limit:,} for "
            f"{width:,} clusters. Use fewer labelings."
        )
    k, method, seed = (
        settings.k or _choose_k(problem, settings.seed),
        settings.method,
        settings.seed,
    )
    if method == "auto":
        return _search(problem, k, seed)
    names = _CUTS if method == "supra" else [method]
    found = {name: _run(problem, name, k, seed) for name in names}
    if settings.refine:
        found |= {f"{name}+refine": refine(problem, labels) for name, labels in found.items()}
    return found


def choose(scores: Mapping[str, Information], inputs: Inputs, k: int, method: str) -> str:
    """The candidate with the highest ANMI. "auto" also allows for two biases of that measure."""
    best = max(scores, key=lambda name: scores[name].anmi)
    if method != "auto":
        return best
    if "lwea" in scores and _subdivided(scores["lwea"], inputs, k):
        return "lwea"
    # ANMI gains a little from putting doubtful objects in the largest cluster; a vote does not.
    voted = next((name for name in scores if name.endswith("+vote")), best)
    return voted if 0.999 < scores[voted].anmi / (scores[best].anmi or 1) < 1 else best


def _run(problem: Problem, method: str, k: int, seed: int) -> np.ndarray:
    if len(problem) <= k or k == 1:
        return np.arange(len(problem)) % k
    if method == "lwea":
        return Tree.grow(problem).cut(k)
    if method == "hbgf":
        return hbgf(problem, k, generator(seed, method))
    return _CUTS[method](problem, k)


def _search(problem: Problem, k: int, seed: int) -> dict[str, np.ndarray]:
    """The candidates of "auto". It stops as soon as the answer is plain."""
    if not _linkable(problem, k):
        greedy = _greedy_many(problem, k, seed)
        return {"greedy": greedy, "greedy+vote": revote(problem, greedy)}
    finer = _finer(problem.inputs, k)
    tree = Tree.grow(problem) if finer else Tree.grow(problem, max(400, 25 * k))
    linked = tree.cut(k)
    if finer and _subdivided(_score(problem, linked), problem.inputs, k):
        return {"lwea": linked, "lwea+refine": refine(problem, linked)}
    spectral = _run(problem, "hbgf", k, seed)
    refined = refine(problem, spectral)
    found = {"hbgf": spectral, "hbgf+refine": refined}
    if finer or len(tree.leaves) == len(problem):
        found |= {"lwea": linked, "lwea+refine": refine(problem, linked)}
    else:
        voted, found["small-lwea"] = revote(problem, refined), revote(problem, linked)
        if _alike(voted, found["small-lwea"], problem.counts, k):
            return found | {"hbgf+refine+vote": voted}
    rival = max(found.values(), key=lambda labels: _score(problem, labels).anmi)
    greedy = _greedy(tree, k, rival, seed)
    return found | {"greedy": greedy, "greedy+vote": revote(problem, greedy)}


def _linkable(problem: Problem, k: int) -> bool:
    return min(len(problem), _LEAVES * k) <= MAX_NODES


def _finer_k(k: int) -> int:
    return k + min(3 * k, _MAX_SPARE)


def _greedy(tree: Tree, k: int, rival: np.ndarray, seed: int) -> np.ndarray:
    """An iterated local search for the highest ANMI, from a fine cut of the linkage."""
    problem, rng = tree.problem, generator(seed, "greedy")
    best = coarsen(problem, tree.cut(_finer_k(k)), k)
    top, rivals = _score(problem, best).anmi, _score(problem, rival).anmi
    other = rivals
    for _ in range(_PERTURBATIONS):
        if abs(top - other) < _SAME:
            break
        tried = _perturbed(problem, best, k, rng)
        other = _score(problem, tried).anmi
        if other > top:
            best, top, other = tried, other, top
    return best if top >= rivals else rival


def _greedy_many(problem: Problem, k: int, seed: int) -> np.ndarray:
    """The same for more clusters than the linkage can find, from a fine spectral cut.

    The spare clusters hold outliers, so they are merged before the local search makes them grow.
    A perturbation splits hundreds of clusters, so one that gains nothing is the last.
    """
    rng, fine = generator(seed, "greedy"), _run(problem, "hbgf", _finer_k(k), seed)
    best = refine(problem, merge_down(problem, fine, k))
    for _ in range(_PERTURBATIONS):
        tried = _perturbed(problem, best, k, rng)
        if _score(problem, tried).anmi < _score(problem, best).anmi + _SAME:
            break
        best = tried
    return best


def _perturbed(
    problem: Problem, labels: np.ndarray, k: int, rng: np.random.Generator
) -> np.ndarray:
    """Split clusters at random, and merge down to k again."""
    split = (rng.permutation(k) < _MAX_SPARE)[labels] & (rng.random(len(labels)) < 0.5)
    return coarsen(problem, labels + k * split, k)


def _choose_k(problem: Problem, seed: int) -> int:
    """The k at which ANMI levels off, unless the labelings only subdivide fewer, clear groups.

    It is at most that of the finest labeling: ANMI always gains from crossing two of them.
    """
    widest = min(int(problem.inputs.widths.max()), MAX_K)
    if widest == 1 or len(problem) == 1:
        return 1
    tree = Tree.grow(problem)
    if _linkable(problem, widest):
        labels = _greedy(tree, widest, _run(problem, "hbgf", widest, seed), seed)
    else:
        labels = _greedy_many(problem, widest, seed)
    curve = {}
    while (k := len(np.unique(labels))) > 1:
        curve[k] = _score(problem, labels).anmi
        labels = coarsen(problem, labels, int(0.98 * k))
    k = max(curve, key=lambda k: curve[k] / k**_PRICE, default=1)
    lifetimes = tree.lifetimes()[:k]
    coarse = int(lifetimes.argmax()) + 1
    clear = lifetimes[coarse - 1] > 3 * lifetimes[-1]
    return coarse if clear and _score(problem, tree.cut(coarse)).nesting > 0.9 else k


def _score(problem: Problem, labels: np.ndarray) -> Information:
    return Information.of(problem.inputs, problem.table(labels))


def _finer(inputs: Inputs, k: int) -> bool:
    return bool(np.average(inputs.widths, weights=inputs.weights) > 1.25 * k)


def _subdivided(linkage: Information, inputs: Inputs, k: int) -> bool:
    """Whether to trust the linkage, which follows the gaps between groups, over ANMI.

    Almost any grouping of fine, nesting clusters agrees with them, so ANMI rewards little but
    equal sizes.
    """
    return _finer(inputs, k) and linkage.nesting > _NESTED


def _alike(a: np.ndarray, b: np.ndarray, counts: np.ndarray, k: int) -> bool:
    """Whether both have k clusters, and each of them, however small, has its like in the other."""
    shared = np.bincount(a * k + b, counts, k * k).reshape(k, k)
    either = shared.sum(axis=0) + shared.sum(axis=1, keepdims=True) - shared
    return bool((shared > _ALIKE * either).sum() == k)
