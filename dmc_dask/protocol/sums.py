"""The parts of a secure sum's messages: who takes part, and what is summed.

To sum something new, add a query to `Query`. Its summand turns a site's records into a vector and
reads the total. The masks, the reduction, voided rounds and the quotas are then the same for all.
"""

from __future__ import annotations

import base64
import hashlib
from typing import Annotated, Any, Literal, Protocol, Self

import numpy as np
from pydantic import AfterValidator, Field, PlainSerializer, model_validator

from dmc_dask.errors import DmcError
from dmc_dask.findings import summaries
from dmc_dask.findings.outcomes import MAX_ARMS, MAX_OUTCOMES, MAX_TIMES, Measured, Outcome
from dmc_dask.findings.survey import OutcomeCensus
from dmc_dask.findings.tables import Tables
from dmc_dask.mixture.model import Model
from dmc_dask.privacy import census
from dmc_dask.privacy.bounds import checked_bounds
from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.masks import WORD
from dmc_dask.privacy.roster import Member, Roster, Share
from dmc_dask.privacy.steps import Kind, Step
from dmc_dask.privacy.totals import Candidates, model_digest
from dmc_dask.protocol import files, validation
from dmc_dask.protocol.parts import AnyModel, Part, carried
from dmc_dask.protocol.validation import Name
from dmc_dask.records.reading import ModelReading
from dmc_dask.records.schema import Schema

MAX_SITES = 1_000_000
MAX_MODELS = 64  # in one request
MAX_WORDS = 1 << 24  # in one answer, which is then 171 MiB of text

Size = Annotated[int, Field(ge=0, le=10**15)]
Loss = Annotated[float, Field(gt=1e-16, lt=1e10)]  # The noise then fits in a word.
Key = Annotated[str, Field(pattern="^([0-9a-f]{64})?$")]


class Summand(Protocol):
    """A query, for one roster. Its numbers are in units of about one person's part in them."""

    @property
    def size(self) -> int: ...

    def vector(self, records: CountedRecords, share: Share) -> np.ndarray:
        """One site's part, clipped and with its share of the noise."""

    def read(self, total: np.ndarray) -> Any: ...


class _Roster(Part):
    members: list[tuple[Name, Size, Size, Key, Annotated[float, Field(gt=1e-100, lt=1e100)]]] = (
        Field(min_length=1, max_length=MAX_SITES, fail_fast=True)
    )
    min_records: Size


def _as_roster(document: Any, _: Any) -> Roster:
    given = validation.validated(_Roster, document)
    members = tuple(Member(*member) for member in given.members)
    names, keys = [member.name for member in members], {member.key for member in members}
    if names != sorted(set(names)):
        raise DmcError("the sites are not listed once each, in order of name")
    if keys != {""} and ("" in keys or len(keys) < len(members)):
        raise DmcError("each site needs a key of its own")
    return Roster(members, given.min_records)


def _as_words(text: Any, request: Any) -> np.ndarray:
    if not isinstance(text, str):
        raise DmcError("the sums are not text")
    packed = base64.b64decode(text, validate=True)
    if len(packed) != request.size * WORD.itemsize:
        raise DmcError("the sums are not as many as were asked for")
    return np.frombuffer(packed, WORD)


AnyRoster = Annotated[
    Roster,
    carried(Roster, _as_roster),
    PlainSerializer(lambda roster: {"members": roster.members, "min_records": roster.min_records}),
]
AnySchema = Annotated[
    Schema,
    carried(Schema, lambda document, _: validation.as_schema(document)),
    PlainSerializer(files.schema_fields),
]
Words = Annotated[
    np.ndarray,
    carried(np.ndarray, _as_words),
    PlainSerializer(lambda words: base64.b64encode(words.astype(WORD).tobytes()).decode()),
]


def _checked_summary(column: summaries.ColumnSummary) -> summaries.ColumnSummary:
    shares = [column.missing, *(share for _, share in (*column.levels, *column.codes))]
    numbers = [q for q in column.quantiles if q is not None] + [code for code, _ in column.codes]
    if not (
        len(column.quantiles) in (0, len(summaries.SHARES))
        and len(shares) <= 1 + summaries.MAX_LEVELS + len(summaries.CODES)
        and all(0 <= share <= 1 for share in shares)
        and all(abs(number) <= 1e101 for number in numbers)
        and 0 <= column.worth <= column.people <= 1e15
        and len(column.name) <= 1000
    ):
        raise DmcError("a column's summary is out of range")
    return column


Summary = Annotated[
    tuple[Annotated[summaries.ColumnSummary, AfterValidator(_checked_summary)], ...],
    Field(max_length=summaries.MAX_COLUMNS + 2 * MAX_OUTCOMES + 1),
]


class PrivateTerms(Part):
    """A site's differential privacy. rho: what a run may lose. limits: of each numeric column.

    listed: the number of sites in its study, or 0.
    """

    epsilon: Annotated[float, Field(gt=1e-4, lt=1e9)]
    delta: Annotated[float, Field(gt=1e-100, lt=0.1)]
    rho: Loss
    limits: Annotated[list[tuple[float, float]], Field(max_length=validation.MAX_COLUMNS)] | None
    sparse: bool
    listed: Annotated[int, Field(ge=0, le=MAX_SITES)]


