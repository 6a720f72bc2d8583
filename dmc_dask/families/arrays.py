"""Records of arrays with named axes.

A family declares the axes of its parameters and statistics. Selecting, pooling, matching columns
across sites, and checking an untrusted file are then written once, here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import Field, dataclass, field, fields
from functools import cache
from itertools import compress
from typing import Any, Self

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.records.blocks import select
from dmc_dask.records.schema import Schema, positions


def axes(*names: str, absent: float = 0.0, sparse: bool = False) -> Any:
    """Declare a float64 array.

    "component" comes first, if at all; an array without it is shared by all components.
    "column" runs over the schema's numeric columns and "slot" over its slots; `absent` fills
    those that a site lacks. Other names are the family's own. A last name that ends in "?" is
    an axis that the array may lack. `sparse` marks a tally over bins of which most stay empty.
    """
    return field(metadata={"axes": names, "absent": absent, "sparse": sparse})


@dataclass(frozen=True, eq=False)
class Arrays:
    def items(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((f.name, getattr(self, f.name)) for f in _fields(type(self)))

    def __len__(self) -> int:
        """The number of components."""
        return len(getattr(self, _by_component(type(self))[0]))

    def __getitem__(self, index: np.ndarray | slice | list[int]) -> Self:
        """Some of the components."""
        own = _by_component(type(self))
        return self._map(lambda f, array: array[index] if f.name in own else array)

    def __getstate__(self) -> dict[str, np.ndarray]:
        return dict(self.items())  # without what the kernels have cached on it

    def _map(self, change: Callable[[Field, np.ndarray], np.ndarray]) -> Self:
        kind = type(self)
        return kind(**{f.name: change(f, getattr(self, f.name)) for f in _fields(kind)})

    def check_shapes(self, n_components: int, schema: Schema) -> None:
        sizes = {"component": n_components, "column": len(schema.numeric)}
        sizes["slot"] = len(schema.slots)
        for f in fields(self):
            shape, names = getattr(self, f.name).shape, f.metadata["axes"]
            optional = bool(names) and names[-1].endswith("?")
            if len(shape) not in (len(names), len(names) - optional) or any(
                sizes.setdefault(name.rstrip("?"), size) != size
                for name, size in zip(names, shape, strict=False)
            ):
                raise DmcError(f"{f.name} has shape {shape}, which does not fit {names}")


@dataclass(frozen=True, eq=False)
class Components(Arrays):
    """The parameters of some components of one family."""

    def conform(self, source: Schema, target: Schema) -> Self:
        """Lay the parameters out by `target`, which holds all the levels of `source`."""
        if source == target:
            return self
        slots = np.full(len(target.slots), -1)
        slots[source.slots_in(target)] = np.arange(len(source.slots))
        indices = {"column": positions(target.numeric, source.numeric), "slot": slots}

        def lay_out(f: Field, array: np.ndarray) -> np.ndarray:
            for axis, name in enumerate(f.metadata["axes"][: array.ndim]):
                if name.rstrip("?") in indices:
                    array = select(array, indices[name.rstrip("?")], f.metadata["absent"], axis)
            return array

        return self._map(lay_out)

    def absent_columns(self, schema: Schema) -> list[str]:
        """The columns for which all per-component parameters are NaN, or all slots 0."""
        absent: list[str] = []
        for f in fields(self):
            array, names = getattr(self, f.name), f.metadata["axes"]
            if _per_component(f) and names[-1] in ("column", "slot"):
                others = tuple(range(array.ndim - 1))
                if names[-1] == "column":
                    absent += compress(schema.numeric, np.isnan(array).all(axis=others))
                elif schema.levels:
                    known = np.add.reduceat(array.any(axis=others), schema.slot_bounds[:-1])
                    absent += compress(schema.categorical, known == 0)
        return list(dict.fromkeys(absent))

    def sharing(self, base: Self) -> Self:
        """Our components with the shared arrays of `base`, and its values where ours are absent."""

        def share(f: Field, array: np.ndarray) -> np.ndarray:
            theirs = getattr(base, f.name)
            return np.where(np.isnan(array), theirs, array) if _per_component(f) else theirs

        return self._map(share)

    @classmethod
    def pool(cls, parts: Sequence[Self], weights: Sequence[float]) -> Self:
        """All the parts' components, and the weighted mean of each shared array."""

        def join(f: Field, _: np.ndarray) -> np.ndarray:
            arrays = [getattr(part, f.name) for part in parts]
            if _per_component(f):
                return np.concatenate(arrays)
            return np.asarray((np.array(arrays).T * weights).T.sum(axis=0) / sum(weights))

        return parts[0]._map(join)


@dataclass(frozen=True, eq=False)
class Statistics(Arrays):
    """Sums over records, one set per component. Those taken under the same components add."""

    def __add__(self, other: Self) -> Self:
        return self._map(lambda f, array: array + getattr(other, f.name))

    def scaled(self, factors: np.ndarray) -> Self:
        """As if component j had seen its records factors[j] times."""
        return self._map(lambda _, array: (array.T * factors).T.copy())


# Small fits would spend a tenth of their time in looking these up.
_fields: Callable[[type], tuple[Field, ...]] = cache(fields)
_by_component: Callable[[type], list[str]] = cache(
    lambda kind: [f.name for f in fields(kind) if _per_component(f)]
)


def _per_component(f: Field) -> bool:
    return bool(f.metadata["axes"][:1] == ("component",))
