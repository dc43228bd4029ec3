"""Weights for the windows of a trajectory."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import trees
from bptt_fit.pipeline.samples import sample_shape, weigh
from bptt_fit.types import Params

Schedule: TypeAlias = Callable[[jax.Array], jax.Array]


def _step_at(start: float) -> Schedule:
    return lambda t: jnp.where(t >= start, 1.0, 0.0)


TIME_WEIGHT_FN: dict[str, Schedule] = {
    "constant": jnp.ones_like,
    "linear": lambda t: t,
    "quadratic": jnp.square,
    "exponential": jnp.exp,
    "neg_linear": lambda t: 1 - t,
    "step_25": _step_at(0.25),
    "step_50": _step_at(0.5),
    "step_75": _step_at(0.75),
    "step_100": _step_at(1.0),
}
"""The schedules by name: functions of `t`, which is 0 at the first window and 1 at the last."""


def get_grad_time_weights(
    grad: Params,
    time_weight_fn: str | Schedule | None,
    time_axis: int = 1,
    *,
    params: Params = None,
) -> Params:
    """Multiply each window of `grad` by its weight, w(t) / mean(w), with t = linspace(0, 1).

    The names are `"constant"`; `"linear"`, `"quadratic"`, `"exponential"` and `"neg_linear"`, which
    are t, t², eᵗ and 1 − t; `"step_25"`, `"step_50"` and `"step_75"`, which are 1 from that
    percentage on; and `"step_100"`, the last window alone.

    Args:
        grad: the parameters' tree, with extra leading axes.
        time_weight_fn: w, or its name in `TIME_WEIGHT_FN`. A lone window has weight 1.
        time_axis: the windows' axis, counted among the extra axes.
        params: tells the extra axes from the parameters' own, which a negative `time_axis` needs.
    """
    if params is not None:
        shape = sample_shape(grad, params)
    else:
        leading = {np.shape(leaf)[: time_axis + 1] for leaf in jax.tree.leaves(grad)}
        if time_axis < 0 or len(leading) != 1:
            raise ValueError(
                f"time_axis={time_axis} is not a leading axis that the gradient's leaves share: "
                f"they have {trees.shapes(grad)}. For a negative time_axis, pass params= too."
            )
        (shape,) = leading
    return weigh(grad, time_weights(as_schedule(time_weight_fn), shape, time_axis, grad))


def as_schedule(schedule: str | Schedule | None) -> Schedule:
    """Look up a schedule's name. `None` is constant."""
    if callable(schedule):
        return schedule
    if schedule is None or (isinstance(schedule, str) and schedule in TIME_WEIGHT_FN):
        return TIME_WEIGHT_FN[schedule or "constant"]
    raise ValueError(
        f"grad_time_weights must be a function of t or one of {', '.join(TIME_WEIGHT_FN)}; "
        f"got {schedule!r}."
    )


def time_weights(
    schedule: Schedule, shape: tuple[int, ...], time_axis: int, grad: Params
) -> jax.Array:
    """The weight of each sample of `grad`, of mean 1, on its extra axes `shape`."""
    if not -len(shape) <= time_axis < len(shape):
        raise ValueError(
            f"time_axis={time_axis} must be one of the gradient's extra axes, which have shape "
            f"{shape}; its leaves have {trees.shapes(grad)}."
        )
    weights = _evaluate(schedule, shape[time_axis])
    return jnp.broadcast_to(trees.expand(weights, len(shape) - time_axis % len(shape)), shape)


def _evaluate(schedule: Schedule, windows: int) -> jax.Array:
    if windows == 0:
        raise ValueError("The gradient has 0 windows along time_axis. Use 1 or more windows.")
    if windows == 1:
        return jnp.ones(1)
    # Evaluated now, even under jit, so that bad weights are an error rather than a bad fit.
    with jax.ensure_compile_time_eval():
        # A true division lands on 1/4, 1/2 and 3/4 exactly; linspace can fall just short.
        t = jnp.asarray(np.arange(windows) / (windows - 1))
        weights = jnp.asarray(schedule(t), t.dtype)
        if weights.shape not in ((), t.shape) or not (
            trees.is_traced(weights) or (weights.min() >= 0 and 0 < weights.sum() < jnp.inf)
        ):
            raise ValueError(
                f"grad_time_weights must give each of the {windows} windows a finite weight, with "
                f"none negative and not all zero; got {weights}."
            )
        return jnp.broadcast_to(weights / weights.mean(), t.shape)
