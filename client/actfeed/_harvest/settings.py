"""How a corpus becomes batches."""

from dataclasses import dataclass

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option

DEFAULT_BATCH_SIZE = 16


@dataclass(frozen=True)
class Settings:
    """`actfeed.harvest` describes each field."""

    batch_size: int
    context: int | None
    bos: bool
    max_rows: int | None
    field: str | None
    encoding: str | None
    feature_axis: int | None

    def __post_init__(self) -> None:
        for name in ("batch_size", "context", "max_rows"):
            value = getattr(self, name)
            if (value is not None or name == "batch_size") and (
                type(value) is not int or value < 1
            ):
                raise InvalidArgumentError(f"{option(name)} ({value!r}) must be a positive integer")
