"""Plots against the iteration."""

import math
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import MaxNLocator

from bptt_fit.errors import InputError
from bptt_fit.plot.axes import legend, or_new, plain_labels, require
from bptt_fit.store import Run
from bptt_fit.store.tables import entry_name

_MOST_POINTS = 2000  # of a line; a longer run is thinned
_MOST_LINES = 64
_MOST_STACKED, _MOST_UPRIGHT = 5, 3


def loss(run: Run, ax: Axes | None = None) -> Axes:
    """The mean loss, with a band of two standard errors over the replicas.

    An ensemble's loss is the same in all replicas, and so has no band.
    """
    require(run, "loss", "its simulation returns none")
    ax, (x, mean), (_, samples) = or_new(ax), thinned(run, "mean_loss"), thinned(run, "loss")
    (line,) = ax.plot(x, mean, ".-" if len(x) < 3 else "-")
    if len(x) and samples.ndim > 1 and samples.shape[1] > 1:
        replicas = np.ma.masked_invalid(samples).reshape(*samples.shape[:2], -1).mean(2)
        error = 2 * replicas.std(1, ddof=1) / np.ma.sqrt(replicas.count(1))
        ax.fill_between(x, mean - error, mean + error, color=line.get_color(), alpha=0.25, lw=0)
    known = mean[np.isfinite(mean)]
    if len(known) and 0 < 10 * known.min() < known.max():
        ax.set(yscale="log", ylim=(known.min() / 2, known.max() * 2))
    return labelled(ax, "loss")


def parameters(run: Run, ax: Axes | None = None, *, names: Sequence[str] | None = None) -> Axes:
    """Each entry of the parameters, with its bounds dashed where they are near.

    Of a design, it draws the best point so far. In `panels` and `report`, each parameter has an
    axis of its own.

    Args:
        run: the run.
        ax: where to draw.
        names: the parameters to draw, such as `["depth"]`; by default all. Past 64 entries, an
            even selection of them is drawn.
    """
    require(run, "params", "it is no fit")
    paths = {
        p.removeprefix("params"): s[1:]
        for p, s in run.shapes.items()
        if p.split("/")[0] == "params"
    }
    if names is not None:
        below = lambda name: {
            p: s for p, s in paths.items() if f"{unquote(p)}/".startswith(f"/{name}/")
        }
        groups = [below(name) for name in ([names] if isinstance(names, str) else names)]
        if not all(groups):
            raise InputError(
                f"names must be among {[unquote(p[1:]) for p in paths]}; got {names!r}"
            )
        paths = {path: shape for group in groups for path, shape in group.items()}
    total = sum(map(math.prod, paths.values()))
    stride = max(1, math.ceil(total / _MOST_LINES))
    history = "metrics/best/params" if is_design(run) else "params"
    ax, lines, labels, limits = or_new(ax), [], [], []
    for path, shape in paths.items():
        x, values = thinned(run, f"{history}{path}")
        sides = [run[f"bounds/{side}{path}"].astype(float) for side in ("lower", "upper")]
        for index in list(np.ndindex(shape))[::stride]:
            lines += ax.plot(x, values[:, *index], ".-" if len(x) < 3 else "-")
            labels.append(entry_name(unquote(path[1:]) or "params", index))
            limits += [(side[index], lines[-1].get_color()) for side in sides]
    low, high = ax.get_ylim()
    for limit, color in limits:
        if low - (high - low) <= limit <= high + (high - low):  # a far one would flatten the lines
            ax.axhline(limit, color=color, linestyle="--", linewidth=1)
    legend(ax, lines, labels)
    return labelled(ax, "parameters" if stride == 1 else f"{len(lines)} of {total:,} parameters")


def stacked_parameters(run: Run, ax: Axes) -> None:
    """`parameters` in the place of `ax`, with an axis for each, since their units may differ."""
    require(run, "params", "it is no fit")
    names = [unquote(p.removeprefix("params/")) for p in run.shapes if p.startswith("params/")]
    if not 1 < len(names) <= _MOST_STACKED:
        parameters(run, ax)
        return
    place: Any = ax.get_subplotspec()
    rows = place.subgridspec(len(names), 1).subplots(sharex=True)
    ax.remove()
    for name, row in zip(names, rows, strict=True):
        parameters(run, row, names=[name])
        if box := row.get_legend():
            entries = [text.get_text().removeprefix(name) for text in box.get_texts()]
            box.remove()
            if len(entries) > 1:
                slim = {"fontsize": "x-small", "handlelength": 1, "columnspacing": 0.8}
                legend(row, row.lines[: len(entries)], entries, ncols=5, **slim)
        plain_labels(row, "iteration", name)
        if len(names) > _MOST_UPRIGHT:  # or the names would run into each other
            row.yaxis.label.set(rotation=0, ha="right", va="center", fontsize="small")
            row.tick_params("y", labelsize="x-small")
        row.label_outer()


def is_design(run: Run) -> bool:
    """Whether `design` made the experiment."""
    return "metrics/best/goal" in run


def gradient_norm(run: Run, ax: Axes | None = None) -> Axes:
    """The samples' norm before clipping, by window and iteration: the median over the replicas."""
    require(run, "sample_norm", "it is no fit")
    x, norms = _by_window(run, "sample_norm")
    medians = np.ma.masked_invalid(np.median(np.nan_to_num(norms, nan=np.inf, posinf=np.inf), 1))
    scale = LogNorm() if (medians > 0).any() else Normalize(0, 1)
    return _heat_map(or_new(ax), x, medians, "gradient norm", norm=scale)


def clipped_share(run: Run, ax: Axes | None = None) -> Axes:
    """The share of the replicas that were clipped, by window and iteration."""
    require(run, "clipped", "it is no fit")
    x, clipped = _by_window(run, "clipped")
    return _heat_map(
        or_new(ax), x, clipped.mean(1), "share clipped", norm=Normalize(0, 1), cmap="Reds"
    )


def thinned(run: Run, path: str) -> tuple[np.ndarray, np.ndarray]:
    """Some evenly spaced iterations, and their rows of `path`."""
    some = slice(None, None, max(1, math.ceil(run.iterations / _MOST_POINTS)))
    return np.arange(run.iterations)[some], run.read(path, some).astype(float)


def _by_window(run: Run, path: str) -> tuple[np.ndarray, np.ndarray]:
    """`[iteration, replica, window]`, whichever axes a hand-written simulation has."""
    x, values = thinned(run, path)
    return x, values.reshape(len(x), math.prod(values.shape[1:2]), math.prod(values.shape[2:]))


def _heat_map(ax: Axes, x: np.ndarray, values: np.ndarray, label: str, **style: Any) -> Axes:
    if len(x):
        extent = (-0.5, x[-1] + 0.5, -0.5, values.shape[1] - 0.5)
        image = ax.imshow(
            values.T, origin="lower", aspect="auto", extent=extent, interpolation="nearest", **style
        )
        ax.figure.colorbar(image, ax=ax, label=label)
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return labelled(ax, "window")


def labelled(ax: Axes, label: str) -> Axes:
    """`ax`, as those of `label` against the iteration."""
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.set(xlabel="iteration", ylabel=label)
    return ax
