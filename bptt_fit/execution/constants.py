"""Take a program's numbers out of its code, so that the cache serves any other values of them.

A sweep over a target, or an edit to a number in the energy, then compiles nothing again.
"""

from typing import Any

import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func, stablehlo

from bptt_fit.kernels.graph import is_plain_number

ROOM = 32_771  # a length that nothing else has, by which the argument is found
_LARGEST_ARRAY = 2**12

# The regions of any other operation, such as a sort's comparison, cannot see a function's inputs.
_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")


def move_to_argument(module: ir.Module, dtype: Any) -> np.ndarray:
    """Has the program read its constants from its argument `[ROOM]`, and returns its value."""
    with module.context, ir.Location.unknown():
        mover = _Mover(module, dtype)
        body = mover.symbols["main"].regions[0].blocks[0]
        # JAX puts arguments of its own first, such as a token for an ordered print.
        mover.rewrite(body, next(x for x in body.arguments if f"<{ROOM}xf" in str(x.type)))
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
    return mover.values


class _Mover:
    def __init__(self, module: ir.Module, dtype: Any) -> None:
        self.symbols, self.values = ir.SymbolTable(module.operation), np.zeros(ROOM, dtype)
        self._used = 0
        self._copies: dict[str, str] = {}

    def rewrite(self, block: ir.Block, argument: ir.Value) -> None:
        for operation in [view.operation for view in block.operations]:
            if (name := operation.name) == "stablehlo.constant":
                self._move(operation, argument)
            elif name == "func.call" and len(operation.attributes) == 1:
                self._pass_on(operation, argument)
            elif name in _CONTROL_FLOW:
                for region in operation.regions:
                    self.rewrite(region.blocks[0], argument)

    def _move(self, constant: Any, argument: ir.Value) -> None:
        numbers, kind = _numbers(constant), constant.result.type
        if numbers is None or (end := self._used + numbers.size) > ROOM:
            return
        self.values[self._used : end] = numbers.ravel()
        with ir.InsertionPoint(constant):
            piece = stablehlo.slice(argument, [self._used], [end], [1])
            flat = ir.RankedTensorType.get([numbers.size], kind.element_type)
            _replace(constant, [stablehlo.reshape(kind, stablehlo.convert(flat, piece))])
        self._used = end

    def _pass_on(self, call: Any, argument: ir.Value) -> None:
        name = self._with_argument(ir.FlatSymbolRefAttr(call.attributes["callee"]).value, argument)
        with ir.InsertionPoint(call), call.location:
            new = func.CallOp([x.type for x in call.results], name, [*call.operands, argument])
        _replace(call, new.results)

    def _with_argument(self, name: str, argument: ir.Value) -> str:
        """A copy of the function, since something other than a call may name it too."""
        if name not in self._copies:
            original = self.symbols[name]
            copy: Any = original.operation.clone(ir.InsertionPoint(original))
            copy.attributes["sym_name"] = ir.StringAttr.get(f"{name}.moved")
            signature = ir.FunctionType.get([*copy.type.inputs, argument.type], copy.type.results)
            copy.attributes["function_type"] = ir.TypeAttr.get(signature)
            if "arg_attrs" in copy.attributes:
                copy.attributes["arg_attrs"] += [ir.DictAttr.get()]
            body = copy.regions[0].blocks[0]
            self._copies[name] = f"{name}.moved"
            self.rewrite(body, body.add_argument(argument.type, copy.location))
        return self._copies[name]


def _numbers(constant: Any) -> np.ndarray | None:
    """Those of a constant that can be moved, and that XLA could not have simplified away."""
    kind = constant.result.type
    if (
        str(kind.element_type) not in ("f32", "f64")
        or not 0 < np.prod(kind.shape) <= _LARGEST_ARRAY
    ):
        return None
    numbers = np.array(ir.DenseElementsAttr(constant.attributes["value"]))
    is_exponent = any(use.owner.name == "stablehlo.power" for use in constant.result.uses)
    return None if is_exponent or all(map(is_plain_number, numbers.flat)) else numbers


def _replace(operation: Any, values: Any) -> None:
    for old, new in zip(operation.results, values, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()
