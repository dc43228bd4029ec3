"""Each iteration's window: as given, or for `steps_per_window="auto"` from scans."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from bptt_fit.diagnostics import scan
from bptt_fit.diagnostics.scan import Scan
from bptt_fit.diagnostics.vectors import flatten
from bptt_fit.runs.definition.experiment import (
    Experiment,
    constraints_of,
    simulation_of,
    with_simulation,
)
from bptt_fit.runs.loop.carry import Carry
from bptt_fit.runs.loop.iteration import Stream, Supplier, replica_shapes, stream_key
from bptt_fit.runs.processes.devices import Devices
from bptt_fit.types import Params, Results, State

NO_PLATEAU = (
    "The gradient still grows with the window at {} steps, the longest that is scanned, so it is "
    "biased. Give steps_per_window a number, or use full_bptt or reweighting."
)

# A scan costs a few iterations, and a new window a compilation.
_LEAST_GAP, _MOST_GAP = 10, 50  # iterations
_MOVED = 0.1  # of a leaf's norm


class Scanner:
    """Scans an experiment's windows. Each of the three ladders is compiled once."""

    def __init__(self, experiment: Experiment, devices: Devices) -> None:
        self._experiment = experiment
        jit = partial(devices.jit, replicas_at=1, brief=True)
        self._program = cache(lambda longest: jit(partial(self._batch, longest)))

    def __call__(self, params: Params, draws: Sequence[Callable[[], State]]) -> Scan:
        """Scan at `params`, with a batch of replicas from each of `draws`, if it fits in memory."""
        self._program(scan.USUAL).compiled(params, replica_shapes(self._experiment, params))
        batches = [draw() for draw in draws]
        frozen = constraints_of(self._experiment).frozen(params)

        def up_to(longest: int) -> Scan:
            results = [self._program(longest)(params, replicas) for replicas in batches]
            return Scan.of(jax.device_get(results), longest, frozen)

        return scan.search(up_to)

    def _batch(self, longest: int, params: Params, replicas: State) -> Results:
        experiment = self._experiment
        simulation = scan.scanning(simulation_of(experiment).run, longest, experiment.replicas)
        results, _ = simulation(params, replicas, None)
        return Results(results.grad, results.loss, None, results.faults, shorter=results.shorter)


def with_window(experiment: Experiment, steps: int) -> Experiment:
    """`experiment` with another window."""
    return with_simulation(
        experiment, simulation_of(experiment).run.replace(steps_per_window=steps)
    )


def window_of(experiment: Experiment, seed: int, supply: Supplier, devices: Devices) -> "Window":
    """What keeps the window through a fit of `experiment`."""
    simulation = simulation_of(experiment)
    steps = simulation.steps_per_window if simulation.truncates else None
    if steps == "auto":
        return AutomaticWindow(Scanner(experiment, devices), supply, stream_key(seed, Stream.SCAN))
    return Window(None if steps is None else int(steps))


class Window:
    """A window that stays as the experiment gave it.

    Attributes:
        steps: its length; None for an estimator that does not truncate.
        doubts: sentences about how it was chosen.
    """

    def __init__(self, steps: int | None) -> None:
        self.steps = steps
        self.doubts: Sequence[str] = ()

    def choose(self, carry: Carry) -> None:
        """Settle `steps` for the next iteration. Until `note`, a second call changes nothing."""

    def applied(self, experiment: Experiment) -> Experiment:
        """`experiment` with this window."""
        return experiment

    def entries(self) -> dict[str, Any]:
        """What an iteration's row says of its window."""
        return {} if self.steps is None else {"steps_per_window": np.int64(self.steps)}

    def note(self, row: Mapping[str, Any]) -> None:
        """Take in a finished iteration."""


class AutomaticWindow(Window):
    """Chooses each iteration's window from the rows so far, so a resumed run gets the same.

    `steps` is None until the first `choose` or `note`.
    """

    def __init__(self, scanner: Scanner, supply: Supplier, key: jax.Array) -> None:
        super().__init__(None)
        self._scanner, self._supply, self._key = scanner, supply, key
        self._index = self._scanned_at = 0
        self._scanned_params: list[np.ndarray] = []
        self._exploding = self._just_scanned = False

    def choose(self, carry: Carry) -> None:
        steps = self.steps
        if self._just_scanned or not (steps is None or self._is_due(carry)):
            return
        found = self._scanner(carry.params, [partial(self._supply, carry, self._key, self._index)])
        self._just_scanned = True
        self.doubts = [NO_PLATEAU.format(scan.LONG)] if found.too_short else []
        # Two scans of one system often differ by a rung.
        if steps is None or self._exploding or not steps / 2 <= found.window <= 2 * steps:
            self.steps = found.window

    def applied(self, experiment: Experiment) -> Experiment:
        assert self.steps is not None
        return with_window(experiment, self.steps)

    def entries(self) -> dict[str, Any]:
        return super().entries() | {"scanned": np.bool_(self._just_scanned)}

    def note(self, row: Mapping[str, Any]) -> None:
        self.steps, self._exploding = int(row["steps_per_window"]), row["verdict"] == "too long"
        self._just_scanned = False
        if row["scanned"]:
            self._scanned_at = self._index
            self._scanned_params = [flatten(leaf) for leaf in jax.tree.leaves(row["params"])]
        self._index += 1

    def _is_due(self, carry: Carry) -> bool:
        gap = self._index - self._scanned_at
        if self._exploding:
            return gap >= 3  # the verdict looks back that far
        if gap < min(max(_LEAST_GAP, 2 * self._scanned_at), _MOST_GAP):
            return False
        pairs = zip(self._scanned_params, jax.tree.leaves(carry.params), strict=True)
        return any(np.linalg.norm(flatten(b) - a) > _MOVED * np.linalg.norm(a) for a, b in pairs)
