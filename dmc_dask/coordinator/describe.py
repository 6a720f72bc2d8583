"""An existing model at other sites: its tables there, and how well its clusters replicate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dmc_dask.coordinator.findings import Findings, counted, findings_of, model_estimates
from dmc_dask.coordinator.outcomes import Survey
from dmc_dask.coordinator.quorum import Quorum, named_columns
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.settings import Settings
from dmc_dask.coordinator.sites import Site
from dmc_dask.coordinator.sums import Exhausted, Sums
from dmc_dask.errors import DmcError, TooFewRecords
from dmc_dask.findings.features import OTHER
from dmc_dask.findings.stability import PATTERN, VALID, jaccard
from dmc_dask.findings.tables import Counts
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.outlines import listed
from dmc_dask.protocol.messages import JoinRequest
from dmc_dask.protocol.sums import ModelsQuery
from dmc_dask.records.schema import Schema

if TYPE_CHECKING:
    import pandas as pd

_LENGTHS = (1.0, 2.0, 4.0)  # of the EM steps that one exchange compares
_SETTLED = 1e-3  # nats a person
_MOST_ROUNDS = 8
_MOVED = 1.0  # deviations, beyond which a cluster describes other people than it did
_FAR = 3.0  # A column whose values are typically so many deviations out is partly clipped.
_UNKNOWN = 0.25  # of a column's values, in levels that the model lacks


def describe(
    quorum: Quorum,
    runner: Runner,
    sites: Sequence[Site],
    model: Model,
    settings: Settings,
    run: str,
) -> Findings:
    """settings.rounds: the most in which the model is refitted there, for the comparison."""
    outcomes, schema = settings.outcomes, model.schema
    if settings.privacy.epsilon:
        raise DmcError("The tables are not differentially private, so they take no epsilon.")
    if both := set(outcomes.columns) - set(
        Schema(outcomes.columns).missing_from(replace(schema, named=True))
    ):
        raise DmcError(f"The model was fitted on {min(both)!r}, so that cannot be an outcome.")
    columns = named_columns(settings.reading, sites, outcomes.columns)
    request = JoinRequest(
        run=run,
        columns=columns.model_copy(update={"only": schema.columns if schema.named else ()}),
        family=model.family,
        privacy=settings.privacy,
        join="masked" if any(site.remote for site in sites) else "plain",
    )
    sums, survey = Sums.joined(quorum, runner, sites, request), Survey(outcomes)
    rounds = _MOST_ROUNDS if settings.rounds == "auto" else int(settings.rounds)
    sums.carry(survey.steps())
    try:
        counts = counted(sums, model, survey, refitted=_refitted(sums, model, rounds))
    except Exhausted as error:
        few = "The sites have too few people between them for any table."
        raise TooFewRecords(
            few if not sums.exchanges and not sums.allowed else str(error)
        ) from None
    found = findings_of(counts, outcomes, [site.name for site in sites], {})
    with np.errstate(all="ignore"):
        sizes, columns = _compared(counts, found.tables)
        clusters, notes = _mismatched(counts, found.tables["clusters"])
    notes += [f"Site {name!r} is left out. {cause}" for name, cause in quorum.missing.items()]
    facts = found.facts | {"replication": list(_verdicts(sizes, columns))}
    return replace(
        found,
        tables=found.tables | {"sizes": sizes, "clusters": clusters},
        facts=facts,
        notes=notes + sums.notes + found.notes,
    )


def _refitted(sums: Sums, model: Model, rounds: int) -> Model | None:
    """Where EM takes the model on these sites' records. One sum is left for the tables."""
    candidates, score, latest = [model], -np.inf, None
    with suppress(Exhausted):
        while sums.exchanges < rounds and sums.allowed > 1:
            totals = sums.ask(
                f"Round {sums.exchanges + 1}", [ModelsQuery(models=tuple(candidates))]
            )
            best = max(totals[0], key=lambda each: each.score)
            candidates = [_grouped(best.step(length), model) for length in _LENGTHS]
            latest, gain, score = candidates[0], best.score - score, best.score
            if gain < _SETTLED:
                break
    return latest


