"""L-BFGS within bounds and hooks, on optax's two-loop recursion and line search."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bptt_fit import trees
from bptt_fit.optim.history import History
from bptt_fit.optim.master import fp32_master
from bptt_fit.optim.settings import Scheduled, check_scheduled, check_size, value_at
from bptt_fit.pipeline import Objective
from bptt_fit.pipeline.constraints import only
from bptt_fit.pipeline.guard import cast_like
from bptt_fit.types import Flags, Params

_NOT_EXACT = (
    "lbfgs's line search needs the loss's exact derivative. On a truncated, clipped, time-weighted "
    "or statistical gradient it spends all its trials and makes no progress. Use full_bptt with no "
    "burn_in, clipping or time weights; or give lbfgs a learning_rate; or use kfac or optax.adam. "
    "In a loop of your own, pass Objective(loss, exact=True) if the gradient is exact."
)
_STALLED = (
    "lbfgs took no step, because no trial of its line search lowered the loss. Bound the "
    "parameters to where the simulation is stable, shorten a chaotic one, raise max_trials, or "
    "give lbfgs a learning_rate."
)


def lbfgs(
    learning_rate: Scheduled | None = None, *, memory_size: int = 10, max_trials: int = 20
) -> optax.GradientTransformationExtraArgs:
    """Limited-memory BFGS, with a strong-Wolfe line search or a fixed rate.

    The search follows the projected path under one step's frozen noise, and each pair of the
    history compares gradients under the same noise. Entries at a bound leave the recursion, and a
    pair of negative curvature is skipped. If the gradient, the loss or every trial is not finite,
    the update is zero and the history stays as it was. A search that fails short of an optimum
    sets the state's `stalled`, of which `train` warns. It runs under `fp32_master`.

    The search needs an exact gradient: `full_bptt` with no burn-in, clipping or time weights. Each
    of its trials is a simulation. The first has length 1, so choose units in which the parameters
    are not far below that. In half precision, give a `learning_rate`.

    Args:
        learning_rate: a number or a schedule, to step without a search.
        memory_size: the pairs to keep.
        max_trials: the most evaluations of the loss and its gradient in one search.
    """
    if learning_rate is not None:
        check_scheduled("learning_rate", learning_rate)
    check_size("memory_size", memory_size)
    check_size("max_trials", max_trials)
    rule = _LBFGS(learning_rate, memory_size, max_trials)
    return fp32_master(optax.GradientTransformationExtraArgs(rule.init, rule.update))


class Point(NamedTuple):
    """A point, and the gradient there, less what hooks would undo."""

    params: Params
    grad: Params


class LBFGSState(NamedTuple):
    """The state of `lbfgs`: with the `last` visit at a fixed rate, and else the last `search`."""

    iteration: jax.Array
    history: History
    last: Point | None
    search: optax.ZoomLinesearchInfo | None
    stalled: jax.Array | None = None

    def complaints(self) -> Flags:
        """For the step's report."""
        return {} if self.stalled is None else {_STALLED: self.stalled}


