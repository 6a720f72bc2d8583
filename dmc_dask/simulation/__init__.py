"""What federation would cost: one data set, dealt to sites and fitted in every way."""

from dmc_dask.simulation.results import Simulation
from dmc_dask.simulation.running import simulate

__all__ = ["Simulation", "simulate"]
