"""How every kernel is compiled: serial, without the GIL, and cached on disk where possible."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])
_CONFIG: Any = numba.config  # its settings appear only at run time
_CONFIGURING = threading.Lock()


def kernel(function: F) -> F:
    """Compile for calls from Python and from other kernels.

    Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
    Each combination of argument types, layouts and writability compiles anew: pass one.
    """
    jit = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
    with _CONFIGURING:
        if (folder := _cache_folder()) is None:
            return cast(F, jit()(function))
        # Numba reads this setting as it wraps a function, so other libraries keep their own.
        theirs, _CONFIG.CACHE_DIR = _CONFIG.CACHE_DIR, folder
        try:
            return cast(F, jit(cache=True)(function))
        finally:
            _CONFIG.CACHE_DIR = theirs


def plain(array: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """C-ordered and writable, so that a kernel is compiled once. It is copied only if need be."""
    if array.dtype == dtype and array.flags.carray:
        return array
    return np.array(array, dtype, order="C")


@cache
def _cache_folder() -> str | None:
    """A folder for this state of all the kernels' sources; None if it cannot be written to.

    Numba checks only a kernel's own file, and would miss a change in a kernel that it calls.
    """
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        if b"@kernel" in (source := path.read_bytes()) or b"from numba import" in source:
            digest.update(source)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(_CONFIG.CACHE_DIR or Path(home, "dmc"), f"kernels-{digest.hexdigest()[:16]}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return None
    return str(folder)
