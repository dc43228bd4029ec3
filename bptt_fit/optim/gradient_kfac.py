"""Kronecker preconditioning from the mean gradient alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bptt_fit import trees
from bptt_fit.checks import check_number
from bptt_fit.optim import factors
from bptt_fit.optim.factors import Factors
from bptt_fit.optim.nesting import nestable
from bptt_fit.optim.settings import Scheduled, check_period, check_scheduled, value_at
from bptt_fit.types import Params


class GradientKFACState(NamedTuple):
    """The state of `gradient_kfac`. `factors` and `roots` are by each matrix's name."""

    iteration: jax.Array
    factors: dict[str, Factors]
    roots: dict[str, Factors]
    velocity: Params


def gradient_kfac(
    learning_rate: Scheduled,
    *,
    damping: Scheduled = 0.003,
    decay: float = 0.95,
    update_every: int = 10,
    kl_clip: float | None = 0.001,
    momentum: Scheduled = 0.9,
    precondition: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Step each matrix along (A + λI)⁻¹ G (B + λI)⁻¹, and each other leaf along its gradient.

    For a gradient G of shape [m, n], A and B are moving averages of GGᵀ/n and GᵀG/m that start at
    the identity. They measure the gradient's size and not the loss's curvature, so prefer `kfac`
    where there are samples.

    Args:
        learning_rate: a number or a schedule.
        damping: λ, in the factors' own units; a number or a schedule.
        decay: of the moving averages, at each refresh.
        update_every: the steps from one refresh of the factors to the next.
        kl_clip: the matrices' step is shortened until its squared norm under the damped factors
            is at most this, before momentum.
        momentum: the share of the last step to add; a number or a schedule.
        precondition: without it, this is gradient descent with momentum.
    """
    check_scheduled("learning_rate", learning_rate)
    check_scheduled("damping", damping)
    check_scheduled("momentum", momentum, below=1)
    check_number("decay", decay, least=0, below=1)
    check_period("update_every", update_every)
    if kl_clip is not None:
        check_number("kl_clip", kl_clip, above=0)

    def matrices(tree: Params) -> dict[str, jax.Array]:
        return {
            trees.path_name(path): trees.widen(leaf)
            for path, leaf in jax.tree.leaves_with_path(tree)
            if precondition and jnp.ndim(leaf) == 2 and leaf.size
        }

    def init(params: Params) -> GradientKFACState:
        trees.check_params(params)
        identities = lambda: {
            name: tuple(jnp.eye(side, dtype=matrix.dtype) for side in matrix.shape)
            for name, matrix in matrices(params).items()
        }
        velocity = optax.tree.zeros_like(jax.tree.map(trees.widen, params))
        return GradientKFACState(jnp.zeros((), jnp.int32), identities(), identities(), velocity)

    def precondition_matrices(
        grads: dict[str, jax.Array], state: GradientKFACState, rate: Any
    ) -> tuple[dict[str, jax.Array], GradientKFACState]:
        def refresh() -> tuple[Any, Any]:
            new = {name: factors.gram(g[None], state.factors[name]) for name, g in grads.items()}
            averaged = optax.incremental_update(new, state.factors, 1 - decay)
            added = value_at(damping, state.iteration)
            roots = jax.tree.map(lambda factor: factors.root(factor, added), averaged)
            return optax.tree.cast_like((averaged, roots), kept)

        kept = state.factors, state.roots
        averaged, roots = jax.lax.cond(state.iteration % update_every == 0, refresh, lambda: kept)
        directions = {name: factors.solve(roots[name], g) for name, g in grads.items()}
        if kl_clip is not None:
            size = trees.tree_norm([factors.whiten(roots[k], d) for k, d in directions.items()])
            directions = optax.tree.scale(jnp.minimum(1, kl_clip**0.5 / (rate * size)), directions)
        return directions, state._replace(factors=averaged, roots=roots)

    def update(
        updates: Params, state: GradientKFACState, params: Params = None, **_: Any
    ) -> tuple[Params, GradientKFACState]:
        rate, carried = (
            value_at(setting, state.iteration) for setting in (learning_rate, momentum)
        )
        directions = matrices(updates)
        if directions:
            directions, state = precondition_matrices(directions, state, rate)

        def accelerate(path: Any, g: jax.Array, old: jax.Array) -> jax.Array:
            # With the rate in it, or what a warm-up leaves unclipped would count in full later.
            step = rate * directions.get(trees.path_name(path), trees.widen(g))
            return jnp.asarray(step + carried * old, old.dtype)

        velocity = jax.tree.map_with_path(accelerate, updates, state.velocity)
        step = jax.tree.map(lambda v, g: (-v).astype(jnp.result_type(g)), velocity, updates)
        return step, state._replace(
            iteration=optax.safe_increment(state.iteration), velocity=velocity
        )

    return nestable(init, update)
