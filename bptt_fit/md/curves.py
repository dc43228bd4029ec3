"""A term's function of one coordinate as a table, with a row for each kind of item."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import analysis
from bptt_fit.cell import Cell
from bptt_fit.compiling import QUICK_BUILD
from bptt_fit.md.terms.functions import Function
from bptt_fit.types import Params

MAX_KINDS = 32
POINTS = 2000


class Conditions(NamedTuple):
    """What decides a table's range. `start` draws the particles' first positions."""

    cell: Cell
    kT: float
    start: Callable[[], np.ndarray]

    @property
    def extent(self) -> float:
        """A length that the system fits in, though along an open axis the box may not."""
        return float(max(self.cell.heights.max(), 2 * np.ptp(self.start(), axis=0).max()))

    def bonds_at_start(self, cutoff: float) -> analysis.Bonds:
        return analysis.bonds(self.start(), self.cell.box, cutoff, periodic=self.cell.periodic)


def tabulator(function: Function, params: Params) -> Callable[[np.ndarray], Any] | None:
    """`x -> ` the table that docs/format.md describes; or None if there are too many kinds."""
    leaves = [np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(function.data)]
    first = np.unique(np.hstack(leaves), return_index=True, axis=0)[1] if leaves else [0]
    if len(first) > MAX_KINDS:
        return None
    picks = np.array(list(itertools.product(first, repeat=len(function.rows))))
    rows = [jax.tree.map(lambda leaf, k=k: np.asarray(leaf)[k], function.data) for k in picks.T]
    names = [" and ".join(_entry(leaves, k) for k in pick) for pick in picks]

    @partial(jax.jit, compiler_options=QUICK_BUILD)
    def evaluate(params: Params, x: jax.Array) -> Any:
        one = jax.value_and_grad(lambda x, rows: 1.0 * function.number(params, [x], rows))
        return jax.vmap(lambda rows: jax.vmap(one, (0, None))(x, rows), axis_size=len(picks))(rows)

    def table(x: np.ndarray) -> dict[str, Any]:
        value, slope = jax.device_get(evaluate(params, jnp.asarray(x, float)))
        found = {"coordinate": next(iter(function.geometry)), "x": x, "value": value}
        return found | {"slope": slope} | ({"legend": np.array(names, str)} if leaves else {})

    return table


def up_to(end: float) -> np.ndarray:
    """Even steps from just above zero."""
    return np.arange(1, POINTS + 1) * (end / POINTS)


def _entry(leaves: list[np.ndarray], item: int) -> str:
    return " ".join(f"{x:g}" for leaf in leaves for x in leaf[item])
