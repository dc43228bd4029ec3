"""Plots of one target of a coarse-grained model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bptt_fit.store import Run
from bptt_fit.store.tree import escape

_SHOWN = 8  # kT, above a potential's minimum
_AXES = {"pair": "r, nm", "bond": "length, nm", "angle": "θ, rad", "dihedral": "φ, rad"}


def curves(run: Run) -> list[str]:
    """The names of the targets that are curves."""
    return [name for name, result in run["evaluation/targets"].items() if "x" in result]


def distribution(run: Run, ax: Axes, *, name: str) -> None:
    """The model's curve beside its target."""
    result, table = _read(run, name)
    kind = table["kind"]
    ax.set_title(name, parse_math=False, usetex=False, fontsize="medium")
    ax.plot(result["x"], result["found"], label="model")
    ax.plot(result["x"], result["wanted"], "k--", linewidth=1, label="target")
    ax.set(ylabel="g(r)" if kind == "pair" else "probability density", xlim=result["x"][[0, -1]])
    ax.set_xlabel(_AXES[str(kind)])
    ax.legend(fontsize="small")


def potential(run: Run, ax: Axes, *, name: str) -> None:
    """The potential that was fitted to it."""
    result, table = _read(run, name)
    energy = table["energy"] - (0 if table["kind"] == "pair" else table["energy"].min())
    ax.plot(table["x"], energy)
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    limits = energy.min() + float(run["model/kT"]) * np.array([-0.3, _SHOWN])
    ax.set(xlabel=_AXES[str(table["kind"])], ylabel="U, kJ/mol")
    ax.set(xlim=result["x"][[0, -1]], ylim=limits)


def _read(run: Run, name: str) -> tuple[Any, Any]:
    """One target's result, and its potential's table."""
    result = run[f"evaluation/targets/{escape(name)}"]
    return result, run[f"model/beads/tables/{escape(str(result['potential']))}"]
