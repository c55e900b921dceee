"""The k strongest rows of every feature so far, in memory that does not grow with the rows."""

from typing import NamedTuple

import torch
from torch import Tensor

NO_ROW = -1
# A batch with more contenders than this is taken in halves, so the first raises the second's bar.
_MOST_CONTENDERS = 1 << 22


class Firings(NamedTuple):
    """Parallel lists: `features[i]` has the strength `values[i]` on the row `keys[i]`."""

    features: Tensor
    values: Tensor
    keys: Tensor

    def at(self, places: Tensor) -> "Firings":
        return Firings(*(column[places] for column in self))

    def to(self, device: torch.device | str) -> "Firings":
        return Firings(*(column.to(device) for column in self))


class Ranking:
    """Of equal values the lower key wins, so the result does not depend on the rows' order.

    A firing contends only if it beats its feature's bar, which is the k-th best at the last sort.
    Sorting waits for as many contenders as there are places, and so happens about once each time
    that the number of rows doubles.
    """

    def __init__(self, features: int, k: int, device: torch.device) -> None:
        self.features, self.k, self.device = features, k, device
        self.counts = torch.zeros(features, dtype=torch.int64, device=device)
        self._bar_values = torch.zeros(features, dtype=torch.float32, device=device)
        self._bar_keys = torch.full_like(self.counts, NO_ROW)
        self._held = [Firings(self.counts[:0], self._bar_values[:0], self._bar_keys[:0])]
        self._unsorted = 0

    def add_batch(self, values: Tensor, indices: Tensor | None, keys: Tensor) -> None:
        """`values` has a line for each key. `indices` are its features, or else its columns are."""
        fired = values > 0
        if indices is None:
            # A sum in any wider type would first copy all of `fired` into that type.
            for part in fired.view(torch.uint8).split(255):
                self.counts += part.sum(dim=0, dtype=torch.uint8)
        else:
            self.counts += indices[fired].bincount(minlength=self.features)
        self._sift(values, indices, keys, fired)

    def add(self, firings: Firings) -> None:
        features, values, keys = firings
        bars = self._bar_values[features]
        contenders = firings.at(
            (values > bars) | ((values == bars) & (keys < self._bar_keys[features]))
        )
        self._held.append(contenders)
        self._unsorted += len(contenders.keys)
        # Each list has a cost of its own, however short it is.
        if self._unsorted >= self.features * self.k or len(self._held) > 1000:
            self.best()

    def best(self) -> Firings:
        """Each feature's k best, or all that it has: by feature, and then strongest first."""
        held = Firings(*map(torch.cat, zip(*self._held, strict=True)))
        held = held.at(_order(held.keys, held.features))
        # A subset or weights can serve a row twice, and it should still take one place.
        first = torch.ones_like(held.keys, dtype=torch.bool)
        first[1:] = (held.keys.diff() != 0) | (held.features.diff() != 0)
        held = held.at(first)
        held = held.at(_order(held.features, -held.values))
        places = _places(held.features)
        last = held.at(places == self.k - 1)
        self._bar_values[last.features], self._bar_keys[last.features] = last.values, last.keys
        self._held, self._unsorted = [held.at(places < self.k)], 0
        return self._held[0]

    def table(self) -> tuple[Tensor, Tensor]:
        """The values and the keys as `[features, k]`. An empty place has 0 and `NO_ROW`."""
        best, shape = self.best().to("cpu"), (self.features, self.k)
        cells = best.features, _places(best.features)
        values = best.values.new_zeros(shape).index_put_(cells, best.values)
        return values, best.keys.new_full(shape, NO_ROW).index_put_(cells, best.keys)

    def _sift(self, values: Tensor, indices: Tensor | None, keys: Tensor, fired: Tensor) -> None:
        bars = self._bar_values.to(values.dtype)  # Exact, since they came from such values.
        passed = fired & (values >= (bars if indices is None else bars[indices]))
        if len(keys) > 1 and passed.count_nonzero() > _MOST_CONTENDERS:
            del passed
            for half in (slice(len(keys) // 2), slice(len(keys) // 2, None)):
                own = None if indices is None else indices[half]
                self._sift(values[half], own, keys[half], fired[half])
            return
        rows, columns = passed.nonzero(as_tuple=True)
        features = columns if indices is None else indices[rows, columns]
        self.add(Firings(features, values[rows, columns].float(), keys[rows]))


def _order(major: Tensor, minor: Tensor) -> Tensor:
    """What sorts by `major` and then by `minor`, and leaves equal pairs in their order."""
    order = minor.argsort(stable=True)
    return order[major[order].argsort(stable=True)]


def _places(features: Tensor) -> Tensor:
    """For each entry of a sorted list, how many equal ones come before it."""
    numbers = torch.arange(len(features), device=features.device)
    return numbers - torch.searchsorted(features, features)
