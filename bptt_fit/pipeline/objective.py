"""The seam between the step and an update rule."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from bptt_fit.types import Params, PyTree


@dataclass(frozen=True, eq=False)
class Objective:
    """The loss under one step's frozen noise, and what richer update rules need besides.

    The step passes it as optax's `value_fn`. Calling it evaluates `loss`.

    Attributes:
        loss: `params -> scalar`. In the step, a call runs the simulation again from the same
            states, and its derivative is the step's own mean gradient at those parameters.
        samples: the clipped gradients, with extra leading axes; zero where dropped or frozen.
        weights: each sample's weight, with the shape of the extra axes. They have mean 1, and
            the gradient is the mean of `weights * samples`.
        project: `params -> params`: the hooks, then the bounds.
        exact: whether the gradient is the exact derivative of `loss`, as a line search assumes.
        curvature: by source (`"gauss_newton"`, `"fisher"`), `() -> rows`: the parameters' tree
            with a leading axis, whose outer products sum to the curvature. Only a call costs.
        free: booleans like the parameters; false where frozen, or pressed against a bound.
        outputs: outside a simulation, `params -> [example, ...]`: a model's outputs on this batch,
            in units of their noise. The mean of JᵀJ over the examples is then its Fisher.
    """

    loss: Callable[[Params], jax.Array]
    samples: Params = field(default=None, kw_only=True)
    weights: jax.Array | None = field(default=None, kw_only=True)
    project: Callable[[Params], Params] = field(default=lambda params: params, kw_only=True)
    exact: bool = field(default=False, kw_only=True)
    curvature: Mapping[str, Callable[[], Params]] = field(default_factory=dict, kw_only=True)
    free: Params = field(default=None, kw_only=True)
    outputs: Callable[[Params], PyTree] | None = field(default=None, kw_only=True)

    def __call__(self, params: Params) -> jax.Array:
        """The loss at `params`."""
        return self.loss(params)


def with_gradient(
    value_and_grad: Callable[[Params], tuple[jax.Array, Params]],
) -> Callable[[Params], jax.Array]:
    """A function whose derivative, in either mode, is the one that `value_and_grad` reports."""

    def value(params: Params) -> jax.Array:
        return value_and_grad(params)[0]

    def jvp(primals: tuple[Params], tangents: tuple[Params]) -> tuple[jax.Array, jax.Array]:
        out, grad = value_and_grad(*primals)
        terms = jax.tree.map(lambda g, t: (g * t).sum().astype(out.dtype), grad, *tangents)
        return out, jax.tree.reduce(operator.add, terms)

    function = jax.custom_jvp(value)
    function.defjvp(jvp)
    return function


def call_update(
    update: Callable[..., Any], grad: Params, opt_state: PyTree, params: Params, /, **extras: Any
) -> tuple[Params, PyTree]:
    """Call an optax update function with as much of `params` and `extras` as it takes."""
    signature = inspect.signature(update)
    args: tuple[Any, ...] = (grad, opt_state, params)
    try:
        bound = signature.bind_partial(*args)
    except TypeError:
        args = grad, opt_state
        bound = signature.bind_partial(*args)
    taken = signature.parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    if "params" in taken:
        extras["params"] = params
    keywords = {
        name: extra
        for name, extra in extras.items()
        if (open_ended or name in taken) and name not in bound.arguments
    }
    return update(*args, **keywords)