class Introduction(Part):
    """What a site says of itself in order to join the sums.

    edition: how many other sets of records of this size the site has had before.
    key: its public key. min_records, max_rounds: its policy for this run.
    columns, reading: only from a site that has no release to give them.
    summary: of its columns, if the sites are to be compared. Nothing else names a level or a value.
    terms: only from a site with an epsilon, which gives 0 for its records and its people.
    """

    records: Size
    people: Size
    edition: Size
    key: Key
    min_records: Size
    max_rounds: Size
    columns: AnySchema | None = None
    reading: ModelReading = ModelReading()
    summary: Summary = ()
    terms: PrivateTerms | None = None

    @model_validator(mode="after")
    def _one_range_each(self) -> Self:
        if self.terms and not self.columns:
            raise DmcError("the columns are missing")
        if self.terms and self.columns and (limits := self.terms.limits) is not None:
            if len(limits) != len(self.columns.numeric):
                raise DmcError("the ranges and the numeric columns differ in number")
            checked_bounds(dict(enumerate(limits)) or None)
        return self


class ModelsQuery(Part):
    """The statistics and the log-likelihood under each of some models."""

    query: Literal["models"] = "models"
    models: Annotated[tuple[AnyModel, ...], Field(min_length=1, max_length=MAX_MODELS)]

    @model_validator(mode="after")
    def _share_columns(self) -> Self:
        if any(model.schema != self.models[0].schema for model in self.models):
            raise DmcError("the models differ in their columns or levels")
        return self

    def summand(self, roster: Roster) -> Candidates:
        return Candidates(self.models, roster)


class LevelsQuery(Part):
    """How many people hold the levels that `columns` does not list, without their names."""

    query: Literal["levels"] = "levels"
    columns: AnySchema

    @model_validator(mode="after")
    def _has_categories(self) -> Self:
        if not self.columns.levels:
            raise DmcError("there is no categorical column")
        return self

    def summand(self, roster: Roster) -> census.UnlistedLevels:
        return census.UnlistedLevels(self.columns, roster)


class NamesQuery(Part):
    """The names of those levels that enough people hold."""

    query: Literal["names"] = "names"
    columns: AnySchema
    buckets: Annotated[tuple[Size, ...], Field(min_length=1, max_length=census.MAX_NAMED)]

    def summand(self, roster: Roster) -> census.LevelNames:
        return census.LevelNames(self.columns, self.buckets, roster)


class ScalesQuery(Part):
    """A histogram of each numeric column, about its centre."""

    query: Literal["scales"] = "scales"
    columns: AnySchema
    centres: Annotated[tuple[float, ...], Field(max_length=validation.MAX_COLUMNS)]

    @model_validator(mode="after")
    def _one_centre_each(self) -> Self:
        if len(self.centres) != len(self.columns.numeric):
            raise DmcError("the centres and the numeric columns differ in number")
        return self

    def summand(self, roster: Roster) -> census.Scales:
        return census.Scales(self.columns, np.array(self.centres), roster)


class CensusQuery(Part):
    """The common levels of the outcomes, or a histogram of each, over all clusters together."""

    query: Literal["outcomes"] = "outcomes"
    of: Annotated[LevelsQuery | NamesQuery | ScalesQuery, Field(discriminator="query")]
    untyped: Annotated[tuple[Name, ...], Field(max_length=MAX_OUTCOMES)] = ()

    def summand(self, roster: Roster) -> OutcomeCensus:
        return OutcomeCensus(self.of.summand(roster), self.untyped)


class TablesQuery(Part):
    """Counts and sums of every column and outcome by cluster, and this site's counts by cluster."""

    query: Literal["tables"] = "tables"
    model: AnyModel
    others: Annotated[tuple[AnyModel, ...], Field(max_length=MAX_MODELS)] = ()
    refitted: AnyModel | None = None
    outcomes: Annotated[tuple[Measured, ...], Field(max_length=MAX_OUTCOMES)] = ()
    treatment: Outcome | None = None

    @property
    def models(self) -> tuple[Model, ...]:
        return self.model, *self.others, *filter(None, [self.refitted])

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if any(model.schema != self.model.schema for model in self.models):
            raise DmcError("the models differ in their columns or levels")
        if self.treatment and len(self.treatment.levels) > MAX_ARMS:
            raise DmcError("the treatment has too many levels")
        names = [each.outcome.name for each in self.outcomes]
        if len(set(names)) < len(names) or not all(map(_is_measured, self.outcomes)):
            raise DmcError("an outcome is listed twice, or lacks its levels, values or times")
        return self

    def summand(self, roster: Roster) -> Tables:
        asked = repr((list(map(model_digest, self.models)), self.outcomes, self.treatment))
        given = self.others, self.refitted, self.outcomes, self.treatment
        return Tables(self.model, roster, *given, hashlib.sha256(asked.encode()).digest())


def _is_measured(each: Measured) -> bool:
    kind, times = each.outcome.type, np.array(each.times)
    return (
        kind is not None
        and len(each.outcome.levels) <= census.MAX_NAMED
        and len(each.values) == Measured.N_VALUES * (kind == "number")
        and (kind == "time") == (0 < len(times) <= MAX_TIMES)
        and bool((np.diff(times) > 0).all() and (times >= 0).all())
        and all(abs(number) <= 1e101 for number in (*each.values, *each.times, each.step))
        and each.step >= 0
    )


class PrivateQuery(Part):
    """Counts, means, spreads and tallies by group, with differentially private noise."""

    query: Literal["private"] = "private"
    model: AnyModel
    rho: Loss
    kind: Kind
    honest: Annotated[int, Field(ge=1, le=MAX_SITES)] = 1  # So many sites' noise makes the whole.

    def summand(self, roster: Roster) -> Any:
        return Step(self.model, self.rho, self.kind)


Query = Annotated[
    PrivateQuery | ModelsQuery | LevelsQuery | NamesQuery | ScalesQuery | CensusQuery | TablesQuery,
    Field(discriminator="query"),
]
