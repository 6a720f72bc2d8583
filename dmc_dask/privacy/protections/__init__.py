"""What the gate knows about each family."""

from dmc_dask.families import Family
from dmc_dask.privacy.protections.base import Protection
from dmc_dask.privacy.protections.gaussian import GaussianProtection, MixedProtection
from dmc_dask.privacy.protections.hmm import NormalProtection, SymbolProtection
from dmc_dask.privacy.protections.vmf import VmfProtection

_OWN: dict[str, type[Protection]] = {
    "gaussian": GaussianProtection,
    "mixed": MixedProtection,
    "vmf": VmfProtection,
    "categorical-hmm": SymbolProtection,
    "gaussian-hmm": NormalProtection,
}


def protection_of(family: Family) -> Protection:
    return _OWN.get(family.name, Protection)(family)
