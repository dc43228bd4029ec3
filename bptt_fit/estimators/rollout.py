"""Move one replica forward in time, and check it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from bptt_fit import memory, trees
from bptt_fit.types import Dynamics, Flags, Params, PyTree, State

NON_FINITE_STATE = (
    "A replica's state became NaN or infinite. Lower the time step, start from a state without "
    "overlaps, or bound the parameters to where the simulation is stable."
)

_OBSERVED_AT_ONCE = 2**18  # entries in the largest array of a replica's observations


class ManySteps(ABC):
    """A `Dynamics.step` that can also take many steps at once, and keep each state.

    It is part of the step, so that a system whose step has been replaced does not keep it.
    """

    @abstractmethod
    def trajectory(self, params: Params, state: State, steps: int) -> State:
        """The state after each of `steps` steps, on a leading axis."""


def advance(dynamics: Dynamics, params: Params, state: State, steps: int) -> State:
    """The state after `steps` steps. Its reverse pass stores states only, and recomputes forces."""
    if steps == 0:
        return state
    if dynamics.advance is not None:
        return dynamics.advance(params, state, steps)
    return _scan(lambda state: (dynamics.step(params, state), None), state, steps)[0]


def advance_summing(
    dynamics: Dynamics,
    observe: Callable[[Params, State], jax.Array],
    params: Params,
    state: State,
    steps: int,
) -> tuple[State, jax.Array]:
    """The state after `steps` steps, and the sum of `observe` over the state after each."""

    if isinstance(dynamics.step, ManySteps):
        return _sum_over_trajectory(dynamics.step, observe, params, state, steps)

    def step(state: State) -> tuple[State, jax.Array]:
        state = dynamics.step(params, state)
        return state, observe(params, state)

    state, values = _scan(step, state, steps)
    return state, values.sum(0)


def _sum_over_trajectory(
    step: ManySteps, observe: Callable[..., jax.Array], params: Params, state: State, steps: int
) -> tuple[State, jax.Array]:
    states = step.trajectory(params, state, steps)
    one = jax.checkpoint(partial(observe, params), prevent_cse=False)
    most = _OBSERVED_AT_ONCE // memory.largest_array(jax.make_jaxpr(one)(state).jaxpr)
    if most >= steps:
        values = jax.vmap(one)(states)
    else:
        batch = max(size for size in range(1, max(most, 1) + 1) if steps % size == 0)
        values = jax.lax.map(one, states, batch_size=batch)
    return jax.tree.map(lambda x: x[-1], states), values.sum(0)


def visit(
    dynamics: Dynamics,
    observe: Callable[[State], PyTree],
    params: Params,
    state: State,
    windows: int,
    steps: int,
) -> tuple[State, PyTree, Flags]:
    """The final state, and `observe(state)` and the faults at each window's end."""

    def window(state: State, _: None) -> tuple[State, tuple[PyTree, Flags]]:
        state = advance(dynamics, params, state, steps)
        return state, (observe(state), faults(dynamics, params, state))

    state, (seen, flags) = jax.lax.scan(window, refresh(dynamics, params, state), length=windows)
    return state, seen, lasting(flags)


def refresh(dynamics: Dynamics, params: Params, state: State) -> State:
    """The state, with whatever it caches recomputed from `params`."""
    return state if dynamics.refresh is None else dynamics.refresh(params, state)


def faults(dynamics: Dynamics, params: Params, state: State) -> Flags:
    """The system's own faults, and whether the state is finite.

    A finite loss proves nothing: a masked energy reads a NaN coordinate as out of range.
    """
    params, state = jax.lax.stop_gradient((params, state))
    own = {} if dynamics.faults is None else dynamics.faults(params, state)
    flags = {sentence: jnp.any(flag) for sentence, flag in own.items()}
    return {**flags, NON_FINITE_STATE: ~trees.all_finite(state)}


def lasting(flags: Flags) -> Flags:
    """Flags `[window]` that stay raised: what follows a fault descends from it."""
    return {sentence: jnp.cumsum(flag) > 0 for sentence, flag in flags.items()}


def _scan(step: Callable[[State], tuple[State, PyTree]], state: State, steps: int) -> PyTree:
    # Within a scan, XLA cannot merge the recomputation with the forward pass, so needs no barrier.
    step = jax.checkpoint(step, prevent_cse=False)
    return jax.lax.scan(lambda state, _: step(state), state, length=steps)
