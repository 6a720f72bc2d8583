import os

import pytest
from threadpoolctl import ThreadpoolController

from dmc_dask.kernels import threads


@pytest.mark.parametrize(("setting", "expected"), [("1", 1), ("3,2", 3), ("", 8), ("0", 8)])
def test_the_thread_limit_holds_where_no_blas_is_visible(monkeypatch, setting, expected):
    monkeypatch.setattr(threads, "_blas", lambda: ThreadpoolController().select(user_api=[]))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert threads.allowed_threads() == expected
