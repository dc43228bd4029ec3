"""Truncated backpropagation through time."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import trees
from bptt_fit.estimators import rollout
from bptt_fit.estimators.rollout import Loss
from bptt_fit.types import Dynamics, Flags, Params, Results, State


def truncated_bptt(
    dynamics: Dynamics,
    loss: Loss,
    *,
    windows: int,
    steps_per_window: int,
    burn_in: int = 0,
    running: bool = False,
) -> "TruncatedBPTT":
    """A simulation that differentiates each window's loss through that window alone.

    The state at a window's start counts as a constant. That biases the gradient by whatever the
    system remembers for longer than a window, and keeps chaos from blowing it up.

    Args:
        dynamics: the system.
        loss: `(params, state) -> scalar` for one replica, taken at the end of each window.
        windows: how many windows follow one another.
        steps_per_window: the steps in each.
        burn_in: undifferentiated steps before the first window.
        running: average the loss over the states after each step of the window instead.

    Returns:
        `simulation(params, md_state, aux) -> (results, aux)`, where `md_state` holds the replicas
        on a leading axis. `results` has a gradient and a loss for each `[replica, window]`.
    """
    return TruncatedBPTT(dynamics, loss, windows, steps_per_window, burn_in, running)


@dataclasses.dataclass(frozen=True, eq=False)
class TruncatedBPTT:
    """The simulation that `truncated_bptt` returns, with its arguments as attributes."""

    dynamics: Dynamics
    loss: Loss
    windows: int
    steps_per_window: int
    burn_in: int
    running: bool

    def __post_init__(self) -> None:
        """Refuse counts that give no gradient."""
        for name, least in {"windows": 1, "steps_per_window": 1, "burn_in": 0}.items():
            count = getattr(self, name)
            if isinstance(count, bool) or not isinstance(count, Integral) or count < least:
                raise ValueError(f"{name} must be an integer, {least} or more; got {count!r}.")

    def replace(self, **changes: Any) -> "TruncatedBPTT":
        """The same simulation with some arguments changed."""
        return dataclasses.replace(self, **changes)

    def __call__(self, params: Params, md_state: State, aux: Any) -> tuple[Results, Any]:
        """Run the replicas. `aux` is returned as it came."""
        trees.check_params(params)
        leading = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(md_state)}
        if len(leading) != 1 or leading & {(), (0,)}:
            raise ValueError(
                "md_state must hold 1 or more replicas on the leading axis of every leaf, but has "
                f"shapes {trees.shapes(md_state)}. Build it with "
                "jax.vmap(dynamics.init, (0, None))(keys, params)."
            )
        return self._compiled(params, md_state), aux

    @cached_property
    def _compiled(self) -> Callable[[Params, State], Results]:
        return jax.jit(self._replicas)

    def _replicas(self, params: Params, md_state: State) -> Results:
        state, (grad, loss, faults) = jax.vmap(partial(self._replica, params))(md_state)
        # What follows a fault descends from it, even where the state looks sound again.
        faults = {sentence: jnp.cumsum(flags, axis=1) > 0 for sentence, flags in faults.items()}
        cautions = {} if self.dynamics.cautions is None else self.dynamics.cautions(params)
        return Results(grad, loss, state, faults, cautions)

    def _replica(self, params: Params, state: State) -> tuple[State, Any]:
        def window(state: State, _: None) -> tuple[State, tuple[Params, jax.Array, Flags]]:
            (loss, state), grad = jax.value_and_grad(self._window, has_aux=True)(params, state)
            return state, (grad, loss, rollout.faults(self.dynamics, params, state))

        if self.burn_in:
            fixed, state = jax.lax.stop_gradient((params, state))
            state = rollout.refresh(self.dynamics, fixed, state)
            state = rollout.advance(self.dynamics, fixed, state, self.burn_in)
        return jax.lax.scan(window, state, length=self.windows)

    def _window(self, params: Params, state: State) -> tuple[jax.Array, State]:
        # A cached force belongs to this window's first step, and so does its derivative.
        dynamics, steps = self.dynamics, self.steps_per_window
        state = rollout.refresh(dynamics, params, state)
        if self.running:
            state, loss = rollout.advance_averaging(dynamics, self.loss, params, state, steps)
        else:
            state = rollout.advance(dynamics, params, state, steps)
            loss = self.loss(params, state)
        if np.shape(loss) != () or not trees.is_float(loss):
            raise ValueError(
                "loss(params, state) must return one float for one replica, but returned "
                f"{jax.typeof(loss)}. Reduce it, with a mean for instance, and keep it smooth."
            )
        return loss, state
