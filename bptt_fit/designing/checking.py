"""The goal on fresh seeds, which have chosen nothing."""

import math
import warnings
from functools import cached_property
from typing import Any

import jax
import numpy as np

from bptt_fit import memory
from bptt_fit.designing.problem import Problem
from bptt_fit.errors import FitError
from bptt_fit.execution import Program
from bptt_fit.goals.goal import Goal
from bptt_fit.md.neighborhood import geometry
from bptt_fit.md.sampling import with_one_cell
from bptt_fit.types import Params, State

BATCH = 16
_FEWEST, _MOST = 64, 256  # runs
_EFFORT = 1e10  # the bytes of a state, times the steps of all runs
_AT_THE_START = 1 / 4  # of the runs


class Sampler:
    """Runs batches of fresh replicas, each at its own parameters."""

    def __init__(self, problem: Problem, with_frames: bool) -> None:
        self._problem, self._with_frames = problem, with_frames

    def __call__(self, points: list[Params], key: jax.Array) -> dict[str, Any]:
        """A row for each of `points`: the `goal`, the `faults`, and any frames and by-products."""
        keys, batches = jax.random.split(key, (math.ceil(len(points) / BATCH), BATCH)), []
        for index, own in enumerate(keys):
            some = (points[index * BATCH : (index + 1) * BATCH] * BATCH)[:BATCH]
            batches.append(jax.device_get(self._program(jax.tree.map(_stacked, *some), own)))
        return dict(jax.tree.map(lambda *x: np.concatenate(x)[: len(points)], *batches))

    @cached_property
    def _program(self) -> Program:
        return Program(jax.vmap(self._run), brief=True)

    def _run(self, params: Params, key: jax.Array) -> dict[str, Any]:
        state = self._problem.run(params, key)
        outcome, goal = self._problem.outcome(params, state), self._problem.goal
        found: dict[str, Any] = {
            "goal": outcome.goal,
            "faults": outcome.faults,
            "lost": outcome.lost,
        }
        if self._with_frames:
            found["frames"] = _frame(state)
        if self._with_frames and isinstance(goal, Goal):
            found["frames"] |= goal.structures(params, state)
            found["by_products"] = goal.by_products(params, state)
        return found


def check(problem: Problem, start: Params, params: Params, key: jax.Array) -> dict[str, Any]:
    """A design's `evaluation`. A large system, or a long run, gets fewer replicas."""
    size = memory.size_of(jax.eval_shape(problem.dynamics.init, key, params)) * problem.steps
    count = int(np.clip(_EFFORT / max(size, 1), _FEWEST, _MOST)) // BATCH * BATCH
    sample, keys = Sampler(problem, with_frames=True), jax.random.split(key)
    end = sample([params] * count, keys[0])
    first = sample([start] * max(BATCH, int(count * _AT_THE_START)), keys[1])
    if end["lost"].all():
        raise FitError(f"every run of the design's check was lost. {causes(end)}")
    worst = min(x["goal"][~x["lost"]].min(initial=np.inf) for x in (end, first))
    if lost := end["lost"].sum():
        warnings.warn(
            f"The check lost {lost} of {count} runs, and counts them as its worst. {causes(end)}",
            stacklevel=2,
        )
    goals, at_start = (np.where(x["lost"], worst, x["goal"]) for x in (end, first))
    found = {"goals": goals, "lost": lost, **_mean("goal", goals), **_mean("start_goal", at_start)}
    kept = ~end["lost"]
    if "by_products" in end:
        found["by_products"] = {name: x[kept].mean() for name, x in end["by_products"].items()}
    return found | _trimmed({name: x[kept] for name, x in end["frames"].items()})


def causes(runs: dict[str, Any]) -> str:
    """Why some of a `Sampler`'s runs were lost."""
    return " ".join(sentence for sentence, flags in runs["faults"].items() if flags.any())


def _stacked(*leaves: Any) -> np.ndarray:
    return np.stack(leaves)


def _mean(name: str, values: np.ndarray) -> dict[str, float]:
    error = values.std(ddof=1, dtype=float) / math.sqrt(len(values))
    return {name: float(values.mean(dtype=float)), f"{name}_error": float(error)}


def _frame(state: State) -> dict[str, Any]:
    """As `md.sample` gives it; empty for a system that is not of particles."""
    found = {name: getattr(state, name, None) for name in ("position", "orientation", "box")}
    if found["position"] is None:
        return {}
    if found["box"] is not None and np.shape(found["box"])[-1:] in ((2,), (3,)):
        position, cell = geometry(state)
        found["position"] = cell.wrapped(position)
    return {name: value for name, value in found.items() if value is not None}


def _trimmed(frames: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With one box, and no slot for a bond that no particle has."""
    frames = with_one_cell(frames)
    if "bonds" in frames:
        frames["bonds"] = frames["bonds"][..., : max(1, (frames["bonds"] >= 0).sum(-1).max())]
    return frames
