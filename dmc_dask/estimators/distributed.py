"""One mixture from many sites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from dmc_dask.coordinator.mail import Post, open_post, resumed
from dmc_dask.coordinator.settings import Settings, as_names, global_family
from dmc_dask.coordinator.sites import study_sites
from dmc_dask.dataflow.runner import session
from dmc_dask.dataflow.runs import flow_over, run_labels
from dmc_dask.estimators.base import BaseMixture, warn
from dmc_dask.families.base import Family
from dmc_dask.findings.outcomes import Outcome, Outcomes
from dmc_dask.io.atomic import Location, absolute, write_text
from dmc_dask.io.runs import Run
from dmc_dask.io.studies import read_study
from dmc_dask.kernels.seeds import as_seed
from dmc_dask.mixture.shapes import Compound
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.files import model_json
from dmc_dask.protocol.study import Study
from dmc_dask.records.reading import Reading


class DistributedMixture(BaseMixture):
    """A mixture fitted to records that stay at their sites.

    Tasks run on the current Dask client, or else on threads in this process.

    Parameters
    ----------
    n_components : int, range or "auto"
        The number of clusters, or the numbers to choose from.
    family : Family, optional
        By default `Tabular()`, which chooses types, transforms and covariances from the records.
    compound : "auto" or bool
        Whether a cluster may be several components. "auto" allows it in the default family.
    local_components : int, one int per site, or "auto"
        By default finer than the global model, as far as the site's size allows.
    local_family : Family, default `family`
    n_virtual : int or "auto"
        Virtual records for the refit. 0 merges in closed form only.
    rounds : int or "auto"
        The most exchanges of summed statistics after the releases. "auto" goes on until the fit
        has settled, and with 0 only the releases leave the sites.
    privacy : Privacy, default Privacy()
    n_init : int
        Restarts of the refit.
    init : "merge" or "sample"
        Start the refit from merges of the released components, or from the virtual records.
    outcomes : list of str or Outcome, optional
        Columns to describe by cluster, and not to cluster on. "days:died" is a time to an event.
    treatment : str, optional
        A column by whose levels the outcomes are also split.
    allow_difference : list of str, optional
        Columns in which the sites really differ, although it looks like a mistake.
    reading : Reading, optional
        Which columns of the sites' files and frames are ids or to be ignored, and so on.
    min_sites : int, optional
        Go on without sites that are absent or fail, as long as this many remain.
    timeout : float, optional
        Seconds to wait for a remote site. By default 3,600 for an answer and 30 for a heartbeat.
    study : path, optional
        A study's file, whose columns and policy apply. `privacy` can only be stricter.
    home, mailbox, once : optional
        To ask the study's sites through its mailbox: the folder with the coordinator's key, and a
        folder or URL. With `once`, a call raises `Waiting` where it would wait. Call it again.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    model_, mean_model_ : Model
    releases_ : list of Release
    tables_ : dict of frames, as a run's tables/NAME.csv; see docs/findings.md
    choices_ : list of str, what was chosen from the records
    criterion_ : dict, for each number of clusters that was tried; lower is better
    summary_ : dict, as a run's summary.json
    """

    def __init__(
        self,
        n_components: int | range | str = "auto",
        family: Family | None = None,
        *,
        compound: Compound = "auto",
        local_components: int | str | Sequence[int] = "auto",
        local_family: Family | None = None,
        n_virtual: int | str = "auto",
        rounds: int | str = "auto",
        privacy: Privacy | None = None,
        n_init: int = 8,
        init: str = "merge",
        outcomes: Sequence[str | Outcome] | None = None,
        treatment: str | None = None,
        allow_difference: Sequence[str] | None = None,
        reading: Reading | None = None,
        min_sites: int | None = None,
        timeout: float | None = None,
        study: Study | Location | None = None,
        home: Location | None = None,
        mailbox: Location | None = None,
        once: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.family = family
        self.compound = compound
        self.local_components = local_components
        self.local_family = local_family
        self.n_virtual = n_virtual
        self.rounds = rounds
        self.privacy = privacy
        self.n_init = n_init
        self.init = init
        self.outcomes, self.treatment = outcomes, treatment
        self.allow_difference = allow_difference
        self.reading = reading
        self.min_sites = min_sites
        self.timeout = timeout
        self.study, self.home, self.mailbox, self.once = study, home, mailbox, once
        self.random_state = random_state

    def fit(self, sites: Any = None, y: Any = None) -> Self:
        """sites: a list of Site, paths, arrays, frames or sequence lists; or a Dask collection.

        With a study, by default its own sites.
        """
        study, post = self._study_and_post()
        settings = Settings(
            n_components=self.n_components,
            family=(family := global_family(self.family, self.local_family)),
            local_family=self.local_family or family,
            local_components=self.local_components,
            n_virtual=self.n_virtual,
            rounds=self.rounds,
            privacy=self.privacy or (study.privacy if study else Privacy()),
            seed=as_seed(self.random_state),
            n_init=self.n_init,
            init=self.init,
            reading=self._reading(),
            min_sites=self.min_sites,
            study=study,
            outcomes=Outcomes.of(self.outcomes, self.treatment),
            allow_difference=as_names(self.allow_difference),
            compound=self.compound,
        )
        sites = study_sites(sites, study)
        with (
            resumed(post, "fit", sites, settings.to_json(), seed=self.random_state) as mail,
            session("Fit", timeout=self.timeout) as (runner, progress),
        ):
            run = flow_over(runner, progress, sites, settings, mail=mail).fit(sites)
        self._adopt(run.model, settings.seed)
        self.mean_model_, self.summary_, self.tables_ = run.mean_model, run.summary, run.tables
        self.choices_ = run.summary["choices"]
        self.criterion_ = {point["k"]: point["value"] for point in run.summary["criterion"]}
        self.releases_ = run.releases
        self.n_iter_, self.converged_ = len(run.summary["convergence"]), run.summary["converged"]
        for note in run.summary["notes"]:
            warn(note)
        return self

    def report(
        self, path: Location, replace: bool = False, figures: Location | None = None
    ) -> None:
        """Write the self-contained page that `dmc fit` writes as report.html.

        figures: a folder in which to save its figures too, as SVG.
        """
        from dmc_dask.report.run import run_report

        write_text(path, run_report(self._run(), figures, replace), replace=replace)

    def _run(self) -> Run:
        return Run(self._fitted(), self.mean_model_, self.releases_, self.summary_, self.tables_)

    def _study_and_post(self) -> tuple[Study | None, Post | None]:
        study = None if self.study is None else read_study(self.study)
        return study, open_post(study, self.home, self.mailbox, self.once, self.timeout, warn)

    def _reading(self) -> Reading:
        return self.reading or Reading()

    def _result_html(self) -> str | None:
        from dmc_dask.report.notebook import show_run

        return show_run(self._run(), type(self).__name__) if hasattr(self, "summary_") else None

    def label(
        self,
        sites: Any = None,
        folder: Location = "labels",
        replace: bool = False,
        probabilities: bool = False,
    ) -> dict[str, str]:
        """Have each site write <folder>/<site>.zarr, and return the stores by site.

        A remote site writes under its own `--home` instead. probabilities: keep every cluster's.
        """
        model, (study, post) = self._fitted(), self._study_and_post()
        sites = study_sites(sites, study)
        given = (model, sites, self._reading(), absolute(folder), replace)
        with resumed(post, "label", sites, post and model_json(model)) as mail:
            answers, missing = run_labels(
                *given, self.min_sites, self.timeout, study, mail, probabilities
            )
        for name, cause in missing.items():
            warn(f"Site {name!r} has no labels. {cause}")
        return {name: answer.store for name, answer in answers.items()}
