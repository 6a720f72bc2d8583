"""Errors that a user can mend. Their messages may leave a site, so they never quote a cell."""


class DmcError(ValueError):
    """A mistake in the settings or the input; the message names the cause and the cure."""


class DataError(DmcError):
    """Records that cannot be read or modelled. Names the column and row, never the value."""


class ColumnsError(DataError):
    """No column is left to read, or else those in `text` hold text without being declared."""

    def __init__(self, message: str, text: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.text = text


class TooFewRecords(DataError):
    """A site has too few records to release anything."""


class SiteError(DmcError):
    """A site failed or cannot be reached."""


class StorageError(OSError, DmcError):  # In the other order, Dask could not unpickle it.
    """A result cannot be written, as on a full disk. Names the path and the cause."""


class Waiting(Exception):
    """With `once`, a run has gone as far as the answers allow. sites: those that are awaited."""

    def __init__(self, message: str, sites: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.sites = sites


class DmcWarning(UserWarning):
    """Something that changed the result and that the user should know of."""
