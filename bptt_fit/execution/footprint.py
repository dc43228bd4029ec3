"""The memory that a program needs on one device, before and after it is compiled."""

from typing import Any

from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import partial_eval

from bptt_fit import memory

# XLA may fuse any other operation with its neighbours, and never store its result.
_STORED = {"scan", "while", "sort", "pair_kernel"}


def least(traced: Any) -> int:
    """A lower bound, for all devices together. Compiling a vast program can take hours."""
    whole = traced.jaxpr.jaxpr
    used, _ = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars))
    return max(_size(used.invars), _size(used.outvars), _largest_stored(used))


def planned(compiled: Any) -> int:
    """What XLA will allocate. The fused kernel's pair lists come on top."""
    sizes = compiled.memory_analysis()
    given = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(given + sizes.temp_size_in_bytes)


def _largest_stored(jaxpr: core.Jaxpr) -> int:
    sizes = [0]
    for equation in jaxpr.eqns:
        sizes += map(_largest_stored, core.jaxprs_in_params(equation.params))
        if equation.primitive.name in _STORED:
            sizes.append(_size(equation.outvars))
    return max(sizes)


def _size(variables: Any) -> int:
    return memory.size_of([x.aval for x in variables if isinstance(x.aval, ShapedArray)])
