"""The part of a page that is drawn from the tables: of a run, or of a model at other sites."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dmc_dask.families.hmm.parameters import NormalChains
from dmc_dask.findings.stability import VALID
from dmc_dask.io.atomic import Location, write_text
from dmc_dask.mixture.model import Model
from dmc_dask.report.grids import Cell, Row, row_name
from dmc_dask.report.outcomes import Outcome, outcomes
from dmc_dask.report.plots import Figure
from dmc_dask.report.profiles import Profile
from dmc_dask.report.render import MAX_ROWS, render
from dmc_dask.report.sequences import mean_figures, state_figures
from dmc_dask.report.words import NONE, digits_for, percent

if TYPE_CHECKING:
    from pandas import DataFrame

_MAX_CELLS = 500_000  # in the index of columns, which then takes about 10 MB
_SHOWN_CELLS = 3000  # in a table with every statistic
_SIDE_BY_SIDE = 12  # sites


class Pages:
    """What the pages and the terminal show of a model's tables.

    facts: a summary's "findings". unit: what the tables count.
    """

    def __init__(
        self,
        model: Model,
        tables: Mapping[str, DataFrame],
        facts: Mapping[str, Any],
        unit: str = "people",
    ) -> None:
        self.model, self.tables, self.facts, self.k = model, tables, facts, model.n_clusters
        self.counted = facts["source"] == "records"
        self.is_text = model.family.has_terms(model.components)
        # The order of the steps can tell sequences of numbers apart, which no table shows.
        self.has_dynamics = isinstance(model.components, NormalChains)
        self.unit = unit
        self.firmness = "stability" if "stability" in tables["sizes"] else "replication"
        self.saved: dict[str, Figure] = {}

    def save(self, name: str, figures: Iterable[Figure | None]) -> list[Figure]:
        """The figures, which `saved` now holds under file names that no user has chosen."""
        kept = [figure for figure in figures if figure]
        self.saved |= {f"{name}{f'-{i}' * (i > 1)}.svg": f for i, f in enumerate(kept, 1)}
        return kept

    @cached_property
    def profile(self) -> Profile:
        if self.is_text:
            return Profile.of_terms(self.model)
        table = self.tables["clusters"]
        # A state's share is of the steps, so the number of sequences does not belong beside it.
        return Profile.of_table(
            table.assign(n=np.nan) if self.model.family.sequential else table, self.k
        )

    @cached_property
    def clusters(self) -> list[dict[str, Any]]:
        """The rows of `sizes`, each with what sets the cluster apart."""
        rows = self.tables["sizes"].to_dict("records")
        modelled = traits(self.model) if self.has_dynamics else None
        for row in rows:
            j = row["cluster"]
            row["traits"] = modelled[j] if modelled else self.profile.traits(j)
            if (terms := self.tables.get("terms")) is not None:
                row["words"] = list(terms["term"][terms["cluster"] == j])
        return rows

    @cached_property
    def outcomes(self) -> list[Outcome]:
        found = list(outcomes(self.tables, self.k, self.facts["treatment"]))
        for i, outcome in enumerate(found, 1):
            self.save(f"outcome{i}", outcome.figures)
        return found

    @cached_property
    def withheld(self) -> str:
        """What a dash means, if a cluster's size or an outcome has one."""
        cells = (cell for each in self.outcomes for row in each.rows for cell in row.cells)
        if self.tables["sizes"]["n"].notna().all() and all(cell.text != NONE for cell in cells):
            return ""
        return f"A dash stands for a withheld figure, with too few {self.unit} or events behind it."

    def state_figures(self) -> list[Figure]:
        if "states" in self.tables:
            return self.save("states", state_figures(self.tables["states"]))
        return self.save("means", mean_figures(self.model)) if self.has_dynamics else []

    def column_rows(self) -> list[Row]:
        most = min(MAX_ROWS, _SHOWN_CELLS // self.k)
        if len(self.profile.keys) > most:  # The index has them all.
            most = min(most, 40)
        return self.profile.rows(self.profile.telling(most))

    def index(self) -> list[list[Row]]:
        n_rows = min(len(self.profile.keys), _MAX_CELLS // (self.k + 1))
        return self.profile.index(n_rows, max(25, -(-n_rows // 100)))

    def site_rows(self, first: Collection[str] = ()) -> list[Row]:
        """Of the sites that are large enough to tell. Shading compares a site with all of them."""
        table = self.tables["sites"]
        usual = self.tables["sizes"]["share"].to_numpy(float)
        table = table[table.groupby("site")["share"].transform("count") > 0]
        # Cohen's h, with his bars for a small and a large difference of proportions
        gaps = _angle(table["share"].to_numpy(float)) - _angle(usual[table["cluster"]])
        shades = np.sign(np.nan_to_num(gaps)) * np.digitize(np.abs(gaps), (0.2, 0.8))
        cells: dict[str, list[Cell]] = {}
        for row, shade in zip(table.itertuples(), shades.astype(int).tolist(), strict=True):
            text = percent(row.share)
            if row.share == row.share:
                text = f"≈{text}" if row.estimated else f"{text} ({row.n:,.0f})"
            cells.setdefault(row.site, []).append(Cell(text, (), shade))
        return [Row(site, cells[site]) for site in sorted(cells, key=lambda s: s not in first)]

    def side_by_side(self, first: Collection[str] = ()) -> tuple[list[str], list[Row]]:
        """Some sites, and each column's quartiles or each level's share at them."""
        if (checks := self.tables.get("checks")) is None:
            return [], []
        first = {*first, *(each["site"] for each in self.facts["mismatches"])}
        sizes = checks.groupby("site")["n"].max().fillna(0)
        sites = sorted(sizes.index, key=lambda site: (site not in first, -sizes[site]))
        sites, rows = sites[:_SIDE_BY_SIDE], []
        groups = checks[checks["site"].isin(sites)].groupby(["column", "level"], sort=False)
        for _, ((column, level), part) in zip(range(MAX_ROWS), groups, strict=False):
            shown = digits_for(part["median"], (part["q3"] - part["q1"]).median())
            cells = {}
            for r in part.itertuples():
                gaps = [f"{percent(r.missing)} missing"] * bool(r.missing > 0)
                middle = [f"[{shown(r.q1)}, {shown(r.q3)}]"] * bool(r.q1 == r.q1)
                cells[r.site] = Cell(percent(r.share) if level else shown(r.median), middle + gaps)
            rows.append(Row(row_name(column, level), [cells.get(s, Cell(NONE)) for s in sites]))
        return sites, rows

    def page(
        self, template: str, figures: Location | None = None, replace: bool = False, **values: Any
    ) -> str:
        """figures: a folder in which to save those that the page shows."""
        page = render(template, found=self, stable=VALID, **values)
        for name, figure in self.saved.items() if figures is not None else ():
            write_text(f"{figures}/{name}", figure.__html__() + "\n", replace=replace)
        return page


def _angle(shares: np.ndarray) -> np.ndarray:
    return np.asarray(2 * np.arcsin(np.sqrt(shares.clip(0, 1))))


def traits(model: Model, top: int = 5) -> list[list[dict[str, Any]]]:
    """What sets each cluster apart in a model. share: whether the values are those of a level."""
    numeric, has_levels = set(model.schema.numeric), bool(model.schema.levels)
    return [
        [trait._asdict() | {"share": has_levels and trait.name not in numeric} for trait in own]
        for own in model.profiles(top)
    ]
