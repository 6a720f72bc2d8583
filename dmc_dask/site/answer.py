"""The one way into a site, and the one way out.

Every command and route calls `answer`. It checks a request against the owner's settings, repeats
an earlier answer or computes a new one, records it in the ledger, and returns it. A failure is an
answer too: a code, whose details stay with the owner.
"""

from __future__ import annotations

import hashlib
import logging
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from dmc_dask import __version__
from dmc_dask.errors import DataError, DmcError, StorageError, TooFewRecords
from dmc_dask.io.stamps import data_stamp, is_path
from dmc_dask.kernels.threads import serial_blas
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.files import MAX_BYTES
from dmc_dask.protocol.messages import (
    Answer,
    Joining,
    LabelRequest,
    Private,
    Refusal,
    Request,
    SumsRequest,
    read_answer,
    read_request,
)
from dmc_dask.protocol.refusals import Code, Refused
from dmc_dask.site.budget import affording
from dmc_dask.site.differential import check_plan, record_loss
from dmc_dask.site.ledger import Book, Entry, Ledger
from dmc_dask.site.local import LocalSite
from dmc_dask.site.policy import check_quotas, permitted
from dmc_dask.site.work import compute

# Any Dask client can have this log forwarded, so it says only what leaves anyway.
site_log = logging.getLogger("dmc_dask.site")
_BUSY: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_BUSY_LOCK = threading.Lock()


def answer(site: LocalSite, request: Request) -> Answer:
    ledger, summed = site.ledger or Ledger.of_data(site.data), isinstance(request, SumsRequest)
    entry = _entry(request.kind, None if ledger.scratch else request.text, request.run)
    try:
        policy = permitted(site, request)
        if ledger.scratch and summed:
            # The caller holds the records and can add them up again, so there is nothing to keep.
            return compute(site, request, policy, fitted_here=True)
        entry = replace(entry, stamp=data_stamp(site.data, site.reading))
        if ledger.path:
            entry = replace(entry, key=_key(site, request, entry.stamp, policy))
        # The task of a client that was killed may still be at work on the same run.
        with _lock(site.name, request.run), serial_blas():
            with ledger.open() as book:
                opening, opening_stamp = book.opening(request.run)
                earlier = (
                    book.answered(entry.key) if entry.key and (entry.stamp or summed) else None
                )
                if opening and not isinstance(request, Joining) and entry.stamp != opening_stamp:
                    raise Refused(Code.CHANGED)
                check_quotas(site, book, entry, new=not earlier)
                if earlier and not isinstance(request, LabelRequest):
                    book.add(replace(entry, repeats=earlier[0]))
                    return _logged(_repeated(earlier[1], request, site.name), request)
                cost = _cost(book, request, policy)
            with affording(cost, ledger, site.data):
                pass  # A spent budget is refused before any record is read.

            made = compute(site, request, policy, fitted_here=bool(opening))
            if data_stamp(site.data, site.reading) != entry.stamp:
                raise Refused(Code.CHANGED)
            if site.review and not site.review(request, made):
                raise Refused(Code.DECLINED)

            if getattr(made, "introduction", None):
                cost = None  # With an epsilon, a site that joins the sums has said nothing yet.
            with affording(cost, ledger, site.data) as balance, ledger.open() as book:
                check_quotas(site, book, entry, new=True)
                if isinstance(request, SumsRequest) and policy and policy.epsilon:
                    record_loss(book, request, policy)
                if policy and balance:
                    made = made.with_private(made.private.model_copy(update=balance._asdict()))
                    entry = replace(
                        entry, epsilon=policy.epsilon, delta=policy.delta, budget=balance.budget
                    )
                book.add(_completed(entry, made, ledger))
            return _logged(made, request)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in a library's Rust code is no Exception.
        if site.policy is None and not (isinstance(error, DmcError) or is_path(site.data)):
            raise  # The records are in the caller's own memory, so its traceback may show them.
        return _refuse(site, ledger, entry, error)


def answer_text(site: LocalSite, text: str) -> str:
    """`answer` for a request from another process."""
    return answer_message(site, text).text


def answer_message(site: LocalSite, text: str) -> Answer:
    """The same, with the answer's private part for the owner."""
    try:
        request = read_request(text)
    except Exception as error:
        return refuse_unread(site, f"The request cannot be used: {error}.", str(text))
    return answer(site, request)


