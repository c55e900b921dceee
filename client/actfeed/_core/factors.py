"""Scaling activations by their moments."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actfeed._core.arguments import warn
from actfeed._core.arrays import to_numpy
from actfeed._remote.feed import RemoteFeed
from actfeed_proto.errors import DroppedRowsError, InvalidArgumentError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import DTYPES, Array
from actfeed_storage.derived.moments import Moments
from actfeed_storage.order.selection import Prefix

MODES = ("unit_mean_squared_norm", "mean_norm_sqrt_d", "standardize")

_EXACT_BYTES = 1 << 30
_SAMPLE_ROWS = 1 << 16


@dataclass(frozen=True, eq=False)
class NumpyFactors:
    """A normalised row is `(row - shift) * scale`. Both are float64, and broadcast to a row."""

    shift: Array
    scale: Array

    @classmethod
    def of(cls, factors: Any) -> "NumpyFactors":
        """A copy of these, or of an `actfeed.Factors`, whose tensors may be on any device."""
        both = (to_numpy(values, "a factor") for values in (factors.shift, factors.scale))
        return cls(*map(_float64, both))

    @classmethod
    def from_moments(cls, moments: Moments, mode: str) -> "NumpyFactors":
        """The factors that `normalize=mode` takes from these moments."""
        if _checked_mode(mode) == "standardize":
            shift, spread = moments.mean, np.sqrt(moments.variance)
        else:
            spread = np.sqrt(moments.mean_squared_norm)
            if mode == "mean_norm_sqrt_d":
                spread = moments.mean_norm / math.sqrt(moments.mean.shape[-1])
            shift, spread = np.zeros(()), spread[..., None] if np.ndim(spread) else spread
        if not np.isfinite(spread).all():
            raise InvalidArgumentError(
                "cannot normalize rows that hold NaN or infinity; leave them out with where="
            )
        # What never varies is left unscaled.
        return cls(_float64(shift), _float64(1 / np.where(spread > 0, spread, 1)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NumpyFactors):
            return False
        pairs = (self.shift, other.shift), (self.scale, other.scale)
        return all(np.array_equal(mine, theirs, equal_nan=True) for mine, theirs in pairs)

    def to_state(self) -> dict[str, Any]:
        return {"shift": self.shift.tolist(), "scale": self.scale.tolist()}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "NumpyFactors":
        # Without "safe", NumPy would take None for NaN, and parse text.
        saved = (np.asarray(state[key]) for key in ("shift", "scale"))
        return cls(*(values.astype(np.float64, casting="safe") for values in saved))


UNSCALED = NumpyFactors(np.zeros(()), np.ones(()))

Modes = Mapping[str, str | None]
Normalize = str | Modes | Mapping[str, NumpyFactors] | None


def activation_arrays(info: pb.FeedInfo) -> dict[str, tuple[int, ...]]:
    """The row shape of each activation array that a feed reads."""
    return {
        name: tuple(output.row_shape[spec.stacked :])
        for spec, output in zip(info.spec.outputs, info.outputs, strict=True)
        for name in spec.arrays
        if output.activation
    }


def resolve_modes(normalize: Normalize, info: pb.FeedInfo, keys: Sequence[str] | None) -> Modes:
    """The mode of each activation array, or nothing if `normalize` names no mode."""
    if normalize is None:
        return {}
    if not (names := activation_arrays(info)):
        raise InvalidArgumentError("normalize needs a floating-point activation array in arrays=")
    if not isinstance(normalize, Mapping):
        return dict.fromkeys(names, _checked_mode(normalize))
    if not any(mode is None or isinstance(mode, str) for mode in normalize.values()):
        return {}
    # A bare tensor has no key, so its arrays' names stand in.
    given: Sequence[str | None] = keys or (None,)
    outputs = zip(given, info.spec.outputs, info.outputs, strict=False)
    keyed = [
        (name if key is None else key, name)
        for key, spec, output in outputs
        for name in spec.arrays
        if output.activation
    ]
    if normalize.keys() != (wanted := {key for key, _ in keyed}):
        raise InvalidArgumentError(
            f"normalize has modes for {listing(map(str, normalize))}, but the batch has "
            f"activations under {listing(map(str, wanted))}; give each of those a mode, or None"
        )
    modes: dict[str, str | None] = {}
    for key, name in keyed:
        mode = None if normalize[key] is None else _checked_mode(normalize[key], key)
        if modes.setdefault(name, mode) != mode:
            raise InvalidArgumentError(
                f"normalize gives array {name!r} both {modes[name]!r} and {mode!r}, and a feed "
                "scales an array in one way; read it once, and apply `factors` to a copy"
            )
    return modes


def modes_label(normalize: Normalize, modes: Modes) -> str:
    """What a state records, so that it is refused by a feed that is scaled otherwise."""
    if not modes:
        return "none" if normalize is None else "given"
    if len(used := {mode or "none" for mode in modes.values()}) == 1:
        return used.pop()
    return ", ".join(f"{name}: {modes[name] or 'none'}" for name in sorted(modes))


def given_factors(normalize: Any, info: pb.FeedInfo) -> Mapping[str, NumpyFactors]:
    shapes = activation_arrays(info) if normalize is not None else {}
    return {name: _given(normalize, name, shape) for name, shape in shapes.items()}


def computed_factors(
    modes: Modes, moments: Callable[[bool], Sequence[Moments]]
) -> Mapping[str, NumpyFactors]:
    """`moments(wait)` gives those of each array that has a mode.

    If a follower's first span is dropped, it waits to see whether a state brings the factors.
    """
    if not any(modes.values()):
        return {}

    def factors(wait: bool) -> list[NumpyFactors]:
        each = iter(moments(wait))
        return [NumpyFactors.from_moments(next(each), m) if m else UNSCALED for m in modes.values()]

    try:
        return dict(zip(modes, factors(False), strict=True))
    except DroppedRowsError:
        return _Deferred(list(modes), factors)


def as_known(factors: Mapping[str, NumpyFactors]) -> Mapping[str, NumpyFactors | None]:
    """None for those that are deferred, so that asking for a state computes nothing."""
    return (
        dict.fromkeys(factors) if isinstance(factors, _Deferred) and not factors.found else factors
    )


class _Deferred(Mapping[str, NumpyFactors]):
    def __init__(
        self, names: Sequence[str], factors: Callable[[bool], Sequence[NumpyFactors]]
    ) -> None:
        self._places = {name: place for place, name in enumerate(names)}
        self._compute = factors
        self.found: Sequence[NumpyFactors] | None = None

    def __getitem__(self, name: str) -> NumpyFactors:
        place = self._places[name]
        self.found = self.found or self._compute(True)
        return self.found[place]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def default_moments(remote: RemoteFeed, name: str) -> Moments:
    """Exact or sampled by the array and the selected rows alone, never by what is cached."""
    row_bytes = next(
        math.prod(output.row_shape[spec.stacked :]) * DTYPES[output.dtype].itemsize
        for spec, output in zip(remote.spec.outputs, remote.info.outputs, strict=True)
        if name in spec.arrays
    )
    follows, remote = remote.follows, remote.of_rows()
    rows, sample = remote.info.rows, 0
    if rows * row_bytes > _EXACT_BYTES:
        # Whether a span ends at a commit may depend on timing, which a follower's batches may not.
        some = follows or remote.info.selection != Prefix(rows).digest
        if some or not remote.is_commit(name, rows):
            sample = _SAMPLE_ROWS
        elif gathered := remote.moments(name, cached_only=True):
            return gathered
        else:
            warn(
                f"the store lacks its writer's moments of {name!r} over {rows:,} rows, so those "
                "rows are read once, now; to open sooner, give normalize= the "
                f"Factors.from_moments of a feed's moments(sample={_SAMPLE_ROWS})"
            )
    moments = remote.moments(name, sample)
    assert moments is not None
    return moments


def _float64(values: Any) -> Array:
    return np.array(values, np.float64)


def _given(factors: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> NumpyFactors:
    if not all(hasattr(factors.get(name), field) for field in ("shift", "scale")):
        raise InvalidArgumentError(
            f"normalize has no Factors for array {name!r}, only keys {listing(map(str, factors))}; "
            "pass the `factors` of a feed that reads it and has a normalize= of its own"
        )
    found = NumpyFactors.of(factors[name])
    for values in (found.shift, found.scale):
        sizes = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
            raise InvalidArgumentError(
                f"the factors for {name!r} have shape {list(values.shape)}, but its rows have "
                f"shape {list(shape)}; take them from a feed of the same array"
            )
    return found


def _checked_mode(mode: object, key: object = None) -> str:
    if isinstance(mode, str) and mode in MODES:
        return mode
    if key is None:
        raise InvalidArgumentError(
            f"normalize ({mode!r}) must be one of {listing(MODES)}, or another feed's `factors`"
        )
    raise InvalidArgumentError(
        f"normalize[{key!r}] must be None or one of {listing(MODES)}; a dict holds either modes "
        "or Factors, and Factors.from_moments turns the one into the other"
    )
