"""A model's tables: counted at the sites in one secure sum, or else estimated from the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dmc_dask.coordinator.checks import Checks
from dmc_dask.coordinator.outcomes import Survey
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.settings import Settings
from dmc_dask.coordinator.sums import Exhausted, Sums
from dmc_dask.errors import DmcError
from dmc_dask.findings.outcomes import Outcomes
from dmc_dask.findings.stability import stability
from dmc_dask.findings.tables import Counts, expected_counts
from dmc_dask.io.runs import Run
from dmc_dask.mixture.model import Model, pool
from dmc_dask.privacy.bounds import public_limits
from dmc_dask.protocol.sums import MAX_MODELS, MAX_WORDS, TablesQuery

if TYPE_CHECKING:
    import pandas as pd

_HELD = 0.25  # of its overall share; with less, a cluster has only strays at a site
_NO_ERRORS = "The tables give no standard errors, which would leave out the privacy noise."
_STABILITY = (
    "Stability is a cluster's mean Jaccard index with its best match in {} refits to bootstrap "
    "samples of virtual people, who were drawn from the fitted models."
)


@dataclass(frozen=True, eq=False)
class Findings:
    """tables: by name, as docs/findings.md lists them. facts: a summary's "findings"."""

    tables: dict[str, pd.DataFrame]
    facts: dict[str, Any]
    notes: list[str] = field(default_factory=list)


def counted(
    sums: Sums,
    model: Model,
    survey: Survey,
    others: Sequence[Model] = (),
    refitted: Model | None = None,
) -> Counts:
    """Raises Exhausted if the sites allow no further sum."""
    # The outcomes' census has mostly ridden on the rounds. The last sum is kept for the tables.
    with suppress(Exhausted):
        while sums.riding and sums.allowed > 1:
            sums.ask("Surveying the outcomes", [])
    sums.carry(None)
    measured, treatment = survey.measured(sums.roster, model.n_clusters)
    query = TablesQuery(
        model=model,
        others=tuple(other.conform(model.schema) for other in others[:MAX_MODELS]),
        refitted=refitted,
        outcomes=tuple(measured),
        treatment=treatment,
    )
    if query.summand(sums.roster).size > MAX_WORDS:
        raise Exhausted(f"The tables are more than the {MAX_WORDS:,} numbers that a sum holds.")
    counts: Counts = sums.ask("Counting for the tables", [query])[0]
    return counts


def findings_of(
    counts: Counts,
    outcomes: Outcomes,
    sites: Sequence[str],
    estimates: Mapping[str, Sequence[float]],
    reason: str = "",
) -> Findings:
    """estimates: of the clusters' shares at the sites. reason: why the counts are the model's."""
    from dmc_dask.findings import frames
    from dmc_dask.findings.three_step import outcome_frames

    people, plan = max(float(counts.columns.sizes.sum()), 1.0), counts.plan
    with np.errstate(all="ignore"):  # A cell without people has no mean, and is left empty.
        tables = {
            "clusters": frames.clusters_frame(counts),
            "sizes": frames.sizes_frame(counts),
            "sites": frames.sites_frame(counts, sites, estimates),
            "fit": frames.fit_frame(counts.scores, people, counts.least),
            **outcome_frames(counts, _closed(outcomes)),
        }
        if plan.features.terms is not None:
            tables["terms"] = frames.terms_frame(counts)
        if len(plan.features.times):
            tables["states"] = frames.states_frame(counts)
    if reason:  # A model knows nothing of the gaps.
        tables["clusters"]["missing"] = np.nan
    facts = {
        "source": "model" if reason else "records",
        "reason": reason,
        "people": round(
            np.nansum(tables["sizes"]["n"]) / (np.nansum(tables["sizes"]["share"]) or 1)
        ),
        "min_records": counts.least,
        "confidence": 0.95,
        "method": list(_method(counts, reason)),
        "treatment": plan.treatment.name if plan.treatment else None,
        "mismatches": [],
    }
    return Findings(tables, facts, list(_outcome_notes(counts, outcomes, reason)))


def model_estimates(model: Model, people: float = 1000) -> pd.DataFrame:
    """The table of clusters as a model itself has it."""
    counts = expected_counts(model, people)
    return findings_of(counts, Outcomes(), (), {}, "No record was read.").tables["clusters"]


