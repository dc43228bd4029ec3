"""A float32 copy behind half-precision parameters."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bptt_fit import trees
from bptt_fit.optim.nesting import nestable
from bptt_fit.optim.settings import Rule, check_rule, require_params, require_state
from bptt_fit.optim.signature import Signature, require_same, signature
from bptt_fit.pipeline import Objective
from bptt_fit.pipeline.guard import cast_like
from bptt_fit.pipeline.iterates import evaluation_params, with_slow_params
from bptt_fit.pipeline.updating import call_update
from bptt_fit.pipeline.views import View
from bptt_fit.types import Params, PyTree

# The step runs the hooks again on the rounded parameters, which may round them differently.
_ROUNDINGS = 4


class MasterState(NamedTuple):
    """The state of `fp32_master`. `master` is like the parameters, in at least float32."""

    leaves: Signature
    master: Params
    inner: PyTree

    def evaluation_params(self, params: Params) -> Params:
        """The inner rule's result, rounded."""
        result = evaluation_params(self.inner, self.master)
        if result is self.master:
            return params
        return cast_like(View.of(params, result).merge(result, params), params)


def fp32_master(inner: Rule) -> optax.GradientTransformationExtraArgs:
    """Run `inner` on a float32 copy of float16, bfloat16 or mixed parameters.

    Steps too small for the parameters add up in the copy, on which hooks and bounds act too. The
    parameters are its rounding, and the loss is evaluated at them. A leaf in float32 or float64
    is its own master. An entry that something else moves, by over four roundings, is copied anew.

    Put it outside every other wrapper. The copy is `opt_state.master`.
    """
    check_rule("inner", inner)

    def init(params: Params) -> MasterState:
        trees.check_params(params)
        master = jax.tree.map(lambda p: jnp.array(p, trees.widen(p).dtype), params)
        _, state = with_slow_params(master, inner.init(master))
        return MasterState(signature(params), master, state)

    def update(
        updates: Params, state: MasterState, params: Params = None, **extras: Any
    ) -> tuple[Params, MasterState]:
        require_params("A master copy", params)
        require_state("fp32_master", state, MasterState)
        require_same(state.leaves, signature(params), "The master copy is of other parameters")
        master = jax.tree.map(_in_step, state.master, params)
        value_fn = extras.get("value_fn")
        if value_fn is not None:
            extras["value_fn"] = _at_own_precision(value_fn, params, master)
        for name in extras.keys() & {"grad", "value"}:
            extras[name] = jax.tree.map(trees.widen, extras[name])
        grad = cast_like(updates, master)
        step, inner_state = call_update(inner.update, grad, state.inner, master, **extras)
        moved = optax.apply_updates(master, step)
        if any(map(_is_narrow, jax.tree.leaves(params))):
            if isinstance(value_fn, Objective):
                moved = cast_like(value_fn.project(moved), master)
            # In float32, so that adding it to the parameters rounds nothing.
            step = optax.tree.sub(cast_like(cast_like(moved, params), master), _wide(params))
        return step, MasterState(state.leaves, moved, inner_state)

    return nestable(init, update)


def _wide(tree: Params) -> Params:
    return jax.tree.map(trees.widen, tree)


def _is_narrow(leaf: jax.Array) -> bool:
    return jnp.result_type(leaf).itemsize < 4


def _in_step(master: jax.Array, param: jax.Array) -> jax.Array:
    given = jnp.asarray(param, master.dtype)
    if not _is_narrow(param):
        return given
    limits = jnp.finfo(param.dtype)
    rounding = float(limits.eps) * jnp.maximum(jnp.abs(given), float(limits.tiny))
    return jnp.where(jnp.abs(master - given) <= _ROUNDINGS * rounding, master, given)


def _at_own_precision(value_fn: Any, params: Params, master: Params) -> Any:
    """`value_fn` as a function of the master."""

    def loss(master: Params, *args: Any, **kwargs: Any) -> jax.Array:
        return trees.widen(value_fn(cast_like(master, params), *args, **kwargs))

    if not isinstance(value_fn, Objective):
        return loss
    outputs = value_fn.outputs
    rounded = None if outputs is None else lambda master: outputs(cast_like(master, params))
    return replace(value_fn, loss=loss, outputs=rounded, params=master)
