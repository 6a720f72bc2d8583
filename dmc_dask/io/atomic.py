"""Results that appear whole or not at all, and never replace anything unasked."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from locket import LockError, lock_file

from dmc_dask.errors import DmcError, StorageError
from dmc_dask.io.uploads import finish_copies, upload

Location = str | os.PathLike
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PASSWORD = re.compile(r"://[^/@]*:[^@]*@")
_SIGNED = re.compile(r"://.*[?&][\w-]*(sig|signature|token|secret|key|password)=", re.IGNORECASE)
_SECRET_OPTIONS = re.compile(r"'\w*(secret|token|password|account_key)\w*': '")


def is_url(path: Location) -> bool:
    return "://" in os.fspath(path)


def absolute(path: Location) -> str:
    """A path that means the same on a worker with another working folder."""
    _refuse_password(path := without_password(os.fspath(path)))
    return os.fspath(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))


def is_database(path: Location) -> bool:
    return os.fspath(path).startswith(("postgres://", "postgresql://"))


def without_password(text: str) -> str:
    """A database's address as tasks, messages and files may show it; any other text as it is.

    The whole address stays in the environment, for this process and those that it starts.
    """
    if not is_database(text):
        return text
    bare = re.sub(r"(://[^:/@]*):[^?]*@", r"\1@", re.sub(r"(?<=[?&])password=[^&]*&?", "", text))
    if bare != text:
        os.environ[_variable(bare := bare.rstrip("?&"))] = text
    return bare


def with_password(address: str) -> str:
    return os.environ.get(_variable(address), address)


def _variable(address: str) -> str:
    return f"DMC_DATABASE_{hashlib.sha256(address.encode()).hexdigest()[:16].upper()}"


def refuse_credentials(data: Any) -> None:
    """Refuse a URL or a zarr array that would carry a secret into a task."""
    options = getattr(getattr(getattr(data, "store", None), "fs", None), "storage_options", None)
    if (isinstance(data, str) and _SIGNED.search(data)) or _SECRET_OPTIONS.search(repr(options)):
        raise _credential_error()


def _refuse_password(path: Location) -> None:
    if _PASSWORD.search(os.fspath(path)):
        raise _credential_error()


def _credential_error() -> DmcError:
    return DmcError(
        "A URL or store holds a credential, which would reach tasks, logs and files. Give it to "
        "each process through its environment instead, such as AWS_SECRET_ACCESS_KEY."
    )


def filesystem(url: Location) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    from fsspec.core import url_to_fs

    _refuse_password(url)
    try:
        return url_to_fs(os.fspath(url))
    except (ImportError, ValueError):
        protocol = os.fspath(url).partition("://")[0][:20]
    raise DmcError(f"{protocol}:// needs an fsspec driver that is not installed (s3fs for s3).")


@contextmanager
def reaching(url: Location) -> Iterator[None]:
    """Each store's client has errors of its own, such as for want of credentials."""
    try:
        yield
    except Exception as error:
        denied = isinstance(error, PermissionError) and is_url(url)
        if isinstance(error, DmcError | OSError) and not denied:
            raise
        cause = str(error).rstrip(".")
        raise DmcError(f"{url}: {cause}. Check the store's address and credentials.") from None


