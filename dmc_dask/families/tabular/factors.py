"""Wide tables: covariances of low rank plus a diagonal, at a cost linear in the columns.

In units of the diagonal's deviations, all components share a few orthonormal axes. Along them each
has a covariance of its own, and across them the variance is 1. Each M-step turns the axes towards
the records' principal ones by one step of subspace iteration, so they too come from sums.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from dmc_dask.families.gaussian import estep
from dmc_dask.families.gaussian.parameters import GaussianComponents, squares
from dmc_dask.families.kmeans import orthonormal
from dmc_dask.families.tabular import filling
from dmc_dask.records.blocks import Table

_MOST = 24  # Further axes of real tables seldom tell clusters apart.
_LOADINGS = 1 << 17  # in all, which bounds the size of the statistics
_CHANCE = 2  # times a mean's sampling variance, which leaves room for the noise on a sum
_BROAD = 1.1  # An axis with less variance than this says too little about a gap to be worth using.
_NEGLIGIBLE = 1e-6  # the share of a component's largest responsibility that is worth a product


def n_factors(d: int) -> int:
    return min(_MOST, d // 2, _LOADINGS // max(d, 1))


def near_axes(
    means: np.ndarray, counts: np.ndarray, diagonal: np.ndarray, axes: np.ndarray, inner: np.ndarray
) -> np.ndarray:
    """Means that lie closer to the axes, as far as the columns go together within clusters.

    Then some directions across the axes also vary much more than the diagonal says. Components
    would gain by spreading out along those, and cut through clusters to do so. And an offset that
    chance could give is dropped, since in many columns it would hold on to any group of records.
    """
    shares = counts / counts.sum()
    offsets = (means - shares @ means) / np.sqrt(diagonal)
    across = offsets - offsets @ axes @ axes.T
    by_chance = _CHANCE * (len(axes) - axes.shape[1]) * (1 - shares) / counts
    kept = np.maximum(1 - by_chance / ((across**2).sum(axis=1) + 1e-300), 0)
    kept *= freedom_across(np.tensordot(shares, inner, 1))
    return np.asarray(means - (1 - kept[:, None]) * across * np.sqrt(diagonal))


def freedom_across(inner: np.ndarray) -> float:
    """The share that is kept of a mean's offset across the axes, from the covariance along them."""
    return 1 / max(float(np.median(np.linalg.eigvalsh(inner))), 1.0)


