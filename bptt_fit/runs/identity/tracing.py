"""A JAX function as a `Listing`: whatever its results depend on, wherever the numbers came from.

Names, the order of independent statements, `jax.jit`, printing and unused values leave no mark.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from bptt_fit import trees
from bptt_fit.kernels.uniforms import evaluate
from bptt_fit.pipeline.packing import pack
from bptt_fit.runs.identity import bytecode, values
from bptt_fit.runs.identity.programs import USER, Listing, Place, line_of, package_of, version_of

_INLINED = ("jit", "closed_call", "remat2", "checkpoint")
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_BOOKKEEPING = ("name", "debug_info", "unroll")
_NOWHERE = Place("", USER)


@dataclasses.dataclass(eq=False)
class _Node:
    """An operation on `inputs`, or else a constant. A constant's place is that of its first use."""

    label: str
    inputs: Sequence["_Node"] = ()
    place: Place | None = None
    constant: Any = None


def traced(
    function: Callable[..., Any], arguments: tuple[Any, ...], script: Mapping[str, str]
) -> Listing:
    """The program of `function` on arrays like `arguments`. Other arguments are passed as given."""
    leaves, structure = jax.tree.flatten_with_path(arguments)
    arrays = {trees.path_name(path): leaf for path, leaf in leaves if hasattr(leaf, "dtype")}

    # Always a new function: JAX would hand back an old trace, made before a global changed.
    def call(*given: jax.Array) -> Any:
        found = dict(zip(arrays, given, strict=True))
        filled = (found.get(trees.path_name(path), leaf) for path, leaf in leaves)
        return pack(function(*jax.tree.unflatten(structure, filled)))

    reader = _Reader(script)
    inputs = [_Node(f"argument {name}") for name in arrays]
    outputs = reader.read(jax.make_jaxpr(call)(*arrays.values()), inputs, _NOWHERE)
    return reader.program(outputs)


