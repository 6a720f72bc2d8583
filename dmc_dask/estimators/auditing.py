"""`audit`: what a release, or a whole ledger, holds and reveals, for its site's owner."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from dmc_dask.errors import DataError, DmcError, TooFewRecords
from dmc_dask.io.atomic import Location
from dmc_dask.io.formats import model_options, read_release
from dmc_dask.io.records import read_records
from dmc_dask.io.stamps import data_stamp, file_hashes, is_path
from dmc_dask.kernels.seeds import generator
from dmc_dask.kernels.threads import allowed_threads
from dmc_dask.mixture.fitting import CACHED_CELLS
from dmc_dask.privacy import audit as measures
from dmc_dask.privacy import verdict
from dmc_dask.privacy.gate import record_bits
from dmc_dask.privacy.people import People
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release
from dmc_dask.privacy.verdict import Check
from dmc_dask.protocol.files import model_json, release_json
from dmc_dask.protocol.validation import as_release
from dmc_dask.records.blocks import Block
from dmc_dask.records.reading import Reading
from dmc_dask.records.source import Source
from dmc_dask.site.disclosed import Disclosed
from dmc_dask.site.ledger import Entry, Ledger

_COMBINED = 10  # the latest releases of a ledger, which are tested together
_NEEDS_FILE = "needs the file as it was then"
_ORIGINS = {
    True: "the same",
    False: "the release was not made from it, as it is now, or with other options such as --id",
    None: "not known without the ledger (--home) or the release's --seed",
}


@dataclass(frozen=True)
class Verdict:
    """hashes: the SHA-256 of all that it covers, by name."""

    checks: list[Check]
    hashes: dict[str, str]

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)


@dataclass(frozen=True)
class Audit(Verdict):
    """`most_exposed` names records, so it is to stay at the site.

    people: behind each component. counted: whether those are the gate's own groups, and not the
        people who lie nearest to each component.
    uniform: the levels that nearly all of a component's people hold.
    log_privacy: the mean over the records of log2(1 / p(record)); None if a few decide it.
    unit: what p is the probability of. Bits compare only under the same unit.
    most_exposed: the records with the fewest bits, worst first.
    membership: None if the site is too small to test, or the file is another.
    changes: since the site's last release; None if no earlier one is known.
    origin: whether the release was made from these records; None if that is not known.
    """

    release: Release
    n_records: int
    people: list[int]
    counted: bool
    uniform: list[verdict.Uniform]
    log_privacy: float | None
    unit: str
    most_exposed: list[measures.Exposed]
    release_bytes: int
    data_bytes: int
    membership: measures.Membership | None
    held_out: bool
    changes: list[str] | None
    origin: bool | None

    @property
    def smallest_group(self) -> int:
        return min(self.people)


class Logged(NamedTuple):
    """A release in a ledger. people: the gate's own count for each component."""

    number: int
    entry: Entry
    release: Release
    people: list[int]


@dataclass(frozen=True)
class LedgerAudit(Verdict):
    """answers, refusals: how many of each kind and of each code. spent: epsilon and delta.

    latest: the audit of the last release that was tested against the records.
    summarised: the columns of which the site's own quantiles or shares have left, with the levels
        that were named. summed: the columns and outcomes that went into secure sums.
    studies: the fingerprints of the studies under which it answered.
    """

    answers: dict[str, int]
    refusals: dict[str, int]
    spent: tuple[float, float]
    releases: list[Logged]
    latest: Audit | None
    summarised: dict[str, list[str]]
    summed: list[str]
    studies: list[str]


