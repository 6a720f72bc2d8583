"""A paragraph of methods. Each sentence follows from what the run did, not from what it might."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dmc_dask.io.runs import Run
from dmc_dask.report.words import counted, listed, number

_KINDS = {
    "gaussian": "a Gaussian mixture with {covariance} covariance",
    "mixed": "a latent class model, with Gaussian numbers ({covariance} covariance) and "
    "categories that are independent within a class",
    "tabular": "a finite mixture model with a distribution to suit each column's type",
    "vmf": "a mixture of von Mises\N{EN DASH}Fisher distributions",
    "categorical-hmm": "a mixture of hidden Markov models for sequences of states",
    "gaussian-hmm": "a mixture of hidden Markov models with Gaussian emissions",
}
_CRITERION = (
    ", by the Bayesian information criterion (BIC), modified to weigh the evidence of at most "
    "2,000 records and to charge a tenth of the memberships' entropy"
)


def methods(run: Run) -> str:
    summary = run.summary
    parts = (_model(run), _releases(run), _rounds(summary), _ending(summary))
    return " ".join(sentence for part in parts for sentence in part)


def counted_records(run: Run, noun: str = "record") -> str:
    return "about " * bool(run.epsilon) + counted(run.summary["records"], noun)


def choices(run: Run) -> list[str]:
    """What was chosen from the data, and what an epsilon means for the figures."""
    lines = list(run.summary["choices"])
    if run.epsilon:
        lines.append(
            f"With an epsilon of {run.epsilon:g}, every count and estimate carries noise. The "
            "tables give no standard errors, which would leave that noise out."
        )
    return lines


def membership(run: Run) -> str:
    found = run.summary["membership"]
    return (
        "Someone who holds the final model and a person's record could tell whether that person "
        f"took part with an AUC of about {found['auc']:.2f}, and {found['worst']:.2f} in the "
        "smallest component; 0.5 is guessing."
    )


def _model(run: Run) -> Iterator[str]:
    model, summary = run.model, run.summary
    family, columns = model.family, model.schema.columns
    kind = _KINDS.get(family.name, "").format(**vars(family)) or f"a mixture of {family}"
    records = counted_records(run, "sequence" if family.sequential else "record")
    sites = counted(len(summary["sites"]) + len(summary["small_sites"]), "site")
    names = (
        f" ({listed(columns, len(columns))})" if model.schema.named and len(columns) <= 30 else ""
    )
    yield f"We clustered {records} from {sites} on {counted(len(columns), 'column')}{names}."
    yield f"We fitted {kind}."
    yield from model.describe()
    if family.allows_missing:
        yield "Any missing values were taken to be missing at random, and were not imputed."
    asked, k, tried = summary["settings"]["n_components"], model.n_clusters, summary["criterion"]
    if not isinstance(asked, int):
        among = (
            f" among {min(c['k'] for c in tried)} to {max(c['k'] for c in tried)}" if tried else ""
        )
        how = _CRITERION if tried else ""
        yield f"The number of clusters, {k}, was chosen from the data{among}{how}."
    else:
        yield f"The number of clusters was set to {asked}" + (
            f"; {k} remained." if k < asked else "."
        )


def _releases(run: Run) -> Iterator[str]:
    summary, policies = run.summary, [release.privacy for release in run.releases]
    if not policies:
        yield "No site released a model of its own."
        return
    who = f"{len(policies):,} of the sites" if summary["small_sites"] else "Each site"
    yield f"{who} fitted a mixture to its own records, and released the parameters."
    private = [policy for policy in policies if policy.epsilon]
    gated = [policy.min_records for policy in policies if policy.gated and not policy.epsilon]
    exact = len(policies) - len(private) - len(gated)

    def where(n: int, text: str) -> str:
        return (
            f"At {counted(n, 'site')}, {text}" if n < len(policies) else text[0].upper() + text[1:]
        )

    if gated:
        yield where(
            len(gated),
            f"each released component rested on at least {min(gated)} people, and noise was added.",
        )
    if private:
        epsilons = {policy.epsilon for policy in private}
        most = f"{'=' if len(epsilons) == 1 else '≤'} {number(max(filter(None, epsilons)))}"
        delta = max(policy.delta or 0 for policy in private)
        yield where(
            len(private), f"each release was differentially private (ε {most}, δ ≤ {delta:g})."
        )
    if exact:
        yield where(exact, "the parameters were released exactly, with no protection.")
    drawn = counted(summary["n_virtual"], "virtual record")
    how = f"by EM to {drawn} drawn from" if summary["n_virtual"] else "by merging the components of"
    yield f"A global model was fitted {how} their weighted mean (the method of Merugu and Ghosh)."
    released = sum(release.n_records for release in run.releases)
    if any(abs(s["weight"] * released - s["records"]) > 0.5 for s in summary["sites"].values()):
        yield "The sites had chosen weights, not ones in proportion to their sizes."


def _rounds(summary: Mapping[str, Any]) -> Iterator[str]:
    rounds = summary["rounds"]
    if rounds.get("epsilon"):
        yield (
            f"The model was fitted by EM to the summed statistics of "
            f"{counted(rounds['sites'], 'site')}, in {counted(rounds['exchanges'], 'exchange')}. "
            f"Together these were differentially private for each person (ε = "
            f"{rounds['epsilon']:g}, δ = {rounds['delta']:g}), given that at least "
            f"{counted(rounds['honest_sites'], 'site')} added their share of the noise. The "
            "number of records is itself a noisy total."
        )
        return
    if not rounds["convergence"]:
        return
    start = "From there, the" if summary["sites"] else "The"
    end = "until it had settled" if rounds["settled"] else "and had not settled when they ended"
    yield (
        f"{start} model was fitted by EM to the summed statistics of "
        f"{counted(rounds['sites'], 'site')}, in {counted(rounds['exchanges'], 'exchange')}, {end}."
    )
    if rounds["masked"]:
        yield "The sites masked their statistics, so that only the totals could be read."
    if not rounds["min_records"]:
        yield "The totals were exact, with no protection."
    else:
        yield "Outlying records were clipped, and noise was added to the totals."
        if rounds["few"]:
            yield "As the sites were too few to hide each other, people also got random weights."


def _ending(summary: Mapping[str, Any]) -> Iterator[str]:
    if left_out := len(summary["left_out"]):
        yield f"{counted(left_out, 'further site')} could not take part."
    if lost := len(summary["lost"]):
        yield f"{counted(lost, 'site')} dropped out before the end."
    yield from summary["findings"]["method"]
    version = summary["versions"]["dmc_dask"]
    yield f"The analysis used dmc-dask {version}, with seed {summary['seed']}."