def refuse_unread(site: LocalSite, cause: str, text: str = "") -> Refusal:
    """Record something that came as a request, and is none."""
    entry = _entry("invalid", text[:10_000].encode(errors="replace").decode(), None)
    invalid = Refused(Code.INVALID, cause.encode(errors="replace").decode())
    return _refuse(site, site.ledger or Ledger.of_data(site.data), entry, invalid)


def _entry(kind: str, request: str | None, run: str | None) -> Entry:
    return Entry(datetime.now(UTC).isoformat(timespec="microseconds"), kind, run, request=request)


def _cost(book: Book, request: Request, policy: Privacy | None) -> Privacy | None:
    """The policy whose epsilon the answer costs. A run's first sum pays for all of them."""
    if not (isinstance(request, SumsRequest) and policy and policy.epsilon):
        return policy
    check_plan(book, request, policy)
    return None if book.charge_for_sums(request.run) else policy


def _key(site: LocalSite, request: Request, stamp: str | None, policy: Any) -> str:
    """All that decides an answer.

    Another run gets the same answer again, which tells nothing new, unless the noise is drawn
    afresh each time, or the caller is the owner and has asked for the work to be done.
    """
    run = request.run if site.policy is None or (policy and policy.epsilon) or not stamp else None
    owner = (site.name, site.reading, site.policy, site.clusterer)
    key = hashlib.sha256(
        repr((__version__, owner, stamp, run, request.digest)).encode()
    ).hexdigest()
    if isinstance(
        request, SumsRequest
    ):  # The masks belong to the run, and the noise to the roster.
        return f"{key} {request.roster.digest[:16]} {request.run}"
    return key


def _lock(*key: str) -> Any:
    with _BUSY_LOCK:
        return _BUSY.setdefault(key, threading.RLock())


def _repeated(entry: Entry, request: Request, site: str) -> Answer:
    assert entry.answer and entry.private
    return read_answer(entry.answer, request, site).with_private(
        Private.model_validate_json(entry.private)
    )


def _completed(entry: Entry, made: Answer, ledger: Ledger) -> Entry:
    if ledger.path is None:  # The caller gets the answer itself, and nothing is ever repeated.
        return entry
    if len(made.text) > MAX_BYTES:
        raise DmcError(f"The answer is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return replace(entry, answer=made.text, private=made.private.model_dump_json())


def _logged(made: Answer, request: Request) -> Answer:
    site_log.info("Answered a %s request of run %s.", request.kind, request.run)
    return made


def _refuse(site: LocalSite, ledger: Ledger, entry: Entry, error: BaseException) -> Refusal:
    code, cause = _diagnosis(error)
    absent = error.absent if isinstance(error, Refused) else ()
    refusal = Refusal(code=code, absent=absent, private=Private(cause=cause))
    # The refusal holds only a code, so it may leave even if the disk takes no record of it.
    with suppress(DmcError, OSError), ledger.open() as book:
        book.add(_completed(replace(entry, code=code), refusal, ledger))
    if site.home:
        trace = traceback.format_exception(error) if code == Code.FAILED else [cause, "\n"]
        with suppress(OSError), (site.home / "errors.log").open("ab") as log:
            log.write("".join([f"{entry.time} {code}: ", *trace]).encode(errors="replace"))
    site_log.info("Refused a %s request (%s). See errors.log in the home.", entry.kind, code)
    return refusal


def _diagnosis(error: BaseException) -> tuple[Code, str]:
    """The refusal's code, and the message for the owner."""
    if isinstance(error, Refused):
        return error.code, str(error)
    kinds = {
        TooFewRecords: Code.TOO_FEW,
        StorageError: Code.STORAGE,
        DataError: Code.RECORDS,
        DmcError: Code.UNSUPPORTED,
    }
    for kind, code in kinds.items():
        if isinstance(error, kind):
            return code, str(error).encode(errors="replace").decode()
    if isinstance(error, OSError) and error.errno:
        return Code.STORAGE, f"{error.filename or 'A file'}: {error.strerror}."
    # This message may pass through the caller's cluster, and a library's own may quote a record.
    where = traceback.extract_tb(error.__traceback__)[-1]
    return (
        Code.FAILED,
        f"{type(error).__name__} in {Path(where.filename).name}, line {where.lineno}.",
    )