def audit(
    release: Release | Location,
    records: Any,
    held_out: Any = None,
    *,
    reading: Reading | None = None,
    limits: Privacy | None = None,
    home: Location | None = None,
    previous: Release | Location | None = None,
    top: int = 5,
    random_state: int = 0,
) -> Audit:
    """Measure a release, or its file, against the records that it was made from.

    records, held_out: paths, or data in memory. Held-out records come from the same population
        and had no part in the release. Without them, half of the site is released afresh.
    limits: what to hold it to; by default, the stricter of its own policy and the default one.
    home: where the site's ledger is, if not in the user's state folder.
    previous: the release to compare it with; by default, the one before it in the ledger.
    """
    made, reading = _release(release), reading or Reading()
    model, rng, limits = made.model, generator(random_state, "audited"), _limits(limits, made)
    source, text, test = _read(records, made, reading), release_json(made), None
    found, people = measures.exposure(model, source, top), People.of(source)
    members = people.sample(source, measures.MAX_TESTED, rng)
    if held_out is not None:
        others = _read(held_out, made, reading).sample(measures.MAX_TESTED, rng)[0]
        test = measures.membership(model, members, replace(others, ids=None))
    else:
        with suppress(TooFewRecords):
            test = measures.membership_by_refitting([made], members, random_state, reading.declared)

    logged = _known_releases(home, records)
    place = next((i for i, each in enumerate(logged) if release_json(each.release) == text), None)
    earlier = [each.release for each in logged[:place] if each.release.site == made.site]
    earlier += [_release(previous)] if previous else []
    entry, counted = (None, []) if place is None else (logged[place].entry, logged[place].people)
    stamps = [entry and entry.stamp, data_stamp(records, reading)]
    origin = stamps[0] == stamps[1] if all(stamps) else None
    if not (origin and counted):  # A copy of the file has another stamp, but the same release.
        seed = json.loads((entry and entry.request) or "{}").get("seed", random_state)
        again = _groups_again(made, source, seed, reading)
        origin, counted = bool(again) or origin, counted or again
    if not made.privacy.epsilon and made.n_records not in (found.n_records, people.n_records):
        origin = False
    test = None if origin is False else test  # Against other records it would say nothing.
    nearest, uniform = verdict.nearest_groups(made, members, limits.min_records)
    named = None if reading.declared else members  # A study's levels are public.
    checks = verdict.release_checks(made, limits, counted or nearest, uniform, named)
    checks.append(verdict.membership_check(_NEEDS_FILE if origin is False else test, limits))
    checks.append(Check("The file", "the one behind the release", _ORIGINS[origin], origin))

    data = file_hashes(records) if is_path(records) else {}
    own = file_hashes(release) if is_path(release) else {"release": (_sha256(text), 0)}
    prepared = model.prepare(members)
    bits = record_bits(model, prepared[prepared.record_weights() > 0])
    return Audit(
        checks=checks,
        hashes={name: digest for name, (digest, _) in (own | data).items()},
        release=made,
        n_records=found.n_records,
        people=counted or nearest,
        counted=bool(counted),
        uniform=uniform,
        log_privacy=measures.telling_log_privacy(found.log_privacy, bits, limits.min_records),
        unit=measures.density_unit(model.family.name, model.family.sequential, model.schema),
        most_exposed=found.most_exposed,
        release_bytes=len(text.encode()),
        data_bytes=sum(size for _, size in data.values())
        or 8 * sum(source.map(lambda b: b.n_cells)),
        membership=test,
        held_out=held_out is not None,
        changes=verdict.changes(earlier[-1], made) if earlier else None,
        origin=origin,
    )


