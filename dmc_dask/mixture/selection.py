"""Choosing the number of clusters, and judging how firmly each was found."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import BLOCK_CELLS, Block

MAX_CLUSTERS = 5000
MAX_CHOSEN = 50
PATIENCE = 4  # how many further k must fail to improve the criterion
AUTO = range(1, MAX_CHOSEN + 1)  # the numbers of clusters that "auto" allows

# No family is exactly right, so BIC adds components for as long as records are added. Past this
# many, it is mostly finer detail of the same clusters that becomes significant.
_ENOUGH = 2000
# ICL charges for all the entropy of the memberships, and merges even true clusters that overlap.
# A part of it still rules out components that only trace a cluster's tail or corner.
_ENTROPY = 0.1
# Texts, images and life courses have ever finer kinds. Where the criterion still improves past this
# many clusters, each further one must also gain this share of what those before it did on average.
_MANY, _ELBOW = 15, 0.5
# Components are no such kinds if they leave hardly any membership in doubt. That shows nothing in
# many columns, where even the finest kinds do not overlap.
_CERTAIN, _NARROW = 1e-3, 30
_CLOSE = 10.0  # a difference in BIC under which the evidence is not strong (Kass and Raftery, 1995)


def allowed_counts(given: object, name: str = "n_components (-k)") -> range:
    """The numbers of clusters that a whole number, a range or "auto" stands for."""
    if isinstance(given, str) and given == "auto":
        return AUTO
    counts = given
    if isinstance(given, Integral) and not isinstance(given, bool):
        counts = range(int(given), int(given) + 1)
    if not (isinstance(counts, range) and counts and 1 <= counts[0] <= counts[-1] <= MAX_CLUSTERS):
        raise DmcError(
            f"{name} must be a whole number from 1 to {MAX_CLUSTERS:,}, a rising range of them, "
            f'or "auto"; got {given!r}.'
        )
    if len(counts) > MAX_CHOSEN:
        raise DmcError(f"{name} may be a range of at most {MAX_CHOSEN} numbers.")
    return counts


class Candidate(NamedTuple):
    """merit: the part of its mean log-likelihood that is credited, which has so many parameters.

    apart: whether its components are known to lie well apart, so that each is a cluster.
    """

    model: Model
    merit: float
    n_parameters: int
    apart: bool = False

    @classmethod
    def of(cls, model: Model, score: float) -> Candidate:
        """score: the mean log-likelihood. The entropy needs only virtual records."""
        n = int(np.clip(BLOCK_CELLS // len(model.schema.columns), 100, 2000))
        drawn = model.draw(n // (8 if model.family.sequential else 1), generator(0, "entropy"))[0]
        chances = model.posterior(drawn)[0]
        entropy = -(chances * np.log(chances + 1e-300)).sum(axis=0).mean()
        merit = score - model.discount - _ENTROPY * entropy
        narrow = len(model.schema.columns) <= _NARROW and not model.family.sequential
        return cls(model, float(merit), model.n_parameters, bool(narrow and entropy < _CERTAIN))


@dataclass(frozen=True, eq=False)
class Choice:
    """The best fit of each number of clusters that was tried, out of those `allowed`."""

    candidates: Mapping[int, Candidate]
    n_records: float
    allowed: range

    @property
    def criterion(self) -> dict[int, float]:
        """On BIC's scale; lower is better."""
        n, tried, values = self._n, dict(sorted(self.candidates.items())), self._bics
        if self.endless:
            counts, scores = np.array([*tried]), np.array([c.merit for c in tried.values()])
            if self._of_terms:  # A topic has a parameter for each term, most of them mere noise.
                scores = np.array([*values.values()]) / (-2 * n)
            gains = np.maximum.accumulate(scores - scores[0])[1:] / (counts[1:] - counts[0])
            gains *= counts[1:] > self._most_apart
            costs = np.append(0, np.cumsum(_ELBOW * gains * np.diff(counts)))
            elbow = 2 * n * (costs - scores)
            shifted = elbow - elbow[0] + values[counts[0]]
            values = dict(zip(tried, np.maximum(shifted, [*values.values()]), strict=True))
        return {k: float(value) for k, value in values.items()}

    @property
    def endless(self) -> bool:
        """Whether the elbow decides: for text, or if BIC still improves past many clusters."""
        return self._of_terms or min(self._bics, key=self._bics.__getitem__) > max(
            _MANY, min(self.candidates), self._most_apart
        )

    @property
    def _most_apart(self) -> int:
        return max((k for k, each in self.candidates.items() if each.apart), default=0)

    @property
    def _of_terms(self) -> bool:
        model = next(iter(self.candidates.values())).model
        return len(self.candidates) > 1 and model.family.has_terms(model.components)

    @property
    def _bics(self) -> dict[int, float]:
        tried = sorted(self.candidates.items())
        return {k: bic(c.n_parameters, c.merit, self._n) for k, c in tried}

    @property
    def _n(self) -> float:
        return min(max(self.n_records, 2), _ENOUGH)

    @property
    def k(self) -> int:
        criterion = self.criterion
        return min(criterion, key=criterion.__getitem__)

    @property
    def model(self) -> Model:
        return self.candidates[self.k].model

    def notes(self, chosen: int) -> Iterator[str]:
        """chosen: the final number of clusters, which their shapes may have lowered."""
        criterion, high = self.criterion, self.allowed[-1]
        tried = f"{min(criterion)} to {max(criterion)}"
        yield f"The number of clusters, {chosen}, was chosen from {tried}."
        if chosen == 1:
            yield "The records show no cluster structure: one cluster describes them best."
        elif chosen == high:
            yield "That is the most that was allowed, so there may be more."
        elif chosen == max(criterion):
            yield "That is the most that could be tried, so there may be more."
        close = [
            k for k in criterion if k != chosen and criterion[k] < criterion.get(chosen, 0) + _CLOSE
        ]
        if close and chosen == self.k:
            yield f"With {' or '.join(map(str, close))}, the fit is about as good."


