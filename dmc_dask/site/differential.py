"""A site's part in a differentially private fit: it joins, and adds its share of the noise."""

from __future__ import annotations

import math

from dmc_dask.privacy import masks, noise
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.steps import PrivateRecords
from dmc_dask.protocol.messages import Joining, SumsAnswer, SumsRequest
from dmc_dask.protocol.refusals import Code, Refused
from dmc_dask.protocol.sums import Introduction, PrivateQuery, PrivateTerms
from dmc_dask.records.reading import ModelReading
from dmc_dask.site.ledger import Book
from dmc_dask.site.local import LocalSite
from dmc_dask.site.sums import masked_answer, public_key


def introduce_privately(
    site: LocalSite, request: Joining, policy: Privacy, records: PrivateRecords
) -> Introduction:
    """It holds only the header and the owner's settings, and so costs nothing."""
    assert policy.epsilon and policy.delta
    return Introduction(
        records=0,
        people=0,
        edition=0,
        key=public_key(site, request),
        min_records=policy.min_records,
        max_rounds=policy.max_rounds,
        columns=records.schema,
        reading=ModelReading.of(site.reading, records.schema.columns, False),
        terms=PrivateTerms(
            epsilon=policy.epsilon,
            delta=policy.delta,
            rho=noise.allowance(policy.epsilon, policy.delta),
            limits=None if records.limits is None else records.limits.T.tolist(),
            sparse=records.sparse,
            listed=_listed(site),
        ),
    )


def answer_privately(site: LocalSite, request: SumsRequest, records: PrivateRecords) -> SumsAnswer:
    query, roster = _query(request), request.roster
    if query.honest > noise.honest_sites(len(roster.members), _listed(site)):
        raise Refused(Code.ROSTER, "The request counts on the noise of too many other sites.")
    words = query.summand(roster).noisy(records, query.honest)
    return masked_answer(site, request, words.view(masks.WORD), with_all=True)


def check_plan(book: Book, request: SumsRequest, policy: Privacy) -> None:
    """A run's different sums, completed or not, may lose only what it was charged for."""
    losses = book.losses(request.run)
    if request.context in losses:  # Masks that hid two different answers would show their gap.
        raise Refused(Code.CHANGED, "This sum was answered before, from other data or settings.")
    epsilon, delta = book.charge_for_sums(request.run) or (policy.epsilon, policy.delta)
    assert epsilon and delta and policy.epsilon and policy.delta
    allowed = noise.allowance(min(epsilon, policy.epsilon), min(delta, policy.delta))
    if not math.fsum([*losses.values(), _query(request).rho]) <= allowed:
        raise Refused(Code.SPENT)


def record_loss(book: Book, request: SumsRequest, policy: Privacy) -> None:
    check_plan(book, request, policy)  # Another process may have answered meanwhile.
    book.add_loss(request.run, request.context, _query(request).rho)


def _listed(site: LocalSite) -> int:
    return len(site.study.sites) if site.study else 0


def _query(request: SumsRequest) -> PrivateQuery:
    (query,) = request.queries
    assert isinstance(query, PrivateQuery)
    return query
