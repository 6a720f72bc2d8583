"""Components that are hidden Markov models of sequences."""

from typing import Any

from dmc_dask.errors import DmcError
from dmc_dask.families.hmm.categorical import CategoricalHMM
from dmc_dask.families.hmm.chain import HiddenMarkov
from dmc_dask.families.hmm.gaussian import GaussianHMM

__all__ = ["CategoricalHMM", "GaussianHMM", "to_hmmlearn"]


def to_hmmlearn(fitted: Any) -> list[Any]:
    """An hmmlearn model for each component of a fitted or loaded mixture, or of its `model_`."""
    model = getattr(fitted, "model_", fitted)
    if not isinstance(getattr(model, "family", None), HiddenMarkov) or not hasattr(model, "schema"):
        raise DmcError(
            "Only a fitted mixture of CategoricalHMM or GaussianHMM converts to hmmlearn."
        )
    return model.family.to_hmmlearn(model.components, model.schema)
