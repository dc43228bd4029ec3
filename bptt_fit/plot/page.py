"""Several plots of a run in one figure."""

import math
import textwrap
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes

from bptt_fit.errors import InputError
from bptt_fit.exchange.frames import sources
from bptt_fit.figure import Figure
from bptt_fit.plot import history, model, particles
from bptt_fit.plot.axes import require
from bptt_fit.store import Run

_A4 = 8.27, 11.69  # inches
_LINE = 0.125  # inches
_COLUMNS, _MOST_LINES = 125, 36


def panels(run: Run, *plots: Callable[[Run, Axes], object]) -> Figure:
    """`plots` in a row. Each is a function `(run, ax)`, such as those of this module."""
    row = Figure((4 * len(plots), 3.4), dpi=110, layout="constrained")
    for plot, ax in zip(plots, row.subplots(1, len(plots), squeeze=False)[0], strict=True):
        plot(run, ax)
    return row


def report(run: Run) -> Figure:
    """The run's summary, above every plot for which it has the data."""
    require(run, "params", "it is no fit")
    lines = [
        piece
        for line in str(run).splitlines()
        for piece in textwrap.wrap(line, _COLUMNS, subsequent_indent=" " * 12)
    ]
    lines = lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "…"]
    has_frames = bool(sources(run))
    wanted = {
        history.loss: "loss" in run,
        history.parameters: True,
        history.gradient_norm: True,
        history.clipped_share: True,
        model.potential: "model/potential" in run,
        model.pattern: "model/pattern" in run,
        particles.snapshot: has_frames,
        particles.radial_distribution: has_frames,
    }
    plots = [plot for plot, possible in wanted.items() if possible]

    page, height = Figure(_A4, dpi=130, layout="constrained"), _LINE * (len(lines) + 2)
    grid = page.add_gridspec(2, height_ratios=[height, _A4[1] - height])
    top, bottom = page.add_subfigure(grid[0]), page.add_subfigure(grid[1])
    style: dict[str, Any] = {"family": "monospace", "size": 7, "parse_math": False, "usetex": False}
    top.text(0.03, 1 - _LINE / height, "\n".join(lines), va="top", **style)
    rows = max(3, math.ceil(len(plots) / 2))
    for place, plot in enumerate(plots, 1):
        ax = bottom.add_subplot(rows, 2, place)
        try:
            plot(run, ax)
        except InputError as error:  # such as frames of NaN, which must not cost the whole page
            ax.set_axis_off()
            ax.text(0, 0.5, textwrap.fill(str(error), _COLUMNS // 2), **style)
    return page
