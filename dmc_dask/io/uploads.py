"""Results on object stores, which cannot rename: upload a draft, then copy it within the store.

A draft is marked once it has all arrived, so that anyone can finish a copy that was killed.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dmc_dask.errors import DmcError

# These files say that a folder is a finished result, so they come last and go first. A run
# holds label stores, so the same goes for those at any depth.
_MARKERS = ("/zarr.json", "/summary.json", "/model.json")
_WHOLE = ".whole"


def upload(files: dict[str, Path], fs: Any, drafts: str, target: str) -> None:
    """files: by what follows the target in their names; "" if the result is one file."""
    draft = f"{drafts}/{secrets.token_hex(6)}"
    try:
        for tail, path in files.items():
            _place(fs, fs.put_file, str(path), draft + tail)
        if len(_tails(fs, draft)) < len(files):
            raise DmcError("Another run has just written a result of that name. Choose another.")
    except BaseException:
        with suppress(OSError):
            _remove(fs, draft)
        raise
    fs.pipe_file(draft + _WHOLE, b"whole")
    for tail in reversed(_in_order(_tails(fs, target))):
        if tail.endswith(_MARKERS):
            fs.rm_file(target + tail)
    _copy(fs, draft, target)
    with suppress(FileNotFoundError):
        _remove(fs, drafts)  # also those of uploads that were killed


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
    for tail in _in_order(tails):
        _place(fs, fs.cp_file, draft + tail, target + tail)
    fs.rm_file(draft + _WHOLE)
    _remove(fs, draft)


def _in_order(tails: Iterable[str]) -> list[str]:
    """Each marker follows all that lies below its folder."""
    return sorted(tails, key=lambda tail: (tail.endswith(_MARKERS), -tail.count("/"), tail))


def _tails(fs: Any, path: str) -> set[str]:
    fs.invalidate_cache()
    return {name.removeprefix(path) for name in fs.find(path)}


def _place(fs: Any, copy: Callable[[str, str], None], source: str, path: str) -> None:
    """Make folders only where the store needs them: on S3, `makedirs` creates the bucket."""
    try:
        copy(source, path)
    except FileNotFoundError:
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        copy(source, path)


def _remove(fs: Any, path: str) -> None:
    """File by file, since `rm` takes brackets in a name for a pattern."""
    for tail in _tails(fs, path):
        fs.rm_file(path + tail)
    for folder in sorted(fs.find(path, withdirs=True), reverse=True):
        with suppress(OSError):
            fs.rmdir(folder)
