"""A solved problem, which any chunk can apply to count and to label its objects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dmc_dask.consensus.contingency import Arrays, arrays, contingency, row_of_cells, row_sums
from dmc_dask.consensus.information import Information
from dmc_dask.consensus.labelings import Coded
from dmc_dask.consensus.methods import candidates, choose
from dmc_dask.consensus.problem import compact, first_members, ranks
from dmc_dask.consensus.settings import Settings
from dmc_dask.consensus.survey import Catalogue, Survey, pose
from dmc_dask.consensus.votes import Votes
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.threads import serial_blas

SUMMARY_VERSION = 1


@dataclass(frozen=True, eq=False)
class Rule:
    """One clustering. known: the label of each sampled pattern, then -1 for any other."""

    known: np.ndarray
    votes: Votes

    @property
    def k(self) -> int:
        return int(self.known.max()) + 1

    def apply(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.votes.complete(rows, self.known[places])


@dataclass(frozen=True, eq=False)
class Plan:
    """candidates: the index of each one's rule. Those that agree share a rule."""

    catalogue: Catalogue
    rules: list[Rule]
    candidates: dict[str, int]


@dataclass(frozen=True, eq=False)
class Tally:
    """A rule's clusters: their contingency table with the input clusters, sizes and first members.

    Counts are whole numbers, so their sum is exact in any order.
    """

    table: csr_array
    sizes: np.ndarray
    firsts: np.ndarray

    def __add__(self, other: Tally) -> Tally:
        firsts = np.minimum(self.firsts, other.firsts)
        return Tally(self.table + other.table, self.sizes + other.sizes, firsts)


@dataclass(frozen=True, eq=False)
class Verdict:
    """The chosen rule.

    fractions: (input clusters, k), the part of each input cluster that went to each cluster.
    numbers: the final label of each of its clusters, by first member, then -1.
    """

    catalogue: Catalogue
    rule: Rule
    fractions: csr_array
    numbers: np.ndarray
    summary: dict[str, Any]


def solve(survey: Survey, weights: np.ndarray, settings: Settings) -> Plan:
    catalogue, problem = pose(survey, weights, settings.seed)
    with serial_blas():  # more threads would round differently
        found = candidates(problem, settings)
    rules: list[Rule] = []
    seen: dict[bytes, int] = {}
    indexes = {}
    for name, labels in found.items():
        known = np.append(compact(labels), np.int32(-1))
        indexes[name] = seen.setdefault(known.tobytes(), len(rules))
        if indexes[name] == len(rules):
            rules.append(Rule(known, Votes.learn(problem, known[:-1])))
    return Plan(catalogue, rules, indexes)


def count(coded: Coded, start: int, plan: Plan) -> list[Tally]:
    """A tally for each rule, of the objects from position `start` on."""
    rows = plan.catalogue.rows(coded)
    places, ones, tallies = plan.catalogue.find(rows), np.ones(len(rows)), []
    for rule in plan.rules:
        labels = rule.apply(rows, places)
        table = contingency(rows, ones, labels, (plan.catalogue.inputs.n_clusters, rule.k))
        table.eliminate_zeros()
        table.sort_indices()  # so that sums over it do not depend on the chunks
        sizes = np.bincount(labels + 1, minlength=rule.k + 1)[1:]
        tallies.append(Tally(table, sizes, first_members(labels, rule.k) + start))
    return tallies


def add(*parts: list[Tally]) -> list[Tally]:
    return [sum(tallies[1:], tallies[0]) for tallies in zip(*parts, strict=True)]


def judge(
    plan: Plan,
    tallies: list[Tally],
    names: Sequence[str],
    weights: np.ndarray,
    n_objects: int,
    settings: Settings,
) -> Verdict:
    """Choose a candidate by its counts over all the objects, and describe the outcome."""
    catalogue, inputs = plan.catalogue, plan.catalogue.inputs
    measured = [Information.of(inputs, tally.table) for tally in tallies]
    scores = {name: measured[index] for name, index in plan.candidates.items()}
    chosen = choose(scores, inputs, max(rule.k for rule in plan.rules), settings.method)
    index, score = plan.candidates[chosen], scores[chosen]
    tally = tallies[index]
    sizes = tally.sizes[np.argsort(tally.firsts)]
    described: list[dict[str, Any]] = [
        {"name": name, "weight": weight, "objects": 0, "clusters": 0, "agreement": None}
        for name, weight in zip(names, weights.tolist(), strict=True)
    ]
    facts = score.objects.astype(int), inputs.widths, score.nmi
    for column, objects, clusters, nmi in zip(catalogue.columns, *facts, strict=True):
        described[column].update(objects=int(objects), clusters=int(clusters), agreement=float(nmi))
    summary = {
        "version": SUMMARY_VERSION,
        "settings": asdict(replace(settings, n_clusters=settings.k or "auto")),
        "chosen": chosen,
        "anmi": score.anmi,
        "candidates": {name: each.anmi for name, each in scores.items()},
        "inputs": described,
        "objects": n_objects,
        "unlabelled": n_objects - int(sizes.sum()),
        "sizes": sizes.tolist(),
        "notes": _notes(sizes, n_objects, settings.k),
    }
    fractions = tally.table.copy()
    fractions.data /= row_sums(fractions)[row_of_cells(fractions)]
    numbers = np.append(ranks(tally.firsts), np.int32(-1))
    return Verdict(catalogue, plan.rules[index], fractions, numbers, summary)


def _notes(sizes: np.ndarray, n_objects: int, k: int | None) -> list[str]:
    notes = []
    if k and len(sizes) < k:
        notes.append(f"The labelings gave only {len(sizes)} of the {k} clusters asked for.")
    if unlabelled := n_objects - sizes.sum():
        notes.append(
            f"{unlabelled:,} of {n_objects:,} objects are unlabelled everywhere, so get -1."
        )
    return notes


def label(coded: Coded, verdict: Verdict) -> tuple[np.ndarray, np.ndarray]:
    """Each object's label and confidence.

    The confidence is the share of the object's input cluster that has its label, averaged over
    the labelings that label it.
    """
    rows = verdict.catalogue.rows(coded)
    labels = verdict.rule.apply(rows, verdict.catalogue.find(rows))
    fractions, weights = arrays(verdict.fractions), verdict.catalogue.inputs.weights
    confidence = _confidence(rows, labels, fractions, verdict.rule.k, weights)
    return verdict.numbers[labels], confidence


@kernel
def _confidence(
    rows: np.ndarray, labels: np.ndarray, fractions: Arrays, k: int, weights: np.ndarray
) -> np.ndarray:
    """The columns of `fractions` are sorted, and it has a cell for every object."""
    (starts, columns, cells), confidence = fractions, np.zeros(len(rows), np.float32)
    for i in range(len(rows)):
        if labels[i] >= 0:
            total, weight, label = 0.0, 0.0, labels[i]
            for q in range(rows.shape[1]):
                h = rows[i, q]
                if h >= 0:
                    at = starts[np.uint32(h)]
                    length = starts[np.uint32(h + 1)] - at
                    if length == k:
                        at, length = at + label, 1
                    while length > 1:  # a binary search
                        half = length >> 1
                        at += half * (columns[np.uint64(at + half)] <= label)
                        length -= half
                    total += weights[q] * cells[np.uint64(at)]
                    weight += weights[q]
            confidence[i] = total / weight
    return confidence
