"""How to read a site's records."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reading:
    """The options that every command shares for reading files and frames.

    id: a column that names each record; it is kept as text beside the labels.
    ignore: columns to leave out.
    sequence, step: the columns that group and order the rows of a long table.
    """

    id: str | None = None
    ignore: tuple[str, ...] = ()
    sequence: str | None = None
    step: str | None = None

    def over(self, asked: Reading) -> Reading:
        """An owner's options, with a coordinator's wherever the owner set none."""
        ours = {name: value for name, value in vars(self).items() if value}
        return replace(asked, **ours | {"ignore": (*self.ignore, *asked.ignore)})
