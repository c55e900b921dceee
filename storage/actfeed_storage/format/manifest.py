"""The `actfeed` attribute of a store's group: what the store holds as of its last commit."""

import dataclasses
import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from actfeed_proto.errors import CorruptDataError, InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES
from actfeed_storage.format.arrays import ROW_ID, ArrayInfo, Quantization
from actfeed_storage.kernels.loops import BITS, VALUE_TYPES

FORMAT_VERSIONS = (1, 2)
"""Version 2 is only for what an older reader misreads: pages, dropped rows, quantised arrays and
overwritten columns."""
ATTRIBUTE = "actfeed"
QUANTIZATION = "quantization"
METADATA = "zarr.json"
GROUP = {"zarr_format": 3, "node_type": "group"}
PRIVATE_GROUP = "_actfeed"
"""Holds the arrays that are not one value a row, such as item boundaries and subsets."""
ITEM_ENDS = ArrayInfo(f"{PRIVATE_GROUP}/item_ends", "int64", (), chunk_rows=512)
COMMIT_PAGES = ArrayInfo(f"{PRIVATE_GROUP}/commits", "uint8", (), chunk_rows=1)
"""An array with no rows, whose folder holds the pages."""
PAGE_COMMITS = 64
"""The commits in the smallest page. They leave the manifest this many at a time."""
COMPRESSIONS = ("zstd", "blosc")
MOST_ENDS = 64
"""The most `earlier_ends` that are remembered."""

_OPTIONAL = (
    "pages",
    "span_rows",
    "keep",
    "dropped",
    "earlier_ends",
    "bookmark",
    "names",
    "open_names",
    "losses",
)


class Commit(NamedTuple):
    rows: int
    items: int
    hash: str

    def followed_by(self, rows: int, items: int, digests: Iterable[str]) -> "Commit":
        """The next commit, whose new chunks have these digests."""
        chained = " ".join([self.hash, str(rows), str(items), *digests])
        return Commit(rows, items, hashlib.sha256(chained.encode()).hexdigest()[:32])


class End(NamedTuple):
    rows: int
    items: int


class Loss(NamedTuple):
    """The share of their variance that some rows lost when they were quantised."""

    rows: int = 0
    share: float = 0.0

    def joined(self, other: "Loss") -> "Loss":
        rows = self.rows + other.rows
        return Loss(rows, (self.rows * self.share + other.rows * other.share) / max(1, rows))


class Page(NamedTuple):
    """A file of consecutive commits. `rows`, `items` and `hash` are those of its last."""

    commits: int
    rows: int
    items: int
    hash: str
    checksum: int

    @property
    def key(self) -> str:
        return f"{COMMIT_PAGES.name}/{self.hash}-{self.commits}"


@dataclass(frozen=True)
class Manifest:
    """The layout fields are 0 and `arrays` is empty until the first rows fix them."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrays: Mapping[str, ArrayInfo] = field(default_factory=dict)
    shard_rows: int = 0
    block_rows: int = 0
    window_rows: int = 0
    compression: str | None = None
    pages: tuple[Page, ...] = ()
    commits: tuple[Commit, ...] = ()
    """Those after the ones in `pages`, and always the last. `History` reads them all."""
    finished: bool = False
    provenance: Mapping[str, Any] = field(default_factory=dict)
    job: Mapping[str, Any] | None = None
    """Describes the harvest, import or conversion that wrote every row, so that it can resume."""
    bookmark: Mapping[str, Any] | None = None
    """Where in its input that job had got to, if it finds its rows as it goes."""
    span_rows: int = 0
    keep: int = 0
    """The most bytes of activations on disk. 0 sets no limit."""
    dropped: tuple[range, ...] = ()
    """The rows whose activations are not on disk, ascending."""
    earlier_ends: tuple[End, ...] = ()
    """The sizes at which the store was finished, before it was opened to grow."""
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each column that has named values, what its codes 0, 1, ... stand for."""
    open_names: tuple[str, ...] = ()
    """Those columns whose names were not declared, so that later rows may bring more."""
    losses: Mapping[str, Loss] = field(default_factory=dict)
    """For each quantised array, that of a sample of its rows."""

    @property
    def head(self) -> Commit:
        return self.commits[-1] if self.commits else Commit(0, 0, self.id)

    @property
    def paged_commits(self) -> int:
        return sum(page.commits for page in self.pages)

    def to_attribute(self) -> dict[str, Any]:
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        fields["arrays"] = [_array_fields(array) for array in self.arrays.values()]
        fields["dropped"] = [[rows.start, rows.stop] for rows in self.dropped]
        fields = {name: value for name, value in fields.items() if value or name not in _OPTIONAL}
        newer = any(array.quantization or array.revision for array in self.arrays.values())
        version = 2 if self.pages or self.dropped or newer else 1
        return {"format_version": version, "rows": self.head.rows, **fields}


def parse_manifest(document: bytes | None, where: str) -> Manifest | None:
    """The manifest in a group's `zarr.json`, or None if actfeed did not write that group."""
    if document is None:
        return None
    try:
        metadata = json.loads(document)
        fields = (metadata.get("attributes") or {}).get(ATTRIBUTE)
        if fields is None or metadata.get("node_type") != "group":
            return None
        version = fields["format_version"]
        if version in FORMAT_VERSIONS:
            return _checked(fields)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CorruptDataError(
            f"{where} is damaged ({type(error).__name__}: {error}); restore it from a copy"
        ) from error
    raise InvalidArgumentError(
        f"{where} has format version {version!r}, and this actfeed reads up to version "
        f"{FORMAT_VERSIONS[-1]}; upgrade actfeed"
    )


