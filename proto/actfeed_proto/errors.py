"""Every error that actfeed raises. Each also derives from the built-in that fits."""


class Error(Exception):
    """Base of all actfeed errors."""


class InvalidArgumentError(Error, ValueError):
    """An argument, a setting or an input file cannot be used as given."""


class NotFoundError(Error, LookupError, ValueError):
    """A store, an array or a subset does not exist."""


class SubsetMissingError(NotFoundError):
    """The daemon does not hold an uploaded subset. The client answers by uploading it."""


class DroppedRowsError(NotFoundError):
    """The rows' activations were dropped, to stay within their writer's disk limit."""


class NotYetKnownError(Error, TypeError):
    """The answer depends on rows that a followed store does not have yet.

    It is a `TypeError` because that is how `list`, tqdm and others expect `len` to decline.
    """


class StoreExistsError(Error, FileExistsError):
    """Writing would overwrite something that the caller did not ask to lose."""


class StoreLockedError(Error, OSError):
    """Another writer has the store open."""


class StorageError(Error, OSError):
    """The disk or the object store failed to read or write."""


class CorruptDataError(StorageError):
    """A chunk or some metadata is damaged or missing."""


class MismatchError(Error, ValueError):
    """A saved state, a replica or a second store does not match the feed's data or order."""


class LimitError(Error, ValueError):
    """A request needs more than the memory budget or one of the daemon's limits allows."""


class AccessDeniedError(Error, PermissionError):
    """The credentials are missing or wrong, or do not cover the store."""


class UnavailableError(Error, ConnectionError):
    """No daemon answered, or the one in use stopped making progress."""


class StorageUnavailableError(StorageError, UnavailableError):
    """A read failed in a way that can pass, so it is worth another try."""


class MissingExtraError(Error, ImportError):
    """A feature needs an optional package that is not installed."""


class ActfeedWarning(UserWarning):
    """The call works, but slowly or perhaps not as its caller meant."""


# Tracebacks and pickles then name the module that users import these from. It must export them all.
for _kind in [kind for kind in globals().values() if isinstance(kind, type)]:
    _kind.__module__ = "actfeed.errors"
