"""The mathematics of each kind of component. All that an outside family needs is here."""

from dmc_dask.errors import DataError
from dmc_dask.families.arrays import Components, Statistics, axes
from dmc_dask.families.base import Family, Trait, top_traits
from dmc_dask.families.kmeans import kmeans
from dmc_dask.families.posterior import one_hot
from dmc_dask.records.blocks import Sequences, SparseRows, Table
from dmc_dask.records.schema import Schema

__all__ = [
    "Components",
    "DataError",
    "Family",
    "Schema",
    "Sequences",
    "SparseRows",
    "Statistics",
    "Table",
    "Trait",
    "axes",
    "kmeans",
    "one_hot",
    "top_traits",
]