class _Reader:
    """Turns jaxprs into a graph of nodes, and lists the part of it that matters."""

    def __init__(self, script: Mapping[str, str]) -> None:
        self._script = script
        self._program = Listing(packages={"jax": version_of("jax")})
        self._in_rule = False

    def read(self, jaxpr: Any, inputs: Sequence[_Node], outer: Place) -> list[_Node]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= {var: _constant(x) for var, x in zip(jaxpr.constvars, consts, strict=True)}

        def use(atom: Any, place: Place) -> _Node:
            node = _constant(atom.val) if isinstance(atom, core.Literal) else known[atom]
            if node.constant is not None and node.place is None:
                node.place = place
            return node

        for eqn in jaxpr.eqns:
            place = self._place(eqn, outer)
            outputs = self._equation(eqn, [use(atom, place) for atom in eqn.invars], place)
            known.update(zip(eqn.outvars, outputs, strict=True))
        return [use(atom, outer) for atom in jaxpr.outvars]

    def program(self, outputs: Sequence[_Node]) -> Listing:
        numbers: dict[_Node, int] = {}
        listing, pending = [], [(_Node("results", outputs), False)]
        while pending:
            node, is_ready = pending.pop()
            if node in numbers:
                continue
            if not is_ready:
                pending += [(node, True), *((x, False) for x in reversed(node.inputs))]
                continue
            numbers[node] = len(numbers)
            listing.append((node.label, [numbers[x] for x in node.inputs]))
            if node.constant is not None:
                self._program.add(node.place or _NOWHERE, node.constant)
            elif node.place:
                self._program.visit(node.place)
        self._program.digest = values.digest(repr(listing).encode())
        return self._program

    def _equation(self, eqn: core.JaxprEqn, inputs: list[_Node], place: Place) -> list[_Node]:
        name = eqn.primitive.name
        if name in _INLINED:
            (body,) = (eqn.params[key] for key in ("jaxpr", "call_jaxpr") if key in eqn.params)
            return self.read(body, inputs, _inside(body, place))
        options = {key: x for key, x in eqn.params.items() if key not in _BOOKKEEPING}
        parts = [*inputs, *self._option(options, place), *self._rule(eqn, place)]
        operation = _Node(name, parts, place)
        avals: list[Any] = [variable.aval for variable in eqn.outvars]
        return [_Node(f"{k} {x.str_short()}", [operation]) for k, x in enumerate(avals)]

    def _option(self, option: Any, place: Place) -> Iterator[_Node]:
        """A primitive's parameter. It may hold jaxprs, such as a loop's body or a pair energy."""
        if isinstance(option, core.Jaxpr | core.ClosedJaxpr):
            count = len(getattr(option, "jaxpr", option).invars)
            inputs = [_Node(f"variable {k}") for k in range(count)]
            yield _Node("body", self.read(option, inputs, _inside(option, place)))
        elif isinstance(option, jax.tree_util.PyTreeDef):
            _, static = option.node_data() or (None, None)
            yield from self._option([static, *option.children()], place)
        elif dataclasses.is_dataclass(option) and not isinstance(option, type):
            fields = {x.name: getattr(option, x.name) for x in dataclasses.fields(option)}
            yield from self._option(fields, place)
        elif isinstance(option, Mapping | list | tuple):
            for part in option.items() if isinstance(option, Mapping) else option:
                yield from self._option(part, place)
        elif bytecode.is_users(option):  # a callback, which cannot be traced
            yield _Node(bytecode.listing(option, self._program, self._script))
        elif isinstance(option, float | np.ndarray):
            yield _Node("constant", place=place, constant=option)
        elif isinstance(option, set | frozenset):
            yield _Node(repr(sorted(map(repr, option))))
        elif isinstance(option, type) or not callable(option):
            yield _Node(re.sub(r"(?s)^Wrapped function.*| at 0x[0-9a-f]+", "", repr(option)))

    def _rule(self, eqn: core.JaxprEqn, place: Place) -> list[_Node]:
        """The user's own derivative of a function, which its jaxpr does not show."""
        if eqn.primitive.name not in _CUSTOM_RULES or self._in_rule:
            return []
        if _home(eqn.params["call_jaxpr"]) != USER:
            return []
        avals: list[Any] = [variable.aval for variable in eqn.invars]
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
        first = eqn.params["num_consts"]
        moving = [k for k, x in enumerate(shapes) if k >= first and trees.is_float(x)]

        def total(*args: jax.Array) -> jax.Array:
            return sum((x.sum() for x in evaluate(eqn, *args) if trees.is_float(x)), jnp.zeros(()))

        self._in_rule = True  # a rule usually calls its own function again
        nodes = list(self._option(jax.make_jaxpr(jax.grad(total, moving))(*shapes), place))
        self._in_rule = False
        return nodes

    def _place(self, eqn: core.JaxprEqn, outer: Place) -> Place:
        if outer.package == "jax":  # JAX keeps its own functions' traces, from whoever came first
            return outer
        traceback: Any = eqn.source_info.traceback
        frames = [(x, package_of(x.file_name)) for x in (traceback.frames if traceback else ())]
        frames = [(x, home) for x, home in frames if home not in ("jax", "python")]
        frames = [(x, home) for x, home in frames if x.file_name != __file__]
        own = next((x for x, home in frames if home == USER), None)
        line = line_of(own.file_name, own.line_num, self._script) if own else outer.line
        return Place(line, frames[0][1] if frames else outer.package)


def _constant(value: Any) -> _Node:
    return _Node(f"constant {np.shape(value)}", constant=value)


def _home(jaxpr: Any) -> str:
    """The package of the function that `jaxpr` was traced from."""
    source = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info
    found = re.search(r" at (.*):\d+$", source or "")
    return package_of(found[1]) if found else "jax"


def _inside(jaxpr: Any, place: Place) -> Place:
    return place._replace(package="jax") if _home(jaxpr) == "jax" else place
