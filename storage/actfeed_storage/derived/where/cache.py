"""Keeps filters' results in the user's cache folder.

Any Zarr library can rewrite a column, in actfeed's stores too, and change neither the metadata nor
the identity. So a key covers the stamp of every file that the filter reads.
"""

import contextlib
import hashlib
import itertools
import os

from actfeed_storage.base.user_cache import user_cache_folder
from actfeed_storage.derived import kept
from actfeed_storage.derived.where.evaluate import FilterPasses, where_columns, where_key
from actfeed_storage.io.local_files import LocalFiles
from actfeed_storage.order.selection import Selection, decode
from actfeed_storage.read.scan import SERIAL, ScanOptions
from actfeed_storage.read.store import Store

_VERSION = 1  # A release that changes the rows of any filter must raise it.
_FOLDER = "filters"
_FORM_BYTES = 8
_REPORT_FILES = 1000


def kept_where(
    store: Store,
    expression: str,
    rows: int,
    progress: kept.Progress = lambda done, total: None,
    options: ScanOptions = SERIAL,
) -> Selection:
    """As `evaluate_where`, in the same memory, but at no cost if any process has done that.

    It leaves `check_names` to the caller.
    """
    folder = user_cache_folder(_FOLDER)
    if folder is None or (key := _key(store, expression, rows, progress)) is None:
        return FilterPasses(store, expression, range(rows), progress, options).passing()

    def known() -> Selection | None:
        # No form takes more than a bit a row, and the daemon has reserved memory for no more.
        most = kept.SEAL_BYTES + _FORM_BYTES + rows // 8 + 8
        data = kept.recall(key, lambda: LocalFiles(folder).open_anew(key).read_all(most))
        if data is None:
            return None
        with contextlib.suppress(OSError):
            os.utime(folder / key)  # The oldest files are dropped first.
        return decode(data[:_FORM_BYTES].tobytes().decode().strip(), data[_FORM_BYTES:])

    def compute(advance: kept.Progress) -> Selection:
        fresh = store.with_files_unopened()
        selection = FilterPasses(fresh, expression, range(rows), advance, options).passing()
        if key == _key(store, expression, rows, advance):
            form = selection.form.ljust(_FORM_BYTES).encode()
            kept.keep([folder], key, form, selection.payload().data)
        return selection

    return kept.computed_once(key, known, compute, progress)


def _key(store: Store, expression: str, rows: int, progress: kept.Progress) -> str | None:
    """None if a change to the columns might go unnoticed."""
    stamps = 0
    listings = [store.file_stamps(name, rows) for name in where_columns(store, expression)]
    for count, (file, stamp) in enumerate(itertools.chain(*listings), 1):
        if stamp is None:
            return None
        # A sum, because files are listed in no fixed order and may be too many to sort.
        stamps += int.from_bytes(hashlib.sha256(os.fsencode(f"{file}\0{stamp}")).digest())
        if count % _REPORT_FILES == 0:
            progress(0, 0)
    identity = store.identity(rows) if store.has_commits else None
    facts = _VERSION, where_key(store, expression), rows, identity, stamps
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
