"""Turns a batcher's batches into the rows that the writer asks for."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from actfeed._core.arguments import warn
from actfeed._core.arrays import to_numpy
from actfeed._harvest.batchers import Batch
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array

_Pending = Callable[[], tuple[int, dict[str, Array]]]


def host_rows(
    batches: Iterator[Batch], wanted: range, norms: Mapping[str, str], allow_nonfinite: bool
) -> Iterator[dict[str, Array]]:
    """The `wanted` rows of these batches, with their norms."""
    for row, arrays in _on_host(batches, norms):
        part = slice(max(0, wanted.start - row), wanted.stop - row)
        piece = {name: rows[part] for name, rows in arrays.items()}
        for name, norm in norms.items():
            piece[norm] = _mended_norms(name, piece[name], piece[norm], allow_nonfinite)
        yield piece


def _mended_norms(name: str, rows: Array, norms: Array, allow_nonfinite: bool) -> Array:
    """Squares overflow float32 long before a norm does, so those rows are measured again."""
    if not (again := np.flatnonzero(np.isinf(norms))).size:
        return norms
    wide, norms = rows[again].reshape(len(again), -1).astype(np.float64), norms.copy()
    with np.errstate(over="ignore"):
        norms[again] = np.linalg.norm(wide, axis=1)
    if (np.isinf(norms[again]) & np.isfinite(wide).all(axis=1)).any():
        fault = f"a row of {name!r} is finite, but its norm overflows the float32 norm column"
        if not allow_nonfinite:
            raise InvalidArgumentError(
                f"{fault}; pass {option('allow_nonfinite=True')} to store that norm as infinity"
            )
        warn(f"{fault}, and is stored as infinity")
    return norms


def _on_host(
    batches: Iterator[Batch], norms: Mapping[str, str]
) -> Iterator[tuple[int, dict[str, Array]]]:
    """Each batch as NumPy arrays. It is awaited only once the GPU has the next one to work on."""
    previous: _Pending | None = None
    for batch in batches:
        current = _start_copy(batch, norms)
        if previous is not None:
            yield previous()
        previous = current
    if previous is not None:
        yield previous()


def _start_copy(batch: Batch, norms: Mapping[str, str]) -> _Pending:
    row, columns, tensors = batch.row, batch.columns, dict(batch.activations)
    for name, rows in batch.activations.items():
        tensors[norms[name]] = torch.linalg.vector_norm(rows.flatten(1).float(), dim=1)
    copies = []
    for name, tensor in tensors.items():
        if tensor.is_cuda:
            stream = _copy_stream(tensor.device)
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            with torch.cuda.device(tensor.device), torch.cuda.stream(stream):
                tensors[name] = tensor.to("cpu", non_blocking=True)
            tensor.record_stream(stream)  # Its memory must not be reused before the copy ends.
            copies.append(stream.record_event())

    def finish() -> tuple[int, dict[str, Array]]:
        for copy in copies:
            copy.synchronize()
        arrays = {name: to_numpy(tensor, f"array {name!r}") for name, tensor in tensors.items()}
        return row, {**arrays, **columns}

    return finish


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
