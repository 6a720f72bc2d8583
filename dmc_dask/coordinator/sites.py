"""The sites of a run, as their caller names them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import without_password
from dmc_dask.io.files import site_name
from dmc_dask.io.stamps import is_path
from dmc_dask.privacy.release import check_site_name
from dmc_dask.protocol.study import Study


@dataclass(frozen=True)
class Site:
    """One holder of records.

    data: a path, array, frame or list of sequences; None for a remote site.
    weight: its importance in the mean model; by default its record count.
    model: a scikit-learn mixture or hmmlearn models, already fitted, to use as its local model.
    """

    name: str
    data: Any = field(default=None, repr=False)
    weight: float | None = None
    _: KW_ONLY
    model: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_site_name(self.name)
        if isinstance(self.data, str):
            object.__setattr__(self, "data", without_password(self.data))
        weight = 1 if self.weight is None else self.weight
        if not (isinstance(weight, Real) and 0 < weight < math.inf):
            raise DmcError(f"Site {self.name!r} needs a positive weight, not {weight!r}.")
        if self.model is not None and self.remote:
            raise DmcError(
                f"Site {self.name!r} is remote, so it takes no model: one chosen by a coordinator "
                "could single records out. Its owner can fit Site(name, data, model=...) there."
            )

    @property
    def remote(self) -> bool:
        """Whether someone else holds its records, so that it can only be sent requests."""
        return self.data is None


def study_sites(sites: Any, study: Study | None) -> list[Site]:
    """As `as_sites`, and by default those of the study, as remote sites."""
    return as_sites([*map(Site, study.sites)] if study and sites is None else sites)


def as_sites(sites: Any) -> list[Site]:
    """Sites from a list of Site, paths or in-memory data, or from a Dask collection."""
    if hasattr(sites, "to_delayed"):
        if hasattr(sites, "chunks"):
            sites = sites.rechunk({axis: -1 for axis in range(1, sites.ndim)}).to_delayed().ravel()
        else:
            sites = sites.to_delayed()
    elif isinstance(sites, Mapping):
        raise DmcError("To name the sites, pass a list of Site(name, data).")
    elif is_path(sites) or hasattr(sites, "shape") or not isinstance(sites, Iterable):
        raise DmcError("Pass a list with one entry per site, or a Dask array or frame.")
    found = [
        entry
        if isinstance(entry, Site)
        else Site(site_name(entry) if is_path(entry) else f"site{i}", entry)
        for i, entry in enumerate(sites)
    ]
    if not found:
        raise DmcError("There are no sites: name at least one.")
    seen: set[str] = set()
    for site in found:
        if site.name.casefold() in seen:
            raise DmcError(f"Two sites are named {site.name!r}. Rename one of them or its file.")
        seen.add(site.name.casefold())
    return found