@dataclass(frozen=True, eq=False)
class Factors:
    """base: the diagonal part, whose variances all components share.

    axes: (columns, q). inner: (components, q, q), the covariances along the axes.
    """

    base: GaussianComponents
    axes: np.ndarray
    inner: np.ndarray

    @cached_property
    def loadings(self) -> np.ndarray:
        """From deviations in a record's own units to its place along the axes."""
        return np.asarray(self.axes / self.base.roots[0][:, None])

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh(self.inner)
        return np.maximum(values, 1e-6), vectors

    @cached_property
    def variances(self) -> np.ndarray:
        along = ((self.axes @ (self.inner - np.eye(self.axes.shape[1]))) * self.axes).sum(axis=2)
        return np.asarray(self.base.filled[1] * (1 + along))

    @cached_property
    def peaks(self) -> np.ndarray:
        """(components, 1): what the axes add to the diagonal part's highest log densities."""
        own, unit = self._along
        return np.asarray(own.packed[2] - unit.packed[2])[:, None]

    def filled(self, numbers: Table) -> Table:
        """With each gap at its expected value under all the components together.

        That costs far less than conditioning under each component. With many columns it differs
        little, since the cells that are left fix a record's place along a few axes.
        """
        if numbers.complete:
            return numbers
        if (whole := self._filled.get(numbers)) is None:
            centre, roots = self.base.filled[0].mean(axis=0), self.base.roots[0]
            offsets = (self.base.filled[0] - centre) @ self.loadings
            values, vectors = np.linalg.eigh((self.inner + squares(offsets, True)).mean(axis=0))
            patterns = (
                self.axes @ vectors[:, values > _BROAD] * np.sqrt(values[values > _BROAD] - 1)
            )
            whole = Table.of_values(filling.filled(numbers.values, centre, roots, patterns))
            self._filled[numbers] = whole
        return whole

    @cached_property
    def _filled(self) -> WeakKeyDictionary[Table, Table]:
        return WeakKeyDictionary()

    def places(self, numbers: Table) -> Table:
        """Of the records along the axes."""
        if (places := self._places.get(numbers)) is None:
            places = Table.of_values(self.filled(numbers).values @ self.loadings)
            # The statistics follow the scores of the same block, so no earlier one is kept.
            self._places.clear()
            self._places[numbers] = places
        return places

    @cached_property
    def _places(self) -> WeakKeyDictionary[Table, Table]:
        return WeakKeyDictionary()

    @cached_property
    def _along(self) -> tuple[GaussianComponents, GaussianComponents]:
        """The components along the axes, and as the diagonal part alone has them there."""
        means, none = self.base.filled[0] @ self.loadings, np.zeros(self.axes.shape[1])
        both = self.inner, np.ones(means.shape)
        own, unit = (GaussianComponents(means, spreads, none, none) for spreads in both)
        return own, unit

    def excess(self, numbers: Table) -> np.ndarray:
        """Half of each record's squared distance from each component."""
        (own, unit), places = self._along, self.places(numbers)
        peaks = self.base.packed[2] + own.packed[2] - unit.packed[2]
        scores = estep.score(self.base, self.filled(numbers))
        scores += estep.score(own, places) - estep.score(unit, places)
        return np.asarray(peaks[:, None] - scores)

    def sums(
        self, numbers: Table, responsibilities: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Of the deviations and their squares, and of the products of places with both."""
        whole, places, along = self.filled(numbers), self.places(numbers), self._along[0]
        moments = estep.tally(self.base, whole, responsibilities)
        second, inner = moments.second, estep.tally(along, places, responsibilities).second
        cross = np.zeros((len(self.inner), *self.axes.shape))
        if not numbers.complete:  # A filled cell lacks the noise of the diagonal part.
            gaps = responsibilities @ np.isnan(numbers.values).astype(float)
            second = second + gaps * self.base.filled[1]
            inner = inner + self.axes.T @ (gaps[:, :, None] * self.axes)
            cross += (gaps * self.base.roots)[:, :, None] * self.axes
        for j, own in enumerate(responsibilities):
            rows = np.flatnonzero(own > _NEGLIGIBLE * own.max(initial=0))
            weighted = (places.values[rows] - along.means[j]) * own[rows, None]
            cross[j] += whole.values[rows].T @ weighted
            cross[j] -= np.outer(self.base.filled[0][j], weighted.sum(axis=0))
        return moments.first, second, inner, cross

    def estimate(self, counts: np.ndarray, shifts: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """The sample covariances along the present axes, about the moved means."""
        return np.asarray(inner / counts[:, None, None] - squares(shifts @ self.loadings, True))

    def turned(
        self,
        counts: np.ndarray,
        shifts: np.ndarray,
        variances: np.ndarray,
        along: np.ndarray,
        inner: np.ndarray,
        cross: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The next diagonal, axes and covariances along them.

        variances: of each column, within the components. along: their pooled sample covariance
        along the present axes. inner: each one's estimate there.
        """
        shares, (d, q), before = counts / counts.sum(), self.axes.shape, self.base.filled[1][0]
        means = self.base.filled[0] + shifts
        offsets = means - shares @ means
        within = cross.sum(axis=0) / counts.sum() - (shifts.T * shares) @ (shifts @ self.loadings)
        product = within + (offsets.T * shares) @ (offsets @ self.loadings)
        patterns = self.axes * self.base.roots[0][:, None]
        left = variances + (patterns * (patterns @ along - 2 * within)).sum(axis=1)
        # The diagonal holds what the axes leave. Its shape is that of the whole variances, or the
        # columns that suit the present clusters would count for ever more. But a column in which
        # they lie far apart is not made much broader than its clusters are.
        variances = np.maximum(variances, self.base.floor)
        shape = variances + np.minimum(shares @ offsets**2, 2 * variances)
        # The noise on a sum can take away all of a column's variance, so none falls fast.
        shape = np.maximum(shape, before * np.median(shape / before) / 3)
        rest = max((left / shape).sum(), 0.01 * (variances / shape).sum()) / (d - q)
        # Fitted axes take up noise that other records keep, as in a regression. With many columns,
        # a variance that is a little too small would make all of those outliers.
        rest *= (1 + min((q + 1) / counts.sum(), 1)) ** 2
        diagonal = np.maximum(shape * rest, self.base.floor)
        axes = orthonormal(product / np.sqrt(diagonal)[:, None] + 1e-9 * self.axes)
        turn, growth = self.axes.T @ axes, np.exp(np.log(before / diagonal).mean())
        inner = np.eye(q) + turn.T @ (inner * growth - np.eye(q)) @ turn
        values, vectors = np.linalg.eigh(inner)
        return diagonal, axes, (vectors * np.maximum(values, 0.01)[:, None, :]) @ vectors.mT

    def scatter(
        self, labels: np.ndarray, deviations: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """What turns deviations drawn from the diagonal part into those of the whole.

        Their places along the axes are drawn anew. The lasting noise on a sum repeats its draws,
        so the axes turn towards those, and to stretch the old places would blow that noise up.
        """
        values, vectors = self.spectrum
        roots = (vectors * np.sqrt(values)[:, None, :]) @ vectors.mT
        places = rng.normal(size=(len(labels), self.axes.shape[1]))
        for j in np.unique(labels):
            places[labels == j] = places[labels == j] @ roots[j]
        places -= np.nan_to_num(deviations) @ self.loadings
        return np.asarray(places @ (self.axes.T * self.base.roots[0]))
