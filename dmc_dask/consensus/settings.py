"""What a consensus run is asked for."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from dmc_dask.errors import DmcError

METHODS = ("auto", "cspa", "hgpa", "mcla", "supra", "hbgf", "lwea")
MAX_K = 2000


@dataclass(frozen=True)
class Settings:
    n_clusters: int | str
    method: str = "auto"
    refine: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise DmcError(f"There is no method {self.method!r}. Use one of {', '.join(METHODS)}.")
        k = self.n_clusters
        if k != "auto" and not (isinstance(k, Integral) and 1 <= int(k) <= MAX_K):
            raise DmcError(f"The number of clusters must be 'auto' or 1 to {MAX_K}, not {k!r}.")

    @property
    def k(self) -> int | None:
        """None if it is to be chosen."""
        return None if self.n_clusters == "auto" else int(self.n_clusters)