def audit_ledger(
    home: Location,
    records: Any = None,
    *,
    reading: Reading | None = None,
    limits: Privacy | None = None,
    random_state: int = 0,
) -> LedgerAudit:
    """Hold all that a site has ever answered to the limits.

    home: the site's home, or the file of a site that was given none.
    records: the site's file. The releases that were made from it as it is now are then tested.
        Failing any, it is held against those of the last file of its size, or else of the last
        file, and passes only as a copy of that.
    """
    with Ledger.existing(Path(home)).open() as book:
        entries, charges = list(book.entries()), book.charges()
    logged, reading, latest, checks = _releases(entries), reading or Reading(), None, []
    hashes = {f"entry {each.number}": _sha256(release_json(each.release)) for each in logged}
    lines = "".join(f"{json.dumps([number, *vars(entry).values()])}\n" for number, entry in entries)
    hashes[f"all {len(entries)} entries"] = _sha256(lines)
    stamp = records is not None and data_stamp(records, reading)
    current = [each.release for each in logged if stamp and each.entry.stamp == stamp]
    if records is not None and logged and not current:
        n_records = People.of(_read(records, logged[-1].release, reading)).n_records
        likeliest = max(logged, key=lambda x: (x.release.n_records == n_records, x.number))
        current = [each.release for each in logged if each.entry.stamp == likeliest.entry.stamp]

    for number, _, made, people in logged:
        if made in current:
            options: dict[str, Any] = {"limits": limits, "random_state": random_state}
            latest = audit(made, records, reading=reading, home=home, **options)
            own, hashes = latest.checks, hashes | dict(list(latest.hashes.items())[1:])
        else:
            held_to = _limits(limits, made)
            own = verdict.release_checks(made, held_to, people)
            own.append(verdict.membership_check(_NEEDS_FILE, held_to))
        checks += [check._replace(name=f"Entry {number}: {check.name}") for check in own]
    limits = limits or Privacy()
    if not logged:
        checks.append(verdict.membership_check("no release has left", limits))
    if len(current) > 1 and latest and latest.origin is not False:
        test, last = None, current[-1].model
        alike = [made for made in current if made.model.family.name == last.family.name][
            -_COMBINED:
        ]
        with suppress(TooFewRecords):
            members = _people(_read(records, current[-1], reading), random_state)
            test = measures.membership_by_refitting(alike, members, random_state, reading.declared)
        name = f"Membership, from {len(alike)} releases together"
        checks.append(verdict.membership_check(test, limits, name))

    given = [entry for _, entry in entries if not (entry.code or entry.repeats)]
    left = Disclosed.of(given)
    if (least := left.threshold) is not None:
        limit, found = (f"{n} people or more" for n in (limits.min_records, least))
        checks.append(Check("Threshold of the sums", limit, found, least >= limits.min_records))
    n_labelings = left.answers["labelings"]
    checks.append(Check("Answers with each record's label", "0", str(n_labelings), not n_labelings))
    epsilon, delta = (sum(c[1] for c in charges), sum(c[2] for c in charges))
    if budget := limits.budget or next((c[3] for c in reversed(charges) if c[3]), None):
        within = epsilon <= budget * (1 + 1e-9)
        checks.append(Check("Epsilon spent", f"{budget:g}", f"{epsilon:g}", within))
    refusals = Counter(str(entry.code) for _, entry in entries if entry.code)
    named = left.summarised, left.summed, left.studies
    return LedgerAudit(
        checks, hashes, left.answers, refusals, (epsilon, delta), logged, latest, *named
    )


def _release(release: Release | Location) -> Release:
    return release if isinstance(release, Release) else read_release(release)


def _limits(limits: Privacy | None, release: Release) -> Privacy:
    own, usual = release.privacy, Privacy()
    least, most = max(own.min_records, usual.min_records), min(own.max_auc, usual.max_auc)
    return limits or Privacy(least, max_auc=most)


def _read(data: Any, release: Release, reading: Reading) -> Source:
    model = release.model
    reading = replace(reading, **model_options(model, data, reading, release.site))
    source = read_records(data, model.family, reading, model.schema, allowed_threads())
    if lacking := model.schema.missing_from(next(iter(source.read())).schema):
        raise DataError(f"Column {lacking[0]!r} of the release is not among the records'.")
    return source.cached(CACHED_CELLS)


def _people(source: Source, seed: int) -> Block:
    return People.of(source).sample(source, measures.MAX_TESTED, generator(seed, "audited"))


def _known_releases(home: Location | None, records: Any) -> list[Logged]:
    try:
        ledger = Ledger.existing(Path(home or records)) if home or is_path(records) else None
    except DmcError:
        if home:
            raise
        return []
    if ledger is None:
        return []
    with ledger.open() as book:
        return _releases([pair for pair in book.entries() if pair[1].kind == "release"])


def _releases(entries: list[tuple[int, Entry]]) -> list[Logged]:
    """The different releases that have left, oldest first."""
    found: dict[str, Logged] = {}
    for number, entry in entries:
        if entry.kind == "release" and entry.answer and not entry.code:
            document = json.loads(entry.answer)
            if document := document.get("release", document):  # Version 1 kept the bare release.
                made = as_release(document)
                people = json.loads(entry.private or "{}").get("withheld", {}).get("people", [])
                found.setdefault(release_json(made), Logged(number, entry, made, people))
    return list(found.values())


def _groups_again(release: Release, source: Source, seed: int, reading: Reading) -> list[int]:
    """The sizes of the gate's groups, if the same request gives the same release again."""
    if release.privacy.gated and not release.privacy.epsilon:
        with suppress(TooFewRecords):
            again, withheld = measures.release_again(release, source, seed, reading.declared)
            model = replace(again.model, reading=release.model.reading)
            if model_json(model) == model_json(release.model):
                return list(withheld.people)
    return []


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
