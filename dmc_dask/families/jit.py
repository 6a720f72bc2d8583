"""How every kernel is compiled: serial, without the GIL, and cached on disk where possible."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile for calls from Python and from other kernels.

    Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
    Each combination of argument types, layouts and writability compiles anew: pass one.
    """
    jit = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
    try:
        return cast(F, jit(cache=True)(function))
    except RuntimeError:  # no writable cache folder (numba/numba#5566)
        return cast(F, jit()(function))


def plain(array: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """C-ordered and writable, so that a kernel is compiled once. It is copied only if need be."""
    if array.dtype == dtype and array.flags.carray:
        return array
    return np.array(array, dtype, order="C")


def start_lean() -> None:
    """Spare a command a sixth of a second. Call it before other threads may import anything.

    Numba's first call imports two libraries only to see whether they are there; we need neither.
    """
    hidden = [name for name in ("scipy.linalg.cython_blas", "cffi") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        _nothing()
    finally:
        for name in hidden:
            del sys.modules[name]


@kernel
def _nothing() -> None:
    return
