"""Where pickles saved by the first release look for `actfeed.Pieces`."""

from actfeed._torch.pieces import Pieces

__all__ = ["Pieces"]
