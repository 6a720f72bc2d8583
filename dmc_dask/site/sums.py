"""A site's part in the secure sums."""

from __future__ import annotations

from dataclasses import replace
from hashlib import sha256

import numpy as np

from dmc_dask.families.base import Family
from dmc_dask.findings.summaries import ColumnSummary, sample_size, summarise
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import m_step, over
from dmc_dask.mixture.model import Model
from dmc_dask.privacy import masks
from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.support import rare_terms, without_columns
from dmc_dask.protocol.messages import Joining, SumsAnswer, SumsRequest
from dmc_dask.protocol.refusals import Code, Refused
from dmc_dask.protocol.sums import Introduction, ModelsQuery, TablesQuery
from dmc_dask.records.blocks import Block
from dmc_dask.records.reading import ModelReading
from dmc_dask.site.ledger import Ledger
from dmc_dask.site.local import LocalSite


def secret_key(site: LocalSite) -> bytes:
    """For the masks. It lasts as long as the ledger, so the site may restart between requests."""
    if site.key:
        return site.key.agreement.private_bytes_raw()
    with (site.ledger or Ledger.of_data(site.data)).open() as book:
        return book.secret()


def public_key(site: LocalSite, request: Joining) -> str:
    masked = site.policy is not None or request.join == "masked"
    return masks.public_key(secret_key(site)).hex() if masked else ""


def introduce(
    site: LocalSite,
    request: Joining,
    policy: Privacy,
    records: CountedRecords,
    released: bool,
    terms: bool,
) -> Introduction:
    """terms: whether the columns are terms, of which only the common ones may be named."""
    family, schema = request.family, records.schema
    public = schema.levels if site.reading.declared else dict.fromkeys(schema.levels, ())
    columns = None if released else replace(schema, levels=public)
    if columns and schema.named and terms and policy.gated:
        sample = records.raw.sample(10_000, np.random.default_rng(0))[0]
        sample = sample.conform(sample.schema.sorted())
        rare = rare_terms(sample, policy.min_records, records.checksum)
        columns = without_columns(columns, sample.schema, rare)
        columns = columns if len(columns.columns) > 1 else None
    return Introduction(
        records=records.n_records,
        people=records.n_people,
        edition=edition(site, records),
        key=public_key(site, request),
        min_records=policy.min_records,
        max_rounds=policy.max_rounds,
        columns=columns,
        reading=ModelReading.of(
            site.reading, columns.columns if columns else (), family.sequential
        ),
        summary=summary(records, request.family, policy, terms)
        if getattr(request, "check", False)
        else (),
    )


def summary(
    records: CountedRecords, family: Family, policy: Privacy, terms: bool
) -> tuple[ColumnSummary, ...]:
    """None of terms, whose list is private, and none under min_bits, which judges only models."""
    if policy.min_bits is not None or records.n_people < 2 * policy.min_records:
        return ()
    sources = [] if terms or family.allows_sparse else [records.raw]
    if (outcomes := records.outcomes()).schema.columns:
        sources.append(records.with_rows(outcomes).raw)
    size = sample_size(records.schema)
    samples = [source.sample(size, generator(0, "summary"))[0] for source in sources]
    return tuple(summarise(samples, records.n_people, policy.min_records, policy.leak))


def answer_sums(site: LocalSite, request: SumsRequest, records: CountedRecords) -> SumsAnswer:
    roster = request.roster
    _check_member(site, request, records)
    share = records.share(roster)
    vector = np.empty(request.size)  # This refuses a request that is too large.
    np.concatenate([summand.vector(records, share) for summand in request.summands], out=vector)
    try:
        words = masks.to_fixed(vector, len(roster.members))
    except masks.Overflow as error:
        raise Refused(Code.OVERFLOW, str(error)) from None
    return masked_answer(site, request, words)


def masked_answer(
    site: LocalSite, request: SumsRequest, words: np.ndarray, with_all: bool = False
) -> SumsAnswer:
    if keys := request.roster.keys:
        secret, place = secret_key(site), request.roster.places[site.name]
        if masks.public_key(secret) != keys[place]:
            raise Refused(Code.ROSTER, "The request lists another key than this site's own.")
        words = masks.masked(words, secret, place, keys, request.context, with_all)
    return SumsAnswer(words=words)


def _check_member(site: LocalSite, request: SumsRequest, records: CountedRecords) -> None:
    """Whether the roster lists the site as it is, and its records allow the request."""
    roster, policy = request.roster, request.privacy.at_least(site.policy)
    member = roster.ring[roster.places[site.name]]
    if (member.people, member.edition) != (records.n_people, edition(site, records)):
        raise Refused(Code.CHANGED)
    if (records.n_people if roster.few else roster.people) < policy.min_records:
        raise Refused(Code.TOO_FEW)
    if policy.min_bits is not None:
        asked = (
            m
            for query in request.queries
            if isinstance(query, ModelsQuery | TablesQuery)
            for m in query.models
        )
        # The totals under a model give the next one, so that is judged too.
        judged = (each for model in asked for each in (model, _stepped(model, records)))
        if any(_log_privacy(model, records) < policy.min_bits for model in judged):
            raise Refused(Code.ROUNDS, "A model has less log-privacy here than min_bits allows.")


def _stepped(model: Model, records: CountedRecords) -> Model:
    return m_step(model, over(records.raw.through(model.prepare))(model))


def _log_privacy(model: Model, records: CountedRecords) -> float:
    """The farthest hundredth of the records cannot buy bits for the rest."""

    def bits(block: Block) -> np.ndarray:
        block = model.prepare(block)
        return np.asarray(-model.log_likelihood(block)[block.record_weights() > 0] / np.log(2))

    found = np.concatenate(list(records.raw.map(bits)))
    return float(np.minimum(found, np.quantile(found, 0.99, method="lower")).mean())


def edition(site: LocalSite, records: CountedRecords) -> int:
    """It changes if records are edited, as the number of people does if they come or go.

    Either makes all sites draw their noise anew, which would else cancel between two runs. A hash
    of the records would do the same, but would let the coordinator confirm a guess of them.
    """
    if site.policy is None:
        return 0
    # Families differ in which columns they read as categories, and that is no edit.
    schema = records.schema.sorted()
    shape = repr((records.n_people, schema.numeric, schema.categorical)).encode(errors="replace")
    with (site.ledger or Ledger.of_data(site.data)).open() as book:
        return book.edition(sha256(shape).hexdigest(), records.content)
