"""Every request that a site takes, and every answer that it gives.

A coordinator sends a `Request`. The site replies with that request's `answer_type` or with a
`Refusal`, and nothing else crosses its boundary. A request holds no path, no code and no fitted
object of another library: it chooses among the columns that the owner offers, and sets the model.

Between processes, messages travel as JSON and are validated on arrival. Within one process they
are passed as they are.
"""

from __future__ import annotations

import hashlib
import secrets
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from pydantic import Field, PlainSerializer, model_validator
from pydantic_core import to_json

from dmc_dask.errors import DmcError
from dmc_dask.findings.outcomes import MAX_OUTCOMES
from dmc_dask.mixture.selection import MAX_CLUSTERS
from dmc_dask.privacy.local import MAX_STARTS
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release
from dmc_dask.protocol import files, validation
from dmc_dask.protocol.parts import AnyFamily, AnyModel, Part, Policy, carried
from dmc_dask.protocol.refusals import Code
from dmc_dask.protocol.sums import (
    MAX_WORDS,
    AnyRoster,
    Introduction,
    Query,
    Summand,
    Summary,
    Words,
)
from dmc_dask.protocol.validation import Name

MAX_LABELINGS = 16  # from one view
RUN_PATTERN = "[0-9]{8}T[0-9]{6}-[0-9a-f]{1,32}"

M = TypeVar("M", bound="Message")


def _labels(rows: Any, _: Any) -> np.ndarray:
    codes = np.array(rows)
    if codes.ndim != 2 or codes.dtype.kind != "i" or not 0 < codes.shape[1] <= MAX_LABELINGS:
        raise DmcError("labels must be a table of whole numbers")
    if codes.min() < -1 or codes.max() >= len(codes) + MAX_CLUSTERS:
        raise DmcError("a label is out of range")
    return codes.astype(np.int32)


Count = Annotated[int, Field(ge=1, le=MAX_CLUSTERS)]
Names = Annotated[tuple[Name, ...], Field(max_length=validation.MAX_COLUMNS)]
Seed = Annotated[int, Field(gt=-(2**256), lt=2**256)]
AnyRelease = Annotated[
    Release,
    carried(Release, lambda document, _: validation.as_release(document)),
    PlainSerializer(files.release_document),
]


def new_run() -> str:
    """An id for the requests that belong together. It names a folder at each remote site."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(6)}"


class Message(Part):
    format: Literal["dmc-message"] = "dmc-message"
    version: int = files.VERSION
    kind: str

    @cached_property
    def text(self) -> str:
        """As it travels. A request that goes to many sites is written once."""
        text = to_json(self.model_dump(), inf_nan_mode="null", fallback=lambda v: v.tolist())
        return text.decode()


class Private(Part):
    """What a site tells its owner alone. It has no place in a message's JSON.

    cause: a refusal's full message. withheld: what the gate kept back.
    spent, budget: epsilons, with this answer. label_counts: of each label, with -1 last.
    kept_back: the columns to which a sum has added nothing, whatever its request names.
    """

    cause: str = ""
    withheld: dict[str, Any] = Field(default_factory=dict)
    spent: float | None = None
    budget: float | None = None
    label_counts: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    kept_back: tuple[str, ...] = ()


class Answer(Message):
    """absent: those of the columns that the coordinator named which the site does not offer."""

    absent: Names = ()
    private: Private = Field(default_factory=Private, exclude=True)

    def with_private(self, private: Private) -> Self:
        return self.model_copy(update={"private": private})


class Refusal(Answer):
    kind: Literal["refusal"] = "refusal"
    code: Code


class ReleaseAnswer(Answer):
    """A site with too few records for a release may still join the sums."""

    kind: Literal["release"] = "release"
    release: AnyRelease | None
    introduction: Introduction | None = None


class JoinAnswer(Answer):
    kind: Literal["join"] = "join"
    introduction: Introduction


class CheckAnswer(Answer):
    kind: Literal["check"] = "check"
    summary: Summary


class SumsAnswer(Answer):
    """words: in fixed point, and under the site's masks unless the caller holds all the records.

    A route may add up the caller's own sites' words, and leave all but one of their answers empty.
    """

    kind: Literal["sums"] = "sums"
    words: Words


class LabelAnswer(Answer):
    """store: where the labels lie. At a remote site it is a path within the site's home."""

    kind: Literal["label"] = "label"
    store: Annotated[str, Field(max_length=10_000)]


class LabelingsAnswer(Answer):
    """labels: (objects, labelings), -1 where missing."""

    kind: Literal["labelings"] = "labelings"
    labels: Annotated[
        np.ndarray, carried(np.ndarray, _labels), PlainSerializer(lambda array: array.tolist())
    ]
    ids: list[str] | None

    @model_validator(mode="after")
    def _one_id_each(self) -> Self:
        if self.ids is not None and len(self.ids) != len(self.labels):
            raise DmcError("the ids and the labels differ in number")
        return self