def with_findings(
    runner: Runner,
    run: Run,
    counts: Counts | str,
    others: Sequence[Model],
    checks: Checks,
    settings: Settings,
    sites: Sequence[str],
    bounds: Mapping[str, np.ndarray] | None = None,
) -> Run:
    """The run with its tables. counts: or why there are none. others: the fits for other k.

    bounds: the columns' public ranges, if the fit rests on differentially private sums.
    """
    summary, model, reason = run.summary, run.model, counts if isinstance(counts, str) else ""
    sources = _finest(run, settings.privacy.min_records)
    if isinstance(counts, str):
        finer = max(sources, key=lambda source: source[1])[0]
        others = [other.conform(model.schema) for other in others]
        counts = expected_counts(_by_records(model, summary), summary["records"], others, finer)
    estimates = {name: site["cluster_shares"] for name, site in summary["sites"].items()}
    found = findings_of(counts, settings.outcomes, sorted({*sites, *estimates}), estimates, reason)
    people = max(found.facts["people"], 1)
    given = (model, sources, people, settings.privacy.min_records, settings.seed)
    firmness, resamples = runner.attempt(lambda: stability(*given, partial(runner.map, "resample")))
    tables = found.tables | {"sizes": found.tables["sizes"].assign(stability=firmness)}
    criterion = {point["k"]: point["value"] for point in summary["criterion"]}
    tables["fit"] = tables["fit"].assign(criterion=tables["fit"]["k"].map(criterion).astype(float))
    if any(checks.summaries.values()) and not checks.estimated:
        tables["checks"] = checks.table
    facts: dict[str, Any] = found.facts | {
        "resamples": resamples,
        "mismatches": [m._asdict() for m in checks.mismatches],
    }
    facts["method"] += [_STABILITY.format(resamples)] * bool(resamples)
    if reason and run.epsilon:
        tables |= _under_epsilon(tables, bounds or _own_bounds(model, settings))
        facts["method"] += [_NO_ERRORS]
    pairs = zip(summary["clusters"], firmness.round(3).tolist(), strict=True)
    added = {
        "clusters": [cluster | {"stability": value} for cluster, value in pairs],
        "findings": facts,
        "notes": [*summary["notes"], *checks.notes(), *found.notes],
    }
    return replace(run, summary=summary | added, tables=tables)


def _finest(run: Run, least: int) -> list[tuple[Model, float]]:
    """The finest models that there are of the people, each with its share of them.

    Draws from the fit would always give its clusters back, so a site's release stands for its
    people. But a release with fewer components than the site has clusters would blur them.
    """
    model, sites = run.model, run.summary["sites"]
    released = sum(release.n_records for release in run.releases) / run.summary["records"]
    parts, rest = [], model.cluster_weights
    for release in run.releases:
        site = sites[release.site]
        shares, weight = np.array(site["cluster_shares"]), site["weight"] * released
        # A release cannot show a cluster of too few people, so the site may well hold that one.
        held = np.maximum(shares, least / release.n_records) >= _HELD * model.cluster_weights
        # One component tells nothing that the fit does not.
        if release.model.n_components >= max(held @ np.bincount(model.cluster_of), 2):
            parts.append((release.model, weight))
            rest = rest - weight * shares
    if not parts:
        return [(model, 1.0)]
    whole = len(parts) == len(run.releases)
    finer, share = (run.mean_model, released) if whole else pool(*parts)
    if share > 0.99:
        return [(finer.conform(model.schema), 1.0)]
    weights = model.weights * (rest.clip(1e-9) / model.cluster_weights)[model.cluster_of]
    others = replace(model, weights=weights / weights.sum())
    return [(finer.conform(model.schema), share), (others, 1 - share)]


def _under_epsilon(
    tables: Mapping[str, pd.DataFrame], bounds: Mapping[str, np.ndarray]
) -> dict[str, pd.DataFrame]:
    """The model's tails reach past the bounds, and what the noise did to a fit is not known."""
    clusters = tables["clusters"].assign(se=np.nan)
    ends = [bounds.get(name, (-np.inf, np.inf)) for name in clusters["column"]]
    low, high = np.array(ends, float).reshape(-1, 2).T
    for name in "mean", "q1", "median", "q3", "overall":
        clusters[name] = clusters[name].to_numpy(float).clip(low, high)
    return {"clusters": clusters, "sizes": tables["sizes"].assign(se=np.nan)}


