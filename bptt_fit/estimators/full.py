"""Backpropagation through a whole trajectory."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from bptt_fit.estimators.backprop import Backpropagation, Replica
from bptt_fit.estimators.base import check_division
from bptt_fit.estimators.losses import Target
from bptt_fit.estimators.trajectory import Trajectory
from bptt_fit.parts import Composed
from bptt_fit.types import Dynamics, Params, State


def full_bptt(
    dynamics: Dynamics,
    loss: Any,
    *,
    steps: int,
    windows: int = 1,
    burn_in: int = 0,
    running: bool = False,
) -> "FullBPTT":
    """A simulation that gives the exact derivative of the loss at a trajectory's end.

    The starting state counts as a constant. Checkpoints hold the memory to about 2 √steps states,
    for one more forward pass. In a chaotic system the derivative grows exponentially with `steps`.

    Args:
        dynamics: the system.
        loss: `(params, state) -> scalar` for one replica, or an `ensemble_loss`.
        steps: the trajectory's length.
        windows: how many equal parts to report. Each holds what the parameters' use in it
            contributes, times `windows`, so that their mean is the gradient.
        burn_in: undifferentiated steps that come first.
        running: average the loss over the states after each step instead.

    Returns:
        A simulation like `truncated_bptt`'s. A replica's windows all hold its one loss.

    Examples:
        >>> decay = bf.Dynamics(lambda key, k: jnp.ones(()), lambda k, x: k * x)
        >>> results, _ = bf.full_bptt(decay, lambda k, x: x, steps=4)(0.5, jnp.ones(1), None)
        >>> results.grad.tolist()  # 4k³
        [[0.5]]
    """
    return FullBPTT(
        dynamics=dynamics, loss=loss, steps=steps, windows=windows, burn_in=burn_in, running=running
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class FullBPTT(Backpropagation, Composed):
    """The simulation that `full_bptt` returns."""

    steps: int
    running: bool
    # A trajectory's shares differ by design, so their median says nothing of outliers.
    tame: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_division(self.steps, self.windows)

    @property
    def exact(self) -> bool:
        """Whether the gradient is the loss's derivative: a burn-in moves it unseen."""
        return self.burn_in == 0

    def parts(self) -> dict[str, Any]:
        """Its arguments."""
        return self._arguments(full_bptt)

    def _times(self, target: Target) -> int:
        return self.windows if target.time_resolved else 1

    def _replica(
        self, target: Target, params: Params, cotangents: jax.Array, state: State
    ) -> Replica:
        counts = {"steps": self.steps, "windows": self.windows}
        return through_trajectory(
            self.dynamics, target, params, cotangents, state, **counts, running=self.running
        )


def through_trajectory(
    dynamics: Dynamics,
    target: Target,
    params: Params,
    cotangents: jax.Array,
    state: State,
    *,
    steps: int,
    windows: int,
    running: bool = False,
) -> Replica:
    """Backpropagate one replica through all of `steps`, with a share for each of `windows`."""
    times = windows if target.time_resolved else 1
    parts = max(windows, min(2, steps))  # two at least, to see the gradient grow
    observe = partial(target.observe, origin=state)
    trajectory = Trajectory(dynamics, observe, steps, parts, running, times > 1, checkpoints=True)
    state, values, shares, flags = trajectory.backpropagate(params, state, cotangents / times)

    def samples(share: jax.Array) -> jax.Array:
        by_window = windows * share.reshape(len(share), windows, -1, *share.shape[2:]).sum(2)
        if parts == 1:
            return by_window[:, None]
        later = share[:, parts // 2 :].sum(1, keepdims=True) * (2 if running else 1)
        return jnp.stack(jnp.broadcast_arrays(later, by_window), 1)

    flags = {sentence: flag.repeat(windows) for sentence, flag in flags.items()}
    return Replica(state, values, jax.tree.map(samples, shares), flags)