@contextmanager
def writing(path: Location, only: Collection[int] | None = None) -> Iterator[None]:
    """Blame `path` for the system's errors, or for those with these numbers `only`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, DmcError) or (only and error.errno not in only):
            raise
        cause = os.strerror(error.errno) if error.errno in _FULL else error.strerror or error
        raise StorageError(f"Cannot write {path}: {str(cause).rstrip('.')}.") from None


def holds(folder: Location, name: str = "") -> bool:
    """Whether a local or remote folder has this file or, without a name, anything."""
    if not is_url(folder):
        path = Path(_plain(folder))
        return (path / name).exists() if name else path.is_dir() and any(path.iterdir())
    fs, inner = filesystem(folder)
    with reaching(folder):
        return bool(fs.find(f"{inner.rstrip('/')}/{name}"))


def check_target(path: Location, replace: bool = False) -> None:
    """Refuse a path that holds anything, so that a run can fail before it does its work.

    What a killed writer left is dealt with first, so that the path holds a whole result or none.
    """
    path = _plain(path)
    if is_url(path):
        fs, drafts, inner = _remote(path)
        fs.invalidate_cache()
        with reaching(path):
            finish_copies(fs, drafts, inner)
            taken = bool(fs.find(inner)) or fs.isfile(inner)
    else:
        target = Path(path).resolve()
        if Path.cwd().is_relative_to(target):
            raise DmcError(f"{path} holds the working folder. Name a new file or folder.")
        _clear(_drafts(target))
        if target.exists() and not (target.is_dir() or target.is_file()):
            raise DmcError(f"{path} is no ordinary file or folder. Name a new one.")
        taken = any(target.iterdir()) if target.is_dir() else target.exists()
    if taken and not replace:
        raise DmcError(
            f"{path} already exists. Choose another name, remove it, or replace it with --force "
            "(replace=True in Python)."
        )


@contextmanager
def staged(path: Location, *, replace: bool = False) -> Iterator[Path]:
    """A path, not yet made, at which to build a file or folder that then becomes `path`.

    It is in a hidden sibling and has the same suffix; for a URL it is local, and is uploaded.
    """
    path = _plain(path)
    check_target(path, replace)
    remote, target = is_url(path), Path(path).resolve()
    place = f"{path}, which is first built in {tempfile.gettempdir()}" if remote else path
    with ExitStack() as stack:
        with writing(place):
            workshop: Any = tempfile.TemporaryDirectory() if remote else _workshop(target)
            draft = Path(stack.enter_context(workshop), f"partial{target.suffix}")
        try:
            with writing(place, only=_FULL):  # the caller's other errors may concern other files
                yield draft
        except DmcError as error:  # a result within this one knows only the draft's path
            error.args = (str(error).replace(str(draft), path),)
            raise
        with writing(path):
            if not remote:
                _flush(draft)
            check_target(path, replace)
            if remote:
                files = {f.as_posix().removeprefix(draft.as_posix()): f for f in _files(draft)}
                with reaching(path):
                    upload(files, *_remote(path))
            else:
                _move(draft, target, replace)


def sweep(folder: Path) -> None:
    """Clear up after writers that were killed anywhere below a folder."""
    for drafts in list(folder.rglob(".*.partial")):
        _clear(drafts)


def write_text(path: Location, text: str, *, replace: bool = False) -> None:
    with staged(path, replace=replace) as draft:
        draft.write_bytes(text.encode())  # the same line ends, and so hashes, on every system


def _plain(path: Location) -> str:
    return os.path.expanduser(os.fspath(path).removeprefix("file://"))


@contextmanager
def _workshop(target: Path) -> Iterator[Path]:
    """A folder of our own. A lock, which dies with its process, tells it from a dead writer's."""
    folder = _drafts(target) / secrets.token_hex(6)
    try:
        folder.mkdir(parents=True)
        with lock_file(str(folder.with_suffix(".lock"))):
            yield folder
    finally:
        _dismantle(folder)


def _remote(url: str) -> tuple[Any, str, str]:
    """A URL's file system, and there the folder of its drafts and its own path."""
    fs, inner = filesystem(url)
    folder, slash, name = inner.rstrip("/").rpartition("/")
    if not slash:
        raise DmcError(f"{url} is a whole bucket. Name a file or folder within it.")
    return fs, f"{folder}/{_drafts(Path(name))}", f"{folder}/{name}"


def _drafts(target: Path) -> Path:
    name = target.name
    return target.with_name(f".{name[:40]}.{zlib.crc32(os.fsencode(name)):08x}.partial")


def _clear(drafts: Path) -> None:
    for lock in list(drafts.glob("*.lock")):
        with suppress(LockError, OSError), lock_file(str(lock), timeout=0):
            _dismantle(lock.with_suffix(""))


def _dismantle(folder: Path) -> None:
    for old in folder.glob("old/*"):  # set aside to be replaced
        if not (target := folder.parent.with_name(old.name)).exists():
            old.rename(target)
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # others may be writing too
        folder.with_suffix(".lock").unlink(missing_ok=True)
        folder.parent.rmdir()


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
        aside = draft.with_name("old")
        aside.mkdir()
        target.rename(aside / target.name)
        draft.rename(target)
        aside.rename(draft.with_name("replaced"))  # never to be put back half deleted
