"""One store of a conversion: the arrays and the rows that are taken from it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import DTYPES, is_float
from actfeed_storage.derived.subsets import list_subsets, load_subset
from actfeed_storage.derived.where import evaluate_where
from actfeed_storage.format.arrays import ROW_ID
from actfeed_storage.order.selection import Prefix, Selection, intersect
from actfeed_storage.read.advice import idle_fill
from actfeed_storage.read.opening import ReadOptions
from actfeed_storage.read.scan import ScanOptions, full_speed
from actfeed_storage.read.store import Store
from actfeed_storage.read.views import parse_view
from actfeed_storage.tools.convert.rows import SOURCE_ROW
from actfeed_storage.tools.importers.bits import can_be_viewed, on_bits
from actfeed_storage.tools.importers.companions import SHARED
from actfeed_storage.tools.importers.joining import DOC, DocRange, widened
from actfeed_storage.tools.importers.names import array_names
from actfeed_storage.tools.importers.task import Task

SOURCE_STORE = "source_store"

_ITEM_BYTES = 40  # An item's end, and the temporaries of carrying it over.
_DOC_ROWS = 1 << 20


@dataclass(frozen=True)
class Conversion:
    sources: Sequence[str]
    arrays: Sequence[str] = ()
    """All of them if empty."""
    subset: str | None = None
    where: str | None = None
    seed: int | None = None
    """Shuffle the rows with this seed."""
    memory: int = 1 << 30
    """For each rank."""
    scratch: Path | None = None
    """Where the shuffle makes its folder. By default beside the new store, or for a URL here."""
    reading: ReadOptions = field(default_factory=ReadOptions)
    view_as: str | None = None
    """The float type whose bits the activations are, where they are integers."""

    @property
    def moves_rows(self) -> bool:
        return (self.subset, self.where, self.seed) != (None, None, None)


class Source:
    """Creating one chooses the rows, and notes what the copy will lack."""

    def __init__(self, whole: Store, conversion: Conversion, task: Task) -> None:
        self.location = whole.files.location
        if not whole.rows:
            raise InvalidArgumentError(f"{self.location} holds no rows; check the path")
        if conversion.reading.missing_chunks == "fill" and whole.has_commits:
            task.note(idle_fill(self.location))
        wanted = list(conversion.arrays or whole.arrays)
        if ROW_ID in conversion.arrays and ROW_ID not in whole.arrays:
            raise InvalidArgumentError(
                f"{ROW_ID!r} is not stored, so it cannot be copied; leave it out. A copy whose "
                f"rows have moved gets their old ids as {SOURCE_ROW!r}"
            )
        self.store = store = whole.for_arrays(wanted)
        self.owner = whole if whole.rows == store.rows else store
        """Subsets and items count the store's own rows, which a view such as `acts[*]` does not."""
        if self.owner is not whole and (whole.items or list_subsets(whole)):
            task.note("the view has other rows than the store, whose items and subsets are dropped")
        self.selection = self._select(conversion, task)
        self.held_bytes = self.selection.nbytes + _ITEM_BYTES * store.items
        self.names = names = array_names(wanted)
        """The new store's name for each array to read."""
        if conversion.moves_rows and SOURCE_ROW in names:
            del names[SOURCE_ROW]
            task.note(f"{SOURCE_ROW!r} now counts the rows of {self.location}")
        if conversion.moves_rows and SOURCE_STORE in names:
            del names[SOURCE_STORE]
            task.note(f"its {SOURCE_STORE!r} is left out, since that went with its {SOURCE_ROW!r}")
        if not names:
            raise InvalidArgumentError(f"{SOURCE_ROW!r} is written anew; name another array too")
        store.require_held(names, self.selection)
        self.value_names = {ours: store.names[n] for n, ours in names.items() if n in store.names}
        self.viewed = self._viewed(conversion.view_as, task)
        """The type of each array that holds its bits."""
        self.quantized = _quantized(whole, names)
        """The bits and the loss of each array whose values are no longer exact."""
        self._note_losses(whole, conversion, task)

    @property
    def numbers_docs(self) -> bool:
        if DOC not in self.names.values() or DOC in self.value_names:
            return False
        return DTYPES[self.store.array(self._doc).dtype].kind in "iu"

    def doc_range(self) -> DocRange | None:
        """Over all rows, so that a document's new number does not depend on which are chosen."""
        reader, rows, known = self.store.reader(self._doc), self.store.rows, None
        step = max(1, _DOC_ROWS * 8 // reader.info.row_bytes)
        for start in range(0, rows, step):
            known = widened(known, reader.read_rows(start, min(rows, start + step)))
        return known

    @property
    def _doc(self) -> str:
        return next(theirs for theirs, ours in self.names.items() if ours == DOC)

    def _select(self, conversion: Conversion, task: Task) -> Selection:
        store = self.store
        selection: Selection = Prefix(store.rows)
        if conversion.subset is not None:
            selection = load_subset(self.owner, conversion.subset)
        if conversion.where is not None:
            depth, memory = full_speed(store.files)
            with task.stage("Filtering") as progress, ThreadPoolExecutor(depth) as threads:
                options = ScanOptions(threads, depth, min(memory, conversion.memory // 2))
                passed = evaluate_where(store, conversion.where, store.rows, progress, options)
            selection = intersect(selection, passed)
        return selection

    def _viewed(self, view_as: str | None, task: Task) -> dict[str, str]:
        infos = {ours: self.store.array(n) for n, ours in self.names.items() if ours not in SHARED}
        types = {name: DTYPES[info.dtype] for name, info in infos.items() if info.row_shape}
        viewed = {
            n: view_as for n, dtype in types.items() if view_as and can_be_viewed(dtype, view_as)
        }
        has_floats = viewed or any(is_float(dtype.name) for dtype in types.values())
        perhaps = [] if has_floats else [n for n, dtype in types.items() if dtype.itemsize == 2]
        for note in on_bits(view_as, bool(viewed), perhaps):
            task.note(note)
        if len(viewed) > 1:
            task.note(f"each of {listing(viewed)} is read as the bits of {view_as}")
        return viewed

    def _note_losses(self, whole: Store, conversion: Conversion, task: Task) -> None:
        task.note_renamed(self.names)
        for name in self.names:
            if caveat := self.store.caveat(name):
                task.note(caveat)
            if attributes := self.store.attributes(name):
                task.note(f"the attributes of {name!r} are left out: {listing(attributes)}")
        if self.quantized:
            task.note(
                f"the source's {listing(self.quantized)} lost precision when quantised; the copy "
                + (
                    "quantises the values again, and reports only the further loss"
                    if task.options.quantize
                    else f"stores the values expanded, unless you give {option('quantize')}"
                )
            )
        if not conversion.arrays:
            for name, reason in whole.left_out.items():
                task.note(f"{name!r} is left out: {reason}")
        if not self.store.finished:
            task.note(
                f"the source is unfinished; its {self.store.rows:,} committed rows are converted"
            )


def _quantized(store: Store, names: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    if manifest := store.manifest:
        shapes = {name: (store.rows, *info.row_shape) for name, info in manifest.arrays.items()}
        for theirs, ours in names.items():
            array = parse_view(theirs, shapes, {}).array
            if quantization := manifest.arrays[array].quantization:
                loss = manifest.losses.get(array)
                found[ours] = {"bits": quantization.bits, "error": loss.share if loss else None}
    return found
