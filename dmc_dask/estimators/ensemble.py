"""The scikit-learn face of `dmc ensemble`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from dmc_dask.coordinator.ensemble import make_recipes
from dmc_dask.coordinator.mail import open_post, resumed
from dmc_dask.coordinator.sites import study_sites
from dmc_dask.dataflow.runs import run_ensemble
from dmc_dask.estimators.base import warn
from dmc_dask.estimators.consensus import BaseConsensus
from dmc_dask.io.atomic import Location
from dmc_dask.io.studies import read_study
from dmc_dask.protocol.study import Study
from dmc_dask.records.reading import Reading


class Ensemble(BaseConsensus):
    """Cluster each view of the same objects where it is held, and combine the labelings.

    Takes the arguments of `Consensus` and has its fitted attributes, with the objects' `ids_`.
    Each of the next three is one value for all views, or a list with one for each.

    family: of the mixtures. By default, Gaussians on a view's principal axes.
    clusterer: a scikit-learn clusterer to use in place of mixtures.
    local_clusters: components per mixture. "auto" is n_clusters, or else chosen by BIC.
    reading: how to read the views. Reading(id="...") joins them on that column; without it,
        their rows are matched by position, unless a view is at a remote site.
    study, home, mailbox, once: as for `DistributedMixture`.
    """

    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        family: Any = None,
        clusterer: Any = None,
        local_clusters: Any = "auto",
        method: str = "auto",
        refine: bool = False,
        reading: Reading | None = None,
        study: Study | Location | None = None,
        home: Location | None = None,
        mailbox: Location | None = None,
        once: bool = False,
        random_state: Any = 0,
    ) -> None:
        super().__init__(n_clusters, method=method, refine=refine, random_state=random_state)
        self.family = family
        self.clusterer = clusterer
        self.local_clusters = local_clusters
        self.reading = reading
        self.study, self.home, self.mailbox, self.once = study, home, mailbox, once

    def fit(
        self,
        views: Sequence[Any] | None = None,
        y: None = None,
        *,
        segmentations: Sequence[Any] = (),
        weights: Mapping[str, float] | None = None,
        output: Location | None = None,
    ) -> Self:
        """views: a list of Site, paths, frames or arrays. With a study, by default its sites.

        segmentations: a list of paths, frames or arrays of further labelings.
        weights: by the name of a view, or of a column of segmentations.
        output: a new .zarr, .csv or .parquet path.
        """
        study = None if self.study is None else read_study(self.study)
        post = open_post(study, self.home, self.mailbox, self.once, None, warn)
        sites, settings = study_sites(views, study), self._settings()
        if not isinstance(segmentations, list | tuple):
            segmentations = [segmentations]
        recipes = make_recipes(
            len(sites), settings, self.local_clusters, self.family, self.clusterer
        )
        reading = self.reading or Reading()
        given = (sites, recipes, segmentations, reading, settings, weights, output)
        with resumed(post, "ensemble", sites, recipes, settings, seed=self.random_state) as mail:
            return self._keep(run_ensemble(*given, study=study, mail=mail))
