"""Draws time against size, and libcomm's speed over its fastest peer."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import Comparison, size_text

TICKS = (1 << 5, 1 << 10, 1 << 15, 1 << 20, 1 << 25, 1 << 30)


class Series(NamedTuple):
    """Two curves of time, and one of their ratio; `line` is a matplotlib line style."""

    ours: str
    theirs: str
    line: str
    comparisons: list[Comparison]


def draw_panel(time_axes: Axes, speedup_axes: Axes, panel: list[Series]) -> None:
    """Draw the times above and the ratios below."""
    for series in panel:
        comparisons = sorted(series.comparisons, key=lambda comparison: comparison.case.size)
        sizes = [comparison.case.size for comparison in comparisons]
        ours, theirs = (
            [d.ours.time_us for d in comparisons],
            [d.theirs.time_us for d in comparisons],
        )
        time_axes.plot(sizes, ours, f"C0o{series.line}", label=series.ours, markersize=3)
        time_axes.plot(sizes, theirs, f"C1s{series.line}", label=series.theirs, markersize=3)
        speedup_axes.plot(
            sizes,
            [comparison.speedup for comparison in comparisons],
            f"C0o{series.line}",
            markersize=3,
        )
    time_axes.set_yscale("log")
    speedup_axes.set_xscale("log")
    speedup_axes.axhline(1, color="C1")
    low, high = speedup_axes.get_xlim()
    ticks = [tick for tick in TICKS if low <= tick <= high]
    speedup_axes.set_xticks(ticks, [size_text(tick) for tick in ticks], fontsize=8)
    speedup_axes.set_xticks([], minor=True)
    for axes in (time_axes, speedup_axes):
        axes.grid(alpha=0.3)


def draw(panels: dict[str, list[Series]], path: Path) -> None:
    """Write a picture with a column for each panel."""
    picture = Figure(figsize=(max(5, 3.8 * len(panels)), 5.5), layout="constrained")
    grid = picture.subplots(
        2, len(panels), sharex="col", sharey="row", squeeze=False, height_ratios=(3, 2)
    )
    for column, (title, panel) in enumerate(panels.items()):
        draw_panel(grid[0][column], grid[1][column], panel)
        grid[0][column].set_title(title)
    grid[0][0].legend(fontsize=8)
    grid[0][0].set_ylabel("microseconds a call")
    grid[1][0].set_ylabel("speed over the peer")
    grid[1][0].set_ylim(bottom=0)
    path.parent.mkdir(exist_ok=True)
    picture.savefig(path, dpi=90)
