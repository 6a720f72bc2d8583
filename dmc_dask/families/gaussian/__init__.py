"""Gaussian components, with missing cells marginalised."""

from dmc_dask.families.gaussian.family import Gaussian

__all__ = ["Gaussian"]
