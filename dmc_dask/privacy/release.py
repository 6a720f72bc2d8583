"""All that can leave a site. Only `gate.py` makes these from records."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dmc_dask.errors import DmcError
from dmc_dask.mixture.model import Model, as_html
from dmc_dask.privacy.policy import Privacy


@dataclass(frozen=True, eq=False)
class Release:
    """A site's local model.

    log_privacy: the mean of -log2 p(record) under the model, with noise.
    asked: the global clusters in view and the local components, each None for "auto".
    """

    site: str
    n_records: int
    model: Model
    privacy: Privacy
    log_privacy: float | None
    asked: tuple[int | None, int | None] = (None, None)

    def _repr_html_(self) -> str | None:
        return as_html(self)


def check_site_name(name: str) -> str:
    """A site's name becomes a file's name, so it must not reach another folder."""
    if (
        not isinstance(name, str)
        or not re.fullmatch(r'[^./\\:*?"<>|][^/\\:*?"<>|]{0,99}', name)
        or not name.isprintable()
    ):
        raise DmcError(
            f"{str(name)[:60]!r} cannot name a site. Use up to 100 characters that a file's name "
            "may have, not starting with a dot."
        )
    return name
