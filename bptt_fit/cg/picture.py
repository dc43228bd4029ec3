"""Each curve of a coarse-grained model beside its target, above its potential."""

import math
from typing import Any

import numpy as np

import bptt_fit as bf
from bptt_fit.cg.kinds import KINDS
from bptt_fit.figure import Figure

_COLUMNS = 5
_SHOWN = 8  # kT, above a potential's minimum


def page(run: bf.Run) -> Figure:
    results = {name: x for name, x in run["evaluation/targets"].items() if "x" in x}
    columns = min(len(results), _COLUMNS)
    rows = 2 * math.ceil(len(results) / columns)
    figure = Figure((3.2 * columns, 2.6 * rows), dpi=100, layout="constrained")
    tables, kT = run["model/beads/tables"], float(run["model/kT"])
    for place, (name, result) in enumerate(results.items()):
        index = place + place // columns * columns + 1
        above = figure.add_subplot(rows, columns, index)
        below = figure.add_subplot(rows, columns, index + columns, sharex=above)
        table = tables[str(result["potential"])]
        is_pair = table["kind"] == "pair"
        above.set_title(name, parse_math=False, usetex=False, fontsize="medium")
        above.plot(result["x"], result["found"], label="model")
        above.plot(result["x"], result["wanted"], "k--", linewidth=1, label="target")
        above.set(ylabel="g(r)" if is_pair else "probability density", xlim=result["x"][[0, -1]])
        _potential(below, table, kT, is_pair)
        if place == 0:
            above.legend(fontsize="small")
    return figure


def _potential(ax: Any, table: dict[str, Any], kT: float, is_pair: bool) -> None:
    energy = table["energy"] - (0 if is_pair else table["energy"].min())
    ax.plot(table["x"], energy)
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    limits = energy.min() + kT * np.array([-0.3, _SHOWN])
    ax.set(xlabel=KINDS[str(table["kind"])].axis, ylabel="U, kJ/mol", ylim=limits)
