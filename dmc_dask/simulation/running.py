"""`simulate`: plan the trials, run them in parallel, and tabulate them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dmc_dask.coordinator.progress import Listener
from dmc_dask.coordinator.settings import Settings, check_count, global_family
from dmc_dask.dataflow.runner import session
from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family
from dmc_dask.io.atomic import Location, absolute
from dmc_dask.io.stamps import is_path
from dmc_dask.io.studies import read_study
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.study import Study
from dmc_dask.records.reading import Reading
from dmc_dask.simulation.datasets import Drawn, Given
from dmc_dask.simulation.plan import Plan, Scenario, swept
from dmc_dask.simulation.results import Simulation
from dmc_dask.simulation.trial import run_trial

_STAGE = "Running the trials"


def simulate(
    data: Any,
    n_components: int | range | str,
    family: Family | None = None,
    *,
    sites: int | None = None,
    partition: str = "even",
    skew: float | None = None,
    by: Any = None,
    label: Any = None,
    n_records: int | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    trials: int = 5,
    held_out: float = 0.2,
    divergences: bool = False,
    local_family: Family | None = None,
    privacy: Privacy | None = None,
    reading: Reading | None = None,
    study: Study | Location | None = None,
    random_state: int = 0,
    listener: Listener | None = None,
    **settings: Any,
) -> Simulation:
    """Deal one data set to sites, and compare each site alone, one joint run, and pooling.

    Trials run on the current Dask client, or else on threads in this process.

    Parameters
    ----------
    data : a path, array, frame, sparse matrix or list of sequences; or a fitted mixture
        From a mixture, each trial draws `n_records` records (5,000), and holds out further ones.
    sites : int, default 5
    partition : "even", "dirichlet", "unequal" or "paper"
        "dirichlet" and "paper" skew the classes; without `label`, the pooled fit's clusters.
    skew : float
        The Dirichlet concentration (0.2), the largest site over the smallest (10), or how many
        times the usual share a site gets of its own classes (2.67).
    by, label : a column's name, or a value for each record
        Each record's site, in place of a partition, and its true class. Neither is fitted.
    sweep : {name: values}
        For one of n_virtual, local_components, skew, sites, epsilon and rounds.
    held_out : float
        The share of the records on which the models are scored.
    divergences : bool
        Also measure KL, L1 and squared L2 from the pooled fit, as always from a known mixture.
    study : the path of a study, whose columns and policy apply
    listener : function of a stage's name, the trials done and their number
    **settings
        As for `DistributedMixture`: local_components, n_virtual, rounds, n_init, init.
    """
    truth = getattr(data, "model_", data)
    known = isinstance(truth, Model)
    if known and (label is not None or by is not None):
        raise DmcError("Records drawn from a mixture have no columns for --label or --by.")
    if n_records is not None and not known:
        raise DmcError("--records is for drawing from a known mixture: give a fitted model.")
    if by is not None and partition != "even":
        raise DmcError("--by already says where each record is. Leave out --partition.")
    check_count("random_state", random_state, -(2**63), 2**63)
    if study is not None:
        family, privacy, reading = read_study(study).applied(family, privacy, reading)
    family = family or (truth.family if known else global_family(None, local_family))
    settings = {"rounds": "auto"} | settings
    settings |= {"privacy": privacy or Privacy(), "seed": int(random_state)}
    fitting = Settings(n_components, family, local_family or family, **settings)
    if by is None:
        scenario = Scenario(fitting, partition, 5 if sites is None else sites, skew)
    else:
        scenario = Scenario(fitting, "column", sites, skew)
    plan = Plan(scenario, *swept(sweep), trials, held_out, divergences)

    source: Drawn | Given
    if known:
        if family.name != truth.family.name:
            raise DmcError(f"The known mixture is {truth.family.name}, so the family must be too.")
        check_count("n_records", n_records := 5000 if n_records is None else n_records, 1, 10**9)
        source = Drawn(truth, round(n_records / (1 - held_out)))
    else:
        data = absolute(data) if is_path(data) else data
        source = Given(data, family, reading or Reading(), label, by)
    with session("Simulation", listener) as (runner, progress):

        def run_trials() -> list[Any]:
            shared = runner.share(source)
            pending = [runner.submit("trial", run_trial, shared, plan, i) for i in range(trials)]
            return progress.gather(_STAGE, runner, pending)

        outcomes = runner.attempt(run_trials)
    return Simulation.of(plan, outcomes, known, progress.seconds[_STAGE])
