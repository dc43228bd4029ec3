"""Fit an interaction to the forces in given frames, with no simulation."""

import math
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from bptt_fit import parts
from bptt_fit.checks import check_count
from bptt_fit.errors import InputError
from bptt_fit.estimators.base import Estimator
from bptt_fit.estimators.replicas import over_replicas
from bptt_fit.md import interactions
from bptt_fit.md.force_frames import ForceFrames
from bptt_fit.md.interactions import Interaction
from bptt_fit.types import Dynamics, Params, Results, State

_PARTICLES, _FRAMES = 2**18, 256  # the most in a default batch
_ROWS_EACH, _LEAST_ROWS, _MOST_ROWS = 16, 512, 8192  # of the curvature; for each parameter
_MOST_NUMBERS = 2**24  # in those rows

_BATCHES = Dynamics(lambda key, _: jax.random.bits(key, (), jnp.uint32), lambda _, seed: seed + 1)
"""A replica is a seed, by which frames are drawn."""


def force_matching(
    interaction: Interaction, frames: Any, *, held_out: float = 0.1, batch: int | None = None
) -> "ForceMatching":
    """A simulation whose loss is the mean squared error of a force's component, in given frames.

    Each iteration draws a batch of frames and shares it among the replicas, which come from
    `simulation.dynamics.init`. A run records the RMS `size` of the forces, their `miss`, and the
    miss in the frames `held_out`, under `metrics/forces/`. `optim.kfac` gets Gauss-Newton's
    curvature, and `state_points` adds this loss to others.

    Args:
        interaction: any at all, in the units of the frames.
        frames: what `read_frames` returns; or a dict of `position` and `force` `[frame, n, d]`, and
            `box` `[d]`, `[frame, d]` or `[frame, d, d]`; or an iterator over pieces of either kind,
            which are kept on disk, in `TMPDIR`. A frame whose forces are all NaN is passed over.
        held_out: the share of the frames, from the end, that is never fitted.
        batch: the frames in one iteration. By default up to 256, and fewer of a large system.
    """
    interactions.terms_of(interaction)
    share: Any = held_out
    if not (isinstance(share, Real) and 0 <= float(share) < 1):
        raise InputError(f"held_out must be a share from 0 to below 1; got {held_out!r}.")
    data = ForceFrames.of(frames)
    n, boxes = data.arrays["position"].shape[1], data.arrays["box"][data.usable]
    for box in np.unique(boxes, axis=0):
        interactions.check_sizes(interaction, n, box, data.periodic)
    moves = bool(np.ptp(boxes, axis=0).any())
    usual = min(_FRAMES, max(8, _PARTICLES // n))
    return ForceMatching(
        interaction=interactions.sized(interaction, n, boxes[0], data.periodic, moves=moves),
        frames=data,
        fitted=len(boxes) - int(held_out * len(boxes)),
        batch=usual if batch is None else check_count("batch", batch, 1),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class ForceMatching(Estimator, parts.Composed):
    """The simulation that `force_matching` returns. The first `fitted` of its frames are."""

    interaction: Interaction
    frames: ForceFrames
    fitted: int
    batch: int
    dynamics: Dynamics = _BATCHES
    loss: None = None
    windows: int = 1
    burn_in: int = 0
    exact: ClassVar[bool] = True
    equilibrium: ClassVar[bool] = True

    def parts(self) -> dict[str, Any]:
        """Its arguments, with each frame's mean squares for the frames."""
        return {
            "estimator": "force_matching",
            "interaction": self.interaction,
            "frames": self.frames.sums,
            "fitted": self.fitted,
            "batch": self.batch,
        }

    def _check_loss(self) -> None:
        """It has its own."""

    def estimate(self, params: Params, md_state: State) -> Results:
        order, signs = jax.random.split(jax.random.key(md_state[0]))
        places, weights = _shared(len(md_state), min(self.batch, self.fitted))
        frames = self.frames.take(jax.random.permutation(order, self.fitted)[places])

        def sample(frames: Any, weights: jax.Array) -> Any:
            each = lax.map(partial(jax.value_and_grad(self._squared_error), params), frames)
            return jax.tree.map(lambda x: jnp.average(x, 0, weights)[None] * weights.mean(), each)

        loss, grad = over_replicas(sample)(frames, weights)
        squares = {"miss": loss.mean(), "size": self.frames.sums[: self.fitted, 1].mean()}
        if spare := len(self.frames.usable) - self.fitted:
            count = min(spare, math.ceil(self.batch / 4))
            held = self.frames.take(self.fitted + jnp.arange(count) * spare // count)
            squares["held_out"] = lax.map(partial(self._squared_error, params), held).mean()
        return Results(
            grad,
            loss,
            md_state + 1,
            metrics={"forces": jax.tree.map(jnp.sqrt, squares)},
            curvature={"gauss_newton": Partial(self._rows, params, frames, weights, signs)},
        )

    def _error(self, params: Params, frame: dict[str, jax.Array]) -> jax.Array:
        place = frame["position"], frame.get("orientation")
        found = self.interaction.forces(
            params, *place, box=frame["box"], periodic=self.frames.periodic
        )
        force = found[0] if interactions.is_oriented(self.interaction) else found
        return jnp.ravel(force - frame["force"])

    def _squared_error(self, params: Params, frame: dict[str, jax.Array]) -> jax.Array:
        return jnp.mean(self._error(params, frame) ** 2)

    def _rows(self, params: Params, frames: Any, weights: jax.Array, key: jax.Array) -> Params:
        """Of the Jacobian, added up in groups with random signs: Clarkson and Woodruff's sketch."""
        size, components = sum(map(jnp.size, jax.tree.leaves(params))), frames["force"][0, 0].size
        rows = min(max(_ROWS_EACH * size, _LEAST_ROWS), _MOST_ROWS, _MOST_NUMBERS // size + 1)
        groups = min(components, math.ceil(rows / weights.size))

        def of_frame(given: Any) -> Params:
            frame, weight, key = given
            error, pull = jax.vjp(partial(self._error, frame=frame), params)
            signs = jax.random.rademacher(key, error.shape, error.dtype)
            signs *= jnp.sqrt(2 * weight / (weights.size * components))
            row = lambda group: pull(signs * (jnp.arange(components) % groups == group))[0]
            return lax.map(row, jnp.arange(groups))

        given = frames, weights, jax.random.split(key, weights.shape)
        found = over_replicas(partial(lax.map, of_frame))(given)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), found)


def _shared(replicas: int, count: int) -> tuple[np.ndarray, jax.Array]:
    """`[replica, k]`: places in a batch, and weights by which one that comes twice counts once."""
    places = np.arange(replicas * math.ceil(count / replicas)).reshape(replicas, -1) % count
    return places, jnp.asarray(places.size / count / np.bincount(places.ravel())[places], float)
