"""Asking the sites, and going on without those that fail where the user allows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dmc_dask.coordinator.progress import Progress
from dmc_dask.coordinator.settings import check_count
from dmc_dask.dataflow.runner import Runner
from dmc_dask.dataflow.sites import Site
from dmc_dask.errors import DmcError, SiteError
from dmc_dask.records.reading import Reading

_NAMED = 10  # sites in one message


class Attendance:
    """min_sites: how many must answer; None for all. A site that fails is not asked again.

    Only a site's own failure is forgiven. A mistake in its records or in the settings is not.
    """

    def __init__(
        self, runner: Runner, progress: Progress, reading: Reading, min_sites: int | None = None
    ) -> None:
        if min_sites is not None:
            check_count("min_sites", min_sites, 1, 10**9)
        self.runner, self.progress, self.reading = runner, progress, reading
        self.min_sites = min_sites
        self.missing: dict[str, str] = {}  # why, by site
        self.left_out: dict[str, str] = {}  # why a site has no release, be it missing or not
        self.has_asked = False

    def ask(
        self,
        title: str,
        stage: str,
        sites: Sequence[Site],
        task: Callable[..., Any],
        arguments: Callable[[Site], tuple],
    ) -> dict[str, Any]:
        """What task(holding, *arguments(site)) returns at each site that answers, in order.

        title: for people. stage: for the dashboard.
        """
        needed = self.min_sites or len(sites)
        if needed > len(sites):
            raise DmcError(f"--min-sites is {needed}, but only {len(sites)} sites can take part.")

        def miss(faults: dict[str, str]) -> None:
            self.missing |= faults
            self.progress.board.lost(faults)
            if faults and sum(site.name not in self.missing for site in sites) < needed:
                raise SiteError(self._shortfall(len(sites)))

        miss(self.runner.faults([site for site in sites if site.name not in self.missing]))
        asked = [site for site in sites if site.name not in self.missing]
        pending = self.runner.at_sites(stage, asked, self.reading, task, arguments)
        self.has_asked = True
        self.progress.board.asked((site.name for site in asked), stage)
        names, answers = dict(zip(pending, (site.name for site in asked), strict=True)), {}
        with self.progress.stage(title, len(pending)) as step:
            for future in self.runner.as_completed(pending):
                name = names[future]
                try:
                    answers[name] = self.runner.take(future)
                    self.progress.board.answered(name, stage, answers[name])
                except SiteError as error:
                    miss({name: str(error).removeprefix(f"Site {name!r}: ")})
                step()
        return {site.name: answers[site.name] for site in asked if site.name in answers}

    def _shortfall(self, n_sites: int) -> str:
        lines = [f"Site {name!r}: {cause}" for name, cause in self.missing.items()]
        if len(lines) > _NAMED:
            lines[_NAMED:] = [f"{len(lines) - _NAMED} more sites have failed."]
        if self.min_sites:
            lines.append(f"That leaves fewer than --min-sites {self.min_sites}.")
        elif len(self.missing) < n_sites:
            lines.append("To go on without some sites, give --min-sites (min_sites in Python).")
        return "\n".join(lines)
