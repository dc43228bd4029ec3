"""Arrays that are the same in every lane, which XLA computes before the kernel runs.

Whatever a function does with its parameters alone is left to XLA, so any primitive is allowed
there, and it is done once a run (or once a stage, if it depends on the stage), not once a pair.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from bptt_fit.kernels.graph import UnsupportedError

FIXED, VARYING = 0, 1

# The kernel reads tables four numbers at a time.
_OVERHANG = 3

_Step = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Uniform:
    aval: Any
    kind: int = FIXED
    """`VARYING` if it depends on the stage."""
    wanted: bool = False
    """Whether it depends on something whose derivative is asked for."""


class Slot(NamedTuple):
    """A uniform number: an array, and a place among its flat elements."""

    table: Uniform
    offset: int


def evaluate(eqn: core.JaxprEqn, *args: Any) -> list[Any]:
    """The equation's outputs, given a value for each of its inputs."""
    variables: list[Any] = [core.Var(variable.aval) for variable in eqn.invars]
    outputs = [core.Var(variable.aval) for variable in eqn.outvars]
    alone = core.Jaxpr(
        (),
        variables,
        outputs,
        [eqn.replace(invars=variables, outvars=outputs)],
        eqn.effects,
        core.DebugInfo("kernel", eqn.primitive.name, None, None),
    )
    return list(jax.core.eval_jaxpr(alone, (), *args))


def laid_out(slots: Iterable[Slot]) -> dict[Uniform, int]:
    """Where each of their arrays starts in the vector of its kind."""
    starts, ends = {}, [0, 0]
    # Those with rows of four come first, where no row straddles two cache lines.
    for table in sorted(dict.fromkeys(x.table for x in slots), key=lambda x: x.aval.size % 4 > 0):
        starts[table] = ends[table.kind]
        ends[table.kind] += table.aval.size
    return starts


class Uniforms:
    """The recipe for a kernel's two vectors of uniform numbers."""

    def __init__(self, operands: Sequence[Any], wanted: Sequence[bool], real: Any) -> None:
        self.operands = [
            Uniform(jax.typeof(operand), wanted=flag)
            for operand, flag in zip(operands, wanted, strict=True)
        ]
        self.stage = Uniform(jax.core.ShapedArray((), jnp.int32), VARYING)
        self._real = real
        self._literals: dict[Uniform, Any] = {}
        self._recipe: list[tuple[_Step, Sequence[Uniform], Sequence[Uniform]]] = []
        self._known: dict[Hashable, list[Uniform]] = {}

    def literal(self, value: Any, aval: Any) -> Uniform:
        key = (aval, value.tobytes() if isinstance(value, np.ndarray) else id(value))
        if key not in self._known:
            self._known[key] = [Uniform(aval)]
            self._literals[self._known[key][0]] = value
        return self._known[key][0]

    def range_of(self, uniform: Uniform) -> tuple[float, float] | None:
        """The least and the greatest entry of a constant array of integers."""
        if uniform not in self._literals or not jnp.issubdtype(uniform.aval.dtype, jnp.integer):
            return None
        entries = np.asarray(self._literals[uniform])
        return float(entries.min()), float(entries.max())

    def record(self, eqn: core.JaxprEqn, inputs: Sequence[Uniform]) -> list[Uniform]:
        """The equation's outputs."""
        key, avals = (eqn.primitive, tuple(eqn.params.items())), [x.aval for x in eqn.outvars]
        return self.derive(key, partial(evaluate, eqn), inputs, avals)

    def derive(
        self, key: Hashable, function: _Step, inputs: Sequence[Uniform], avals: Sequence[Any]
    ) -> list[Uniform]:
        """A function's outputs. Those of equal `key` and inputs are the same, and share one sum."""
        if (key := (key, tuple(inputs))) not in self._known:
            kind = max((uniform.kind for uniform in inputs), default=FIXED)
            wanted = any(uniform.wanted for uniform in inputs)
            self._known[key] = [
                Uniform(x, kind, wanted and jnp.issubdtype(x.dtype, jnp.floating)) for x in avals
            ]
            self._recipe.append((function, inputs, self._known[key]))
        return self._known[key]

    def slot(self, table: Uniform, offset: int) -> Slot:
        if (size := table.aval.size) > 2 ** (jnp.finfo(self._real).nmant + 1):
            raise UnsupportedError(f"it indexes a table of {size:,} numbers in {self._real}")
        return Slot(table, offset)

    def _steps_to(self, tables: Iterable[Uniform]) -> list[Any]:
        needed, steps = set(tables), []
        for step in reversed(self._recipe):
            if needed.intersection(step[2]):
                needed.update(step[1])
                steps.append(step)
        return steps[::-1]

    def vectors(
        self, starts: dict[Uniform, int], operands: Sequence[Any], stages: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The fixed numbers `[size]` and the varying ones `[stage, size]`, as `laid_out`."""

        def at_stage(stage: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = {**self._literals, **dict(zip(self.operands, operands, strict=True))}
            values[self.stage] = stage
            for function, inputs, outputs in self._steps_to(starts):
                results = function(*(values[uniform] for uniform in inputs))
                values.update(zip(outputs, results, strict=True))

            def vector(kind: int) -> jax.Array:
                tables = [table for table in starts if table.kind == kind]
                arrays = [*(values[table] for table in tables), np.zeros(_OVERHANG)]
                return jnp.concatenate([jnp.ravel(x).astype(self._real) for x in arrays])

            return vector(FIXED), vector(VARYING)

        return jax.vmap(at_stage, out_axes=(None, 0))(stages)
