"""How a corpus becomes batches."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.format.manifest import check_array_name

DEFAULT_BATCH_SIZE = 16
_FIX_ROWS = (
    "pack",
    "shuffle_documents",
    "where",
    "no_special_tokens",
    "keep_field",
    "target_field",
)
_FOR_TEXT = ("field", "encoding", "context", "bos", *_FIX_ROWS)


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
    pack: bool = False
    shuffle_documents: int | None = None
    where: str | None = None
    no_special_tokens: bool = False
    keep_field: str | Iterable[str] = ()
    target_field: str | None = None
    medium: str | None = None
    """Which of "images" and "audio" was given, if one was."""

    def __post_init__(self) -> None:
        for name in ("batch_size", "context", "max_rows"):
            value = getattr(self, name)
            if (value is not None or name == "batch_size") and (
                type(value) is not int or value < 1
            ):
                raise InvalidArgumentError(f"{option(name)} ({value!r}) must be a positive integer")
        seed = self.shuffle_documents
        if seed is not None and (type(seed) is not int or not 0 <= seed < 1 << 64):
            raise InvalidArgumentError(
                f"{option('shuffle_documents')} ({seed!r}) is a seed; give an integer such as 0"
            )
        if not isinstance(self.where, str | None):
            raise InvalidArgumentError(
                f'{option("where")} ({self.where!r}) must be a filter, such as "position > 0"'
            )
        if self.pack and (other := self.medium or (self.target_field and "target_field")):
            raise InvalidArgumentError(
                f"{option('pack')} joins texts, so it cannot go with {option(other)}; leave it out"
            )
        object.__setattr__(self, "keep_field", _field_specs(self.keep_field))

    @functools.cached_property
    def kept_fields(self) -> dict[str, str]:
        """The field that each column comes from."""
        return dict(map(_column_and_field, self.keep_field))

    @property
    def has_tokens(self) -> bool:
        return self.medium is None or self.target_field is not None

    @property
    def needs_corpus(self) -> bool:
        """Whether the store lacks some of what the model read, which computing rows again needs."""
        return any(given is not None for given in (self.where, self.target_field, self.medium))

    def for_text(self) -> list[str]:
        """The names of the settings that were given and that only documents use."""
        return [name for name in _FOR_TEXT if getattr(self, name) != getattr(Settings, name)]

    def recipe(self) -> dict[str, Any]:
        """Those of the settings that fix the rows, and that a harvest records only if given."""
        return {name: getattr(self, name) for name in self.for_text() if name in _FIX_ROWS}


def _field_specs(given: Any) -> tuple[str, ...]:
    """In one order, since that of the columns means nothing."""
    is_many = isinstance(given, list | tuple | set | frozenset)
    specs = list(given) if is_many else [] if given is None else [given]
    if not all(isinstance(spec, str) and _column_and_field(spec)[1] for spec in specs):
        raise InvalidArgumentError(
            f"{option('keep_field')} is {given!r:.60}; give each field as [NAME=]FIELD"
        )
    fields: dict[str, str] = {}
    for name, field in map(_column_and_field, specs):
        if fields.setdefault(check_array_name(name), field) != field:
            raise InvalidArgumentError(
                f"the fields {fields[name]!r} and {field!r} would both be named {name!r}; "
                f"rename one with {option('keep_field=')} NAME=FIELD"
            )
    return tuple(sorted(set(specs)))


def _column_and_field(spec: str) -> tuple[str, str]:
    name, equals, field = spec.partition("=")
    return name, field if equals else name
