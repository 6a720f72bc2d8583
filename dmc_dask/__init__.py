"""One clustering from data that may not be pooled."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `dmc --help` and Dask workers load only what they need.
_HOMES = {
    "CategoricalHMM": "families.hmm",
    "Consensus": "estimators.consensus",
    "DistributedMixture": "estimators.distributed",
    "DmcError": "errors",
    "DmcWarning": "errors",
    "Ensemble": "estimators.ensemble",
    "Gaussian": "families.gaussian",
    "GaussianHMM": "families.hmm",
    "Mixed": "families.mixed",
    "Mixture": "estimators.mixture",
    "Outcome": "findings.outcomes",
    "Privacy": "privacy.policy",
    "Reading": "records.reading",
    "Site": "coordinator.sites",
    "Tabular": "families.tabular",
    "VonMisesFisher": "families.vmf",
    "Waiting": "errors",
    "audit": "estimators.auditing",
    "check": "estimators.findings",
    "describe": "estimators.findings",
    "draft_study": "io.drafts",
    "load": "estimators.mixture",
    "make_key": "io.studies",
    "serve": "site.hosting",
    "simulate": "simulation",
    "to_hmmlearn": "families.hmm",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return import_module(f"{__name__}.metrics")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
