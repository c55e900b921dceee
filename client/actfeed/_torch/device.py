"""The device that batches go to, and the CUDA streams that take them there."""

import contextlib
from typing import Any

import torch

from actfeed._core.arguments import warn
from actfeed._torch.ranks import local_rank
from actfeed.sparse._varlen import visit_tensors
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option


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


class Mover:
    """Does work for a device beside the trainer's: on CUDA, on a stream of its own."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device and device.type == "cuda" else None

    def working(self) -> contextlib.AbstractContextManager[object]:
        """Leaving it waits for the work, so that the caller need not, and inputs can be freed."""
        if not self._stream:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        # A new thread's current device is GPU 0. Pinning there, or going back to its stream on
        # the way out, would open a context on it from every rank.
        stack.enter_context(torch.cuda.device(self._device))
        stack.enter_context(torch.cuda.stream(self._stream))
        stack.callback(self._stream.synchronize)
        return stack

    def moved(self, tensor: torch.Tensor) -> torch.Tensor:
        """The copy may be under way until `working` is left, so `tensor` must not change."""
        if self._stream:  # `pin_memory` copies only memory that is not pinned yet.
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor if self._device is None else tensor.to(self._device)


def hand_over(device: torch.device | None, batch: Any) -> Any:
    """Keep CUDA from reusing the batch's memory while the caller's stream still reads it."""
    if device and device.type == "cuda":
        _record(batch, torch.cuda.current_stream(device))
    return batch


def _record(value: Any, stream: torch.cuda.Stream) -> None:
    if isinstance(value, dict):
        for each in value.values():
            _record(each, stream)
    elif not isinstance(value, torch.Tensor):
        visit_tensors(value, lambda tensor: _record(tensor, stream))
    elif value.is_cuda:
        value.record_stream(stream)
