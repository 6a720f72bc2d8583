"""A whole run as `dmc fit` makes it, with the journal from which it can be resumed."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dmc_dask.dataflow.attendance import Attendance
from dmc_dask.dataflow.flow import Flow, label
from dmc_dask.dataflow.progress import Progress
from dmc_dask.dataflow.resume import forget
from dmc_dask.dataflow.sites import Site
from dmc_dask.errors import DmcError, SiteError
from dmc_dask.io.runs import Run


def fit_and_label(flow: Flow, sites: Sequence[Site], folder: Path) -> Run:
    """Sites given as files write their labels into `folder`."""
    journal, attendance = flow.journal, flow.attendance
    assert journal
    remote = [site.name for site in sites if site.data is None]
    try:
        run = flow.fit(sites, notes=journal.folder / "withheld")
    except DmcError as error:
        # A mistake in one's own files leaves nothing behind. Other releases may be dear.
        dear = remote or flow.settings.privacy.epsilon or isinstance(error, SiteError)
        if not ((dear and attendance.has_asked) or journal.resumed):
            journal.discard()
        raise
    stores = label(attendance, run.model, sites, folder / "labels", journal.run)
    attendance.record(run.summary)
    run.summary["remote_labels"] = {name: stores.pop(name) for name in remote if name in stores}
    for name, store in stores.items():
        if not Path(store).exists():
            raise DmcError(
                f"Site {name!r} was labelled by a worker that does not share this machine's "
                "disk. Write the run to a shared folder, or serve the site with `dmc worker`."
            )
        if (note := journal.folder / "withheld" / f"{name}.json").exists():
            (folder / "withheld").mkdir(exist_ok=True)
            shutil.copyfile(note, folder / "withheld" / note.name)
    return run


def clear_up(flow: Flow, sites: Sequence[Site]) -> None:
    """Drop what was kept for resuming. A site that misses this does so by itself, later."""
    assert flow.journal
    flow.journal.discard()
    if remote := [s for s in sites if s.data is None and s.name not in flow.attendance.missing]:
        attendance = Attendance(flow.runner, Progress(), flow.settings.reading, min_sites=1)
        with suppress(DmcError):
            attendance.ask("", "forget-run", remote, forget, lambda _: (flow.journal,))
