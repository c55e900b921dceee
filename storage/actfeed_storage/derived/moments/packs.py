"""The writer's moments of paged commits, which lie 64 to a file and not in a file each."""

import itertools
from collections.abc import Iterator, Sequence

from actfeed_storage.derived.kept import is_sealed
from actfeed_storage.derived.moments.cache import (
    gathered_place,
    pack_place,
    sealed_size,
    whole_key,
)
from actfeed_storage.format.history import History
from actfeed_storage.format.manifest import PAGE_COMMITS, Manifest
from actfeed_storage.io.files import Files


def pack_slots(
    files: Files, manifest: Manifest, name: str, first: int
) -> Iterator[tuple[str | None, bytes]]:
    """The pack that starts at commit number `first`, which `manifest` still lists.

    Yields each slot's bytes, after the file that they come from. A slot with none holds zeros.
    """
    size = sealed_size(manifest.arrays[name])
    commits = manifest.commits[first - manifest.paged_commits :][:PAGE_COMMITS]
    # If an older manifest was restored, these commits were packed before and their files are gone.
    earlier = files.read(pack_place(name, first)) or b""
    for number, commit in enumerate(commits, first):
        key = whole_key(files, manifest, name, commit.rows)
        place = gathered_place(name, key)
        # A commit that adds only empty items shares the moments of the one before it.
        own = History(files, manifest).find(commit.rows)[0] == number
        data = (files.read(place) if own else None) or b""
        if not is_sealed(key, data) and own:
            data = earlier[(number - first) * size : (number - first + 1) * size]
        yield (place, data) if is_sealed(key, data) else (None, bytes(size))


def damaged_packs(files: Files, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """The array and the file of each. A pack may be missing, like any other moments file."""
    counts = History(files, manifest).row_counts()
    names = [name for name, info in manifest.arrays.items() if info.is_activation]
    for name, first in itertools.product(names, range(0, manifest.paged_commits, PAGE_COMMITS)):
        if not _is_sound(files, manifest, name, first, counts[first : first + PAGE_COMMITS]):
            yield name, files.name(pack_place(name, first))


def _is_sound(
    files: Files, manifest: Manifest, name: str, first: int, counts: Sequence[int]
) -> bool:
    size, pack = sealed_size(manifest.arrays[name]), files.read(pack_place(name, first))
    if pack is None:
        return True
    slots = (pack[start : start + size] for start in range(0, len(pack), size))
    return len(pack) == size * len(counts) and all(
        slot == bytes(size) or is_sealed(whole_key(files, manifest, name, rows), slot)
        for rows, slot in zip(counts, slots, strict=True)
    )
