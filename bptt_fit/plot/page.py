"""Several plots of a run in one figure."""

import math
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from matplotlib.axes import Axes

from bptt_fit.errors import InputError
from bptt_fit.exchange.frames import sources
from bptt_fit.figure import Figure
from bptt_fit.plot import beads, designs, history, model, particles
from bptt_fit.plot.axes import require
from bptt_fit.store import Run, summary

_A4 = 8.27, 11.69  # inches
_LINE, _ROW = 0.125, 2.4  # inches
_COLUMNS, _MOST_LINES, _MOST_CURVES = 125, 36, 6

Plot: TypeAlias = Callable[[Run, Axes], object]


def panels(run: Run, *plots: Plot) -> Figure:
    """`plots` in a row. Each is a function `(run, ax)`, such as those of this module."""
    row = Figure((4 * len(plots), 3.4), dpi=110, layout="constrained")
    for plot, ax in zip(plots, row.subplots(1, len(plots), squeeze=False)[0], strict=True):
        _on_a_page(plot)(run, ax)
    return row


def design_page(run: Run) -> Figure:
    """A design's progress, and what it arrived at."""
    plots = [designs.goal, history.parameters, *_shaped(run)]
    if "model/patches" not in run and "model/pattern" in run:
        plots.append(model.pattern)
    elif "model/potential" in run and "model/patches" not in run and not designs.matrices(run):
        plots.append(model.potential)
    if "evaluation" in sources(run):
        plots.append(_typical_frame)
    return panels(run, *plots)


def _typical_frame(run: Run, ax: Axes) -> Axes:
    """Of a design's check."""
    goals = run["evaluation/goals"][: run.shapes["evaluation/position"][0]]
    median = int(goals.argsort()[len(goals) // 2])
    return particles.snapshot(run, ax, frame=median, source="evaluation")


def _shaped(run: Run) -> list[Plot]:
    """Plots of the first few matrices and schedules."""
    changing = run["model/protocol/values"] if "model/protocol" in run else ()
    return [
        *(partial(designs.matrix, name=name) for name in list(designs.matrices(run))[:2]),
        *(partial(designs.schedule, name=name) for name in list(changing)[:2]),
    ]


def _on_a_page(plot: Plot) -> Plot:
    return history.stacked_parameters if plot is history.parameters else plot


def _progress(run: Run) -> list[Plot]:
    is_design = history.is_design(run)
    wanted: dict[Plot, bool] = {
        designs.goal if is_design else history.loss: "loss" in run,
        history.parameters: True,
        history.gradient_norm: not is_design,
        history.clipped_share: "clipped_share" in run and run["clipped_share"].any(),
    }
    return [plot for plot, possible in wanted.items() if possible]


def _result(run: Run) -> list[Plot]:
    if summary.is_checked_model(run):
        names, both = beads.curves(run)[:_MOST_CURVES], (beads.distribution, beads.potential)
        return [partial(plot, name=name) for name in names for plot in both]
    has_frames = bool(sources(run))
    is_checked = (
        history.is_design(run) and "evaluation/goals" in run and "evaluation" in sources(run)
    )
    curves = list(run["model/curves"])[:_MOST_CURVES] if "model/curves" in run else []
    wanted: dict[Plot, bool] = {
        **dict.fromkeys(_shaped(run), True),
        model.potential: "model/potential" in run,
        **{partial(model.curve, name=name): True for name in curves},
        model.pattern: "model/pattern" in run,
        _typical_frame if is_checked else particles.snapshot: has_frames,
        particles.radial_distribution: has_frames,
    }
    return [plot for plot, possible in wanted.items() if possible]


def report(run: Run) -> Figure:
    """The run's summary, above every plot for which it has the data."""
    require(run, "params", "it is no fit")
    lines = [
        piece
        for line in str(run).splitlines()
        for piece in textwrap.wrap(line, _COLUMNS, subsequent_indent=" " * 12)
    ]
    lines = lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "…"]
    progress, result = _progress(run), _result(run)
    # The result starts a row, so that a curve and its potential share one.
    first = 1 + len(progress) + len(progress) % 2
    plots = dict(enumerate(progress, 1)) | dict(enumerate(result, first))

    rows, height = max(3, math.ceil(max(plots) / 2)), _LINE * (len(lines) + 2)
    rest = max(_A4[1] - height, rows * _ROW)
    page = Figure((_A4[0], height + rest), dpi=130, layout="constrained")
    grid = page.add_gridspec(2, height_ratios=[height, rest])
    top, bottom = page.add_subfigure(grid[0]), page.add_subfigure(grid[1])
    style: dict[str, Any] = {"family": "monospace", "size": 7, "parse_math": False, "usetex": False}
    top.text(0.03, 1 - _LINE / height, "\n".join(lines), va="top", **style)
    for place, plot in plots.items():
        ax = bottom.add_subplot(rows, 2, place)
        try:
            _on_a_page(plot)(run, ax)
        except InputError as error:  # such as frames of NaN, which must not cost the whole page
            ax.set_axis_off()
            ax.text(0, 0.5, textwrap.fill(str(error), _COLUMNS // 2), **style)
    return page
