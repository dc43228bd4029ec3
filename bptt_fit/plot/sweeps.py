"""Plots of many runs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from bptt_fit.errors import InputError
from bptt_fit.plot.axes import MOST_LABELS, legend, or_new
from bptt_fit.plot.history import labelled, thinned
from bptt_fit.store import Run
from bptt_fit.store.folder import Sweep, caption, varied
from bptt_fit.store.summary import printable

_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_CURVES = 200
_MOST_TICKS = 12


class _Results(NamedTuple):
    """Every member's settings, and its result, which is NaN unless it has finished."""

    settings: list[dict[str, Any]]
    values: np.ndarray
    others: list[str]  # the settings that vary, and are on no axis


def scan(runs: Any, setting: str, result: str, ax: Axes | None = None) -> Axes:
    """A result against a setting: a dot for each seed, and their mean and standard deviation.

    Each combination of the other settings that vary has its own line. Past ten of those, as after
    a search, only the dots are drawn.

    Args:
        runs: a sweep, or some rows of its table.
        setting: the column of that table along the x axis.
        result: the column along the y axis.
        ax: where to draw.
    """
    found = _results(runs, [setting], result)
    ax, (levels, x), y = or_new(ax), _levels(found, setting), found.values
    if numeric := all(map(_is_number, levels)):
        x = np.array(levels, float)[x]
    names = np.array([caption(settings, found.others) for settings in found.settings])
    groups, lines = list(dict.fromkeys(names.tolist())), []
    if len(groups) > MOST_LABELS:
        ax.plot(x, y, "o", markersize=4)
        groups = []
    for name in groups:
        mine = (names == name) & np.isfinite(y)
        places = np.unique(x[mine])
        seeds = [y[mine & (x == place)] for place in places]
        spread = [values.std(ddof=1) if len(values) > 1 else np.nan for values in seeds]
        means, style = [values.mean() for values in seeds], "o-" if numeric else "o"
        lines.append(ax.errorbar(places, means, spread, fmt=style, capsize=3, mfc="none")[0])
        ax.plot(x[mine], y[mine], ".", color=lines[-1].get_color(), alpha=0.5)
    if found.others:
        legend(ax, lines, groups)
    if not numeric:
        _ticks(ax.xaxis, levels)
        ax.set_xlim(-0.5, len(levels) - 0.5)
    elif _spans_decades(x):
        ax.set_xscale("log")
    if _spans_decades(y):
        ax.set_yscale("log")
    return _titled(ax, setting, result, found)


def heat_map(runs: Any, x: str, y: str, result: str, ax: Axes | None = None) -> Axes:
    """A result's mean over the seeds, for each pair of values of two settings.

    A cell is blank where no member has finished.

    Args:
        runs: a sweep, or some rows of its table. No other setting may vary among them.
        x: the column of that table along the x axis.
        y: the column along the y axis.
        result: the column that gives the colour.
        ax: where to draw.
    """
    found = _results(runs, [x, y], result)
    if found.others:
        name = found.others[0]
        raise InputError(
            f"{name} varies too, and a cell would mix its values: pass the rows that have one, "
            f"such as table[table[{name!r}] == {found.settings[0][name]!r}]"
        )
    (columns, i), (rows, j) = _levels(found, x), _levels(found, y)
    known = np.isfinite(found.values)
    sums, counts = np.zeros((2, len(rows), len(columns)))
    np.add.at(sums, (j[known], i[known]), found.values[known])
    np.add.at(counts, (j[known], i[known]), 1)
    means = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
    ax, norm = or_new(ax), LogNorm() if _spans_decades(means) else Normalize()
    image = ax.imshow(means, origin="lower", aspect="auto", interpolation="nearest", norm=norm)
    ax.figure.colorbar(image, ax=ax).set_label(printable(result), **_AS_TEXT)
    _ticks(ax.xaxis, columns)
    _ticks(ax.yaxis, rows)
    return _titled(ax, x, y, found)


