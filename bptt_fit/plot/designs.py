"""Plots of a design's progress, and of parameters that have a shape."""

from urllib.parse import unquote

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bptt_fit.errors import InputError
from bptt_fit.plot.axes import legend, or_new, plain_labels, require
from bptt_fit.plot.history import labelled
from bptt_fit.store import Run
from bptt_fit.store.tables import entry_name
from bptt_fit.store.tree import leaves

_MOST_WRITTEN = 8  # rows or columns, up to which each cell shows its number
_NOT_DESIGNED = "it is no run of bf.design"


def goal(run: Run, ax: Axes | None = None) -> Axes:
    """A design's best goal so far, over each iteration's mean in the colour of its method.

    The search's mean is over its whole population, and so lies below that at its centre.
    """
    require(run, "metrics/best/goal", _NOT_DESIGNED)
    ax, x, best = or_new(ax), np.arange(run.iterations), run["metrics/best"]
    low, high = best["goal"] - best["goal_error"], best["goal"] + best["goal_error"]
    ax.fill_between(x, low, high, step="mid", color="0.9")
    lines = {"best": ax.step(x, best["goal"], "k", where="mid", linewidth=1)[0]}
    for name, count in run["metrics/iterations"].items():
        if (own := np.diff(count, prepend=0) > 0).any():
            colour = "0.6" if name == "trials" else None
            (lines[name],) = ax.plot(x[own], -run["mean_loss"][own], ".", color=colour)
    if "evaluation/goal_error" in run:
        found = run["evaluation/goal"], run["evaluation/goal_error"]
        lines["check"] = ax.errorbar(run.iterations, *found, fmt="k*")[0]
    legend(ax, list(lines.values()), list(lines))
    return labelled(ax, "goal")


def matrices(run: Run) -> dict[str, np.ndarray]:
    """The final parameters that are square tables, and the patches' binding if it is no number."""
    found = {unquote(path) or "params": leaf for path, leaf in leaves(run.params)}
    tables = {k: x for k, x in found.items() if x.ndim == 2 and len(x) == len(x.T) > 1}
    binding = run["model/patches/binding"] if "model/patches" in run else np.zeros(1)
    return tables or ({"binding": binding} if len(binding) > 2 and np.ptp(binding) else {})


def matrix(run: Run, ax: Axes | None = None, *, name: str | None = None) -> Axes:
    """A final parameter with two axes, such as a table of well depths, as a heat map.

    By default it is the first square one, or else the matrix by which `md.angular_patches` bind.
    """
    require(run, "params", "it is no fit")
    tables = {unquote(path) or "params": x for path, x in leaves(run.params) if x.ndim == 2}
    binding = {"binding": run["model/patches/binding"]} if "model/patches" in run else {}
    tables = matrices(run) | binding | tables
    if (name := name or next(iter(tables), None)) not in tables:
        cure = f"choose from {list(tables)}" if tables else "it has none with two axes"
        raise InputError(f"{run.path} has no such matrix among its parameters: {cure}")
    ax, values = or_new(ax), tables[name].astype(float)
    image = ax.imshow(values, cmap="viridis")
    bar = ax.figure.colorbar(image, ax=ax, shrink=0.8)
    bar.set_label(name, parse_math=False, usetex=False)
    if max(values.shape) <= _MOST_WRITTEN:
        for (row, column), value in np.ndenumerate(values):
            ink = "k" if value > values.min() + 0.6 * np.ptp(values) else "w"
            ax.text(column, row, f"{value:.2g}", color=ink, ha="center", va="center", size=8)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return ax


def schedule(run: Run, ax: Axes | None = None, *, name: str | None = None) -> Axes:
    """What changes during a run, against time, at the final parameters.

    `name` is `"kT"` or that of a scheduled parameter; by default the first that changes.
    """
    require(
        run, "model/protocol", "only a finished run whose kT or schedule depends on time has one"
    )
    time, changing = run["model/protocol/time"], run["model/protocol/values"]
    if (name := name or next(iter(changing))) not in changing:
        raise InputError(f"name must be among {list(changing)}; got {name!r}")
    ax, values = or_new(ax), changing[name]
    lines = ax.plot(time, values.reshape(len(time), -1))
    if len(lines) > 1:
        legend(ax, lines, [entry_name(name, index) for index in np.ndindex(values.shape[1:])])
    plain_labels(ax, "time", "schedule" if name == "params" else name)
    return ax
