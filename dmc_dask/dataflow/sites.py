"""Sites, and the one wrapper through which every task that touches records runs.

Records are never a task's argument, result or exception: a task gets a name or a path, loads
the records itself, and returns only what may leave.
"""

from __future__ import annotations

import logging
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from dmc_dask.dataflow.floor import agreed_reading
from dmc_dask.errors import DataError, DmcError, SiteError
from dmc_dask.io.files import find_files
from dmc_dask.io.ledger import Ledger
from dmc_dask.kernels.threads import serial_blas
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import check_site_name
from dmc_dask.records.reading import Reading

T = TypeVar("T")
PLUGIN = "dmc-site"
# Shown by `dmc worker`. Any client can have it forwarded, so it says only what leaves anyway.
site_log = logging.getLogger("dmc_dask.site")


@dataclass(frozen=True)
class Site:
    """One holder of records.

    data: a path, array, frame or list of sequences; None if only its worker knows the path.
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
        weight = 1 if self.weight is None else self.weight
        if not (isinstance(weight, Real) and 0 < weight < math.inf):
            raise DmcError(f"Site {self.name!r} needs a positive weight, not {weight!r}.")


@dataclass(frozen=True)
class Holding:
    """A site as its own tasks see it.

    floor: the owner's policy, which a coordinator cannot lower.
    home: where a remote site keeps its labels and logs.
    own_reading: the owner's part of `reading`.
    ledger: where its budget is kept, if not in the user's state folder.
    max_releases: how many different releases a gated worker makes in all.
    """

    name: str
    data: Any = field(repr=False)
    reading: Reading = field(default_factory=Reading)
    floor: Privacy | None = None
    home: Path | None = None
    threads: int = 1
    own_reading: Reading = field(default_factory=Reading)
    ledger: Ledger | None = None
    max_releases: int = 100


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def site_name(path: str | os.PathLike) -> str:
    """A file's stem; for a glob, its folder's name."""
    path = Path(path)
    while re.search(r"[*?]", path.name):
        path = path.parent
    stem = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
    return stem or path.resolve().name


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


def run_at_site(
    name: str, data: Any, reading: Reading, threads: int, task: Callable[..., T], *args: Any
) -> T:
    """Call task(holding, *args), and let only a safe message out if it fails."""
    holding = _held(name, reading) if data is None else _given(name, data, reading)
    try:
        with serial_blas():  # its idle threads spin, and would take the other workers' cores
            return task(replace(holding, threads=threads), *args)
    except DmcError as error:
        kind, message = type(error), str(error)
        if isinstance(error, DataError) and holding.floor and holding.floor.epsilon:
            message = _describe(error, holding)  # even a row's number depends on the records
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in a library's Rust code is no Exception
        if not is_path(holding.data):
            raise  # the records are the caller's own
        kind, message = SiteError, _describe(error, holding)
    site_log.info("A request failed. %s", message)
    # Raised out here, since even `from None` sends the original along as its context.
    raise kind(f"Site {name!r}: {message}")


def _own_holding() -> Holding | None:
    """The site whose worker runs this task, if it is one's."""
    with suppress(KeyError, ValueError):  # Dask is not in use, or this is no worker
        plugin = sys.modules["distributed"].get_worker().plugins.get(PLUGIN)
        return getattr(plugin, "holding", None)
    return None


def _given(name: str, data: Any, reading: Reading) -> Holding:
    """Naming a path on a site's machine must not get round its owner's policy."""
    own = _own_holding() if is_path(data) else None
    if own is None:
        return Holding(name, data, reading)
    asked, held = ({os.path.realpath(f.path) for f in find_files(d)} for d in (data, own.data))
    if asked & held:
        raise SiteError(f"Site {own.name!r} holds that file. Ask for it with --site {own.name}.")
    return Holding(name, data, reading, own.floor, ledger=own.ledger)


def _held(name: str, reading: Reading) -> Holding:
    from distributed import secede

    holding = _own_holding()
    if holding is None or holding.name != name:
        raise SiteError(f"The worker that claims site {name!r} was not started by `dmc worker`.")
    secede()  # a task stuck on a dead disk cannot be stopped, and must not block later ones
    merged = agreed_reading(name, holding.reading, reading, holding.floor)
    return replace(holding, reading=merged, own_reading=holding.reading)


def _describe(error: BaseException, holding: Holding) -> str:
    if isinstance(error, OSError) and error.errno:
        return f"{os.strerror(error.errno)}."
    where = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{type(error).__name__} in {Path(where.filename).name}, line {where.lineno}."
    if holding.home:
        # A failure here would leave the site with the first error attached.
        with suppress(OSError), (holding.home / "errors.log").open("ab") as log:
            log.write("".join(traceback.format_exception(error)).encode(errors="replace"))
            return message + " The site's owner has the details in errors.log."
    return message + " Its message is withheld, as it may quote a record."