def losses(runs: Sequence[Run], ax: Axes | None = None) -> Axes:
    """The mean loss of each run. Runs that differ only in their seed have one colour.

    Past 200 runs, an even selection of them is drawn.
    """
    if not isinstance(runs, Sequence) or isinstance(runs, str):
        raise TypeError(f"pass runs, such as bf.load(folder); got a {type(runs).__name__}")
    stride = max(1, math.ceil(len(runs) / _MOST_CURVES))
    curves = [(run.settings, *thinned(run, "mean_loss")) for run in runs[::stride] if "loss" in run]
    if not curves:
        raise InputError("none of those runs has a loss yet")
    ax, names = or_new(ax), varied(settings for settings, *_ in curves)
    groups = list(dict.fromkeys(caption(settings, names) for settings, *_ in curves))
    many = colormaps["viridis"].resampled(len(groups))
    lines = {}
    for settings, x, y in curves:
        index = groups.index(name := caption(settings, names))
        color = many(index) if len(groups) > MOST_LABELS else f"C{index}"
        (lines[name],) = ax.plot(x, y, ".-" if len(x) < 3 else "-", color=color, linewidth=1)
    if names:
        legend(ax, list(lines.values()), list(lines))
    if _spans_decades(np.concatenate([y for *_, y in curves]), 10):
        ax.set_yscale("log")
    return labelled(ax, "loss" if stride == 1 else f"loss of {len(curves)} of {len(runs):,} runs")


def _results(runs: Any, axes: list[str], result: str) -> _Results:
    table = runs.table() if isinstance(runs, Sweep) else runs
    columns = list(getattr(table, "columns", ()))
    if not {"seed", "status"} <= set(columns):
        kind = type(runs).__name__
        raise TypeError(f"pass a sweep, such as bf.load(folder), or its table; got a {kind}")
    names = columns[: columns.index("seed")]
    if wrong := [name for name in axes if name not in names]:
        raise InputError(f"{wrong[0]!r} is not among the settings, which are {names}")
    finished = table["status"] == "finished"
    if not finished.any():
        raise InputError("no member has finished yet, so there is no result to plot")
    numbers = list(table.select_dtypes(["number", "bool", "boolean"]))
    if result not in numbers:
        raise InputError(f"{result!r} is not among the results, which are {numbers}")
    values = np.where(finished, table[result].to_numpy(float, na_value=np.nan), np.nan)
    settings = table[names].astype(object).where(table[names].notna(), None).to_dict("records")
    return _Results(settings, values, [name for name in varied(settings) if name not in axes])


def _levels(found: _Results, name: str) -> tuple[list[Any], np.ndarray]:
    """A setting's distinct values, and which of them each member has."""
    values = [settings[name] for settings in found.settings]
    levels = list(dict.fromkeys(values))
    if all(map(_is_number, levels)):
        levels.sort()
    places = {level: index for index, level in enumerate(levels)}
    return levels, np.array([places[value] for value in values])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _spans_decades(values: np.ndarray, ratio: float = 30) -> bool:
    known = values[np.isfinite(values)]
    return bool(len(known)) and 0 < ratio * known.min() < known.max()


def _ticks(axis: Any, levels: Iterable[Any]) -> None:
    texts = [f"{x:.4g}" if isinstance(x, float) else printable(str(x))[:30] for x in levels]
    stride = math.ceil(len(texts) / _MOST_TICKS)
    axis.set_ticks(range(0, len(texts), stride), texts[::stride], **_AS_TEXT)


def _titled(ax: Axes, x: str, y: str, found: _Results) -> Axes:
    ax.set_xlabel(printable(x), **_AS_TEXT)
    ax.set_ylabel(printable(y), **_AS_TEXT)
    if lacking := np.count_nonzero(~np.isfinite(found.values)):
        note = f"{lacking:,} of {len(found.values):,} members have no result"
        ax.set_title(note, loc="right", fontsize="small")
    return ax
