"""von Mises-Fisher components, for directions: embeddings and text."""

from dmc_dask.families.vmf.family import VonMisesFisher

__all__ = ["VonMisesFisher"]