def _grouped(moved: Model, model: Model) -> Model:
    whole = model.clusters is not None and moved.n_components == model.n_components
    return moved.grouped(model.cluster_of) if whole else moved


def _mismatched(counts: Counts, clusters: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The table without the figures that clipping has bent, and notes on the unlike columns."""
    cells, features, notes = counts.columns, counts.plan.features, []
    squares = (cells.squares / cells.table.rulers.scales**2).sum(axis=0)
    squares -= 3 * np.linalg.norm(cells.noise_on(2) / cells.table.rulers.scales**2, axis=0)
    squares /= np.maximum(cells.observed.sum(axis=0), max(counts.least, 1))
    worst_first = (features.labels[j] for j in np.argsort(-squares) if squares[j] > _FAR**2)
    if features.terms is None and (far := [name for name, level in worst_first if not level]):
        notes.append(
            f"Values of {listed(far)} lie far from their clusters. Check the units and the codes "
            f"for gaps, starting with {far[0]}: a mistake there also spoils the replication."
        )
        if counts.least:
            notes[-1] += (
                " Far values are clipped, so the table of clusters gives only their counts."
            )
            figures = clusters.columns.drop(["column", "level", "cluster", "n", "missing"])
            clusters = clusters.copy()
            clusters.loc[clusters["column"].isin(far), figures] = np.nan
    unknown = clusters[(clusters["level"] == OTHER) & (clusters["overall"] > _UNKNOWN)]
    if names := [*dict.fromkeys(unknown["column"])]:
        notes.append(f"Many values of {listed(names)} are levels that the model lacks.")
    return clusters, notes


def _compared(counts: Counts, tables: dict[str, pd.DataFrame]) -> tuple[pd.DataFrame, pd.Series]:
    """The table of sizes, with what the model expected and how far these sites are from it.

    Also, by cluster, the column that has moved most.
    """
    plan, keys = counts.plan, ["column", "level", "cluster"]
    both = tables["clusters"].merge(
        model_estimates(plan.model, 1e6), on=keys, suffixes=("", "_model")
    )
    spread = both["sd_model"].fillna(np.sqrt(both["overall_model"] * (1 - both["overall_model"])))
    moved = (both["mean"] - both["mean_model"]).fillna(both["share"] - both["share_model"])
    # What sampling alone would explain does not count, nor does a column that hardly varies.
    beyond = (moved.abs() - 2 * both["se"]).clip(lower=0)
    shifts = (
        beyond / np.fmax(spread, 0.2 * both["overall_sd_model"])
        if plan.features.terms is None
        else beyond * np.nan
    )
    expected = plan.expected_confusion
    recovered = jaccard(counts.agreement.clip(0)) if plan.refitted else np.nan
    columns = both.assign(shift=shifts).sort_values("shift", ascending=False)
    sizes = tables["sizes"].assign(
        expected=expected.sum(axis=1),
        expected_certainty=expected.diagonal() / expected.sum(axis=1),
        shift=shifts.groupby(both["cluster"]).max().reindex(range(plan.k)).to_numpy(),
        replication=recovered + 0 * tables["sizes"]["n"],
    )
    return sizes, columns.groupby("cluster")["column"].first()


def _verdicts(sizes: pd.DataFrame, columns: pd.Series) -> Iterator[str]:
    # The index is judged as it is printed.
    for row in sizes.round({"replication": 2}).itertuples():
        if np.isnan(row.n):
            yield f"Cluster {row.cluster} is not found here: too few people fall in it."
            continue
        if np.isnan(row.replication):
            verdict = "was not refitted here"
        elif row.replication >= VALID and not row.shift > _MOVED:
            verdict = f"replicates well (Jaccard index {row.replication:.2f})"
        else:
            how = "replicates in part" if row.replication >= PATTERN else "does not replicate"
            verdict = f"{how} (Jaccard index {row.replication:.2f})"
        moved = ""
        if row.shift > _MOVED:
            moved = f" Its {columns[row.cluster]} has moved by {row.shift:.1f} deviations."
        yield (
            f"Cluster {row.cluster} {verdict}. It holds {row.share:.0%} of the people, against "
            f"{row.expected:.0%} in the model.{moved}"
        )
