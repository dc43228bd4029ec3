"""Move one replica forward in time, and check it."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.types import Dynamics, Flags, Params, PyTree, State

Loss: TypeAlias = Callable[[Params, State], jax.Array]

NON_FINITE_STATE = (
    "A replica's state became NaN or infinite. Lower the time step, start from a state without "
    "overlaps, or bound the parameters to where the simulation is stable."
)


def advance(dynamics: Dynamics, params: Params, state: State, steps: int) -> State:
    """The state after `steps` steps. Its reverse pass stores states only, and recomputes forces."""
    if steps == 0:
        return state
    if dynamics.advance is not None:
        return dynamics.advance(params, state, steps)
    return _scan(lambda state: (dynamics.step(params, state), None), state, steps)[0]


def advance_averaging(
    dynamics: Dynamics, loss: Loss, params: Params, state: State, steps: int
) -> tuple[State, jax.Array]:
    """The state after `steps` steps, and the mean of `loss` over the state after each."""

    def step(state: State) -> tuple[State, jax.Array]:
        state = dynamics.step(params, state)
        return state, loss(params, state)

    state, losses = _scan(step, state, steps)
    return state, losses.mean(0)


def refresh(dynamics: Dynamics, params: Params, state: State) -> State:
    """The state, with whatever it caches recomputed from `params`."""
    return state if dynamics.refresh is None else dynamics.refresh(params, state)


def faults(dynamics: Dynamics, params: Params, state: State) -> Flags:
    """The system's own faults, and whether the state is finite.

    A finite loss proves nothing: a masked energy reads a NaN coordinate as out of range.
    """
    own = {} if dynamics.faults is None else dynamics.faults(params, state)
    flags = {sentence: jnp.any(flag) for sentence, flag in own.items()}
    return {**flags, NON_FINITE_STATE: ~trees.all_finite(state)}


def _scan(step: Callable[[State], tuple[State, PyTree]], state: State, steps: int) -> PyTree:
    # Within a scan, XLA cannot merge the recomputation with the forward pass, so needs no barrier.
    step = jax.checkpoint(step, prevent_cse=False)
    return jax.lax.scan(lambda state, _: step(state), state, length=steps)
