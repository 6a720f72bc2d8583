"""How a worker reads its file: as its owner says, and as a coordinator asks where that is safe."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dmc_dask.errors import SiteError
from dmc_dask.privacy.policy import Privacy
from dmc_dask.records.reading import Reading

# These only name columns. Every other option is compared with the cells, so an error, a count or
# any change at all in the answer would show whether its value occurs.
_OPEN = ("ignore", "id", "sequence", "step", "keep")
# Even whether the file can be read under the others is an answer without noise.
_OPEN_WITH_EPSILON = ("ignore", "id")
_ADDING = ("ignore", "missing", "keep")


def agreed_reading(site: str, own: Reading, asked: Reading, floor: Privacy | None) -> Reading:
    """The owner's options, and the coordinator's where the owner set none. Lists add up."""
    added: dict[str, Any] = {}
    for option, value in vars(asked).items():
        ours = getattr(own, option)
        if option in _ADDING:
            if more := tuple(entry for entry in value if entry not in ours):
                added[option] = ours + more
        elif value and not ours:
            added[option] = value
    if floor and (floor.gated or floor.epsilon):
        for option in added:
            if option not in (_OPEN_WITH_EPSILON if floor.epsilon else _OPEN):
                raise SiteError(
                    f"Site {site!r}: only its owner can set --{option.replace('_', '-')}, as the "
                    "result could show what its cells hold. Give that option to `dmc worker`."
                )
    return replace(own, **added)
