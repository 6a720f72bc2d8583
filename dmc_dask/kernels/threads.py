"""How many threads our kernels may use, and keeping BLAS from adding its own."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def allowed_threads() -> int:
    """As many as BLAS may use, so that the usual ways to limit threads also limit ours."""
    if counts := [library.num_threads for library in _blas().lib_controllers]:
        return min(counts)
    # threadpoolctl does not see Apple's Accelerate. The setting may list one count per level.
    asked, cores = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip(), os.cpu_count()
    return int(asked) if asked.isdecimal() and int(asked) else cores or 1


class _SerialBlas:
    """BLAS's thread count is global, so the first to enter lowers it and the last restores it."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit.enter_context(_blas().limit(limits=1))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.close()


serial_blas = _SerialBlas()
