"""The kinds of `actfeed.Error`, and the category of actfeed's warnings."""

from actfeed_proto.errors import (
    AccessDeniedError,
    ActfeedWarning,
    CorruptDataError,
    Error,
    InvalidArgumentError,
    LimitError,
    MismatchError,
    MissingExtraError,
    NotFoundError,
    StorageError,
    StorageUnavailableError,
    StoreExistsError,
    StoreLockedError,
    SubsetMissingError,
    UnavailableError,
)

__all__ = [
    "AccessDeniedError",
    "ActfeedWarning",
    "CorruptDataError",
    "Error",
    "InvalidArgumentError",
    "LimitError",
    "MismatchError",
    "MissingExtraError",
    "NotFoundError",
    "StorageError",
    "StorageUnavailableError",
    "StoreExistsError",
    "StoreLockedError",
    "SubsetMissingError",
    "UnavailableError",
]