def choose(
    fit: Callable[[Sequence[int], bool], Sequence[Candidate]],
    allowed: range,
    n_records: float,
    most: int,
) -> Choice:
    """Fit each k of a range or, for AUTO, 1, 2, ... until the criterion has stopped improving.

    fit(ks, thorough): a candidate for each. most: the largest k that the records can support.
    """
    counts = [k for k in allowed if k <= most] or [allowed[0]]
    candidates: dict[int, Candidate] = {}
    choice = Choice(candidates, n_records, allowed)
    while wave := counts[len(candidates) : len(candidates) + PATIENCE]:
        candidates.update(zip(wave, fit(wave, False), strict=True))
        if allowed == AUTO and choice.k + max(PATIENCE, choice.k // 2) <= wave[-1]:
            break
    # A poor optimum at the right k would hand the choice to a neighbour.
    settled = {1}
    while wave := [k for k in candidates if abs(k - choice.k) <= 1 and k not in settled]:
        for k, again in zip(wave, fit(wave, True), strict=True):
            candidates[k] = max(candidates[k], again, key=lambda c: (c.model.n_components, c.merit))
        settled.update(wave)
    return choice


def bic(n_parameters: int, mean_log_likelihood: float, n_records: float) -> float:
    return -2 * n_records * mean_log_likelihood + n_parameters * np.log(n_records)


def stability(model: Model, others: Sequence[Model], records: Block) -> np.ndarray:
    """For each cluster, the mean Jaccard index of its best match in each of the other models."""
    k, ours = model.n_clusters, model.labels(records)
    matches = []
    for other in others:
        theirs = other.labels(records)
        pairs = ours * other.n_clusters + theirs
        both = np.bincount(
            pairs[(ours >= 0) & (theirs >= 0)], minlength=k * other.n_clusters
        ).reshape(k, -1)
        either = both.sum(axis=1, keepdims=True) + both.sum(axis=0) - both
        matches.append((both / np.maximum(either, 1)).max(axis=1))
    return np.mean(matches, axis=0)
