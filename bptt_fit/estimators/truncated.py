"""Truncated backpropagation through time."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.checks import MAX_STEPS, check_count
from bptt_fit.estimators import rollout
from bptt_fit.estimators.backprop import Backpropagation, Replica
from bptt_fit.estimators.losses import Target
from bptt_fit.estimators.trajectory import Trajectory, tails
from bptt_fit.parts import Composed
from bptt_fit.types import Dynamics, Params, State

_MOST_STORED = 2**20  # numbers, for one replica


def truncated_bptt(
    dynamics: Dynamics,
    loss: Any,
    *,
    windows: int,
    steps_per_window: int | Literal["auto"] = "auto",
    burn_in: int = 0,
    running: bool = False,
) -> "TruncatedBPTT":
    """A simulation that differentiates each window's loss through that window alone.

    The state at a window's start counts as a constant. That biases the gradient by whatever the
    system remembers for longer than a window, and keeps chaos from blowing it up.

    For an automatic window, one reverse pass through 512 steps gives the gradients of eight
    lengths. If they do not level off, a second scan covers 1 to 32 steps or 64 to 8,192. The choice
    is one of 3, 6, 12, … 6,144. It is made again after 10 to 50 iterations if a parameter has moved
    by a tenth, but changed only by more than a factor of two, since a change costs a compilation.

    Args:
        dynamics: the system.
        loss: `(params, state) -> scalar` for one replica, taken at the end of each window, or an
            `ensemble_loss`.
        windows: how many windows follow one another.
        steps_per_window: the steps in each, or `"auto"` for `train` to choose them.
        burn_in: undifferentiated steps before the first window.
        running: average the loss over the states after each step of the window instead.

    Returns:
        `simulation(params, md_state, aux) -> (results, aux)`, where `md_state` holds the replicas
        on a leading axis. `results` has a gradient and a loss for each `[replica, window]`.

    Examples:
        >>> decay = bf.Dynamics(lambda key, k: jnp.ones(()), lambda k, x: k * x)
        >>> simulation = bf.truncated_bptt(decay, lambda k, x: x, windows=2, steps_per_window=2)
        >>> results, _ = simulation(0.5, jnp.ones(1), None)
        >>> results.loss.tolist(), results.grad.tolist()  # the second is 2k times its start, k²
        ([[0.25, 0.0625]], [[1.0, 0.25]])
    """
    return TruncatedBPTT(
        dynamics=dynamics,
        loss=loss,
        windows=windows,
        steps_per_window=steps_per_window,
        burn_in=burn_in,
        running=running,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class TruncatedBPTT(Backpropagation, Composed):
    """The simulation that `truncated_bptt` returns.

    Attributes:
        halvings: how many shorter windows `results.shorter` holds. The reverse pass goes through
            them first, so they cost next to nothing.
    """

    steps_per_window: Any
    running: bool
    halvings: int = 1
    truncates: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.steps_per_window, str):
            check_count("steps_per_window", self.steps_per_window, 1, MAX_STEPS)
        elif self.steps_per_window != "auto":
            raise ValueError(
                f'steps_per_window must be an integer or "auto"; got {self.steps_per_window!r}.'
            )
        elif self.time_resolved:
            raise ValueError(
                'steps_per_window="auto" would move the times at which a time-resolved target is '
                "taken. Give the steps between those times."
            )

    def parts(self) -> dict[str, Any]:
        """Its arguments."""
        return self._arguments(truncated_bptt)

    def _replica(
        self, target: Target, params: Params, cotangents: jax.Array, state: State
    ) -> Replica:
        if (steps := self.steps_per_window) == "auto":
            raise ValueError(
                'steps_per_window="auto" is chosen by bf.train, between iterations. In a loop of '
                "your own, give a number, such as bf.diagnose(experiment).steps_per_window."
            )
        counts = [2**k for k in range(self.halvings + 1) if 2**k <= steps]
        observe = partial(target.observe, origin=state)
        # A scan's window is far longer than the one that the user made room for.
        stored = steps * sum(leaf.size for leaf in jax.tree.leaves(state))
        checkpoints = self.halvings > 1 and stored > _MOST_STORED
        trajectory = Trajectory(
            self.dynamics, observe, steps, counts[-1], self.running, checkpoints=checkpoints
        )
        # A shorter window's average is over fewer steps.
        scales = jnp.array([counts[-1] / n if self.running else 1 for n in counts], jnp.float32)

        def window(state: State, cotangent: jax.Array) -> tuple[State, Any]:
            state, values, shares, flags = trajectory.backpropagate(params, state, cotangent)
            scaled = lambda g: g * trees.expand(scales[None], g.ndim)
            return state, (values[0], jax.tree.map(scaled, tails(shares, counts)), flags)

        by_window = jnp.moveaxis(cotangents, 1, 0)[:, :, None]
        state, (values, samples, flags) = jax.lax.scan(window, state, by_window)
        samples = jax.tree.map(lambda g: jnp.moveaxis(g, 0, 2), samples)
        return Replica(state, values, samples, rollout.lasting(flags))
