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


def start_without_blas() -> None:
    """Spare a command a tenth of a second. Call it before other threads may import SciPy.

    Numba's first call imports SciPy's linear algebra only to see whether it is there, and no
    kernel uses it.
    """
    probed = "scipy.linalg.cython_blas"
    if probed not in sys.modules:
        sys.modules[probed] = None  # type: ignore[assignment]
        try:
            _nothing()
        finally:
            del sys.modules[probed]


@kernel
def _nothing() -> None:
    return
