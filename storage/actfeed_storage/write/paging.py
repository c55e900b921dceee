"""Moves older commits out of the manifest, so that its size does not grow with their number."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing

import google_crc32c
import numpy as np

from actfeed_storage.derived.moments.cache import pack_place
from actfeed_storage.derived.moments.packs import pack_slots
from actfeed_storage.format.history import RECORD, read_page
from actfeed_storage.format.layout import Layout
from actfeed_storage.format.manifest import COMMIT_PAGES, METADATA, PAGE_COMMITS, Manifest, Page
from actfeed_storage.write.metadata import write_metadata, write_private_group
from actfeed_storage.write.sink import Sink

# Up to this many commits the manifest lists them all, so that a version 1 reader can open it.
_MOST_LISTED = 1024
# This many pages of one size are replaced by one, so that few files hold the whole history.
_MERGED = 16


def write_pages(sink: Sink, manifest: Manifest) -> Manifest:
    """`manifest`, with its older commits in pages if it lists too many. Its last always stays."""
    listed = manifest.commits
    if len(listed) <= (PAGE_COMMITS if manifest.pages else _MOST_LISTED):
        return manifest
    if not manifest.pages:
        # Zarr warns of a folder in a group that is not a node, but it never lists an array's.
        write_private_group(sink)
        holder = Layout(COMMIT_PAGES, manifest.id, shard_rows=1, compression=None)
        write_metadata(sink, f"{COMMIT_PAGES.name}/{METADATA}", holder.metadata(0))
    moved = (len(listed) - 1) // PAGE_COMMITS * PAGE_COMMITS
    sizes = list(_page_sizes(manifest.paged_commits + moved))
    pages = list(manifest.pages)
    records = np.array([tuple(commit) for commit in listed[:moved]], RECORD)
    while [page.commits for page in pages] != sizes[: len(pages)]:
        records = np.concatenate([read_page(sink.files, pages.pop()), records])
    for size in sizes[len(pages) :]:
        data, (rows, items, name) = records[:size].tobytes(), records[size - 1].item()
        pages.append(Page(size, rows, items, name.decode(), google_crc32c.value(data)))
        sink.put(pages[-1].key, data)
        records = records[size:]
    return dataclasses.replace(manifest, pages=tuple(pages), commits=listed[moved:])


def pack_moments(sink: Sink, before: Manifest, after: Manifest) -> list[str]:
    """Join the moments files of the commits that have just been paged, a page's worth to a file.

    Returns the keys of the files that are spare once `after` is committed.
    """
    spare = []
    names = [name for name, info in before.arrays.items() if info.is_activation]
    # Only an older release lists more than `_MOST_LISTED` commits, and it kept no moments of the
    # earlier ones, so they are not looked for.
    start = max(before.paged_commits, after.paged_commits - _MOST_LISTED)
    for first in range(start, after.paged_commits, PAGE_COMMITS):
        for name in names:
            packed = []
            with closing(sink.upload(pack_place(name, first))) as upload:
                for place, data in pack_slots(sink.files, before, name, first):
                    upload.write([np.frombuffer(data, np.uint8)])
                    packed += [place] if place else []
                if packed:
                    upload.publish()
            spare += packed
    return spare


def _page_sizes(commits: int) -> Iterator[int]:
    """As many of the largest pages as fit, then of the next size, like the digits of a number."""
    while commits:
        size = PAGE_COMMITS
        while size * _MERGED <= commits:
            size *= _MERGED
        yield size
        commits -= size