def _own_bounds(model: Model, settings: Settings) -> dict[str, np.ndarray]:
    """Those of the run's own policy, if it has some for every column."""
    with suppress(DmcError):
        given = settings.privacy.bounds, model.schema, model.family, settings.reading.declared
        return dict(zip(model.schema.numeric, public_limits(*given).T, strict=True))
    return {}


def _by_records(model: Model, summary: Mapping[str, Any]) -> Model:
    """Where sites were given weights, the model's are not the clusters' shares of the records."""
    records = np.maximum([cluster["records"] for cluster in summary["clusters"]], 1)
    factors = records / records.sum() / model.cluster_weights
    return replace(model, weights=model.weights * factors[model.cluster_of])


def _method(counts: Counts, reason: str) -> Iterator[str]:
    if reason:
        yield "The tables hold the model's own estimates, and were not counted from the records."
        return
    yield "Each person was counted in their most probable cluster, in sums over all the sites."
    if least := counts.least:
        yield (
            f"Extreme values were clipped, and each sum was given random noise, which the "
            f"standard errors include; on a count, its standard deviation was "
            f"{(least / 2) ** 0.5:.1f}. Estimates that rested on fewer than {least} people or "
            "events were withheld, and a column that seems constant in a cluster may hide a few "
            "exceptions."
        )
    if counts.inflation > 1:
        yield "With fewer than three sites, people also got random weights, of one standard error."
    if measured := counts.plan.measured:
        yield (
            "Outcomes played no part in the fit. They were related to the clusters by the "
            "three-step method of Bolck, Croon and Hagenaars, with modal assignment and sandwich "
            "95% intervals."
        )
        if counts.plan.treatment:
            yield (
                "Effects are plain differences between the arms over all sites, and are not "
                "adjusted for the site or for anything else."
            )
        if any(each.times for each in measured):
            yield "Survival curves are Kaplan-Meier curves with the same weights, on grouped times."


def _closed(outcomes: Outcomes) -> list[str]:
    """The outcomes whose levels were listed in full, so that any other value is unknown."""
    return [
        outcome.name
        for outcome in outcomes.each
        if outcome.type == "category" and outcome.levels[1:]
    ]


def _outcome_notes(counts: Counts, outcomes: Outcomes, reason: str) -> Iterator[str]:
    if reason and outcomes.each:
        yield f"There is no table of outcomes, which only the sites' records can give. {reason}"
        return
    described = {each.outcome.name for each in counts.plan.measured}
    for outcome in outcomes.each:
        if outcome.name not in described:
            yield f"Outcome {outcome.name!r} is not described: too few people have a value in it."

    def people(name: str, levels: slice) -> float:
        """Those who hold the outcome's levels, or 0 if they are few or may be noise."""
        assert counts.outcomes is not None
        cells = counts.outcomes.of_levels(name)[:, levels]
        least = max(counts.least, 3 * np.sqrt(counts.outcomes.variance * cells.size), 0.5)
        return float(cells.sum() * (cells.sum() > least))

    for name in _closed(outcomes):
        if strays := people(name, slice(-1, None)):
            yield (
                f"Outcome {name!r} has about {strays:,.0f} values that are none of its "
                "levels. They count as unknown, which biases it if they are miscoded."
            )
    untils = {outcome.name: outcome.until for outcome in outcomes.each}
    for each in counts.plan.measured:
        outcome = each.outcome
        if counts.outcomes and each.is_cut_off(counts.outcomes):
            yield (
                f"Outcome {outcome.name!r} has no mean: it would rest on a few values far beyond "
                "the others. If those are codes, give --missing. Else describe it as a category."
            )
        if (asked := untils[outcome.name]) and not outcome.until:
            yield f"Outcome {outcome.name!r} ends before {asked:g}, since few are followed so long."
        if outcome.event_level and not people(outcome.name, slice(len(each.times))):
            yield (
                f"Outcome {outcome.name!r} has few or no events. Check that column "
                f"{outcome.event!r} marks an event by {outcome.event_level!r}."
            )
    if outcomes.treatment and not outcomes.each:
        yield f"{outcomes.treatment.name!r} is left out, but there is no --outcome to split by it."
    elif outcomes.treatment and not counts.plan.treatment:
        yield f"The outcomes are not split by {outcomes.treatment.name!r}: too few share any level."
