"""Measures the share of their variance that rows lose when they are quantised."""

import warnings

import numpy as np

from actfeed_proto.errors import ActfeedWarning
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array, Bytes
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.manifest import Loss
from actfeed_storage.kernels.loops import Coding
from actfeed_storage.read.expanding import expanded

MOST_QUIET_LOSS = 0.01

_GROUP_ROWS = 128
_ONE_IN = 32
_USUAL_RANGE = 16
"""A row is usual if its squared distance from the centre is within this factor of the median."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def warn_of_loss(where: str, info: ArrayInfo, loss: Loss) -> None:
    assert info.quantization
    warnings.warn(
        f"array {info.name!r} of {where} loses {loss.share:.1%} of its variance at "
        f"{info.quantization.bits} bits; if that is too much, write it with a larger "
        f"{option('quantize')} or none",
        ActfeedWarning,
        stacklevel=1,
    )


class LossMeter:
    """Samples the rows, and takes the share for each group of samples, over its usual rows.

    A few huge rows would otherwise hold nearly all of the variance, and hide what the rest lose.
    """

    def __init__(self, coding: Coding) -> None:
        self._coding = coding
        self._samples: list[tuple[Array, Bytes]] = []
        self._count = 0
        self._loss = Loss()

    def add(self, start: int, rows: Array, stored: Bytes) -> None:
        ids = np.arange(start, start + len(rows), dtype=np.uint64)
        # Not every nth row, which in sequences of one length would be the same few positions.
        chosen = np.flatnonzero((ids < _GROUP_ROWS) | (ids * _GOLDEN < 2**64 // _ONE_IN))
        while len(chosen):
            some, chosen = np.split(chosen, [_GROUP_ROWS - self._count])
            self._samples.append((rows[some], stored[some]))
            self._count += len(some)
            if self._count == _GROUP_ROWS:
                self._measure()

    def take(self) -> Loss:
        """That of the samples since the last call. A single one, which has no variance, waits."""
        if self._count > 1:
            self._measure()
        loss, self._loss = self._loss, Loss()
        return loss

    def _measure(self) -> None:
        rows, stored = map(np.concatenate, zip(*self._samples, strict=True))
        self._samples, self._count = [], 0
        exact = rows.reshape(len(rows), -1).astype(np.float64)
        errors = expanded(self._coding, stored).reshape(exact.shape).astype(np.float64)
        errors -= exact
        exact -= self._coding.centre.reshape(-1)
        distances = np.einsum("ij,ij->i", exact, exact)
        if not len(moved := np.sort(distances[distances > 0])):
            self._loss = self._loss.joined(Loss(len(rows), 0.0))
            return
        median = moved[(len(moved) - 1) // 2]
        usual = (distances >= median / _USUAL_RANGE) & (distances <= median * _USUAL_RANGE)
        exact, errors = exact[usual], errors[usual]
        exact -= exact[0].copy()  # So that equal rows have a variance of exactly 0.
        exact -= exact.mean(axis=0)
        if spread := np.einsum("ij,ij", exact, exact) / max(1, len(exact) - 1):
            share = np.einsum("ij,ij", errors, errors) / len(errors) / spread
            self._loss = self._loss.joined(Loss(len(exact), min(1.0, float(share))))
