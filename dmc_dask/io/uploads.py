"""Results on object stores, which cannot rename: upload a draft, then copy it within the store.

A draft is marked once it has all arrived, so that anyone can finish a copy that was killed.
"""

from __future__ import annotations

import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from dmc_dask.errors import DmcError

# These files say that a folder is a finished result, so they come last and go first.
_MARKERS = ("/zarr.json", "/summary.json", "/model.json")
_WHOLE = ".whole"


def upload(files: dict[str, Path], fs: Any, drafts: str, target: str) -> None:
    """files: by what follows the target in their names; "" if the result is one file."""
    draft = f"{drafts}/{secrets.token_hex(6)}"
    try:
        for tail, path in files.items():
            _make_parent(fs, draft + tail)
            fs.put_file(str(path), draft + tail)
        if len(_tails(fs, draft)) < len(files):
            raise DmcError("Another run has just written a result of that name. Choose another.")
    except BaseException:
        with suppress(OSError):
            fs.rm(draft, recursive=True)
        raise
    fs.pipe_file(draft + _WHOLE, b"whole")
    for tail in _tails(fs, target) & set(_MARKERS):
        fs.rm_file(target + tail)
    _copy(fs, draft, target)
    with suppress(FileNotFoundError):
        fs.rm(drafts, recursive=True)  # also those of uploads that were killed


def finish_copies(fs: Any, drafts: str, target: str) -> None:
    """Harmless if the writer is still alive, since both copy the same files."""
    for name in fs.find(drafts, maxdepth=1):
        if name.endswith(_WHOLE):
            _copy(fs, name.removesuffix(_WHOLE), target)


def _copy(fs: Any, draft: str, target: str) -> None:
    tails, old = _tails(fs, draft), _tails(fs, target)
    if not fs.exists(draft + _WHOLE):  # someone else has finished, and is removing the draft
        return
    for tail in old - tails:
        fs.rm_file(target + tail)
    for tail in sorted(tails, key=_MARKERS.__contains__):
        _make_parent(fs, target + tail)
        fs.cp_file(draft + tail, target + tail)
    fs.rm_file(draft + _WHOLE)
    fs.rm(draft, recursive=True)


def _tails(fs: Any, path: str) -> set[str]:
    fs.invalidate_cache()
    return {name.removeprefix(path) for name in fs.find(path)}


def _make_parent(fs: Any, path: str) -> None:
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
