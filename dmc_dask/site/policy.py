"""Whether the owner allows a request. All of this is decided before any record is read."""

from __future__ import annotations

from dmc_dask.privacy.bounded import bounded_sums
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.messages import (
    CheckRequest,
    Columns,
    JoinRequest,
    LabelingsRequest,
    ReleaseRequest,
    Request,
    SumsRequest,
)
from dmc_dask.protocol.refusals import Code, Refused
from dmc_dask.protocol.study import Study
from dmc_dask.protocol.sums import PrivateQuery
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key
from dmc_dask.site.ledger import Book, Entry
from dmc_dask.site.local import LocalSite

# Each new set of sites draws its noise anew, so a run may have only a few.
MAX_ROSTERS = 6


def permitted(site: LocalSite, request: Request) -> Privacy | None:
    """The policy under which the request is answered; None for one that no policy shapes."""
    policy = _policy(site, request)
    if policy and policy.epsilon and isinstance(request, ReleaseRequest | SumsRequest):
        bounded_sums(request.family)  # It refuses a family that an epsilon does not cover.
    return policy


def _policy(site: LocalSite, request: Request) -> Privacy | None:
    asked: Privacy | None = getattr(request, "privacy", None)
    if request.columns.study not in (None, site.reading.study):
        raise Refused(Code.STUDY, f"The request is for the study {request.columns.study!r}.")
    if site.study:
        _check_study(site, site.study, request)
    if isinstance(request, SumsRequest | JoinRequest | CheckRequest):
        _check_sums(site, request)
    if site.policy is None:
        return site.study.policy(asked) if site.study and asked else asked
    if not _reads_as_expected(site.reading, request.columns):
        raise Refused(Code.READING)
    if isinstance(request, LabelingsRequest):
        left_out = set(map(column_key, site.reading.ignore))
        narrowed = not left_out.issuperset(map(column_key, request.columns.ignore))
        if narrowed or not site.share_labels:
            raise Refused(Code.LABELINGS)
    if asked is None:
        return None
    # Differential privacy takes the gate's place, and without a budget it has no end.
    if asked.epsilon and not site.policy.epsilon and site.policy.gated:
        raise Refused(Code.EPSILON)
    return asked.at_least(site.policy)


def check_quotas(site: LocalSite, book: Book, entry: Entry, new: bool) -> None:
    """They are counted from the ledger, since a coordinator numbers its requests as it likes.

    new: whether the answer would be a new one. A repeated one tells nothing more, and is free.
    """
    if site.policy is None or entry.kind in ("label", "join"):
        return
    assert entry.run and entry.key
    if entry.kind == "sums":
        keys = book.sums(entry.run) | {entry.key}
        if len(keys) > site.policy.max_rounds:
            raise Refused(Code.ROUNDS)
        if site.policy.gated and len({key.split()[1] for key in keys}) > MAX_ROSTERS:
            raise Refused(Code.ROUNDS, f"A run may have {MAX_ROSTERS} sets of sites at most.")
        new = (
            not book.has_summed(entry.key.split()[0])
            and book.disclosures(entry.run) > book.disclosures()
        )
    if new and site.policy.gated and book.disclosures() >= site.max_releases:
        raise Refused(Code.QUOTA)


def _check_study(site: LocalSite, study: Study, request: Request) -> None:
    """The study's columns and policy are the site's own already. This is what else it forbids."""
    if isinstance(request, LabelingsRequest) and not study.share_labels:
        raise Refused(Code.LABELINGS, "Labels leave only if the study has share_labels = true.")
    family = getattr(getattr(request, "model", request), "family", None)
    for column in study.offered(site.name) if family else ():
        if not column.levels and family and family.is_categorical(column.name):
            raise Refused(Code.STUDY, f"The study lists no levels for {column.name!r}.")
    if site.key and isinstance(request, SumsRequest):
        # Masks that were agreed with a key of the coordinator's making would hide nothing.
        for member in request.roster.members:
            if not (key := study.sites.get(member.name)) or key.agreement.hex() != member.key:
                cause = f"The request lists a site {member.name[:100]!r} without the study's key."
                raise Refused(Code.STUDY, cause)


def _check_sums(site: LocalSite, request: SumsRequest | JoinRequest | CheckRequest) -> None:
    policy = request.privacy.at_least(site.policy)
    queries = request.queries if isinstance(request, SumsRequest) else ()
    private = [isinstance(query, PrivateQuery) for query in queries]
    if policy.epsilon and private != [True]:
        raise Refused(Code.UNSUPPORTED, "With an epsilon, only the sums of a private fit leave.")
    if any(private) and not policy.epsilon:
        raise Refused(Code.EPSILON)
    if not isinstance(request, SumsRequest):
        return
    roster = request.roster
    if site.name not in roster.places:
        raise Refused(Code.ROSTER, "The request does not list this site.")
    if site.policy and not roster.keys:
        raise Refused(Code.ROSTER, "The request asks for sums without masks.")
    if roster.min_records < policy.min_records:
        raise Refused(Code.ROSTER, "The request asks for less noise than the policy allows.")


def _reads_as_expected(own: Reading, asked: Columns) -> bool:
    def is_among(name: str | None, *owns: str | None) -> bool:
        return not name or column_key(name) in map(column_key, filter(None, owns))

    return (
        # Under a study, an owner may have another name for the id.
        (is_among(asked.id, own.id, own.sequence) or bool(asked.study and own.id))
        and is_among(asked.sequence, own.id, own.sequence)
        and is_among(asked.step, own.step)
        and set(asked.missing) <= set(own.missing)
    )
