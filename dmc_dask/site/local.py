"""A site as its owner set it up. None of this comes from a request, and none of it leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.keys import Key
from dmc_dask.protocol.messages import Answer, Request
from dmc_dask.protocol.study import Study
from dmc_dask.records.reading import Reading
from dmc_dask.site.ledger import Ledger
from dmc_dask.site.shelf import Shelf


@dataclass(frozen=True)
class LocalSite:
    """data: a path, or records in memory.

    policy: the owner's, which no request can weaken. None where the caller is the owner, and so
        sets the policy in each request.
    ledger: None for the one that the user's state folder keeps for `data`.
    home: where the site keeps its labels and the details of its errors.
    labels, replace: where the caller wants the labels instead, and whether they may replace others.
    one_of_many: its caller asks other sites too, so it may lack a column that an option names.
    max_releases: how many different answers that rest on the records it gives in all.
    share_labels: whether an ensemble may have each record's id and labels.
    fitted: another library's model, to use as the local model.
    clusterer: a scikit-learn clusterer, to make an ensemble's labelings.
    study, key: the study that it is `under`, and its own key if the study lists that.
    review: is shown each new answer before it leaves, and says whether it may.
    shelf: where it keeps its records between rounds.
    """

    name: str
    data: Any = field(repr=False)
    reading: Reading = field(default_factory=Reading, repr=False)
    _: KW_ONLY
    policy: Privacy | None = None
    ledger: Ledger | None = None
    home: Path | None = None
    labels: str | None = None
    replace: bool = False
    threads: int = 1
    one_of_many: bool = True
    max_releases: int = 100
    share_labels: bool = False
    fitted: Any = field(default=None, repr=False)
    clusterer: Any = field(default=None, repr=False)
    study: Study | None = field(default=None, repr=False)
    key: Key | None = field(default=None, repr=False)
    review: Callable[[Request, Answer], bool] | None = field(default=None, repr=False)
    shelf: Shelf = field(default_factory=Shelf, repr=False, compare=False)

    def under(self, study: Study | None) -> LocalSite:
        """With the study's columns alone, and a policy at least as strict as the study's."""
        if study is None:
            return self
        reading, policy = study.reading(self.reading, self.name), self.policy
        return replace(self, study=study, reading=reading, policy=policy and study.policy(policy))
