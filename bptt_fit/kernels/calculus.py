"""Derivatives of a scalar graph, with JAX's conventions at kinks and ties."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from bptt_fit.kernels.graph import ONE, ZERO, Graph, Value

_HALF = Value(0.5)


def gradient(
    graph: Graph, seeds: Iterable[tuple[Value, Value]], is_target: Callable[[int], bool]
) -> dict[int, Value]:
    """Reverse mode: the derivative of Σ output × cotangent in each node that `is_target`."""
    seeds = list(seeds)
    order = graph.needed_for((output for output, _ in seeds), calculus=True)
    active: set[int] = set()
    for number in order:
        if is_target(number) or any(arg.node in active for _, arg in _moving(graph, number)):
            active.add(number)

    cotangents: dict[int, Value] = {}

    def receive(value: Value, cotangent: Value) -> None:
        share = graph.scale(value.factor, cotangent)
        cotangents[value.node] = graph.add(cotangents.get(value.node, ZERO), share)

    for output, cotangent in seeds:
        if output.node in active:
            receive(output, cotangent)
    for number in reversed(order):
        cotangent = cotangents.get(number, ZERO)
        if cotangent != ZERO and not is_target(number):
            for position, arg in _moving(graph, number):
                if arg.node in active:
                    receive(arg, _chain(graph, number, position, cotangent))
    return {n: value for n, value in cotangents.items() if is_target(n) and value != ZERO}


def directional(graph: Graph, output: Value, direction: Mapping[int, Value]) -> Value:
    """Forward mode: the derivative of `output` as the nodes in `direction` move along it."""
    tangents = dict(direction)
    for number in graph.needed_for([output], calculus=True):
        if number not in tangents:
            tangent = graph.sum(
                _chain(graph, number, position, graph.scale(arg.factor, tangents[arg.node]))
                for position, arg in _moving(graph, number)
                if arg.node in tangents
            )
            if tangent != ZERO:
                tangents[number] = tangent
    return graph.scale(output.factor, tangents.get(output.node, ZERO))


def _moving(graph: Graph, number: int) -> Sequence[tuple[int, Value]]:
    """The arguments, with their positions, through which a derivative passes."""
    op, args, _ = graph.nodes[number]
    if op in ("floor", "trunc", "rint", "frozen", "lookup"):
        return ()
    if op == "mul" and args[0] == args[1]:
        return [(0, args[0])]
    return list(enumerate(args))[{"where": 2, "custom": 1}.get(op, 0) :]


def _chain(graph: Graph, number: int, position: int, change: Value) -> Value:
    """`change` times a node's slope in one argument. Scalars make both modes the same."""
    op, args, tag = graph.nodes[number]
    if op == "where":
        # A selection, not a product: the branch not taken may be NaN.
        branches = (change, ZERO) if position == 2 else (ZERO, change)
        return graph.where(args[0], str(tag), args[1], *branches)
    return graph.mul(change, _slope(graph, number, position))


def _slope(g: Graph, number: int, position: int) -> Value:
    op, args, tag = g.nodes[number]
    y, x, other = Value(1.0, number), args[position], args[position - 1]
    match op:
        case "add":
            return ONE
        case "mul":
            return g.scale(2.0, x) if x == other else other
        case "reciprocal":
            return g.scale(-1.0, g.mul(y, y))
        case "divide":
            return g.div(g.scale(-1.0, y), x) if position else g.reciprocal(other)
        case "sqrt":
            return g.div(_HALF, y)
        case "exp":
            return y
        case "expm1":
            return g.add(y, ONE)
        case "log":
            return g.reciprocal(x)
        case "log1p":
            return g.reciprocal(g.add(x, ONE))
        case "pow" if position == 0:
            return g.mul(other, g.call("pow", x, g.sub(other, ONE)))
        case "pow":
            return g.mul(y, g.call("log", g.where(other, "==", ZERO, ONE, other)))
        case "logistic":
            return g.mul(y, g.sub(ONE, y))
        case "tanh":
            return g.sub(ONE, g.mul(y, y))
        case "sin":
            return g.call("cos", x)
        case "cos":
            return g.scale(-1.0, g.call("sin", x))
        case "atan2":
            square = g.add(g.mul(x, x), g.mul(other, other))
            return g.scale(-1.0 if position else 1.0, g.div(other, square))
        case "erf" | "erfc":
            height = (2 if op == "erf" else -2) / math.sqrt(math.pi)
            return g.scale(height, g.call("exp", g.scale(-1.0, g.mul(x, x))))
        case "abs":
            return g.where(ZERO, "<=", x, ONE, Value(-1.0))
        case "max" | "min":
            return g.where(x, "==", y, g.where(other, "==", y, _HALF, ONE), ZERO)
        case "fmod":
            return g.scale(-1.0, g.call("trunc", g.call("divide", other, x))) if position else ONE
        case "custom" if callable(tag):
            slopes: Sequence[Value] = tag()
            return slopes[position - 1]
    raise AssertionError(f"no derivative for {op}")
