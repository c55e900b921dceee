"""Where pickles saved by the first release look for `actfeed.Factors`."""

from actfeed._torch.factors import Factors

__all__ = ["Factors"]
