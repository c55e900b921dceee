"""`python -m benchmarks.peers`: actfeed and its peers on the same rows, warm and cold.

Each peer gets an environment under .venv/peers, built from its pins. annbatch and zarr need
Python 3.12: `python3.12` on PATH, or the one that PYTHON312 names.
"""

import argparse
import dataclasses
from pathlib import Path

from actfeed_storage.base.sizes import parse_size
from benchmarks.harness import DATA
from benchmarks.peers.contenders import contenders
from benchmarks.peers.environments import ROOT
from benchmarks.peers.figures import Run, ratios, show_figures
from benchmarks.peers.measure import Settings, measure
from benchmarks.peers.plot import draw
from benchmarks.report import show


def _size(text: str) -> int:
    return 0 if text == "0" else parse_size(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.peers",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, loaders = parser.add_argument, sorted({each.loader for each in contenders(False, 768)})
    add("--warm-size", type=_size, default="1536MB", help="of the warm data; 0 for none")
    add("--cold-size", type=_size, default="10GiB", help="four times --memory; 0 for none")
    add("--memory", type=_size, default="2.5GiB", help="for actfeed, and for a peer's buffers")
    add("--widths", type=int, nargs="+", default=[768, 4096], help="values in a row")
    add("--seconds", type=float, default=1.5, help="the shortest sample")
    add("--rounds", type=int, default=3, help="samples of each")
    add("--only", nargs="+", choices=loaders, default=[], help="measure only these loaders")
    add("--json", type=Path, default=DATA / "peers.json", help="where the figures go")
    add("--plot", type=Path, default=ROOT / "docs" / "speed-vs-mixing.png", help="the picture")
    add("--redraw", action="store_true", help="print and draw from --json, and measure nothing")
    given = parser.parse_args()
    settings = Settings(**{f.name: getattr(given, f.name) for f in dataclasses.fields(Settings)})
    run = Run.load(given.json) if given.redraw else measure(settings, given.json)
    show_figures(run)
    show(ratios(run))
    if run.figures:
        draw(run, given.plot)


if __name__ == "__main__":
    main()
