"""Shuffled activations for training sparse autoencoders.

Names load on first use, so `import actfeed` is quick and does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from actfeed_proto.errors import Error

if TYPE_CHECKING:
    from actfeed._batch_size.suggest import suggest_batch_size
    from actfeed._batch_size.tune import tune_batch_size
    from actfeed._harvest.api import harvest
    from actfeed._numpy.feed import NumpyFeed
    from actfeed._remote.credentials import TLS
    from actfeed._text import text_around
    from actfeed._top.api import top_examples
    from actfeed._torch.aligned import Aligned
    from actfeed._torch.buffer import TensorBuffer
    from actfeed._torch.factors import Factors
    from actfeed._torch.feed import Feed
    from actfeed._torch.mixture import Mixture
    from actfeed._torch.pieces import Pieces
    from actfeed._write.column import add_column
    from actfeed._write.writer import Writer
    from actfeed_storage.derived.moments.accumulator import Moments
    from actfeed_storage.order.shuffle import Window

_MODULES = {
    "Aligned": "actfeed._torch.aligned",
    "Factors": "actfeed._torch.factors",
    "Feed": "actfeed._torch.feed",
    "Mixture": "actfeed._torch.mixture",
    "Moments": "actfeed_storage.derived.moments.accumulator",
    "NumpyFeed": "actfeed._numpy.feed",
    "Pieces": "actfeed._torch.pieces",
    "TLS": "actfeed._remote.credentials",
    "TensorBuffer": "actfeed._torch.buffer",
    "Window": "actfeed_storage.order.shuffle",
    "Writer": "actfeed._write.writer",
    "add_column": "actfeed._write.column",
    "harvest": "actfeed._harvest.api",
    "suggest_batch_size": "actfeed._batch_size.suggest",
    "text_around": "actfeed._text",
    "top_examples": "actfeed._top.api",
    "tune_batch_size": "actfeed._batch_size.tune",
}

__all__ = [
    "TLS",
    "Aligned",
    "Error",
    "Factors",
    "Feed",
    "Mixture",
    "Moments",
    "NumpyFeed",
    "Pieces",
    "TensorBuffer",
    "Window",
    "Writer",
    "add_column",
    "harvest",
    "suggest_batch_size",
    "text_around",
    "top_examples",
    "tune_batch_size",
]


def __getattr__(name: str) -> Any:
    if name in ("errors", "sparse"):
        return importlib.import_module(f"actfeed.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'actfeed' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
