"""What a user should be told: of a run, from its releases alone, and of a file being labelled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dmc_dask.io.runs import Run
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.rounds import Report
from dmc_dask.records.blocks import Block, Table
from dmc_dask.records.schema import Schema, column_key, positions, union

_DRAWS = 200
_OTHER_UNITS = 8  # from this factor; a smaller one may well be a true difference between sites


class Outline(NamedTuple):
    """Enough of some records to see whether others are written in the same way.

    scales: (2, numeric columns), the median and the distance between the quartiles, NaN where
    unknown. None for records without units.
    """

    schema: Schema
    scales: np.ndarray | None = None

    @classmethod
    def of_records(cls, block: Block) -> Outline:
        if not (isinstance(block, Table) and block.values.size):
            return cls(block.schema)
        values = np.sort(block.values[:: -(-len(block) // _DRAWS)], axis=0)  # NaN comes last
        counts = np.isfinite(values).sum(axis=0)
        low, middle, high = np.take_along_axis(values, counts * [[1], [2], [3]] // 4, axis=0)
        return cls(block.schema, np.array([middle, high - low]))

    @classmethod
    def of_model(cls, model: Model) -> Outline:
        if model.family.sequential or model.family.allows_sparse:
            return cls(model.schema)
        outline = cls.of_records(model.draw(_DRAWS, generator(0, "outline"))[0])
        if outline.scales is not None and (absent := model.absent_columns()):
            outline.scales[:, np.isin(model.schema.numeric, absent)] = np.nan
        return outline

    def mismatches(self, other: Outline, here: str, there: str) -> Iterator[tuple[str, str]]:
        """Each column that seems to be spelled or measured differently, with a note on it."""
        theirs = {column_key(name): set(known) for name, known in other.schema.levels.items()}
        for name, known in self.schema.levels.items():
            if known and (others := theirs.get(column_key(name))) and others.isdisjoint(known):
                note = f"Column {name!r} has none of the levels {here} that it has {there}."
                yield name, f"{note} Check that they are spelled alike."
        if self.scales is None or other.scales is None:
            return
        at = positions(self.schema.numeric, other.schema.numeric)
        ours, usual = self.scales, np.where(at < 0, np.nan, other.scales[:, at])
        for j in np.flatnonzero(_in_other_units(ours, usual) | _in_other_units(usual, ours)):
            name = self.schema.numeric[j]
            note = (
                f"Column {name!r} is about {ours[0, j]:.3g} {here}, but {usual[0, j]:.3g} {there}."
            )
            yield name, f"{note} Check that its units agree."


def run_notes(run: Run, outlines: Mapping[str, Outline]) -> Iterator[str]:
    summary, sites, k = run.summary, run.summary["sites"], run.model.n_components
    for name, cause in summary["left_out"].items():
        yield f"Site {name!r} is left out. {cause}"
    for name, cause in summary["lost"].items():
        yield f"Site {name!r} was lost. Its release counts, but it has no labels. {cause}"
    yield from _absent_columns(sites)
    largest, mismatches = max(sites, key=lambda name: sites[name]["records"]), dict[str, str]()
    for name, outline in outlines.items():
        mismatches.update(outline.mismatches(outlines[largest], f"at {name}", f"at {largest}"))
    yield from list(mismatches.values())[:5]
    if (asked := summary["settings"]["n_components"]) != "auto" and k < asked:
        yield (
            f"The releases support only {k} of the {asked} components asked for, so the model "
            "has fewer."
        )
    if k > 1 and all(r.model.n_components == 1 and r.asked[1] is None for r in run.releases):
        noisy = any(release.privacy.epsilon for release in run.releases)
        yield (
            "No site had the records for more than one component, so the clusters only tell the "
            f"sites apart{', or their noise. Try a larger epsilon' if noisy else ''}."
        )


def weight_notes(reports: Mapping[str, Report]) -> Iterator[str]:
    """Whoever gives one site a weight of 2 hardly means it to count for two records."""
    unweighted = [name for name, report in reports.items() if report.weight == report.n_records]
    slight = [name for name, report in reports.items() if report.weight < report.n_records / 10]
    if unweighted and slight:
        total = sum(report.weight for report in reports.values())
        share = sum(reports[name].weight for name in slight) / total
        yield (
            f"Only {share:.1%} of the weight lies with {_listed(slight)}, since a site without a "
            f"weight counts its records. Give a weight to {_listed(unweighted)} too."
        )


def labelling_notes(model: Model, outlines: Sequence[Outline]) -> Iterator[str]:
    """outlines: of the first block of records, and of each later one with another schema."""
    absent = [name for each in outlines for name in model.schema.missing_from(each.schema)]
    if absent and not model.family.has_terms(model.components):  # an absent term counts 0
        names = _listed([*dict.fromkeys(absent)])
        yield f"The file lacks {names}, so the labels rest on the other columns."
    if outlines:
        levels = union(each.schema for each in outlines).levels
        whole = Outline(replace(outlines[0].schema, levels=levels), outlines[0].scales)
        for _, note in whole.mismatches(Outline.of_model(model), "here", "in the model"):
            yield note


def _in_other_units(large: np.ndarray, small: np.ndarray) -> np.ndarray:
    """Units multiply the median and the spread alike. A median near zero says nothing."""
    with np.errstate(all="ignore"):
        ratios = large / small
        alike = ratios.max(axis=0) < 3 * ratios.min(axis=0)
        return alike & (ratios.min(axis=0) >= _OTHER_UNITS) & (abs(small[0]) > small[1] / 2)


def _absent_columns(sites: Mapping[str, Any]) -> Iterator[str]:
    lacking: dict[str, list[str]] = {}
    for name, site in sites.items():
        for column in site["absent_columns"]:
            lacking.setdefault(column, []).append(name)
    for column, names in lacking.items():
        outcome = "plays no part" if len(names) == len(sites) else "is learned from the other sites"
        yield f"Column {column!r} is absent or too sparse at {_listed(names)}, so it {outcome}."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
