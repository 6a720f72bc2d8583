"""Results that appear whole or not at all, and never replace anything unasked."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dmc_dask.errors import DmcError

Location = str | os.PathLike
# These files say that a folder is a finished result, so they are uploaded last.
_MARKERS = ("zarr.json", "summary.json", "model.json")


def is_url(path: Location) -> bool:
    return "://" in os.fspath(path)


def absolute(path: Location) -> str:
    """A path that means the same on a worker with another working folder."""
    return os.fspath(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))


def filesystem(url: Location) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(os.fspath(url))
    except (ImportError, ValueError):
        protocol = os.fspath(url).partition("://")[0][:20]
    raise DmcError(f"{protocol}:// needs an fsspec driver that is not installed (s3fs for s3).")


def check_target(path: Location, replace: bool = False) -> None:
    """Refuse a path that holds anything, so that a run can fail before it does its work."""
    path = _plain(path)
    if is_url(path):
        fs, inner = filesystem(path)
        fs.invalidate_cache()
        taken = fs.isfile(inner) or bool(fs.find(inner))
    else:
        target = Path(path).resolve()
        if Path.cwd().is_relative_to(target):
            raise DmcError(f"{path} holds the working folder. Name a new file or folder.")
        if target.exists() and not (target.is_dir() or target.is_file()):
            raise DmcError(f"{path} is no ordinary file or folder. Name a new one.")
        taken = any(target.iterdir()) if target.is_dir() else target.exists()
    if taken and not replace:
        raise DmcError(f"{path} already exists. Choose another name, or remove it first.")


@contextmanager
def staged(path: Location, *, replace: bool = False) -> Iterator[Path]:
    """A path, not yet made, at which to build a file or folder that then becomes `path`.

    It is a hidden sibling with the same suffix; for a URL it is local, and is uploaded.
    """
    path = _plain(path)
    check_target(path, replace)
    if is_url(path):
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "draft" + Path(path).suffix)
            yield draft
            check_target(path, replace)
            _upload(draft, *filesystem(path))
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _sibling(target, "partial")
    try:
        yield draft
        _flush(draft)
        check_target(path, replace)
        _move(draft, target, replace)
    finally:
        _remove(draft)


def write_text(path: Location, text: str, *, replace: bool = False) -> None:
    with staged(path, replace=replace) as draft:
        draft.write_text(text, encoding="utf-8")


def _plain(path: Location) -> str:
    return os.fspath(path).removeprefix("file://")


def _sibling(target: Path, kind: str) -> Path:
    return target.with_name(f".{target.stem[:40]}.{kind}-{secrets.token_hex(4)}{target.suffix}")


def _files(draft: Path) -> list[Path]:
    return [path for path in draft.rglob("*") if path.is_file()] if draft.is_dir() else [draft]


def _flush(draft: Path) -> None:
    """A full disk may show only now, and a rename may reach the disk before the data."""
    for path in _files(draft):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _move(draft: Path, target: Path, replace: bool) -> None:
    if not target.exists() or (draft.is_file() and target.is_file()):
        draft.replace(target)
    elif draft.is_file() and any(target.iterdir()):
        raise DmcError(f"{target} is a folder, which a file will not replace. Name a file.")
    elif not replace:
        target.rmdir()  # fails if something has just been put there
        draft.rename(target)
    else:
        old = target.rename(_sibling(target, "old"))
        try:
            draft.rename(target)
        except BaseException:
            old.rename(target)
            raise
        _remove(old)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _upload(draft: Path, fs: Any, target: str) -> None:
    """Object stores cannot rename, so upload beside the target and then copy within the store."""
    target = target.rstrip("/")
    files = sorted(_files(draft), key=lambda path: path.parent == draft and path.name in _MARKERS)
    tails = [path.as_posix().removeprefix(draft.as_posix()) for path in files]
    spare = f"{target}.partial-{secrets.token_hex(4)}"
    try:
        for path, tail in zip(files, tails, strict=True):
            fs.makedirs((spare + tail).rpartition("/")[0], exist_ok=True)
            fs.put_file(str(path), spare + tail)
    except BaseException:
        with suppress(OSError):
            fs.rm(spare, recursive=True)
        raise
    # From here a failure leaves the spare, which is then the only whole result.
    if draft.is_dir():
        for old in sorted(fs.find(target), key=lambda name: not name.endswith(_MARKERS)):
            fs.rm_file(old)
    for tail in tails:
        fs.makedirs((target + tail).rpartition("/")[0], exist_ok=True)
        fs.cp_file(spare + tail, target + tail)
    fs.rm(spare, recursive=True)
