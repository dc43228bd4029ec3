"""Straight-line scalar programs, simplified as they are built.

There is one type, the kernel's real. Integers are whole reals and booleans are 0 or 1. Equal
expressions are one node. Signs and factors of two ride beside the nodes, where they are exact, and
cost nothing until a sum takes them in.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_NODES = 60_000

# Constant factors in a row are merged up to this size; past it, they could leave float32's range.
_LARGEST_FACTOR = 2.0**20
_CARRIED = {2.0**k for k in range(-4, 5)}

_COMPARISONS = {"<": np.less, "<=": np.less_equal, "==": np.equal}

_FUNCTIONS: dict[str, Callable[..., float]] = {
    "reciprocal": np.reciprocal,
    "divide": np.divide,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "pow": np.power,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "atan2": np.arctan2,
    "erf": math.erf,
    "erfc": math.erfc,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "floor": np.floor,
    "trunc": np.trunc,
    "rint": np.rint,
    "fmod": np.fmod,
    "frozen": lambda x: x,
}


class UnsupportedError(Exception):
    """The fused back end cannot run this; the message gives the cause."""


@dataclass(frozen=True, slots=True)
class Value:
    """`factor` times a node. Only node 0, which is one, takes other than a small power of two."""

    factor: float
    node: int = 0

    @property
    def is_constant(self) -> bool:
        return self.node == 0


ZERO, ONE = Value(0.0), Value(1.0)


def is_plain_number(x: float) -> bool:
    """Whether `x` is part of a formula's shape. Code is the same for any other value in a place."""
    return abs(x) in (0, 0.5, 1, 2) or not math.isfinite(x)


class Node(NamedTuple):
    op: str
    args: tuple[Value, ...] = ()
    tag: Hashable = None


class Graph:
    """Nodes in an order in which each follows its arguments."""

    def __init__(self) -> None:
        self.nodes = [Node("one")]
        self.is_uniform = [True]
        """Whether a node is the same in every lane."""
        self._numbers: dict[Node, int] = {}

    def node(self, op: str, args: Iterable[Value] = (), tag: Hashable = None) -> Value:
        node = Node(op, tuple(args), tag)
        if node not in self._numbers:
            if len(self.nodes) >= MAX_NODES:
                raise UnsupportedError(
                    f"it unrolls into more than {MAX_NODES:,} scalar operations, with its "
                    "derivatives; make it smaller, or tabulate it with a spline"
                )
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
            self.is_uniform.append(
                op != "input" and all(self.is_uniform[arg.node] for arg in node.args)
            )
        return Value(1.0, self._numbers[node])

    def input(self, name: Hashable) -> Value:
        """A number that differs between lanes."""
        return self.node("input", tag=name)

    def scale(self, factor: float, value: Value) -> Value:
        product = factor * value.factor
        if value.is_constant:
            return Value(product if factor and value.factor else 0.0)
        if abs(product) in _CARRIED:
            return Value(product, value.node)
        return self._times(factor, value) if factor else ZERO

    def _times(self, factor: float, value: Value) -> Value:
        """As a node of its own, which takes in the value's factors."""
        product = factor * value.factor
        op, args, _ = self.nodes[value.node]
        if op == "mul" and args[0].is_constant:
            merged = product * args[0].factor
            if 1 / _LARGEST_FACTOR <= abs(merged) <= _LARGEST_FACTOR:
                return self._times(merged, args[1])
        scaled = self.node("mul", (Value(abs(product)), Value(1.0, value.node)))
        return Value(math.copysign(1.0, product), scaled.node)

    def add(self, a: Value, b: Value) -> Value:
        if a == ZERO or b == ZERO:
            return b if a == ZERO else a
        if a.node == b.node:
            return self.scale(a.factor + b.factor, Value(1.0, a.node))
        if a.node < b.node:
            a, b = b, a
        terms = Value(1.0, a.node), Value(b.factor / a.factor, b.node)
        return Value(a.factor, self.node("add", terms).node)

    def sub(self, a: Value, b: Value) -> Value:
        return self.add(a, self.scale(-1.0, b))

    def sum(self, values: Iterable[Value]) -> Value:
        total = ZERO
        for value in values:
            total = self.add(total, value)
        return total

    def mul(self, a: Value, b: Value) -> Value:
        if a.node > b.node:
            a, b = b, a
        if a.is_constant:
            is_carried = is_plain_number(a.factor) or b.is_constant
            return self.scale(a.factor, b) if is_carried else self._times(a.factor, b)
        product = self.node("mul", (Value(1.0, a.node), Value(1.0, b.node)))
        return self.scale(a.factor * b.factor, product)

    def reciprocal(self, a: Value) -> Value:
        if a.is_constant:
            return self.call("reciprocal", a)
        return self.scale(1 / a.factor, self.call("reciprocal", Value(1.0, a.node)))

    def div(self, a: Value, b: Value) -> Value:
        """Through the reciprocal, which the derivatives and other quotients then share."""
        return self.mul(a, self.reciprocal(b))

    def power(self, a: Value, exponent: int) -> Value:
        if exponent < 0:
            return self.power(self.reciprocal(a), -exponent)
        if exponent < 2:
            return a if exponent else ONE
        half = self.power(a, exponent // 2)
        square = self.mul(half, half)
        return self.mul(square, a) if exponent % 2 else square

    def call(self, function: str, *args: Value) -> Value:
        if all(arg.is_constant for arg in args):
            with np.errstate(all="ignore"):
                return Value(float(_FUNCTIONS[function](*(arg.factor for arg in args))))
        if function == "abs":
            return Value(abs(args[0].factor), self.node("abs", [Value(1.0, args[0].node)]).node)
        if function in ("max", "min"):
            args = tuple(sorted(args, key=lambda arg: (-arg.node, arg.factor)))
        return self.node(function, args)

    def where(self, left: Value, comparison: str, right: Value, yes: Value, no: Value) -> Value:
        """`yes` where the comparison holds and `no` elsewhere, NaN included."""
        if left.is_constant and right.is_constant:
            return yes if _COMPARISONS[comparison](left.factor, right.factor) else no
        if yes == no:
            return yes
        return self.node("where", (left, right, yes, no), comparison)

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        """`yes` where the boolean `condition` is 1."""
        op, args, comparison = self.nodes[condition.node]
        if op == "where" and condition.factor == 1 and set(args[2:]) == {ZERO, ONE}:
            branches = (yes, no) if args[2] == ONE else (no, yes)
            return self.where(args[0], str(comparison), args[1], *branches)
        return self.where(condition, "==", ZERO, no, yes)

    def operands(self, number: int) -> tuple[Value, ...]:
        """What a node's value is computed from: a custom rule's inputs matter only to calculus."""
        node = self.nodes[number]
        return node.args[:1] if node.op == "custom" else node.args

    def needed_for(self, values: Iterable[Value], *, calculus: bool = False) -> list[int]:
        """The nodes that `values` depend on, in order."""
        needed: set[int] = set()
        pending = [value.node for value in values]
        while pending:
            number = pending.pop()
            if number and number not in needed:
                needed.add(number)
                args = self.nodes[number].args if calculus else self.operands(number)
                pending.extend(arg.node for arg in args)
        return sorted(needed)
