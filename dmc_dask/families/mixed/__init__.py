"""Components over numeric and categorical columns."""

from dmc_dask.families.mixed.family import Mixed

__all__ = ["Mixed"]
