"""Formats that another library reads. Each library is an extra, and is imported on first use."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from dmc_dask.errors import DataError


def library(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise DataError(
            f"This format is read by {name.partition('.')[0]}, which is not installed. "
            f"Run: pip install 'dmc-dask[{extra}]'"
        ) from None
