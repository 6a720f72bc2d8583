"""Every column by cluster: as traits, as a plot and as a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.records.schema import natural_order
from dmc_dask.report.grids import Cell, Row, row_name
from dmc_dask.report.plots import COLOURS, SOFT, Axis, Figure, Plot, colour
from dmc_dask.report.words import digits_for, percent

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_NAMED = 72  # rows that the plot names; of more, it names one panel of the most telling
_PANEL = 24  # rows, which fill about half a printed page
_RUNS = 200  # points on a line over many columns, about one for every two pixels
_SHADES = (0.2, 0.8)  # Cohen's small and large effects, in standard deviations
_STATISTICS = ("n", "missing", "mean", "sd", "q1", "median", "q3", "share", "overall", "overall_sd")


@dataclass(frozen=True, eq=False)
class Profile:
    """A row is a number, a term or one level of a category. Arrays are (rows, clusters).

    values: means, or shares of a level; NaN where withheld. overall: (rows,), of everyone.
    scores: how far the values lie from the overall ones, in `unit`.
    details: further columns of the `clusters` table.
    """

    keys: Sequence[tuple[str, str]]
    values: np.ndarray
    overall: np.ndarray
    scores: np.ndarray
    unit: str
    details: Mapping[str, np.ndarray]

    @classmethod
    def of_table(cls, table: DataFrame, k: int) -> Profile:
        pairs = list(zip(table["column"], table["level"], strict=True))
        places = {key: i for i, key in enumerate(dict.fromkeys(pairs))}
        at = np.array([places[key] for key in pairs], int), table["cluster"].to_numpy(int)
        found = {name: np.full((len(places), k), np.nan) for name in _STATISTICS}
        for name, array in found.items():
            array[at] = table[name].to_numpy(float)
        is_level = np.array([bool(level) for _, level in places], bool)
        overall, spread = (np.fmax.reduce(found[name], 1) for name in ("overall", "overall_sd"))
        # A level's deviation has a floor, or a few holders of a rare one would set the scale.
        spread[is_level] = np.sqrt(np.maximum(overall * (1 - overall), 0.05))[is_level]
        values = np.where(is_level[:, None], found["share"], found["mean"])
        scores = (values - overall[:, None]) / np.where(spread > 0, spread, np.inf)[:, None]
        return cls(list(places), values, overall, scores, "standard deviations", found)

    @classmethod
    def of_terms(cls, model: Model) -> Profile:
        """The table lists only the telling terms, so all of them come from the model."""
        outline, rng = model.outline, generator(0, "terms")
        means = outline.family.representatives(outline.components, model.schema, rng)[0]
        values = means.to_data().toarray().T
        overall, keys = values @ outline.weights, [(term, "") for term in model.schema.numeric]
        return cls(keys, values, overall, values - overall[:, None], "mean weight", {})

    def traits(self, cluster: int, top: int = 5) -> list[dict[str, Any]]:
        """The cluster's most telling columns. A category is told by the level that it favours."""
        scores = np.nan_to_num(self.scores[:, cluster])
        scores = np.where([bool(level) for _, level in self.keys], scores, np.abs(scores))
        return [
            {
                "name": row_name(*self.keys[i]),
                "value": float(self.values[i, cluster]),
                "overall": float(self.overall[i]),
                "share": bool(self.keys[i][1]),
            }
            for rank, i in enumerate(np.argsort(-scores, kind="stable")[:top])
            if scores[i] > (_SHADES[0] if rank else 0)
        ]

    def telling(self, most: int, among: Sequence[int] | None = None) -> list[int]:
        """All rows if they are few. Else the clusters pick in turn, and their picks are grouped."""
        rows = np.arange(len(self.keys)) if among is None else np.array(among, int)
        if len(rows) <= most:
            return rows.tolist()
        scores = np.nan_to_num(self.scores[rows])
        order = np.argsort(-(np.abs(scores) if self.details else scores), axis=0, kind="stable")
        picked = list(dict.fromkeys(rows[order[:most]].ravel().tolist()))[:most]
        return sorted(picked, key=self._ranks.__getitem__)

    @cached_property
    def _ranks(self) -> np.ndarray:
        """Each row's place when they are sorted by the cluster that is highest, and how high."""
        scores = np.nan_to_num(self.scores)
        return np.lexsort((-scores.max(axis=1), scores.argmax(axis=1))).argsort()

    # The plot

    @cached_property
    def plotted(self) -> list[int]:
        """Of two levels, the first only mirrors the second."""
        counts, last = Counter(column for column, _ in self.keys), dict(self.keys)
        return [
            i
            for i, (column, level) in enumerate(self.keys)
            if (counts[column] != 2 or level == last[column]) and np.isfinite(self.scores[i]).any()
        ]

    @property
    def is_wide(self) -> bool:
        return len(self.plotted) > MAX_NAMED

    def figures(self) -> Iterator[Figure]:
        """Panels of at most ten clusters, so that no two share a colour."""
        rows, k = self.plotted, self.values.shape[1]
        if not rows or k == 1:
            return
        for first in range(0, k, len(COLOURS)):
            clusters = range(first, min(first + len(COLOURS), k))
            if self.is_wide:
                yield self._named(self.telling(_PANEL, rows), clusters, rows)
                yield self._overview(rows, clusters)
            else:
                for part in np.array_split(rows, -(-len(rows) // _PANEL)):
                    yield self._named(part.tolist(), clusters, rows)

    def _named(self, rows: list[int], clusters: range, scaled: list[int]) -> Figure:
        reach = self.scores[scaled][np.isfinite(self.scores[scaled])]
        x = Axis.of(f"Difference from overall, in {self.unit}", [reach.min(), reach.max()])
        drawn = Plot(x, [row_name(*self.keys[i]) for i in rows])
        drawn.line([0, 0], [drawn.y.low, drawn.y.high], SOFT, 1)
        # Each cluster is shifted a little within the row, so that equal values do not hide it.
        places = {
            j: np.add(drawn.rows, 8 * ((j - clusters[0] + 0.5) / len(clusters) - 0.5))
            for j in clusters
        }
        for j in reversed(clusters):
            drawn.line(self.scores[rows, j], places[j], colour(j), 1.5, opacity=0.6)
        for at, i in enumerate(rows):
            shown = self._format(i)
            for j in reversed(clusters):
                if np.isfinite(self.scores[i, j]):
                    tip = f"Cluster {j}: {shown(self.values[i, j])} ({shown(self.overall[i])})"
                    drawn.badge(*drawn.at(self.scores[i, j], places[j][at]), j, tip)
        return drawn

    def _overview(self, rows: list[int], clusters: range) -> Figure:
        ordered = np.nan_to_num(self.scores[sorted(rows, key=self._ranks.__getitem__)])
        runs = np.array_split(np.arange(len(rows)), min(len(rows), _RUNS))
        places = [run.mean() + 1 for run in runs]
        means = np.array([ordered[run].mean(axis=0) for run in runs])[:, clusters]
        x = Axis.of(f"All {len(rows):,} columns, sorted by their highest cluster", [0, len(rows)])
        y = Axis.of(f"Difference from overall, in {self.unit}", [means.min(), means.max()])
        drawn = Plot(x, y, height=300)
        for j, line in zip(clusters, means.T, strict=True):
            drawn.line(places, line, colour(j), 1.5)
        for j, line in zip(clusters, means.T, strict=True):
            drawn.badge(*drawn.at(places[line.argmax()], line.max()), j)
        return drawn

    # The table

    def rows(self, chosen: Sequence[int], brief: bool = False) -> list[Row]:
        """The first cell of each is that of everyone."""
        scores = np.nan_to_num(self.scores)
        if not self.details:  # Terms have no deviations, so the most telling one sets the scale.
            scores = 2 * scores / (scores.max() or 1)
        shades = (np.sign(scores) * np.digitize(np.abs(scores), _SHADES)).astype(int)
        rows = []
        for i in chosen:
            shown, cells = self._format(i), []
            for j, (value, shade) in enumerate(
                zip(self.values[i].tolist(), shades[i].tolist(), strict=True)
            ):
                full = not brief and self.details
                cell = self._cell(i, j, shown) if full else Cell(shown(value))
                cells.append(cell._replace(shade=shade) if shade else cell)
            rows.append(Row(row_name(*self.keys[i]), [Cell(shown(self.overall[i])), *cells]))
        return rows

    def index(self, most: int, per_page: int) -> list[list[Row]]:
        """The rows in alphabetical order, in pages."""
        order = sorted(
            self.telling(most), key=lambda i: natural_order(row_name(*self.keys[i]).casefold())
        )
        rows = self.rows(order, brief=True)
        return [rows[start : start + per_page] for start in range(0, len(rows), per_page)]

    def _format(self, i: int) -> Any:
        if self.keys[i][1]:
            return lambda share: percent(share, 1)
        if not self.details:
            return "{:z.4f}".format  # A term's weight is at most 1.
        # Two digits of the narrowest cluster's deviation show all that could matter.
        spreads = [sd for sd in self.details["sd"][i].tolist() if sd > 0]
        return digits_for([*self.values[i].tolist(), float(self.overall[i])], _narrowest(spreads))

    def _cell(self, i: int, j: int, shown: Any) -> Cell:
        n, missing, mean, sd, q1, median, q3, share = (
            self.details[name][i, j] for name in _STATISTICS[:8]
        )
        gaps = [f"{missing:,.0f} missing"] if missing >= 0.5 else []
        if self.keys[i][1]:
            first = i == 0 or self.keys[i - 1][0] != self.keys[i][0]
            return Cell(shown(share) + (f" ({n:,.0f})" if n == n else ""), gaps * first)
        middle = [f"{shown(median)} [{shown(q1)}, {shown(q3)}]"] if median == median else []
        return Cell(shown(mean) + (f" ({shown(sd)})" if sd == sd else ""), middle + gaps)


def _narrowest(spreads: Sequence[float]) -> float | None:
    """A cluster that is all but constant would ask for digits without end."""
    return max(min(spreads), max(spreads) / 100) if spreads else None
