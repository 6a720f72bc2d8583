"""What an owner agrees to by serving a study, and the home's record of that agreement."""

from __future__ import annotations

import difflib
import json
from datetime import UTC, datetime

from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import write_text
from dmc_dask.privacy.policy import Privacy
from dmc_dask.records.declared import ANY, Column
from dmc_dask.site.local import LocalSite

FILE = "approved.json"
_SHOWN = 60  # columns, levels or changed lines


def approve(site: LocalSite, fingerprint: str | None = None) -> None:
    """The first study that a home serves is approved by that. Any other needs its fingerprint.

    A mere flag would not do: left in a service's command line, it would approve every change.
    """
    assert site.study and site.home
    study, path = site.study, site.home / FILE
    try:
        earlier = json.loads(path.read_bytes())["studies"] if path.exists() else []
        last = earlier and {name: str(earlier[-1][name]) for name in ("fingerprint", "text")}
    except (ValueError, LookupError, TypeError):
        raise DmcError(f"{path} is damaged. Restore it, or remove it to approve anew.") from None
    known = last and last["fingerprint"] == study.fingerprint
    if known and fingerprint in (None, study.fingerprint):
        return
    if (last or fingerprint) and fingerprint != study.fingerprint:
        wrong = (
            f"--approve gives {fingerprint}, but the study's fingerprint is {study.fingerprint}."
        )
        news = [wrong] if fingerprint else []
        if last and not known:
            lines = difflib.unified_diff(last["text"].splitlines(), study.text.splitlines(), n=0)
            changes = [f"  {line}" for line in [*lines][2:] if not line.startswith("@@")]
            changes[_SHOWN:] = ["  and more"] * (len(changes) > _SHOWN)
            news += ["The study has changed since it was approved here:", *changes]
        news.append(
            "Read it and compare its fingerprint with the other owners'. To approve it, "
            f"add --approve {study.fingerprint}"
        )
        raise DmcError("\n".join(news))
    time = datetime.now(UTC).isoformat(timespec="seconds")
    entry = {"time": time, "site": site.name, "fingerprint": study.fingerprint, "text": study.text}
    document = {"format": "dmc-approval", "version": 1, "studies": [*earlier, entry]}
    write_text(path, json.dumps(document, indent=2) + "\n", replace=True)


def terms(site: LocalSite) -> list[str]:
    """What may leave the site, in plain words."""
    assert site.study and site.policy
    study, policy = site.study, site.policy
    offered = [c for c in site.reading.declared if c.name in study.columns]
    outcomes = [c for c in site.reading.declared if c.name in study.outcomes]
    lines = [f"Study {study.name!r} has the fingerprint {study.fingerprint}"]
    lines += ["Every owner should see the same one.", "", "Columns that may be clustered on:"]
    lines += _listed(offered)
    if outcomes:
        use = "an epsilon leaves unused" if policy.epsilon else "are only described by cluster"
        lines += [f"Outcomes, which {use}:", *_listed(outcomes)]
    lines += ["No other column is read."] * (ANY not in study.columns)
    leaves = _under_epsilon(policy) if policy.epsilon else _through_gate(policy)
    person = site.reading.id or site.reading.sequence
    labels = "No record, id or label leaves."
    if site.share_labels:
        labels = f"EACH PERSON'S {person!r} AND CLUSTER LABELS may leave too, for an ensemble."
    return [
        *lines,
        "",
        f"What may leave site {site.name}, for the coordinator's eyes alone:",
        *(f"  {line}" for line in leaves),
        "  How the file is read: the names of its columns that are used, any sequence and step "
        "column among them, and your --missing codes.",
        f"  A code for each refusal. After {site.max_releases} different answers, all is refused.",
        f"  {labels} Labels and the ledger of all that left stay in {site.home}",
        *study.noise_note(policy),
        "",
    ]


def _through_gate(policy: Privacy) -> list[str]:
    return [
        "The number of people, and the share, centre and spread of groups of them.",
        "Rough quantiles and common levels of each column, and the site's count in each cluster.",
        f"Sums and tables by cluster, in up to {policy.max_rounds} rounds a run. They are "
        "masked, so that only the total of all sites can be read.",
        f"Each group rests on at least {policy.min_records} people, and carries noise."
        if policy.gated
        else "THE GATE IS OFF: these are exact, and may reveal single records.",
    ]


def _under_epsilon(policy: Privacy) -> list[str]:
    return [
        f"Noisy sums by cluster, in up to {policy.max_rounds} rounds a run. They are masked, so "
        "that only the total of all sites can be read. The sites share the noise, which takes "
        "half of the study's sites to be honest.",
        "Or in their place, as in a run of few rounds, a model of this site's own clusters and a "
        "noisy count of its people. It carries the whole noise, and relies on no other site.",
        f"Either way, all of a run is differentially private at epsilon {policy.epsilon:g} and "
        f"delta {policy.delta:g}, within a budget of {policy.budget:g} for all runs.",
        "Your settings. No exact count leaves, and no quantile, outcome or level from your file.",
    ]


def _listed(columns: list[Column]) -> list[str]:
    def line(column: Column) -> str:
        facts = [column.type, column.unit, column.range and "{:g} to {:g}".format(*column.range)]
        facts.append(", ".join(column.levels[:_SHOWN]) + ", ..." * (len(column.levels) > _SHOWN))
        name = "EVERY COLUMN that is not named" if column.name == ANY else column.name
        return f"  {name}: {'; '.join(filter(None, facts))}"

    more = [f"  and {len(columns) - _SHOWN:,} more"] * (len(columns) > _SHOWN)
    return [*map(line, columns[:_SHOWN]), *more]
