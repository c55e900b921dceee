"""Speed against mixing, with a panel for each width, warm and cold."""

import operator
from pathlib import Path

import matplotlib.figure
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from benchmarks.peers.figures import OURS, Figure, Run

_MARKERS = "osD^vPX"
_COLORS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#555555", "#8c6d31")


def _draw_peer(axes: Axes, figures: list[Figure], style: dict[str, object]) -> None:
    """A peer's set-ups are joined by a line, and a bar spans the samples of each."""
    figures = sorted(figures, key=operator.attrgetter("mixing.median"))
    mixing = [figure.mixing.median for figure in figures]
    speeds = [figure.speed for figure in figures]
    axes.plot(mixing, [s.median for s in speeds], label=figures[0].peer, linewidth=0.8, **style)
    lowest, highest = ([pick(s.values) for s in speeds] for pick in (min, max))
    axes.vlines(mixing, lowest, highest, color=style["color"], linewidth=1)


def draw(run: Run, path: Path) -> None:
    cases = run.cases()
    peers = sorted({figure.peer for figure in run.figures} - {OURS}, key=str.lower)
    styles = {OURS: {"marker": "*", "color": "#d62728", "markersize": 20, "zorder": 1.9}}
    for peer, marker, color in zip(peers, _MARKERS, _COLORS, strict=False):
        styles[peer] = {"marker": marker, "color": color}
    columns = len({figure.width for figure in run.figures})
    rows = -(-len(cases) // columns)
    canvas = matplotlib.figure.Figure((4 * columns + 2, 3.1 * rows + 0.4), layout="constrained")
    panels = canvas.subplots(rows, columns, sharex=True, sharey="row", squeeze=False)
    legend = {}
    for axes, (title, figures) in zip(panels.flat, cases.items(), strict=False):
        for peer, style in styles.items():
            if own := [figure for figure in figures if figure.peer == peer]:
                _draw_peer(axes, own, style)
        axes.set(title=title, xscale="log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        legend.update({line.get_label(): line for line in axes.get_lines()})
    for axes in panels[:, 0]:
        axes.set(ylabel="GB/s", ylim=(0, None))
    canvas.supxlabel("Mixing: distinct stretches of 1,024 rows in a batch of 4,096", fontsize=10)
    canvas.legend(legend.values(), legend, loc="outside right upper", frameon=False)
    canvas.savefig(path, dpi=130)
