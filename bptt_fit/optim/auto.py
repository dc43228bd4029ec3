"""The default update rule, which needs no learning rate."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from bptt_fit import trees
from bptt_fit.checks import check_number
from bptt_fit.optim.acceleration import Acceleration
from bptt_fit.optim.nesting import nestable
from bptt_fit.optim.settings import require_params, require_state
from bptt_fit.pipeline import Objective
from bptt_fit.types import Params

_MOMENTUM = 0.3
_UNCHANGED = 0.25  # of the gradient's norm
_BOOST = 1.5
_TURNS_TO_HALVE = 4
# A stiffness or a length is singular at zero, and must not be thrown across it.
_MOST_LOST = 0.25  # of a leaf's norm, in one step
_NEAR_ZERO = 0.01  # of its starting norm

Accelerate: TypeAlias = Callable[[Acceleration, jax.Array, jax.Array], Acceleration]


class LeafState(NamedTuple):
    """What `auto` keeps of one leaf.

    Attributes:
        origin: where it started.
        reach: the furthest that it has been from there; zero until it has had a gradient.
        steepness: the root of the sum of its gradients' squares.
        slope: their moving average.
        turns: how many of them opposed that average.
        steady: whether the last one was close to that average.
        acceleration: what speeds it up on a long slope.
    """

    origin: jax.Array
    reach: jax.Array
    steepness: jax.Array
    slope: jax.Array
    turns: jax.Array
    steady: jax.Array
    acceleration: Acceleration

    @property
    def move(self) -> jax.Array:
        """The next step, before any acceleration or limit."""
        return -self.reach / (1 + self.turns / _TURNS_TO_HALVE) * (self.slope / self.steepness)


class AutoState(NamedTuple):
    """The state of `auto`: a `LeafState` for each leaf."""

    travels: Params


def auto(first_step: float = 0.1) -> optax.GradientTransformationExtraArgs:
    """Gradient descent in which each leaf finds its own rate, whatever its units or the loss's.

    The rate is the distance travelled over the root of the summed squared gradients (Ivgi, Hinder
    and Carmon 2023, arXiv:2302.12022). It rises while a step leaves the gradient unchanged, and
    falls each time that the gradient turns back (Kesten 1958, Ann. Math. Stat. 29, 41), which
    averages the noise away near the optimum. On a long, gentle slope it rises again.
    What a hook or a bound would undo is left out, and a leaf that does not start at zero at most
    doubles, or loses a quarter, in one step.

    A leaf's entries share its rate, so give quantities in different units a leaf each.

    A leaf can cross zero once it is below a hundredth of its start, so bound a stiffness whose size
    you cannot guess. In a narrow valley, or under a relative entropy, it may stall; take `kfac`
    there.

    Args:
        first_step: the first step's length, as a share of the leaf's norm. It is never longer
            than |loss| / |gradient|, which also stands in for the norm of a leaf that is zero.
    """
    check_number("first_step", first_step, above=0)

    def init(params: Params) -> AutoState:
        trees.check_params(params)
        return AutoState(jax.tree.map(_unmoved, params))

    def update(
        updates: Params,
        state: AutoState,
        params: Params = None,
        *,
        value: Any = 0.0,
        value_fn: Any = None,
        **_: Any,
    ) -> tuple[Params, AutoState]:
        require_params("auto", params)
        require_state("auto", state, AutoState)
        point, grad = jax.tree.map(trees.widen, (params, updates))
        accelerate: Accelerate = partial(Acceleration.after, loss=value, truncated=False)
        if isinstance(value_fn, Objective):
            # A relative entropy may fall for ever, as wells deepen, and has no value to show it.
            accelerate = partial(Acceleration.after, loss=value, truncated=value_fn.truncated)
            accelerate = (
                accelerate if value_fn.loss_is_known else lambda acceleration, *_: acceleration
            )
            free = jax.tree.map(lambda _: True, params) if value_fn.free is None else value_fn.free
            grad = value_fn.constraints.tangent(point, free)[1](grad)
        advanced = partial(_advanced, first_step, value, accelerate)
        travels = jax.tree.map(advanced, point, grad, state.travels)
        return jax.tree.map(_step, params, grad, travels), AutoState(travels)

    return nestable(init, update)


def _unmoved(leaf: Any) -> LeafState:
    origin = trees.widen(leaf)
    zero, zeros = jnp.zeros((), origin.dtype), jnp.zeros_like(origin)
    return LeafState(
        origin, zero, zero, zeros, zero, jnp.zeros((), bool), Acceleration.start(origin)
    )


def _advanced(
    share: float,
    loss: Any,
    accelerate: Accelerate,
    point: jax.Array,
    grad: jax.Array,
    old: LeafState,
) -> LeafState:
    norm, size, begun = trees.norm(grad), trees.norm(point), old.reach > 0
    to_zero = jnp.where(jnp.abs(loss) > 0, jnp.abs(loss) / norm, jnp.inf)
    scale = jnp.where(size > 0, size, jnp.where(jnp.isfinite(to_zero), to_zero, 1))
    steady = trees.norm(grad - old.slope) < _UNCHANGED * norm
    too_slow = steady & old.steady  # once is often chance
    new = LeafState(
        old.origin,
        jnp.where(
            begun,
            jnp.maximum(old.reach, trees.norm(point - old.origin)),
            jnp.minimum(share * scale, to_zero),
        ),
        jnp.where(
            too_slow, jnp.maximum(old.steepness / _BOOST, norm), jnp.hypot(old.steepness, norm)
        ),
        jnp.where(begun, _MOMENTUM * old.slope + (1 - _MOMENTUM) * grad, grad),
        old.turns + (jnp.vdot(grad / norm, old.slope) < 0),
        steady,
        old.acceleration,
    )
    relative = trees.norm(new.move) / size
    new = new._replace(acceleration=accelerate(old.acceleration, grad / norm, relative))
    return jax.tree.map(lambda a, b: jnp.where(norm == 0, b, a).astype(b.dtype), new, old)


def _step(leaf: Any, grad: jax.Array, travel: LeafState) -> jax.Array:
    move = jnp.where(trees.norm(grad) == 0, 0, travel.acceleration.factor * travel.move)
    start, share = trees.norm(travel.origin), jnp.where(jnp.vdot(move, leaf) < 0, _MOST_LOST, 1)
    excess = trees.norm(move) / (share * jnp.maximum(trees.norm(leaf), _NEAR_ZERO * start))
    return (move / jnp.where((start > 0) & (excess > 1), excess, 1)).astype(jnp.result_type(leaf))
