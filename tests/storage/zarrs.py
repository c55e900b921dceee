"""Arrays written by zarr-python, and ways to read them back through actfeed."""

import json
import math
import warnings
import zipfile

import numpy as np
import zarr

from actfeed_storage.read.opening import ReadOptions, open_store


def numbered(shape, dtype="f4"):
    """Values that differ from their neighbours and from any fill value used here."""
    return (np.arange(math.prod(shape)) % 2039 + 1).reshape(shape).astype(dtype)


def write_array(path, values, chunks, name=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About codecs that other Zarr libraries lack.
        array = zarr.create_array(
            str(path),
            name=name,
            shape=values.shape,
            dtype=values.dtype,
            chunks=chunks,
            overwrite=True,
            **options,
        )
        array[...] = values
    return array


def zip_of(folder, path, prefix="", method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "a", method) as archive:
        for file in sorted(folder.rglob("*")):
            if file.is_file():
                archive.writestr(f"{prefix}{file.relative_to(folder)}", file.read_bytes())
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def open_reader(location, name="activations", **options):
    return open_store(location, ReadOptions(**options)).for_arrays([name]).reader(name)


def read_all(location, name="activations", **options):
    reader = open_reader(location, name, **options)
    return reader.read_rows(0, reader.rows)


def read_chunks(reader, chunks):
    """Those chunks' rows, and the bytes read for them."""
    data = np.full((len(chunks), reader.info.chunk_bytes), 0xAB, np.uint8)
    count = reader.read(chunks, list(data))
    return reader.info.from_bytes(data), count
