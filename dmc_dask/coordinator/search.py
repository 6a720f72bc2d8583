"""The search that summed rounds drive: EM from several starts at once, in few exchanges.

An exchange may take a day, so each scores many candidates. A *line* is one run of EM. Its steps are
rehearsed on virtual records, and the leader tries several lengths. Lines that cannot catch up are
ended, and their places go to splits and merges of the leader. Text takes detours instead, of which
one does the work of many moves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dmc_dask.coordinator.detour import Detour
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.moves import moved
from dmc_dask.mixture.noisy import NoisyTotals, parameters_per_column

MAX_CANDIDATES = 24
# Records times parameters for one exchange: about a fifth of a second's work for one core.
_WORK = 1e9
_NUMBERS = 1 << 19  # parameters in one request, beyond which it holds a single model
_TOLERANCE = 4e-4  # nats per record
_FORESIGHT = 8  # A line is ended if so many of its latest gains would not bring it level.
_WORTHWHILE = 10  # tolerances by which a new leader earns further moves
_USUAL_LENGTH = 4  # of a lone step; with more, the rehearsal strays from the real records
_FAVOURED = 4  # lines whose steps are rehearsed at length, which takes most of a small fit's time
_GROWTHS = 4  # attempts to regain lost components, beyond the other moves
_DETOURS = 2  # at most; there is no second if the first does not pay
_PLAIN_FIRST = 4  # steps before the first detour
_TEMPERATURES = (2, 3, 4.5)  # of a reheated leader; at 10, the clusters of sequences run together
_TRACING_STEPS = 10  # by which a fine model's components have found the gaps between clusters
_TERMS = 100  # in a usual document
# A wide table's work: for each cell, the cells that the part along the axes is worth, and the
# virtual records that make each component's noise.
_WIDE_COST, _ALONG, _VIRTUAL = 32, 150, 600
_MANY_SITES = 500  # with more, each one's work on its answer counts, and it gets fewer candidates


def room(model: Model, people: float, n_sites: int) -> int:
    """How many candidates like this one are worth an exchange."""
    family, d = model.family, len(model.schema.columns)
    cost = model.n_parameters / d
    if family.shrinks:  # A parameter that is shrunk away takes as much work as any other.
        cost = max(cost, model.n_components * parameters_per_column(model))
    if family.is_wide(model.components):
        if d > people:  # The noise on the axes then decides the scores, so none can be compared.
            return 1
        cost, people = _WIDE_COST * (d + _ALONG), people + _VIRTUAL * model.n_components
    elif family.has_terms(model.components):
        cost *= min(d, _TERMS)
    else:
        cost *= model.draw(8, generator(0, "room"))[0].n_cells / 8
    by_size = min(_NUMBERS / model.n_parameters, max(MAX_CANDIDATES * _MANY_SITES / n_sites, 6))
    return int(np.clip(min(_WORK / (people * cost), by_size), 1, MAX_CANDIDATES))


@dataclass(eq=False)
class _Line:
    """best: the totals under its best model. gains: of each step tried, 0 where none was better.

    length: of the step that served best last time.
    """

    best: NoisyTotals
    gains: list[float] = field(default_factory=list)
    length: float = 1.0

    def pace(self, n_steps: int) -> float:
        return max(self.gains[-n_steps:]) if len(self.gains) >= n_steps else np.inf


class Search:
    """Ask for the totals under `candidates`, and pass them to `advance`, until there are none.

    starts: the best first. k: the components wanted; a start with fewer grows by splitting.
    least: the people that a component needs. places: the most candidates in an exchange.
    """

    def __init__(
        self, starts: Sequence[Model], k: int, least: float, people: float, places: int, seed: int
    ) -> None:
        self.k, self.least, self.places = k, least, places
        self._rng, self._people = generator(seed, "moves", k), people
        self._lines: list[_Line] = []
        self._waiting: list[Model] = []
        self._record = 0, 0.0  # the best rank so far
        self._outdated = False  # The lines' scores cannot be compared with the next answers.
        # Where there is little room, an exchange is dear: it gets less patience, and moves only
        # in order to grow.
        self._roomy = places >= 4
        text = starts[0].family.has_terms(starts[0].components)
        self._moves = self._allowed_moves = places * (self._roomy and k > 1 and not text)
        self._detours = _DETOURS * (text and k > 1)
        self._detour: Detour | None = None
        self._explored = -np.inf  # the leader's score before the last detour
        self._rested = 0  # exchanges since the start or the last detour
        self._cold = starts[0].family.sequential and k > 1  # The leader is yet to be reheated.
        self._growths = _GROWTHS
        self._asked: list[tuple[_Line | None, float, Model]] = []
        self._asked += [(None, 1.0, model) for model in starts[: max(places // 3, 1)]]
        self._add_moves(starts[0], np.zeros(starts[0].n_components))

    @property
    def candidates(self) -> list[Model]:
        # Where there is little room, the lines wait for a detour.
        asked = [model for _, _, model in self._asked if self._roomy or not self._detour]
        return [*asked, self._detour.candidate] if self._detour else asked

    @property
    def leader(self) -> NoisyTotals:
        return self._lines[0].best

    @property
    def settled(self) -> bool:
        return bool(self._is_settled(self._lines[0]))

    def model(self) -> Model:
        """The best so far. Once noise is all that moves it, a further step would only add some."""
        line, smaller = self._lines[0], self._smaller()
        if smaller and self.settled and self.leader.score < smaller.best.score + self._tolerance:
            line = smaller  # The further components only repeat others.
        if line.gains and line.gains[-1] <= 0 and self._viable(line.best):
            return line.best.model
        return line.best.step(self._lengths(line, 1)[0], self.least)

    def advance(self, answers: Sequence[NoisyTotals]) -> None:
        if not answers:
            return
        if detour := self._detour:
            detour.advance(answers[-1])
            answers = answers[:-1]
        if answers:
            self._advance_lines(answers)
        self._rested += 1
        if detour and detour.ended:
            self._asked = [*self._asked[: self.places - 1], (None, 1.0, detour.model)]
            self._detour, self._rested = None, 0
        elif not detour and self._is_time_for_a_detour():
            self._detours, self._explored = self._detours - 1, self.leader.score
            self._detour = Detour(self.leader.step(1.0, self.least), self.k, self.least, self._rng)

    def _advance_lines(self, answers: Sequence[NoisyTotals]) -> None:
        if outdated := self._outdated:
            self._lines, self._outdated, self._record = [], False, (0, 0.0)
        tried: dict[_Line, list[tuple[float, NoisyTotals]]] = {}
        for (line, length, _), totals in zip(self._asked, answers, strict=True):
            if line and not outdated:
                tried.setdefault(line, []).append((length, totals))
            else:
                self._lines.append(_Line(totals))
        for line, steps in tried.items():
            self._take_best(line, steps)
        # A leader that only makes up for a lost one earns nothing, or the search would not end.
        size, score = record = max(self._record, self._rank(self.leader))
        self._lines.sort(key=lambda line: self._rank(line.best), reverse=True)
        self._record = max(record, self._rank(self.leader))
        if self._record > (size, score + _WORTHWHILE * self._tolerance):
            self._moves = max(self._moves, self._allowed_moves // 2)  # It has new neighbours.
        smaller = self._smaller()
        ended = [x for x in self._lines[1:] if x is not smaller and not self._is_promising(x)]
        self._lines = [line for line in self._lines if line not in ended]
        self._plan()
        self._asked += [(None, 1.0, model) for model in self._waiting]
        self._waiting = []

    def outdate(self) -> None:
        """The next answers are over other sites, so no earlier score can be compared with them."""
        if self.candidates and self._lines:
            self._outdated, self._waiting = True, [self.leader.model]

    def prolong(self) -> None:
        """Have a candidate for one more exchange, which is needed for something else."""
        self._asked = self._asked or [(self._lines[0], 1.0, self.leader.step(1.0, self.least))]

    def amend(self, change: Callable[[Model], Model]) -> None:
        """Begin again from the next candidate of each line, changed."""
        steps = (line.best.step(1.0, self.least) for line in self._lines[: self.places])
        self._asked, self._outdated = [(None, 1.0, change(step)) for step in steps], True
        self._detour = None

    def _is_time_for_a_detour(self) -> bool:
        """Plain steps gain most at first, so a run of few exchanges has only those."""
        paid = self.leader.score > self._explored + _WORTHWHILE * self._tolerance
        rest = _PLAIN_FIRST if self._detours == _DETOURS else 1
        return bool(self._detours and paid and (self._rested > rest or not self._asked))

    def _take_best(self, line: _Line, steps: list[tuple[float, NoisyTotals]]) -> None:
        length, totals = max(steps, key=lambda step: step[1].score)
        gain = totals.score - line.best.score
        if not self._viable(line.best):  # It has lost a component, so a lower score is no failure.
            line.best, line.gains = totals, []
        elif gain > 0:
            line.best, line.length = totals, length
            line.gains.append(gain)
        else:
            line.length = min(min(length for length, _ in steps) / 2, 1.0)
            line.gains.append(0.0)

    def _plan(self) -> None:
        moving = [line for line in self._lines if not self._is_settled(line)][: self.places]
        self._asked, spare = [], self.places - len(moving)
        for place, line in enumerate(moving):
            lengths = self._lengths(line, 1 + min(spare, 2) * (place == 0))
            if place >= _FAVOURED:
                lengths = [min(lengths[0], 2)]
            self._asked += [(line, x, line.best.step(x, self.least)) for x in lengths]
        if self._viable(leader := self.leader):
            self._add_moves(leader.model, leader.sizes - leader.totals.counts)
            self._reheat()

    def _reheat(self) -> None:
        """Once, near the end: sequences that cling to a chain which they have shaped may move."""
        slow = self._cold and self._lines[0].pace(2) < _WORTHWHILE * self._tolerance
        if not slow or len(self._asked) + len(_TEMPERATURES) > self.places:
            return
        model, self._cold = self.leader.step(1.0, self.least), False
        for temperature in _TEMPERATURES:
            heated = model.family.tempered(model.components, temperature)
            if heated is not model.components:
                self._asked.append((None, 1.0, replace(model, components=heated)))

    def _lengths(self, line: _Line, count: int) -> list[float]:
        """A long rehearsal may stray, so a short one is always among several."""
        shortest = min(line.length, 1.0)
        if not line.best.can_rehearse:
            return [shortest]
        if count == 1:
            return [_USUAL_LENGTH if line.length >= 1 else shortest]
        return list(shortest * 3.0 ** np.arange(count))

    def _add_moves(self, model: Model, far: np.ndarray) -> None:
        n_moves = min(self._moves, self.places - len(self._asked), self.places // 3)
        # The first detour is yet to come, and will bring back what text has lost.
        growing = model.n_components < self.k and self._growths
        if growing and n_moves <= 0 and not (self._detours == _DETOURS and self._lines):
            n_moves, self._growths = 1, self._growths - 1
        elif model.n_components >= self.k and not self._lines:
            # A release is blurred, so a split would win by being sharper, not better. The moves of
            # sequences are mostly fresh starts.
            n_moves = n_moves // 2 * model.family.sequential
        self._moves = max(self._moves - max(n_moves, 0), 0)
        moves = (moved(model, self.k, self._people, far, self._rng) for _ in range(n_moves))
        self._asked += [(None, 1.0, move) for move in moves]

    def _smaller(self) -> _Line | None:
        """The best line with fewer components than the leader. Each must earn its place."""
        size = self._rank(self.leader)[0]
        fewer = [x for x in self._lines if len(x.best.sizes) < size and self._viable(x.best)]
        return max(
            fewer, key=lambda x: x.best.score - self._tolerance * len(x.best.sizes), default=None
        )

    def _viable(self, totals: NoisyTotals) -> bool:
        return len(totals.sizes) in (1, self._rank(totals)[0])

    def _rank(self, totals: NoisyTotals) -> tuple[int, float]:
        """More components that are large enough come first, and then the likelihood."""
        return max(int(totals.kept(self.least).sum()), 1), totals.score - totals.model.discount

    @property
    def _tolerance(self) -> float:
        model = self.leader.model
        least = model.family.tolerance(model.components, _TOLERANCE * (1 if self._roomy else 2.5))
        # Chance alone gives half a nat for each parameter, and the noise on a score is one nat.
        nats = max(model.n_parameters / 100, bool(self.least))
        return max(least, nats / max(self.leader.people, 1))

    def _is_settled(self, line: _Line) -> bool:
        if not self._viable(line.best):
            return False
        if self._roomy:
            return line.pace(2) < self._tolerance
        # `model` takes one more step anyway, so an exchange that would only confirm it is spared.
        tolerance = self._tolerance
        return line.pace(1) < tolerance or line.best.expected_gain(_USUAL_LENGTH) < tolerance

    def _is_promising(self, line: _Line) -> bool:
        (ours, score), (theirs, top) = self._rank(line.best), self._rank(self.leader)
        if ours < theirs or self._is_settled(line):
            return False
        sizes = [np.sort(each.sizes)[-ours:] for each in (line.best, self.leader)]
        joined = line.gains and np.allclose(sizes[0], sizes[1], rtol=0.03)
        return not joined and score + _FORESIGHT * line.pace(2) > top + self._tolerance


@dataclass(eq=False)
class Tracing:
    """A few plain EM steps of a fine model, beside the searches. Any of its optima will do."""

    model: Model
    least: float
    n_steps: int = 0

    @property
    def candidates(self) -> list[Model]:
        return [self.model] * (self.n_steps < _TRACING_STEPS)

    def advance(self, answers: Sequence[NoisyTotals]) -> None:
        for totals in answers:
            self.model, self.n_steps = totals.step(2, self.least), self.n_steps + 1

    def amend(self, change: Callable[[Model], Model]) -> None:
        self.model = change(self.model)