@dataclass(frozen=True, eq=False)
class _LBFGS:
    learning_rate: Scheduled | None
    memory_size: int
    max_trials: int

    def init(self, params: Params) -> LBFGSState:
        count, history = jnp.zeros((), jnp.int32), History.empty(params, self.memory_size)
        if self.learning_rate is not None:
            last = Point(optax.tree.zeros_like(params), optax.tree.zeros_like(params))
            return LBFGSState(count, history, last, None)
        errors = (jnp.zeros((), jnp.float32) for _ in range(2))
        search = optax.ZoomLinesearchInfo(jnp.zeros((), jnp.int32), *errors)
        return LBFGSState(count, history, None, search, jnp.zeros((), bool))

    def update(
        self,
        updates: Params,
        state: LBFGSState,
        params: Params = None,
        *,
        value: jax.Array | None = None,
        grad: Params = None,
        value_fn: Any = None,
        **_: Any,
    ) -> tuple[Params, LBFGSState]:
        given = value_fn if isinstance(value_fn, Objective) else Objective(value_fn, exact=True)
        project = lambda point: cast_like(given.project(point), params)
        if self.learning_rate is not None:
            moved, new, sound = self._fixed(given, project, updates, state, params)
        elif value_fn is None:
            raise TypeError(
                "lbfgs's line search needs the loss. Call update(grad, state, params, value=value, "
                "grad=grad, value_fn=loss), or give lbfgs a learning_rate."
            )
        elif not given.exact:
            raise ValueError(_NOT_EXACT)
        else:
            value = given(params) if value is None else value
            grad = updates if grad is None else cast_like(grad, params)
            moved, new, sound = self._searched(given, project, value, grad, updates, state, params)
        sound &= trees.all_finite((value, updates, moved, new.history))
        new = new._replace(iteration=optax.safe_increment(state.iteration))
        moved, state = optax.tree.where(sound, (moved, new), (params, state))
        return optax.tree.sub(moved, params), state._replace(stalled=new.stalled)

    def _fixed(
        self, objective: Objective, project: Any, grad: Params, state: LBFGSState, params: Params
    ) -> tuple[Params, LBFGSState, jax.Array]:
        assert self.learning_rate is not None
        here = _visit(project, params, grad)
        pair = optax.tree.sub(here, optax.tree.where(state.iteration > 0, state.last, here))
        history = state.history.including(*pair)
        # With no search to lengthen a first step, a small gradient must not make a long one.
        scale = history.scale(1 / jnp.maximum(trees.tree_norm(here.grad), 1))
        direction = _direction(objective, project, history, scale, params, grad)
        rate = value_at(self.learning_rate, state.iteration)
        moved = project(cast_like(optax.tree.add_scale(params, rate, direction), params))
        return moved, state._replace(history=history, last=here), jnp.array(True)

    def _searched(
        self,
        objective: Objective,
        project: Any,
        value: jax.Array,
        grad: Params,
        updates: Params,
        state: LBFGSState,
        params: Params,
    ) -> tuple[Params, LBFGSState, jax.Array]:
        here = _visit(project, params, grad)
        steepness = trees.tree_norm(_visit(project, params, updates).grad)
        scale = state.history.scale(1 / jnp.where(steepness > 0, steepness, 1))
        direction = _direction(objective, project, state.history, scale, params, updates)
        path = lambda t: project(cast_like(optax.tree.add_scale(params, t, direction), params))

        # The search runs over the distance t. The offset stays zero, and is there so that the
        # search also returns the whole gradient where it ends, at no further simulation.
        def along(at: tuple[jax.Array, Params]) -> jax.Array:
            t, offset = at
            return objective(optax.tree.add(path(t), offset))

        slope, zeros = optax.tree.vdot(here.grad, direction), optax.tree.zeros_like(params)
        origin, forward = (jnp.zeros_like(slope), zeros), (jnp.ones_like(slope), zeros)
        search = optax.scale_by_zoom_linesearch(self.max_trials, initial_guess_strategy="one")
        value = jnp.asarray(value, slope.dtype)
        (t, _), end = search.update(
            forward, search.init(origin), origin, value=value, grad=(slope, grad), value_fn=along
        )
        there = _visit(project, path(t), end.grad[1])
        # optax returns its last trial even if it found no descent. Then the history misleads, so
        # start afresh from the gradient.
        descended = (t > 0) & ((end.info.decrease_error <= 0) | (end.value < value))
        moved, history = optax.tree.where(
            descended,
            (there.params, state.history.including(*optax.tree.sub(there, here))),
            (params, optax.tree.zeros_like(state.history)),
        )
        # A search may end on a trial that blew up, after a good one. The step refuses infinities.
        info = jax.tree.map(jnp.nan_to_num, optax.tree.cast_like(end.info, state.search))
        # At an optimum a search fails too, but there it had no more to gain than rounding hides.
        rounding = jnp.finfo(slope.dtype).eps ** 0.5
        promising = (-slope > rounding * abs(value)) & (
            trees.tree_norm(direction) > rounding * trees.tree_norm(params)
        )
        new = state._replace(history=history, search=info, stalled=promising & ~descended)
        return moved, new, (t > 0) & trees.all_finite((end.value, grad))


def _visit(project: Any, params: Params, grad: Params) -> Point:
    return Point(params, jax.vjp(project, params)[1](grad)[0])


def _direction(
    objective: Objective,
    project: Any,
    history: History,
    scale: jax.Array,
    params: Params,
    grad: Params,
) -> Params:
    """Entries that a gradient step takes past a bound go to it, and the rest follow the history.

    This is Bertsekas's two-metric projection. Were an entry next to a bound left in the recursion,
    the projection could turn the step uphill.
    """
    felt = _visit(project, params, grad).grad
    descent = cast_like(optax.tree.add_scale(params, -scale, felt), params)
    constraints, free = objective.constraints, objective.free
    beyond, pressed = constraints.beyond(descent), constraints.pressed(params, grad)
    free = jax.tree.map(lambda _: True, params) if free is None else free
    inside = jax.tree.map(lambda free, *held: free & ~held[0] & ~held[1], free, beyond, pressed)
    along, across = constraints.tangent(params, inside)
    newton = along(history.direction(across(grad), inside, scale))
    # What the history pushes into a bound that it is already at would count in the slope.
    blocked = constraints.pressed(params, optax.tree.scale(-1, newton))
    to_bound = only(free, optax.tree.sub(project(descent), params))
    choose = lambda inside, blocked, d, rest: jnp.where(inside, jnp.where(blocked, 0, d), rest)
    return jax.tree.map(choose, inside, blocked, newton, to_bound)
