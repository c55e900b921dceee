"""What `actfeed.top_examples` returns."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from actfeed._top import pages
from actfeed._top.ranking import NO_ROW
from actfeed._top.text import AnySource, lines_around
from actfeed_proto.errors import InvalidArgumentError, LimitError, StorageError
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.io.durable import replace_file

_BEFORE, _AFTER = 12, 4
_NOTEBOOK_FEATURES, _NOTEBOOK_EXAMPLES = 20, 200
# A page's script holds its data as one string, and browsers stop those at about 500 MB.
_PAGE_TOKENS = 40_000_000


@dataclass(eq=False, repr=False)
class TopExamples:
    """Each feature's strongest rows. A notebook shows them as text, and `top[i]` picks features.

    Attributes:
        features: The features' numbers.
        row_ids: `[features, k]`, strongest first. It is -1 where a feature has no more rows.
        values: The strengths on those rows, and 0 where there is no row.
        density: The share of the rows on which each feature fires.
        num_rows: The rows that were searched.
        source_ids: For a mixture, the source of each of `row_ids`.
        tokenizer: For showing the text. It can be set afterwards, with no new pass.
    """

    features: Tensor
    row_ids: Tensor
    values: Tensor
    density: Tensor
    num_rows: int
    source_ids: Tensor | None
    tokenizer: Any
    _source: AnySource

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: Any) -> Self:
        """Some of the features, by a place, a slice, a list or a mask. They keep their numbers."""
        index = index.cpu() if isinstance(index, Tensor) else index
        places = torch.arange(len(self), device="cpu")[index].reshape(-1)
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        picked: dict[str, Any] = {name: value[places] for name, value in tensors.items()}
        return dataclasses.replace(self, **picked)

    def __repr__(self) -> str:
        return f"<TopExamples: {self._summary()}>"

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "top examples read their text through the feed's connection, so they cannot be "
            "pickled; save their row_ids, values and density, or call save_html"
        )

    def save_html(
        self,
        path: str | os.PathLike[str],
        *,
        title: str = "Top examples",
        before: int = _BEFORE,
        after: int = _AFTER,
    ) -> None:
        """Write one page that needs no other file and no network. Under ranks, call it on one.

        Args:
            path: A local file, which is replaced if it exists.
            title: The page's heading.
            before: The most tokens to show before each row's own.
            after: The most tokens to show after it.
        """
        if "://" in os.fspath(path):
            raise InvalidArgumentError(f"cannot write to {path}; give a local file, then upload it")
        before, after = whole_number("before", before, 0), whole_number("after", after, 0)
        tokens = int((self.row_ids != NO_ROW).sum()) * (before + 1 + after)
        if tokens > _PAGE_TOKENS:
            raise LimitError(
                f"the page would hold {tokens:,} tokens, and the limit is {_PAGE_TOKENS:,}; save "
                "some features at a time, as in top[:50_000].save_html(...), or lower before="
            )
        page = pages.whole_page(title, self._summary(), self._contents(before, after))
        try:
            replace_file(Path(path).expanduser(), page.encode())
        except OSError as error:
            raise StorageError(f"cannot write {path} ({error}); choose another file") from error

    def _repr_html_(self) -> str:
        count = min(_NOTEBOOK_FEATURES, max(1, _NOTEBOOK_EXAMPLES // self.row_ids.shape[1]))
        summary = self._summary()
        if len(self) > count:
            summary += f". These are the first {count}: index it for others, or use save_html."
        return pages.notebook_cell(summary, self[:count]._contents(_BEFORE, _AFTER))

    def _summary(self) -> str:
        features = f"{len(self):,} feature{'s' * (len(self) != 1)}"
        dead = int((self.density == 0).sum())
        return (
            f"{features}, top {self.row_ids.shape[1]:,} of {self.num_rows:,} rows, "
            f"{dead:,} never fired"
        )

    def _contents(self, before: int, after: int) -> pages.Contents:
        filled = self.row_ids != NO_ROW
        rows = self.row_ids[filled].numpy()
        sources = np.zeros_like(rows) if self.source_ids is None else self.source_ids[filled]
        # Many features share a row, whose text is then fetched and kept only once.
        unique, lines = np.unique(np.stack([sources, rows]), axis=1, return_inverse=True)
        return pages.Contents(
            features=self.features.tolist(),
            density=self.density.tolist(),
            ends=filled.sum(dim=1).cumsum(dim=0).tolist(),
            values=[float(f"{value:.4g}") for value in self.values[filled].tolist()],
            line_numbers=lines.reshape(-1).tolist(),
            lines=lines_around(self._source, unique[0], unique[1], before, after, self.tokenizer),
        )
