"""Arrays that start on a cache line, and a hint to the cache."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dmc_dask.kernels.simd import LANES, intrinsic


def aligned(*shape: int) -> np.ndarray:
    """An empty array that starts on a cache line. In NumPy's own, most vectors straddle two."""
    room = np.empty(math.prod(shape) + LANES)
    start = -room.ctypes.data // room.itemsize % LANES
    return room[start : start + math.prod(shape)].reshape(shape)


def is_aligned(array: np.ndarray) -> bool:
    return not array.ctypes.data % (LANES * array.itemsize)


def filled(values: np.ndarray | float, *shape: int) -> np.ndarray:
    """An aligned array of the values."""
    array = aligned(*shape)
    array[:] = values
    return array


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring array.flat[offset] into the cache. Any offset is harmless."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte], signature)
        address = builder.bitcast(builder.gep(data, [args[1]]), byte)
        builder.call(function, [address, word(0), word(3), word(1)])  # to read, to keep, as data

    return types.void(array, types.intp), build
