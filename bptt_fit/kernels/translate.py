"""Turn a JAX function of one lane into a scalar graph and a recipe for its uniform numbers."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from bptt_fit.kernels import arrays, indexing, picks
from bptt_fit.kernels.arrays import Lanes, tabulate
from bptt_fit.kernels.calculus import gradient
from bptt_fit.kernels.elementwise import scalar_rule, select_n
from bptt_fit.kernels.graph import MAX_NODES, ONE, ZERO, Graph, UnsupportedError, Value
from bptt_fit.kernels.integers import Ranges
from bptt_fit.kernels.picks import Picked, Picks
from bptt_fit.kernels.uniforms import Uniform, Uniforms, evaluate
from bptt_fit.types import PyTree

# Larger constant arrays are passed as data, not written into the source.
_LARGEST_LITERAL = 1024
# Up to here, choosing among a table's entries costs less than loading one for each lane.
_MOST_SELECTIONS = 9

_CALLS = ("jit", "closed_call", "remat2", "checkpoint")

Array = Lanes | Uniform | Picked


class Translator:
    """Translates functions `(operands, stage, *lane arrays)` into one graph.

    `operands` is a tree of arrays that all lanes share; `wanted` is that tree with a boolean for
    each, true where a derivative will be asked for.
    """

    def __init__(self, operands: PyTree, wanted: PyTree, real: Any) -> None:
        self.graph = Graph()
        self.uniforms = Uniforms(jax.tree.leaves(operands), jax.tree.leaves(wanted), real)
        self.ranges = Ranges(self.graph, real)
        self._picks = Picks(self.graph, self.uniforms, self._read)
        self._operands = operands
        self._real = real

    def apply(self, function: Callable[..., Any], *arguments: PyTree) -> list[Lanes]:
        """The leaves of the function's result, for `arguments` that are trees of lanes."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, self._real), arguments)
        lanes = jax.tree.leaves(arguments)
        jaxpr = jax.make_jaxpr(function)(self._operands, np.int32(0), *shapes)
        outputs = self._inline(jaxpr, [*self.uniforms.operands, self.uniforms.stage, *lanes])
        return [self._lanes(x) for x in outputs]

    def _inline(self, jaxpr: Any, args: Sequence[Array]) -> list[Array]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known: dict[Any, Array] = dict(zip(jaxpr.invars, args, strict=True))
        for variable, value in zip(jaxpr.constvars, consts, strict=True):
            known[variable] = self._literal(value, variable.aval)

        def read(atom: Any) -> Array:
            is_literal = isinstance(atom, core.Literal)
            return self._literal(atom.val, atom.aval) if is_literal else known[atom]

        for eqn in jaxpr.eqns:
            if eqn.effects:
                raise UnsupportedError(f"it has a side effect, through `{eqn.primitive.name}`")
            outputs = self._equation(eqn, [read(atom) for atom in eqn.invars])
            known.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: core.JaxprEqn, args: list[Array]) -> Sequence[Array]:
        if all(isinstance(x, Uniform) or _is_constant(x) for x in args):
            foldable = not any(isinstance(x, Uniform) for x in args) and all(
                _is_small(variable.aval) for variable in eqn.outvars
            )
            folded = self._unroll(eqn, args) if foldable else None
            if folded is not None and not self._misfit(eqn, folded):
                return folded
            inputs = zip(args, eqn.invars, strict=True)
            return self.uniforms.record(eqn, [self._uniform(x, v.aval) for x, v in inputs])
        if rows := self._rows(eqn, args):
            return rows
        unrolled = self._unroll(eqn, args)
        if unrolled is None:
            raise UnsupportedError(f"it uses the primitive `{eqn.primitive.name}`")
        if misfit := self._misfit(eqn, unrolled):
            raise UnsupportedError(misfit)
        return unrolled

    def _rows(self, eqn: core.JaxprEqn, args: list[Array]) -> list[Picked] | None:
        """The equation's outputs, if it picks long rows of a table or works on them alone."""
        if not picks.gives_rows(eqn):
            return None
        name, avals = eqn.primitive.name, [variable.aval for variable in eqn.invars]
        is_read = name in indexing.READS
        whole = list(zip(args, avals, strict=True))[: 1 if is_read else None]
        if not all(isinstance(x, Uniform | Picked) or _is_constant(x) for x, _ in whole):
            return None
        given = [x if isinstance(x, Picked) else Picked(self._uniform(x, v)) for x, v in whole]
        if is_read:
            extents = indexing.extents(name, getattr(avals[0], "shape", ()), eqn.params) or []
            starts = zip(map(self._lanes, args[1:]), extents, avals[1:], strict=False)
            given += filter(None, (self._picks.of_starts(*start) for start in starts))
        return self._picks.apply(eqn, given) if len(given) == len(args) else None

    def _misfit(self, eqn: core.JaxprEqn, outputs: Sequence[Array]) -> str | None:
        """Why reals cannot stand for the equation's integers, if they cannot."""
        avals: list[Any] = [variable.aval for variable in eqn.outvars]
        causes = (
            self.ranges.misfit(value, aval.dtype)
            for aval, output in zip(avals, outputs, strict=True)
            if jnp.issubdtype(aval.dtype, jnp.integer) and not isinstance(output, Uniform | Picked)
            for value in output.flat
        )
        return next(filter(None, causes), None)

    def _unroll(self, eqn: core.JaxprEqn, args: list[Array]) -> Sequence[Array] | None:
        name, graph = eqn.primitive.name, self.graph
        for variable in eqn.outvars:
            _check_unrollable(variable.aval)
        if name in _CALLS:
            (body,) = (eqn.params[key] for key in ("jaxpr", "call_jaxpr") if key in eqn.params)
            return self._inline(body, args)
        if name == "custom_jvp_call":
            return self._custom_jvp(eqn, args)
        if name == "scan":
            return self._scan(eqn, args)
        if name == "cond":
            return self._cond(eqn, args)
        if name in indexing.READS:
            source = self._source(args[0], eqn.invars[0].aval, eqn.params["slice_sizes"])
            return [indexing.READS[name](graph, source, *map(self._lanes, args[1:]), **eqn.params)]
        if rule := arrays.RULES.get(name) or indexing.WRITES.get(name):
            result = rule(graph, *map(self._lanes, args), **eqn.params)
            results = result if eqn.primitive.multiple_results else [result]
            return [np.asarray(x, object) for x in results]
        if name == "add":
            return [arrays.each(graph, lambda _, *x: self._picks.add(*x), *map(self._lanes, args))]
        if scalar := scalar_rule(eqn, self._real):
            return [arrays.each(graph, scalar, *map(self._lanes, args))]
        return None

    def _scan(self, eqn: core.JaxprEqn, args: list[Array]) -> Sequence[Array] | None:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        if (len(body.in_avals), len(body.out_avals)) != (len(args), len(eqn.outvars)):
            return None
        if length > MAX_NODES:
            raise UnsupportedError(f"it has a loop of {length:,} turns")

        # Read off the ranks, because JAX's versions record these counts in different ways.
        def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(v.aval.ndim == aval.ndim for v, aval in zip(outer, inner, strict=True))

        passed = unstacked(eqn.invars, body.in_avals)
        carried = unstacked(eqn.outvars, body.out_avals)
        consts, carry = args[: passed - carried], args[passed - carried : passed]
        inputs = [self._lanes(x) for x in args[passed:]]
        stacks = [np.empty((length, *aval.shape), object) for aval in body.out_avals[carried:]]
        for turn in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            outputs = self._inline(body, [*consts, *carry, *(x[turn, ...] for x in inputs)])
            carry = outputs[:carried]
            for stack, output in zip(stacks, outputs[carried:], strict=True):
                stack[turn, ...] = self._lanes(output)
        return [*carry, *stacks]

    def _cond(self, eqn: core.JaxprEqn, args: list[Array]) -> Sequence[Array]:
        which, graph = self._lanes(args[0]), self.graph

        def operand(x: Array, branch: int) -> Array:
            if isinstance(x, Uniform) and not x.wanted:
                return x
            # As under `vmap`: no derivative, NaN least of all, leaks from a branch not taken.
            number = Value(float(branch))
            return arrays.each(
                graph,
                lambda g, k, v: g.where(k, "==", number, v, g.call("frozen", v)),
                which,
                self._lanes(x),
            )

        branches = [
            self._inline(body, [operand(x, branch) for x in args[1:]])
            for branch, body in enumerate(eqn.params["branches"])
        ]
        return [
            arrays.each(graph, select_n, which, *map(self._lanes, cases))
            for cases in zip(*branches, strict=True)
        ]

    def _custom_jvp(self, eqn: core.JaxprEqn, args: list[Array]) -> Sequence[Array]:
        graph = self.graph
        outputs = [self._lanes(x) for x in self._inline(eqn.params["call_jaxpr"], args)]
        avals: list[Any] = [variable.aval for variable in eqn.invars]
        moving = [
            k
            for k in range(eqn.params["num_consts"], len(args))
            if jnp.issubdtype(avals[k].dtype, jnp.floating) and not _is_constant(args[k])
        ]
        inputs = [value for k in moving for value in self._lanes(args[k]).flat]

        def tangents(primals: list[Any], changes: list[Any]) -> Any:
            def outputs_of(*values: Any) -> list[Any]:
                moved = dict(zip(moving, values, strict=True))
                return evaluate(eqn, *(moved.get(k, x) for k, x in enumerate(primals)))

            return jax.jvp(outputs_of, [primals[k] for k in moving], changes)[1]

        # On demand, since a rule usually calls its own function again.
        @cache
        def linearized() -> tuple[list[int], list[Lanes]]:
            shapes = [
                jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
                for aval in avals
            ]
            jaxpr = jax.make_jaxpr(tangents)(shapes, [shapes[k] for k in moving])
            changes = [tabulate(avals[k].shape, lambda _: graph.input(object())) for k in moving]
            results = [self._lanes(x) for x in self._inline(jaxpr, [*args, *changes])]
            return [value.node for change in changes for value in change.flat], results

        @cache
        def slopes(output: int, index: tuple[int, ...]) -> list[Value]:
            changes, results = linearized()
            found = gradient(graph, [(results[output][index], ONE)], set(changes).__contains__)
            return [found.get(number, ZERO) for number in changes]

        def with_rule(output: int, index: tuple[int, ...]) -> Value:
            arguments = [outputs[output][index], *inputs]
            return graph.node("custom", arguments, partial(slopes, output, index))

        if not moving:
            return outputs
        return [tabulate(x.shape, partial(with_rule, k)) for k, x in enumerate(outputs)]

    def _literal(self, value: Any, aval: Any) -> Array:
        return arrays.constants(value) if _is_small(aval) else self.uniforms.literal(value, aval)

    def _uniform(self, x: Array, aval: Any) -> Uniform:
        if isinstance(x, Uniform):
            return x
        numbers = np.array([value.factor for value in self._lanes(x).flat]).astype(aval.dtype)
        return self.uniforms.literal(numbers.reshape(x.shape), aval)

    def _lanes(self, x: Array) -> Lanes:
        if isinstance(x, Picked):
            _check_unrollable(x.table.aval.update(shape=x.shape))
            return indexing.whole(self._picks.source(x))
        if not isinstance(x, Uniform):
            return x
        _check_unrollable(x.aval)
        return indexing.whole(indexing.Indexed(x.aval.shape, partial(self._read, x)))

    def _source(self, x: Array, aval: Any, window: Sequence[int]) -> indexing.Indexed:
        if isinstance(x, Picked):
            return self._picks.source(x)
        is_few = math.prod(aval.shape) * math.prod(window) <= _MOST_SELECTIONS
        if is_few or not (isinstance(x, Uniform) or _is_constant(x)):
            return indexing.from_lanes(self.graph, self._lanes(x))
        table = self._uniform(x, aval)

        def read(start: Value, offset: int) -> Value:
            if start.is_constant and not isinstance(x, Uniform):
                element: Value = x.flat[int(start.factor) + offset]
                return element
            return self._read(table, start, offset)

        return indexing.Indexed(aval.shape, read)

    def _read(self, table: Uniform, start: Value, offset: int) -> Value:
        if start.is_constant:
            slot = self.uniforms.slot(table, int(start.factor) + offset)
            value = self.graph.node("uniform", tag=slot)
        else:
            value = self.graph.node("lookup", [start], self.uniforms.slot(table, offset))
        self.ranges.declare(value, self.uniforms.range_of(table))
        return value


def _is_constant(x: Array) -> bool:
    return not isinstance(x, Uniform | Picked) and all(value.is_constant for value in x.flat)


def _is_real(aval: Any) -> bool:
    return any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def _is_small(aval: Any) -> bool:
    return _is_real(aval) and math.prod(aval.shape) <= _LARGEST_LITERAL


def _check_unrollable(aval: Any) -> None:
    if not _is_real(aval):
        raise UnsupportedError(f"it computes with {aval.dtype} numbers")
    if math.prod(aval.shape) > MAX_NODES:
        raise UnsupportedError(f"it computes with an array of shape {aval.shape} for each pair")
