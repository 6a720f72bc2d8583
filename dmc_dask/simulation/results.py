"""What a simulation found, and the folder that holds it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmc_dask.coordinator.summary import versions
from dmc_dask.io.atomic import Location, write_text
from dmc_dask.protocol.files import VERSION
from dmc_dask.report.simulation import simulation_report
from dmc_dask.simulation.plan import Plan

Scores = dict[str, float]


class Measure(NamedTuple):
    title: str
    higher_is_better: bool


MODELS = ("worst local", "average local", "best local", "mean model", "global", "pooled")
MEASURES = {
    "log_likelihood": Measure("Held-out log-likelihood", True),
    "nmi": Measure("NMI with the classes", True),
    "nmi_pooled": Measure("NMI with the pooled fit", True),
    "kl": Measure("KL divergence", False),
    "l1": Measure("L1 distance", False),
    "squared_l2": Measure("Squared L2 distance", False),
    "log_privacy": Measure("Log-privacy, bits", True),
    "membership_auc": Measure("Membership AUC", False),
    "bytes": Measure("Bytes sent", False),
    "seconds": Measure("Processor seconds", False),
}


class Outcome(NamedTuple):
    """One scenario in one trial.

    scores: by model and measure. n_silent: the sites that had too few records to release.
    absent: the columns that some model knows nothing of.
    """

    scores: dict[str, Scores]
    site_sizes: list[int]
    n_held_out: int
    n_silent: int
    absent: list[str]


@dataclass(frozen=True, eq=False)
class Simulation:
    """In a sweep, both tables begin with a column named after the swept setting.

    table: model, measure, and over the trials its mean, sd, median, min, max and their number.
    trials: trial, model, measure, value.
    summary: plain data, as in summary.json; its "results" are the rows of `table`.
    """

    table: pd.DataFrame
    trials: pd.DataFrame
    summary: dict[str, Any]

    @classmethod
    def of(
        cls, plan: Plan, outcomes: Sequence[Sequence[Outcome]], known: bool, seconds: float
    ) -> Simulation:
        """outcomes: by trial and scenario. known: whether a known mixture made the records."""
        keys = [plan.sweep] if plan.sweep else []
        points = [(value,) for value in plan.values] or [()]
        rows = [
            (*point, number, model, measure, trial[i].scores[model][measure])
            for i, point in enumerate(points)
            for model in MODELS
            for measure in MEASURES
            for number, trial in enumerate(outcomes)
            if measure in trial[i].scores[model]
        ]
        trials = pd.DataFrame(rows, columns=[*keys, "trial", "model", "measure", "value"])
        spread = {"mean": "mean", "sd": "std", "median": "median", "min": "min", "max": "max"}
        values = trials.groupby([*keys, "model", "measure"], sort=False)["value"]
        table = values.agg(**spread, trials="size").reset_index()
        first, base, measured = outcomes[0][0], plan.base, set(table["measure"])
        # JSON has no NaN, which is the spread of one trial, and no infinity.
        plain = table.astype(object).where(table.notna() & ~table.isin([np.inf, -np.inf]), None)
        summary = {
            "format": "dmc-simulation",
            "version": VERSION,
            "settings": base.settings.to_json(),
            "seed": base.settings.seed,
            "versions": versions(),
            "timings": {"Trials": seconds},
            "trials": plan.trials,
            "records": sum(first.site_sizes),
            "held_out": first.n_held_out,
            "partition": {
                "name": base.split,
                "sites": base.sites or len(first.site_sizes),
                "skew": base.skew,
                "sizes": first.site_sizes,
            },
            "sweep": plan.sweep and {"name": plan.sweep, "values": list(plan.values)},
            "reference": "truth" if known else "pooled",
            "models": list(MODELS),
            "measures": {name: m._asdict() for name, m in MEASURES.items() if name in measured},
            "results": plain.to_dict("records"),
            "notes": _notes([outcome for trial in outcomes for outcome in trial]),
        }
        return cls(table, trials, summary)

    def __repr__(self) -> str:
        return self.wide().to_string(float_format="{:.4g}".format, na_rep="-")

    def _repr_html_(self) -> str:
        return str(self.wide().to_html(float_format="{:.4g}".format, na_rep="-"))

    def report(self, path: Location, replace: bool = False) -> None:
        """Write the self-contained page that `dmc simulate` writes as report.html."""
        write_text(path, simulation_report(self.summary), replace=replace)

    def wide(self, statistic: str = "mean") -> pd.DataFrame:
        """A row for each model, and a column for each measure."""
        index = list(self.table.columns[: self.table.columns.get_loc("measure")])
        wide = self.table.pivot_table(statistic, index, "measure", sort=False)
        return wide.reindex(columns=list(self.summary["measures"]))


def write_simulation(simulation: Simulation, folder: Path) -> None:
    """Fill a folder that `staged` will put in place."""
    simulation.table.to_csv(folder / "results.csv", index=False)
    simulation.trials.to_csv(folder / "trials.csv", index=False)
    text = json.dumps(simulation.summary, indent=2, ensure_ascii=False)
    (folder / "summary.json").write_text(text + "\n", encoding="utf-8")
    (folder / "report.html").write_text(simulation_report(simulation.summary), encoding="utf-8")


def _notes(outcomes: Sequence[Outcome]) -> list[str]:
    notes = []
    if silent := max(outcome.n_silent for outcome in outcomes):
        notes.append(
            f"Up to {silent} of the sites had too few records to release anything. Their records "
            "count for the pooled fit only."
        )
    if absent := sorted({column for outcome in outcomes for column in outcome.absent}):
        notes.append(
            f"Some models know nothing of {', '.join(map(repr, absent[:10]))}. Where so, all "
            "likelihoods are of the other columns."
        )
    return notes
