"""Whether two sets of records, or records and a model, spell and measure their columns alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block, Table
from dmc_dask.records.schema import Schema, column_key, positions, union

_DRAWS = 200
_OTHER_UNITS = 8  # from this factor; a smaller one may well be a true difference between sites
_OF_MODELS: WeakKeyDictionary[Model, Outline] = WeakKeyDictionary()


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


def labelling_notes(model: Model, outlines: Sequence[Outline]) -> Iterator[str]:
    """outlines: of the first block of records, and of each later one with another schema."""
    absent = [name for each in outlines for name in model.schema.missing_from(each.schema)]
    if absent and not model.family.has_terms(model.components):  # an absent term counts 0
        names = listed([*dict.fromkeys(absent)])
        yield f"The file lacks {names}, so the labels rest on the other columns."
    if outlines:
        levels = union(each.schema for each in outlines).levels
        whole = Outline(replace(outlines[0].schema, levels=levels), outlines[0].scales)
        yield from model_mismatches(model, whole)


def model_mismatches(model: Model, records: Outline) -> list[str]:
    if model not in _OF_MODELS:  # Drawing would take longer than to label a few records.
        _OF_MODELS[model] = Outline.of_model(model)
    return [note for _, note in records.mismatches(_OF_MODELS[model], "here", "in the model")]


def _in_other_units(large: np.ndarray, small: np.ndarray) -> np.ndarray:
    """Units multiply the median and the spread alike. A median near zero says nothing."""
    with np.errstate(all="ignore"):
        ratios = large / small
        alike = ratios.max(axis=0) < 3 * ratios.min(axis=0)
        return alike & (ratios.min(axis=0) >= _OTHER_UNITS) & (abs(small[0]) > small[1] / 2)


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
