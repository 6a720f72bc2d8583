"""The default family for tables, which chooses types, transforms and covariances from the data."""

from dmc_dask.families.tabular.family import Tabular

__all__ = ["Tabular"]
