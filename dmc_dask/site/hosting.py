"""A site that answers others, as its owner sets it up for `dmc worker` or `dmc serve`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from glob import glob
from pathlib import Path
from typing import Any

from dmc_dask.errors import DataError, DmcError
from dmc_dask.io.atomic import Location, absolute, is_url
from dmc_dask.io.columns import Columns
from dmc_dask.io.mailbox import Mailbox
from dmc_dask.io.stamps import data_stamp, is_path
from dmc_dask.io.studies import key_in_study, read_study
from dmc_dask.io.tables import Grids
from dmc_dask.kernels.threads import allowed_threads
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import check_site_name
from dmc_dask.protocol.study import Study
from dmc_dask.records.reading import Reading
from dmc_dask.site import approval
from dmc_dask.site.inspection import inspect
from dmc_dask.site.ledger import Ledger
from dmc_dask.site.local import LocalSite
from dmc_dask.site.review import Reviewer
from dmc_dask.site.serving import Server, sole_server


def serve(
    study: Study | Location,
    site: str,
    data: Location,
    home: Location,
    mailbox: Location,
    *,
    once: bool = False,
    review: Callable[[str], bool | str] | None = None,
    approve: str | None = None,
    tell: Callable[[str], None] = print,
    **settings: Any,
) -> int:
    """Answer a study's requests from its mailbox, as `dmc serve` does.

    once: answer what waits, and return the number of answers. Otherwise it never returns.
    review: is given a description of each answer before it leaves. It returns True to send it,
        False to refuse, or "run" to send it and all further answers of that run.
    approve: the fingerprint of a study that has changed since this home approved it.
    tell: is given each line for the owner.
    settings: the owner's reading, privacy, max_releases, share_labels, clusterer and threads.
    """
    study, box = read_study(study), Mailbox(mailbox)
    key = key_in_study(study, home, site)
    local = replace(hosted(site, data, home, study, **settings), key=key)
    assert local.home
    stamp = data_stamp(local.data, local.reading)

    def recheck() -> None:
        """The owner may replace the study or the data while the site is serving."""
        nonlocal stamp
        if (now := read_study(study.path or study)).fingerprint != study.fingerprint:
            approval.approve(replace(local, study=now))
        if stamp != (latest := data_stamp(local.data, local.reading)):
            tell("\n".join(["The data has changed.", *findings(local)]))
            stamp = latest

    with sole_server(local.home):
        if review:
            local = replace(local, review=Reviewer(local.home, review))
        for line in [*findings(local), "", *approval.terms(local)]:
            tell(line)
        approval.approve(local, approve)
        if box.absent:  # It is no error, since an owner may check the file before any run begins.
            tell(f"The mailbox {box.place} does not exist yet. If it should, check its spelling.")
        server = Server(local, box, tell, recheck)
        if not once:
            server.serve()
        posted = server.step()
    if posted:
        tell(f"Next, the coordinator runs its command again. By hand, carry it answers/{site}.")
    else:
        tell(f"No new request waits in {box.place}. The coordinator puts them in requests/{site}.")
    return posted


def hosted(
    name: str,
    data: Location,
    home: Location,
    study: Study | None,
    *,
    reading: Reading | None = None,
    privacy: Privacy | None = None,
    max_releases: int | None = None,
    share_labels: bool | None = None,
    clusterer: Any = None,
    threads: int | None = None,
) -> LocalSite:
    """What is None is as the study says, or else the default."""
    if not is_path(data):
        raise DmcError("A site serves a file or a folder, so that it can tell when that changes.")
    if not (is_url(data) or Path(data).expanduser().exists() or glob(os.fspath(data))):
        raise DmcError(f"{data} does not exist.")
    if study and share_labels and not study.share_labels:
        raise DmcError("The study does not let labels leave. Its [privacy] needs share_labels.")
    shares = bool(study and study.share_labels) if share_labels is None else share_labels
    quotas = [
        most for most in (max_releases, study.max_releases if study else None) if most is not None
    ]
    folder = Path(absolute(home)).resolve()
    site = LocalSite(
        check_site_name(name),
        absolute(data),
        reading or Reading(),
        policy=privacy or (study.privacy if study else Privacy()),
        ledger=(ledger := Ledger.within(folder)),
        home=folder,
        threads=threads or allowed_threads(),
        max_releases=min(quotas, default=LocalSite.max_releases),
        share_labels=shares,
        clusterer=clusterer,
    ).under(study)
    policy = site.policy
    assert policy
    if policy.epsilon and not policy.budget:
        raise DmcError("--epsilon needs a --budget here, or a coordinator could ask without end.")
    if shares and (policy.epsilon or policy.min_bits is not None):
        raise DmcError("--epsilon and --min-bits do not cover labels, so give --no-share-labels.")
    if shares and not (site.reading.id or site.reading.sequence):
        raise DmcError("--share-labels needs the --id by which other sites know the same objects.")
    if not study:  # With one, `findings` looks through the whole file.
        _check_names(site)
    with ledger.open():
        pass  # A damaged ledger, or a home that cannot be written, stops the site now.
    return site


def _check_names(site: LocalSite) -> None:
    """With a misspelt column the site would refuse every request, so its owner is told now."""
    reading = site.reading
    try:
        if any((reading.ignore, reading.missing, reading.id, reading.sequence, reading.step)):
            Grids(site.data, reading).first(lambda g: Columns.of(g, reading)).refuse_absent()
    except DataError as error:
        raise DataError(f"{site.data}: {error}") from None


def findings(site: LocalSite) -> list[str]:
    """How the site's file compares with its study."""
    try:
        return inspect(site.data, site.reading)
    except DataError as error:
        raise DataError(f"{site.data}: {error}") from None
