"""How a corpus becomes batches."""

from dataclasses import dataclass

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option

DEFAULT_BATCH_SIZE = 16
_FOR_TEXT = ("field", "encoding", "context", "bos")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`actfeed.harvest` describes each field."""

    batch_size: int = DEFAULT_BATCH_SIZE
    max_rows: int | None = None
    feature_axis: int | None = None
    field: str | None = None
    encoding: str | None = None
    context: int | None = None
    bos: bool = False

    def __post_init__(self) -> None:
        for name in ("batch_size", "context", "max_rows"):
            value = getattr(self, name)
            if (value is not None or name == "batch_size") and (
                type(value) is not int or value < 1
            ):
                raise InvalidArgumentError(f"{option(name)} ({value!r}) must be a positive integer")

    def for_text(self) -> list[str]:
        """The names of the settings that were given and that only documents use."""
        return [name for name in _FOR_TEXT if getattr(self, name) != getattr(Settings, name)]