def check_array_name(name: object) -> str:
    """Refuse a name that could not be one folder of the store, or that actfeed keeps."""
    if (
        not isinstance(name, str)
        or not name.isprintable()
        or not 0 < len(name.encode()) <= 200
        or name != name.strip()
        or name[0] in "._"
        or name in (ROW_ID, METADATA)
        or any(separator in name for separator in "/\\")
    ):
        raise InvalidArgumentError(
            f"{name!r} cannot name an array; use up to 200 bytes of printable text without "
            f"slashes or outer spaces, not starting with '.' or '_', other than {ROW_ID!r}"
        )
    return name


def _array_fields(array: ArrayInfo) -> dict[str, Any]:
    fields = dataclasses.asdict(array)
    if not array.revision:
        del fields["revision"]
    if quantization := fields.pop(QUANTIZATION):
        fields[QUANTIZATION] = {"bits": quantization.bits, "centre": quantization.centre}
    return fields


def _array(fields: Mapping[str, Any], rows: int) -> ArrayInfo:
    name, dtype = check_array_name(fields["name"]), fields["dtype"]
    row_shape, quantization = tuple(_count(size, 1) for size in fields["row_shape"]), None
    if QUANTIZATION in fields:
        bits, centre = _count(fields[QUANTIZATION]["bits"], 0), fields[QUANTIZATION]["centre"]
        is_named = re.fullmatch(r"centre-[0-9a-f]{32}", centre) or not (centre or rows)
        if not (bits in BITS and dtype in VALUE_TYPES and row_shape and is_named):
            raise ValueError(f"array {name!r} has an impossible quantization")
        quantization = Quantization(bits, dtype, row_shape, centre)
    chunk_rows, digest = _count(fields["chunk_rows"], 1), str(fields["digest"])
    if (revision := _count(fields.get("revision", 0), 0)) and row_shape:
        raise ValueError(f"array {name!r} has a revision, and is no column")
    return ArrayInfo(name, dtype, row_shape, chunk_rows, digest, quantization, revision)


def _checked(fields: Mapping[str, Any]) -> Manifest:
    arrays = [_array(array, fields["rows"]) for array in fields["arrays"]]
    least = 1 if arrays else 0
    manifest = Manifest(
        id=uuid.UUID(hex=fields["id"]).hex,
        arrays={array.name: array for array in arrays},
        shard_rows=_count(fields["shard_rows"], least),
        block_rows=_count(fields["block_rows"], least),
        window_rows=_count(fields["window_rows"], least),
        compression=fields["compression"],
        pages=tuple(_page(*page) for page in fields.get("pages", ())),
        commits=tuple(Commit(_count(r, 0), _count(i, 0), str(h)) for r, i, h in fields["commits"]),
        finished=bool(fields["finished"]),
        provenance=dict(fields["provenance"]),
        job=None if fields.get("job") is None else dict(fields["job"]),
        bookmark=None if fields.get("bookmark") is None else dict(fields["bookmark"]),
        span_rows=_count(fields.get("span_rows", 0), 1 if fields.get("keep") else 0),
        keep=_count(fields.get("keep", 0), 0),
        dropped=tuple(range(_count(a, 0), _count(b, a + 1)) for a, b in fields.get("dropped", ())),
        earlier_ends=tuple(
            End(_count(r, 1), _count(i, 0)) for r, i in fields.get("earlier_ends", ())
        ),
        names={column: _texts(names) for column, names in fields.get("names", {}).items()},
        open_names=_texts(fields.get("open_names", [])),
        losses={a: Loss(_count(n, 1), float(s)) for a, (n, s) in fields.get("losses", {}).items()},
    )
    for array in arrays:
        if array.dtype not in DTYPES or manifest.shard_rows % array.chunk_rows:
            raise ValueError(f"array {array.name!r} has an impossible type or chunk size")
        _count(array.chunk_bytes, 1)
    if manifest.compression not in (None, *COMPRESSIONS):
        raise ValueError(f"unknown compression {manifest.compression!r}")
    sizes = [page[1:3] for page in manifest.pages] + [commit[:2] for commit in manifest.commits]
    if manifest.head.rows != fields["rows"] or sizes != sorted(sizes):
        raise ValueError("the row count and the commits disagree")
    return manifest


def _page(commits: object, rows: object, items: object, name: str, checksum: object) -> Page:
    if not name.isalnum():  # It becomes part of a file's name.
        raise ValueError(f"{name!r} is not a hash")
    return Page(_count(commits, 1), _count(rows, 0), _count(items, 0), name, _count(checksum, 0))


def _texts(values: object) -> tuple[str, ...]:
    if not isinstance(values, list):
        raise ValueError("the names are not a list")
    "".join(values).encode()  # This raises unless each is valid text.
    return tuple(values)


def _count(value: object, least: int) -> int:
    if type(value) is not int or not least <= value < 1 << 56:
        raise ValueError(f"{value!r} is not a count")
    return value
