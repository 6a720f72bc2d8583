"""The scikit-learn face of the shared-label flow."""

from __future__ import annotations

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted

from dmc_dask.consensus.settings import Settings
from dmc_dask.coordinator.consensus import Outcome
from dmc_dask.dataflow.runs import run_consensus
from dmc_dask.errors import DmcWarning
from dmc_dask.estimators.display import Displayed
from dmc_dask.io.atomic import Location, write_text
from dmc_dask.kernels.seeds import as_seed


class BaseConsensus(Displayed, ClusterMixin, BaseEstimator):
    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        method: str = "auto",
        refine: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.method = method
        self.refine = refine
        self.random_state = random_state

    def report(self, path: Location, replace: bool = False) -> None:
        """Write the self-contained page that `dmc consensus` writes beside its labels."""
        from dmc_dask.report.consensus import consensus_report

        check_is_fitted(self, "summary_")
        write_text(path, consensus_report(self.summary_), replace=replace)

    def _result_html(self) -> str | None:
        from dmc_dask.report.notebook import show_consensus

        fitted = hasattr(self, "summary_")
        return show_consensus(self.summary_, type(self).__name__) if fitted else None

    def _settings(self) -> Settings:
        return Settings(self.n_clusters, self.method, bool(self.refine), as_seed(self.random_state))

    def _keep(self, outcome: Outcome) -> Self:
        summary, labelled = outcome
        for note in summary["notes"]:
            warnings.warn(note, DmcWarning, stacklevel=3)
        self.labels_, self.confidence_, self.ids_, *_ = labelled
        self.summary_ = summary
        self.anmi_, self.candidates_ = summary["anmi"], summary["candidates"]
        self.method_ = summary["chosen"]
        self.agreement_ = np.array([each["agreement"] for each in summary["inputs"]], float)
        self.n_clusters_, self.n_unlabelled_ = len(summary["sizes"]), summary["unlabelled"]
        return self


class Consensus(BaseConsensus):
    """One clustering from several labelings of the same objects.

    Runs on the current Dask client, or else on threads in this process.

    n_clusters: a number, or "auto".
    method: "auto", "cspa", "hgpa", "mcla", "supra", "hbgf" or "lwea".
    refine: also move objects to raise ANMI. "auto" always tries that.

    After `fit`:

    labels_: (objects,), -1 for an object that nobody labelled.
    confidence_: (objects,), from 0 to 1.
    anmi_: the result's mean NMI with the labelings.
    candidates_: the ANMI of each candidate, by name. method_ names the one chosen.
    agreement_: (labelings,), each one's NMI with the result; NaN if it played no part.
    n_clusters_, n_unlabelled_: counts.
    summary_: all but the arrays, as plain data.
    """

    def fit(
        self, labelings: Any, y: None = None, *, weights: Any = None, output: Location | None = None
    ) -> Self:
        """labelings: (objects, labelings); an array, frame, Dask array or zarr array.

        weights: one per labeling, or a mapping from column names.
        output: a new .zarr, .csv or .parquet path. A zarr store is written chunk by chunk, and
            labels_ and confidence_ are then its arrays, so nothing large is held in memory.
        """
        return self._keep(run_consensus(labelings, self._settings(), weights, output))
