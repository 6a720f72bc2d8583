"""What a family of components supplies. To add one, subclass `Family`; see docs/architecture.md."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.arrays import Components, Statistics
from dmc_dask.families.posterior import posterior
from dmc_dask.records.blocks import Block
from dmc_dask.records.schema import Schema

B = TypeVar("B", bound=Block)
C = TypeVar("C", bound=Components)
S = TypeVar("S", bound=Statistics)


_BUILT_IN = {
    "gaussian": "gaussian",
    "mixed": "mixed",
    "tabular": "tabular",
    "vmf": "vmf",
    "categorical-hmm": "hmm",
    "gaussian-hmm": "hmm",
}
_REGISTERED: dict[str, type[Family]] = {}


class Trait(NamedTuple):
    """One thing that sets a component apart: its value there, and in the whole mixture."""

    name: str
    value: float
    overall: float


@dataclass(frozen=True)
class Family(ABC, Generic[B, C, S]):
    """A kind of component. Instances hold JSON-able settings only, never anything fitted.

    Below, k counts components and n records. A block may carry weights, which `start` and
    `statistics` honour. Subclassing with a `name` registers the family for model files.
    """

    name: ClassVar[str]
    components_type: ClassVar[type[Components]]
    statistics_type: ClassVar[type[Statistics]]
    sequential: ClassVar[bool] = False  # a record is a sequence of rows, not one row
    allows_missing: ClassVar[bool] = False  # NaN cells are marginalised
    allows_sparse: ClassVar[bool] = False
    closed_form: ClassVar[bool] = False  # `representatives` is exact
    shrinks: ClassVar[bool] = False  # the M-step is penalised, and the family supplies `toward`

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            _REGISTERED[cls.name] = cls

    # Records

    def is_categorical(self, column: str) -> bool:
        """Whether a column is to be read as levels instead of numbers."""
        return False

    def check_columns(self, schema: Schema) -> None:
        """Raise DataError if the settings name a column that all the records lack."""
        return

    def has_terms(self, components: C) -> bool:
        """Whether columns are terms: sites may list different ones, and an absent one is 0."""
        return False

    def is_wide(self, components: C) -> bool:
        """Whether the components differ mainly along a few axes of very many columns."""
        return False

    def prepare(self, components: C, block: B) -> B:
        """Real records in the form that the methods below take, which `sample` also gives.

        Raises DataError for records that the family cannot model. A record that carries no
        information gets weight 0, and so the label -1.
        """
        return block

    # Fitting

    @abstractmethod
    def survey(self, sample: B) -> C:
        """The *base*: one component for a sample of unprepared records.

        Its shared arrays (floors, term weights, lengths) pass to all components fitted from it.
        """

    def inherit(self, released: C, weights: np.ndarray, virtual: B) -> C:
        """The base of a global model, from the mean model and some of its virtual records."""
        return self.survey(virtual)

    def widened(self, base: C) -> C:
        """The base for a fit to all the records, which may have parts that no release has."""
        return base

    def excerpt(self, sample: B, k: int, rng: np.random.Generator) -> B:
        """As much of a sample as is worth spending on starts, where records can be very large."""
        return sample

    @abstractmethod
    def start(self, base: C, sample: B, k: int, rng: np.random.Generator) -> tuple[np.ndarray, C]:
        """Counts and components from which EM does well; fewer than k if need be."""

    def start_groups(self, base: C, sample: B, groups: np.ndarray, k: int) -> C:
        """A start for each of k given groups of the records."""
        rng, counted = np.random.default_rng(0), sample.record_weights() > 0
        each = [self.start(base, sample[counted & (groups == j)], 1, rng)[1] for j in range(k)]
        return base.pool([base[:0], *each], [1] + [0] * k)

    @abstractmethod
    def log_density(self, components: C, block: B) -> np.ndarray:
        """A new C-ordered array of shape (k, n)."""

    @abstractmethod
    def statistics(self, components: C, block: B, responsibilities: np.ndarray) -> S:
        """Sums in which record i counts responsibilities[j, i] times for component j.

        The responsibilities already include the block's weights, and are often mostly zero.
        """

    def expect(
        self, components: C, log_weights: np.ndarray, block: B
    ) -> tuple[np.ndarray, float, S]:
        """The E-step: counts, summed log-likelihood and statistics. Override it to fuse them."""
        responsibilities = self.log_density(components, block)
        log_likelihood = posterior(responsibilities, log_weights)
        if block.weights is not None:
            responsibilities *= block.weights
            log_likelihood *= block.weights
        statistics = self.statistics(components, block, responsibilities)
        return responsibilities.sum(axis=1), float(log_likelihood.sum()), statistics

    @abstractmethod
    def maximise(self, components: C, counts: np.ndarray, statistics: S) -> C:
        """The M-step, from statistics taken under `components`. All counts are positive."""

    def toward(self, old: C, new: C, lengths: np.ndarray) -> C:
        """Each component the share `lengths` of the way from `old` to its M-step in `new`."""
        raise NotImplementedError

    def peaks(self, components: C, block: B) -> np.ndarray:
        """About the highest log density that a record with the same gaps could have.

        The shape is (k, n) or (k, 1). How far a record lies below it tells how unusual it is. Any
        constant will do where all records have one shape, or where densities are probabilities.
        """
        return np.zeros((len(components), 1))

    def units(self, components: C) -> dict[str, np.ndarray]:
        """By name, about what one record adds to each statistic that is not a tally.

        A tally counts events, so it is never negative and its unit is 1.
        """
        return {}

    def for_moves(self, components: C) -> Family[B, C, S]:
        """The variant that splits and merges components by means of their own virtual records."""
        return self

    def tempered(self, components: C, temperature: float) -> C:
        """Components under which log densities differ so many times less; the same if none do.

        Text and sequences need them, since EM hardly moves a record that has so many cells.
        """
        return components

    def constrained(self) -> Self:
        """The next variant with fewer parameters, for few records; itself if there is none."""
        return self

    def adopt(self, components: C) -> C:
        """Components of a more or a less constrained variant, laid out as ours are."""
        return components

    def discount(self, components: C, weights: np.ndarray) -> float:
        """The nats per record of a fit's likelihood that do not count when optima are compared."""
        return 0.0

    def tolerance(self, components: C, tol: float) -> float:
        """The gain per record at which EM stops, where `tol` is that for an ordinary record."""
        return tol

    @abstractmethod
    def sample(
        self, components: C, schema: Schema, labels: np.ndarray, rng: np.random.Generator
    ) -> B:
        """One record from component labels[i] for each i."""

    @abstractmethod
    def n_parameters(self, components: C) -> int:
        """The number of free parameters, without the mixing weights."""

    def validate(self, components: C, schema: Schema) -> None:
        """Raise DmcError for well-shaped parameters from a file that are no valid model."""
        for name, array in components.items():
            if not np.isfinite(array).all():
                raise DmcError(f"{name} holds a value that is not a finite number")

    def profile(
        self, components: C, weights: np.ndarray, schema: Schema, top: int = 5
    ) -> list[list[Trait]]:
        """What sets each component apart, most telling first, in the user's names and units."""
        return [[] for _ in weights]

    def describe(self, components: C, schema: Schema) -> list[str]:
        """What the fit chose from the data, in a few plain sentences."""
        return []

    def in_units(self, components: C) -> tuple[Family, Components]:
        """The components as users read them, if the parameters are not in the columns' units."""
        return self, components

    # Merging

    def representatives(
        self, components: C, schema: Schema, rng: np.random.Generator
    ) -> tuple[B, int]:
        """m records for each component in turn, and m.

        Merging treats them as the component. With `closed_form`, their mean statistics are the
        component's expected statistics exactly.
        """
        m = 32
        return self.sample(components, schema, np.arange(len(components)).repeat(m), rng), m

    def remoteness(self, components: C, divergences: np.ndarray) -> np.ndarray:
        """How far apart merging takes components with these divergences to be."""
        return divergences

    def virtual_size(self, components: C) -> int:
        """How many virtual records a global model like this needs; 0 to merge in closed form."""
        # Fitting p parameters to m draws costs about p / 2m nats per record.
        return int(np.clip(150 * self.n_parameters(components), 20_000, 400_000))

    # Distances. With None, they are estimated from draws.

    def log_overlaps(self, first: C, second: C) -> np.ndarray | None:
        """[i, j] is the log of the integral of p_i p_j, over `first` followed by `second`."""
        return None

    def l1_distance(self, first: C, second: C) -> float | None:
        """The integral of |p - q| for two single components."""
        return None

    # Other libraries

    def from_external(self, fitted: Any, base: C, schema: Schema) -> tuple[np.ndarray, C]:
        """Weights and components for a model that another library fitted to a site's records."""
        raise DmcError(f"A {type(fitted).__name__} cannot serve as a local {self.name} model.")


def top_traits(
    names: Sequence[str], values: np.ndarray, weights: np.ndarray, scores: np.ndarray, top: int
) -> list[list[Trait]]:
    """Each component's highest-scoring names. values and scores are (components, names)."""
    overall = weights @ values
    ranked = np.argsort(-scores, axis=1, kind="stable")[:, :top]
    return [
        [Trait(names[i], float(own[i]), float(overall[i])) for i in best if score[i] > 0]
        for own, score, best in zip(values, scores, ranked, strict=True)
    ]


def family_named(name: str) -> type[Family]:
    """Files name a registered family, never an import path."""
    if name in _BUILT_IN:
        import_module(f"dmc_dask.families.{_BUILT_IN[name]}")
    if name not in _REGISTERED:
        known = ", ".join(sorted({*_BUILT_IN, *_REGISTERED}))
        raise DmcError(f"Unknown family {name[:40]!r}. Choose from {known}, or import its module.")
    return _REGISTERED[name]