class Columns(Part):
    """What a coordinator says about the columns.

    It chooses among the offered columns: `ignore` leaves some out, `outcomes` sets some beside the
    records, and `only` lists an existing model's. The rest is what it takes the owner to have set,
    so that a site which would read its file otherwise refuses, and gives no misleading answer.
    """

    ignore: Names = ()
    outcomes: Annotated[tuple[Name, ...], Field(max_length=2 * MAX_OUTCOMES + 1)] = ()
    only: Names = ()
    id: Name | None = None
    sequence: Name | None = None
    step: Name | None = None
    missing: Names = ()
    study: Name | None = None


class Request(Message):
    answer_type: ClassVar[type[Answer]]

    run: Annotated[str, Field(pattern=f"^{RUN_PATTERN}$")]
    columns: Columns = Field(default_factory=Columns)

    @cached_property
    def digest(self) -> str:
        """Of what is asked, whichever run asks it."""
        return hashlib.sha256(self.text.replace(self.run, "", 1).encode()).hexdigest()


class Joining(Request):
    """A request that opens a run.

    join: whether the site is to introduce itself for sums. They are "plain" only where the caller
        holds the records of every site.
    """

    family: AnyFamily
    privacy: Policy = Field(default_factory=Privacy)
    join: Literal["no", "plain", "masked"] = "no"


class JoinRequest(Joining):
    """Join the sums, without a release."""

    answer_type = JoinAnswer

    kind: Literal["join"] = "join"


class CheckRequest(Request):
    """Summarise each column, so that the sites can be compared."""

    answer_type = CheckAnswer

    kind: Literal["check"] = "check"
    family: AnyFamily
    privacy: Policy = Field(default_factory=Privacy)


class ReleaseRequest(Joining):
    """Fit a local model, and release it. A count of None leaves the choice open.

    check: whether a site that joins the sums also summarises its columns.
    n_starts: the most that the local fit tries.
    """

    answer_type = ReleaseAnswer

    kind: Literal["release"] = "release"
    clusters: Count | None
    components: Count | None = None
    seed: Seed = 0
    check: bool = False
    n_starts: Annotated[int, Field(ge=1, le=MAX_STARTS)] = MAX_STARTS


class SumsRequest(Request):
    """Add this site's part to a secure sum. Every site of the roster gets the same request.

    family: as in the request that opened the run, since it decides how the columns are read.
    """

    answer_type = SumsAnswer

    kind: Literal["sums"] = "sums"
    family: AnyFamily
    privacy: Policy = Field(default_factory=Privacy)
    roster: AnyRoster
    queries: Annotated[tuple[Query, ...], Field(min_length=1, max_length=16)]

    @cached_property
    def summands(self) -> list[Summand]:
        return [query.summand(self.roster) for query in self.queries]

    @cached_property
    def size(self) -> int:
        if (size := sum(summand.size for summand in self.summands)) > MAX_WORDS:
            raise DmcError(f"A sum may hold {MAX_WORDS:,} numbers, and this one has {size:,}.")
        return size

    @cached_property
    def context(self) -> bytes:
        """Of the whole request, with its run and its roster, for the masks."""
        return hashlib.sha256(self.text.encode()).digest()

    def __getstate__(self) -> dict[Any, Any]:
        fields = {name: self.__dict__[name] for name in type(self).model_fields}
        return super().__getstate__() | {"__dict__": fields}  # without what is cached


class LabelRequest(Request):
    """Label the records, and keep the labels where the owner has said."""

    answer_type = LabelAnswer

    kind: Literal["label"] = "label"
    model: AnyModel
    probabilities: bool = False


class LabelingsRequest(Request):
    """Cluster the records, and send each one's id and labels, for an ensemble."""

    answer_type = LabelingsAnswer

    kind: Literal["labelings"] = "labelings"
    family: AnyFamily | None = None
    clusters: Annotated[int, Field(ge=1, le=10**6)] | None
    seed: Seed = 0


REQUESTS: dict[str, type[Request]] = {
    "release": ReleaseRequest,
    "check": CheckRequest,
    "join": JoinRequest,
    "sums": SumsRequest,
    "label": LabelRequest,
    "labelings": LabelingsRequest,
}


def read_request(text: str) -> Request:
    return _read(text, REQUESTS, None)


def read_answer(text: str, request: Request, site: str) -> Answer:
    """site: the one that was asked."""
    kinds: dict[str, type[Answer]] = {request.kind: request.answer_type, "refusal": Refusal}
    made = _read(text, kinds, request)
    if isinstance(made, ReleaseAnswer) and made.release and made.release.site != site:
        raise DmcError("it is in another site's name")
    return made


def _read(text: str, kinds: dict[str, type[M]], request: Request | None) -> M:
    if not isinstance(text, str):
        raise DmcError("it is not text")
    fields = files.fields_of(files.parse(text.encode(errors="replace")), "message")
    if not isinstance(kind := fields.get("kind"), str) or kind not in kinds or "private" in fields:
        raise DmcError(f"it is no {' or '.join(kinds)} message")
    return validation.validated(kinds[kind], fields, request)
