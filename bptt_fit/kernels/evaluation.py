"""A routine's graph as elementwise operations on arrays, which XLA can fuse whole."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bptt_fit.kernels.graph import Node, Value
from bptt_fit.kernels.routines import Routine
from bptt_fit.kernels.uniforms import Slot

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": jnp.add,
    "mul": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "frozen": lambda x: x,
    "custom": lambda x: x,
    **{name: getattr(lax, name) for name in ("erf", "erfc", "logistic")},
    **{
        name: getattr(jnp, name)
        for name in (
            *("reciprocal", "divide", "sqrt", "exp", "expm1", "log", "log1p", "pow", "tanh"),
            *("sin", "cos", "atan2", "abs", "floor", "trunc", "rint", "fmod"),
        )
    },
}
_COMPARISONS = {"<": jnp.less, "<=": jnp.less_equal, "==": jnp.equal}


def on_arrays(
    routine: Routine, given: Callable[[Node], Any], uniforms: Sequence[jax.Array]
) -> Callable[[Value], Any]:
    """From a value of the routine's to its array. `given` has those of its inputs."""
    graph, real = routine.graph, uniforms[0].dtype
    arrays: dict[int, Any] = {}

    def array(value: Value) -> Any:
        if value.is_constant:
            return jnp.asarray(value.factor, real)
        return arrays[value.node] if value.factor == 1 else value.factor * arrays[value.node]

    for number in graph.needed_for([*routine.results, *routine.squares]):
        node, args = graph.nodes[number], [array(x) for x in graph.operands(number)]
        if isinstance(node.tag, Slot):
            kind, place = routine.place(node.tag)
            if args:
                entries = uniforms[kind].at[place + args[0].astype(jnp.int32)]
                arrays[number] = entries.get(mode="clip", wrap_negative_indices=False)
            else:
                arrays[number] = uniforms[kind][place]
        elif node.op == "where":
            arrays[number] = jnp.where(_COMPARISONS[str(node.tag)](*args[:2]), *args[2:])
        else:
            arrays[number] = _OPERATIONS[node.op](*args) if args else jnp.asarray(given(node), real)
    return array
