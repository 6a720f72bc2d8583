"""An audit in words: the same sections for the terminal and for a page that can be filed.

They name no record, so the page may go to a data-protection officer.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from dmc_dask.mixture.outlines import listed
from dmc_dask.privacy.release import Release
from dmc_dask.privacy.verdict import changes, names
from dmc_dask.report.render import render
from dmc_dask.report.words import counted

ALL_NAMES = 5000  # on a page; a longer list would be read in the release itself
_LEVELS = 20  # in one cell of a table
_CHECKS = 5  # named in a verdict
_KINDS = {
    "join": "introduction",
    "check": "summary",
    "sums": "secure sum",
    "label": "notice of labelling",
    "labelings": "list of labels",
}
_CURES = "a lower --max-auc, fewer columns, or --epsilon"
_MEANINGS = (
    (0.55, "hardly better than guessing"),
    (0.65, "a little better than guessing"),
    (0.8, f"clearly better than guessing: consider {_CURES}"),
    (2.0, f"reliably: do not send this; use {_CURES}"),
)


class Section(NamedTuple):
    title: str
    lines: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()


def headline(found: Any) -> str:
    """found: an `Audit` or a `LedgerAudit`."""
    what = (
        f"the release of site {found.release.site}" if hasattr(found, "release") else "the ledger"
    )
    failed, untested = ([c.name for c in found.checks if c.passed is o] for o in (False, None))
    verdict = f"{'PARTIAL ' * bool(untested)}PASS: {what} keeps to"
    if failed:
        verdict = f"FAIL: {what} breaks {len(failed)} of"
    lines = [f"{verdict} the {counted(len(found.checks) - len(untested), 'limit')} tested."]
    for title, checks in ("Broken", failed), ("Not tested", untested):
        shown = [re.sub(r"^(Entry \d+): (.*)", r"\2 (\1)", name).lower() for name in checks]
        lines += [f"{title}: {listed(shown, _CHECKS)}."] * bool(shown)
    return " ".join(lines)


def sections(found: Any, most_names: int) -> list[Section]:
    outcomes = {True: "pass", False: "FAIL", None: "not tested"}
    rows = [(c.name, c.limit, c.found, outcomes[c.passed]) for c in found.checks]
    own = _release(found, most_names) if hasattr(found, "release") else _ledger(found, most_names)
    hashes = [f"{digest}  {name}" for name, digest in found.hashes.items()]
    return [
        Section("Limits", (), ("Check", "Limit", "Found", "Result"), rows),
        *own,
        Section("What this audit covers, by SHA-256", hashes),
    ]


def audit_page(found: Any) -> str:
    time = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    return render(
        "audit.html", headline=headline(found), parts=sections(found, ALL_NAMES), time=time
    )


def names_that_leave(releases: Sequence[Release], most: int) -> list[str]:
    columns, levels = ([*dict.fromkeys(n for r in releases for n in names(r)[i])] for i in (0, 1))
    lines = [f"Columns that leave: {listed(columns, most) or 'none by name'}."]
    return lines + [f"Levels that leave: {listed(levels, most)}."] * bool(levels)


def _release(found: Any, most_names: int) -> list[Section]:
    release, model = found.release, found.release.model
    leaves = [
        f"The share, centre and spread of {counted(model.n_components, 'group')} of records "
        f"({model.family.name} components), and a count of {release.n_records:,} records.",
        *names_that_leave([release], most_names),
        f"Size: {found.release_bytes:,} bytes, against {found.data_bytes:,} bytes of data "
        f"({found.release_bytes / found.data_bytes:.1%}).",
    ]
    if not release.privacy.gated and not release.privacy.epsilon:
        leaves.append("The gate is off: these parameters are exact, and may reveal records.")
    whose = "the gate's own group" if found.counted else "those whom the component describes best"
    groups = []
    for j, (weight, people) in enumerate(zip(model.weights, found.people, strict=True)):
        uniform = (each for each in found.uniform if each.component == j)
        shown = [f"{u.level} ({u.share:.0%}; site {u.site_share:.0%})" for u in uniform]
        groups.append(
            (str(j), f"{people:,}", f"{weight * release.n_records:,.0f}", listed(shown, _LEVELS))
        )
    return [
        Section(f"What leaves site {release.site}", leaves),
        Section(
            "Who stands behind it",
            [f"Smallest group: {found.smallest_group:,} people, counting {whose}."],
            ("Component", "People", "Stated size", "Nearly uniform in"),
            groups,
        ),
        Section("What it reveals", [*_membership(found), _log_privacy(found)]),
        Section("Since the last release", found.changes or ["No earlier release is known."]),
    ]


def _membership(found: Any) -> list[str]:
    if found.origin is False:
        return ["Membership: not tested, as the release was not made from this file."]
    if (test := found.membership) is None:
        return ["Membership: not tested, as half of the site is too small to release."]
    how = (
        "against the held-out records" if found.held_out else "by refitting on half of the records"
    )
    rough = " With so few people, that is rough." * (test.standard_error > 0.02)
    meaning = next(text for limit, text in _MEANINGS if test.auc < limit)
    return [
        f"Membership: AUC {test.auc:.3f} +/- {test.standard_error:.3f} (plain {test.plain:.3f}, "
        f"calibrated {test.calibrated:.3f}; 0.5 is guessing), {how}.",
        f"Someone who already holds a record can tell whether it is at this site {meaning}.",
        f"They could pick out about {100 * test.found:.0f} in 100 members, while wrongly picking "
        f"1 in 100 other people.{rough}",
    ]


def _log_privacy(found: Any) -> str:
    if found.log_privacy is None:
        return "Log-privacy: not stated, as a few unusual records would decide it."
    return (
        f"Log-privacy: {found.log_privacy:.1f} bits. Each bit doubles the guesses that it takes to "
        f"hit a typical record from the release, where a hit is {found.unit}."
    )


def _ledger(found: Any, most_names: int) -> list[Section]:
    def tally(counts: dict[str, int]) -> str:
        each = (f"{_KINDS.get(kind, kind)} ({n:,})" for kind, n in counts.items())
        return ", ".join(each) or "none"

    lines = [f"Answers: {tally(found.answers)}.", f"Refusals: {tally(found.refusals)}."]
    lines += [f"Answered under the study with the fingerprint {s}" for s in found.studies]
    levels = [f"{name} = {level}" for name, own in found.summarised.items() for level in own]
    for what, named in (
        ("The site's own rough quantiles or shares, unmasked, of", found.summarised),
        ("Values named in those", levels),
        ("In secure sums", found.summed),
    ):
        lines += [f"{what}: {listed([*named], most_names)}."] * bool(named)
    if found.spent[0]:
        lines.append(f"Spent: an epsilon of {found.spent[0]:g} and a delta of {found.spent[1]:g}.")
    rows, last = [], None
    for number, entry, release, _ in found.releases:
        change = " ".join(changes(last, release)) if last else ""
        rows.append((str(number), entry.time[:16].replace("T", " "), change))
        last = release
    if rows:
        released = names_that_leave([each.release for each in found.releases], most_names)
        lines += [line.replace("that leave", "in releases", 1) for line in released]
        lines.append("The membership test covers the releases, and not the summaries or the sums.")
        if found.latest is None:
            lines.append(
                "Membership and uniform groups are tested only with the site's file, as it was "
                "when a release was made."
            )
    header = "Release in entry", "Time, UTC", "Since the one before"
    latest = _release(found.latest, most_names) if found.latest else []
    return [Section("What has left", lines, header, rows), *latest]
