"""A mixture's arithmetic: how many rows or items each source gives, and where they lie in a batch.

Saved states and recorded steps rest on it, so it can never change.
"""

import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Array, Ids
from actfeed_storage.derived.moments import Moments


def counts(weights: Any, sources: int, batch_size: int) -> tuple[int, ...]:
    """Each source's share of a batch, rounded down; the largest remainders get what is left."""
    listed = weights.tolist() if hasattr(weights, "tolist") else weights
    if not (
        isinstance(listed, list | tuple)
        and len(listed) == sources
        and all(isinstance(w, numbers.Real) and 0 < float(w) < math.inf for w in listed)
    ):
        raise InvalidArgumentError(
            f"weights ({weights!r}) must list one positive number for each of {sources} sources"
        )
    # Through text, so that a weight of 0.1 is exactly a tenth, and not the nearest float.
    exact = [Fraction(repr(float(weight))) for weight in listed]
    quotas = [weight * batch_size / sum(exact) for weight in exact]
    whole = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(sources), key=lambda source: whole[source] - quotas[source])
    for source in by_remainder[: batch_size - sum(whole)]:
        whole[source] += 1
    if not all(whole):
        source, enough = whole.index(0), math.ceil(sum(exact) / min(exact))
        raise InvalidArgumentError(
            f"source {source} would get no row or item of a batch of {batch_size} with weight "
            f"{listed[source]}; raise it, or use a batch_size of {enough}"
        )
    return tuple(whole)


def source_ids(counts: Sequence[int]) -> Ids:
    """The source of each entry of a batch. Each is spread evenly, so any slice holds its share."""
    centres = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.repeat(np.arange(len(counts), dtype=np.int64), counts)[centres.argsort(kind="stable")]


def places(source_ids: Ids, sources: int) -> list[Ids]:
    """For each source, where its entries lie."""
    return [np.flatnonzero(source_ids == index) for index in range(sources)]


def interleave(arrays: Sequence[Array], places: Sequence[Ids]) -> Array:
    """One array that has the entries of each of these at its places."""
    joined = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for array, at in zip(arrays, places, strict=True):
        joined[at] = array
    return joined


def pooled(moments: Sequence[Moments], rows: Array) -> Moments:
    """The moments of batches that hold this many `rows` from sources with these moments."""

    def mean(values: Sequence[Any]) -> Any:
        return np.asarray(np.average(values, axis=0, weights=rows))

    centre = mean([each.mean for each in moments])
    return Moments(
        rows=sum(each.rows for each in moments),
        mean=centre,
        variance=mean([each.variance + (each.mean - centre) ** 2 for each in moments]),
        mean_norm=mean([each.mean_norm for each in moments]),
        mean_squared_norm=mean([each.mean_squared_norm for each in moments]),
        sampled=any(each.sampled for each in moments),
    )
