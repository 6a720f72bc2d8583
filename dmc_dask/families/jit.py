"""How every kernel is compiled: serial, without the GIL, and cached on disk where possible."""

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
    """The array in the one form for which kernels are compiled: C-ordered and writable."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.writeable else array.copy()
