"""Where pickles saved by the first release look for `actfeed.Moments`."""

from actfeed_storage.derived.moments.accumulator import Moments

__all__ = ["Moments"]
