"""Sums to which no record adds much, for the families that differential privacy covers."""

from dmc_dask.errors import DmcError
from dmc_dask.families import Family
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.mixed import Mixed
from dmc_dask.families.tabular import Tabular
from dmc_dask.families.vmf import VonMisesFisher
from dmc_dask.privacy.bounded.base import BoundedSums
from dmc_dask.privacy.bounded.tables import BoundedTables
from dmc_dask.privacy.bounded.vmf import BoundedResultants


def bounded_sums(family: Family) -> BoundedSums:
    """Raises DmcError for a family that differential privacy does not cover."""
    if isinstance(family, Gaussian | Mixed | Tabular):
        return BoundedTables(family)
    if not isinstance(family, VonMisesFisher):
        raise DmcError(
            f"Differential privacy covers tables and the vmf family, not {family.name}. "
            "Without epsilon, the default gate applies."
        )
    if family.tfidf:
        raise DmcError(
            "tfidf takes its weights from the records, which epsilon forbids. "
            "Weight the terms by public frequencies beforehand, or leave out tfidf."
        )
    return BoundedResultants(family)
