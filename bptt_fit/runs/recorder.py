"""Keeping a fit's history and state, and saving them as it goes."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bptt_fit.runs.iteration import Carry, zeros
from bptt_fit.runs.plain import from_plain, require_alike, to_plain
from bptt_fit.store.run import Run, Status, save
from bptt_fit.store.tree import leaves
from bptt_fit.types import PyTree

_SAVE_EVERY = 1.0  # seconds
_SAVE_SHARE = 0.02  # of the wall time, at most, since each save writes the whole run
_LONGEST_GAP = 30.0  # seconds; one slow save must not put minutes of work at risk


class Recorder:
    """A run being written. It is consistent at every moment, so Ctrl-C may come at any.

    Args:
        run: a new run, or a stored one to go on from.
        start: the carry before the first iteration.
        carry_shapes: the shapes and dtypes of the carry after an iteration.
        row_shapes: those of an iteration's row.
    """

    def __init__(self, run: Run, start: Carry, carry_shapes: Carry, row_shapes: PyTree) -> None:
        self.run = run
        self._due = 0.0
        self._columns, self._structure = jax.tree.flatten(
            jax.tree.map(lambda x: np.zeros((run.iterations, *x.shape), x.dtype), row_shapes)
        )
        # One attribute, so that the count and the carry cannot be caught apart.
        self.position = run.iterations, start
        if run.iterations:
            like = zeros(carry_shapes)
            stored = {name: run[name] for name in ("final_params", "checkpoint")}
            state = from_plain(stored, _split(like))
            start = Carry(state["final_params"], **state["checkpoint"])
            history = to_plain(self.history())
            require_alike({name: run[name] for name in history if name in run}, history)
            self._columns = [run[path].astype(empty.dtype) for path, empty in leaves(history)]
            self.position = run.iterations, start

    def append(self, carry: Carry, row: PyTree) -> None:
        """Add an iteration, and save if it is time to."""
        index, _ = self.position
        for which, value in enumerate(jax.tree.leaves(row)):
            column = self._columns[which]
            if index == len(column):
                room = np.zeros((index + 1, *column.shape[1:]), column.dtype)
                column = self._columns[which] = np.concatenate([column, room])
            column[index] = value
        self.position = index + 1, carry
        if time.monotonic() >= self._due:
            self.save("running")

    def save(self, status: Status, message: str = "", **closing: PyTree) -> None:
        """Publish everything so far, with the `closing` trees beside it."""
        began = time.monotonic()
        count, carry = self.position
        closing = {name: tree for name, tree in closing.items() if tree is not None}
        data = to_plain(self.history() | _split(carry) | closing)
        run = replace(self.run, iterations=count, status=status, message=message, _data=data)
        save(run)
        self.run = run
        ended = time.monotonic()
        self._due = ended + min(max(_SAVE_EVERY, (ended - began) / _SAVE_SHARE), _LONGEST_GAP)

    def history(self) -> dict[str, PyTree]:
        """The rows so far, stacked."""
        return self._taken(slice(self.position[0]))

    def rows(self) -> Iterator[dict[str, PyTree]]:
        """The rows so far, in order."""
        return map(self._taken, range(self.position[0]))

    def _taken(self, index: int | slice) -> dict[str, PyTree]:
        return dict(jax.tree.unflatten(self._structure, [x[index] for x in self._columns]))


def _split(carry: Carry) -> dict[str, Any]:
    """The carry under its names in the file."""
    rest = carry._asdict()
    return {"final_params": rest.pop("params"), "checkpoint": rest}
