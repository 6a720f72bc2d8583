"""Why a site may refuse. A refusal carries only its code; the coordinator adds the words."""

from __future__ import annotations

from enum import StrEnum

from dmc_dask.errors import DataError, DmcError, SiteError, TooFewRecords


class Code(StrEnum):
    INVALID = "invalid"
    READING = "reading"
    EPSILON = "epsilon"
    LABELINGS = "labelings"
    STUDY = "study"
    DECLINED = "declined"
    QUOTA = "quota"
    ROUNDS = "rounds"
    ROSTER = "roster"
    OVERFLOW = "overflow"
    BUDGET = "budget"
    SPENT = "spent"
    TOO_FEW = "too-few"
    RECORDS = "records"
    CHANGED = "changed"
    UNSUPPORTED = "unsupported"
    STORAGE = "storage"
    FAILED = "failed"


_DETAILS = "Its owner has the details in errors.log."
# A run with --min-sites goes on after a SiteError. The others are mistakes that someone must mend.
MEANINGS: dict[Code, tuple[type[DmcError], str]] = {
    Code.INVALID: (
        SiteError,
        f"It could not read the request, whose family may be unknown there. {_DETAILS}",
    ),
    Code.READING: (
        SiteError,
        "Only its owner can set --id, --sequence, --step and --missing. Leave them out here, or "
        "have the owner give the same to `dmc serve` or `dmc worker`.",
    ),
    Code.EPSILON: (
        SiteError,
        "Only its owner can turn on differential privacy, with the --epsilon and --budget of "
        "`dmc serve` or `dmc worker`, or by approving a study that has them.",
    ),
    Code.LABELINGS: (
        SiteError,
        "Labels leave it only if its owner gives --share-labels and --id to `dmc worker`, or "
        "approves a study with share_labels, and then only for all the columns that the owner "
        "offers, without --ignore.",
    ),
    Code.STUDY: (
        SiteError,
        f"It has not been given this --study, or its study does not allow the request. {_DETAILS}",
    ),
    Code.DECLINED: (SiteError, "Its owner has reviewed the answer, and declined to send it."),
    Code.QUOTA: (
        SiteError,
        "It has given as many different answers as its owner allows, since many would average "
        "their noise away. The owner can raise --max-releases.",
    ),
    Code.ROUNDS: (SiteError, "Its owner's policy allows no further round in this run."),
    Code.ROSTER: (
        SiteError,
        f"It does not accept the sum's list of sites, their keys or their noise. {_DETAILS}",
    ),
    Code.OVERFLOW: (
        DataError,
        "Its statistics are too large for a secure sum. Some of its values lie absurdly far from "
        "the model; mend them, or fit with --rounds 0.",
    ),
    Code.BUDGET: (SiteError, "Its privacy budget is spent. Only its owner can raise it."),
    Code.SPENT: (
        DmcError,
        "It has spent this run's epsilon on other sums. Begin a new run, under another name.",
    ),
    Code.TOO_FEW: (TooFewRecords, "It has too few records to release anything under its policy."),
    Code.RECORDS: (
        DataError,
        "Its records cannot be read or modelled as asked. A column may need --ignore or "
        f"--categorical, or a cell may be wrong. {_DETAILS}",
    ),
    Code.CHANGED: (DataError, "Its data changed during the run. Run the command again."),
    Code.UNSUPPORTED: (
        DmcError,
        "Its owner's policy does not cover this family or these settings. A site with an epsilon "
        f"answers only a fit of tables or directions, and no check or description. {_DETAILS}",
    ),
    Code.STORAGE: (
        SiteError,
        "It cannot write to its home, whose disk may be full. Its owner must mend that.",
    ),
    Code.FAILED: (SiteError, f"It failed unexpectedly. {_DETAILS}"),
}


class Refused(DmcError):
    """Raised within a site. The message is for its owner, and the code for the coordinator."""

    def __init__(self, code: Code, message: str = "", absent: tuple[str, ...] = ()) -> None:
        super().__init__(message or MEANINGS[code][1])
        self.code, self.absent = code, absent
