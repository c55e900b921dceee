"""Distinct 1,024-row stretches in a batch under the default shuffle, against an exact shuffle.

This is arithmetic on the order alone, so the figures are the same on every machine.
"""

from actfeed_storage.format.arrays import ArrayInfo, default_shuffle
from actfeed_storage.order.mixing import stretch_mixing
from actfeed_storage.order.rows import RowOrder
from actfeed_storage.order.selection import Prefix
from actfeed_storage.order.shuffle import Window, resolve_shuffle
from benchmarks.report import Result, at_least, show

BATCH_SIZE = 4096


def measure(rows: int, width: int) -> tuple[float, str]:
    """The ratio in the worst window of a float16 store, and the counts behind it."""
    block_rows, window_rows = default_shuffle([ArrayInfo("x", "float16", (width,), 1)])
    shuffle = resolve_shuffle(True, rows, Window(rows=window_rows, block_rows=block_rows))
    mixing = stretch_mixing(RowOrder(Prefix(rows), rows, 0, shuffle, BATCH_SIZE), Prefix(rows))
    counts = f"{mixing.worst:,.0f} against {mixing.exact:,.0f} in a batch of {BATCH_SIZE:,}"
    return mixing.ratio, f"{counts}; {shuffle}"


def run() -> list[Result]:
    ratio, detail = measure(1_000_000, 768)
    results = [at_least("mixing, worst window of 1M x 768", ratio, 0.9, detail)]
    for width in (768, 4096):
        ratio, detail = measure(1_000_000_000, width)
        name = f"mixing, worst of 32 windows of 1B x {width}"
        results.append(Result(name, ratio, "", None, detail))
    return results


if __name__ == "__main__":
    show(run())
