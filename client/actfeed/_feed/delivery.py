"""From a batch's arrays to what the caller gets: tensors, scaled, cast and on their device."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from actfeed import sparse
from actfeed._feed.arguments import warn
from actfeed._feed.normalize import Factors
from actfeed._feed.ranks import local_rank
from actfeed._feed.scaling import Scaling
from actfeed._tensors import to_torch
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.dtypes import Array, Ids, float_name


@dataclass(frozen=True)
class Finish:
    """How the caller wants its batches."""

    keys: tuple[str, ...] | None
    device: torch.device | None
    dtype: torch.dtype | None
    neighbor_maps: tuple[Mapping[str, Any], ...]


def checked_dtype(dtype: object) -> torch.dtype | None:
    return None if dtype is None else getattr(torch, float_name(dtype))


def checked_device(device: Any) -> torch.device | None:
    """None for the CPU. "cuda" gets its index now: another thread has another current device."""
    try:
        resolved = torch.empty(0, device="cpu" if device is None else device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InvalidArgumentError(
            f"{option('device')} ({device!r}) cannot be used: {str(error).splitlines()[0]}; "
            "choose another"
        ) from error
    unnumbered = str(device) == "cuda" and resolved.index == 0
    if unnumbered and local_rank() and torch.cuda.device_count() > 1:
        warn(
            f"local rank {local_rank()} puts its batches on GPU 0, its current device; call "
            "torch.cuda.set_device before opening the feed, or give the device's index"
        )
    return None if resolved.type == "cpu" else resolved


class Delivery:
    """Called on the prefetch thread, except for `hand_over`."""

    @torch.inference_mode(False)
    def __init__(
        self, finish: Finish, info: pb.FeedInfo, factors: Mapping[str, Factors], has_coords: bool
    ) -> None:
        self._finish = finish
        self._has_coords = has_coords
        on_cuda = finish.device is not None and finish.device.type == "cuda"
        self._stream = torch.cuda.Stream(finish.device) if on_cuda else None
        outputs = list(zip(info.spec.outputs, info.outputs, strict=True))
        with self._on_side_stream():
            self.scalings = [
                Scaling(spec, output, factors, finish.dtype, finish.device)
                if output.activation
                else None
                for spec, output in outputs[: len(outputs) - has_coords]
            ]
        self.copies = finish.device is not None or any(s and s.copies for s in self.scalings)
        """Whether a finished batch takes memory of its own, outside its parcel."""

    def __call__(self, arrays: list[Array], lengths: Ids | None) -> Any:
        with self._on_side_stream():
            values: list[Any] = [
                scaling(self._moved(array)) if scaling else self._moved(array)
                for array, scaling in zip(arrays, self.scalings, strict=False)
            ]
            if lengths is not None:
                values = self._as_items(values, lengths, arrays[-1])
        keys = self._finish.keys
        return values[0] if keys is None else dict(zip(keys, values, strict=True))

    def hand_over(self, batch: Any) -> Any:
        """Keep CUDA from reusing the batch's memory while the caller's stream still reads it."""
        if self._stream:
            stream = torch.cuda.current_stream(self._finish.device)

            def record(tensor: torch.Tensor) -> torch.Tensor:
                if tensor.is_cuda:
                    tensor.record_stream(stream)
                return tensor

            for value in batch.values() if isinstance(batch, dict) else [batch]:
                if isinstance(value, torch.Tensor):
                    record(value)
                else:
                    value._rebuilt(record(value.feats), record)
        return batch

    def _on_side_stream(self) -> contextlib.AbstractContextManager[object]:
        if not self._stream:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        # A new thread's current device is GPU 0. Pinning there, or going back to its stream on
        # the way out, would open a context on it from every rank.
        stack.enter_context(torch.cuda.device(self._finish.device))
        stack.enter_context(torch.cuda.stream(self._stream))
        stack.callback(self._stream.synchronize)  # This thread waits, so the caller need not.
        return stack

    def _moved(self, array: Array) -> torch.Tensor:
        tensor, device = to_torch(array), self._finish.device
        if self._stream:  # torch reuses a pinned buffer only after the copy from it has ended.
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor if device is None else tensor.to(device)

    def _as_items(self, feats: Sequence[torch.Tensor], lengths: Ids, coords: Array) -> list[Any]:
        layout = sparse.VarLenTensor.layout_from_seqlen(lengths)
        if not self._has_coords:
            return [sparse.VarLenTensor(rows, layout) for rows in feats]
        item = torch.repeat_interleave(torch.tensor(lengths, device="cpu"))
        located = torch.cat([item[:, None], to_torch(coords).long()], dim=1)
        voxels = sparse.SparseTensor(feats[0], located.to(feats[0].device), layout)
        for arguments in self._finish.neighbor_maps:
            sparse.neighbor_map(voxels, **arguments)
        return [voxels, *map(voxels.replace, feats[1:])]
