"""Draws time and bus bandwidth against size."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import Curve, size_text

TICKS = (1 << 5, 1 << 10, 1 << 15, 1 << 20, 1 << 25, 1 << 30)


def draw_panel(time_axes: Axes, rate_axes: Axes, curves: list[Curve]) -> None:
    """Draw the curves on both axes, each limit where it binds."""
    for curve in curves:
        points = sorted(
            (case.size, figure)
            for case, figure in curve.run.of(curve.contender).items()
            if case[:3] == (curve.collective, "float32", curve.launch)
        )
        sizes, times = [size for size, _ in points], [figure.time_us for _, figure in points]
        time_axes.plot(sizes, times, curve.style, label=curve.label, markersize=3)
        if curve.contender != "empty-kernel":
            rate_axes.plot(sizes, [figure.busbw for _, figure in points], curve.style, markersize=3)
    time_axes.set_yscale("log")
    rate_axes.set_xscale("log")
    rate_axes.set_ylim(bottom=0)
    low, high = rate_axes.get_xlim()
    ticks = [tick for tick in TICKS if low <= tick <= high]
    rate_axes.set_xticks(ticks, [size_text(tick) for tick in ticks], fontsize=8)
    rate_axes.set_xticks([], minor=True)
    for axes in (time_axes, rate_axes):
        axes.grid(alpha=0.3)


def draw(panels: dict[str, list[Curve]], path: Path) -> None:
    """Write a picture with a column for each panel: time above, bandwidth below."""
    picture = Figure(figsize=(max(5, 3.8 * len(panels)), 6), layout="constrained")
    grid = picture.subplots(2, len(panels), sharex="col", squeeze=False)
    for column, (title, curves) in enumerate(panels.items()):
        draw_panel(grid[0][column], grid[1][column], curves)
        grid[0][column].set_title(title)
        if column == 0 or len({tuple(c.label for c in panel) for panel in panels.values()}) > 1:
            grid[0][column].legend(fontsize=8)
    grid[0][0].set_ylabel("microseconds a call")
    grid[1][0].set_ylabel("bus bandwidth, GB/s")
    path.parent.mkdir(exist_ok=True)
    picture.savefig(path, dpi=90)
