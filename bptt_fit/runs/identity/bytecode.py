"""A function that JAX cannot trace, such as `evaluate`, as a `Listing`.

It is the function's instructions, with the values that its names have now, and so on through the
user's other functions that it names. Comments, docstrings and local names leave no mark.
"""

import dis
import functools
import inspect
from argparse import Namespace
from collections.abc import Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from bptt_fit import parts
from bptt_fit.runs.identity import values
from bptt_fit.runs.identity.programs import USER, Listing, Place, line_of, package_of, version_of
from bptt_fit.types import Dynamics

_DEEPEST = 32
_MOST_APART = 64  # numbers in a list; more are kept as one array
_COLLECTING = ("append", "extend", "add", "update", "setdefault", "write")


def is_users(function: Any) -> bool:
    """Whether `function` is one whose code is in no package."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return isinstance(code, CodeType) and package_of(code.co_filename) == USER


def read(function: Any, script: Mapping[str, str]) -> Listing:
    """The program of any callable."""
    program = Listing()
    program.digest = listing(function, program, script)
    return program


def listing(function: Any, program: Listing, script: Mapping[str, str]) -> str:
    """A digest of the instructions. Their constants and lines are added to `program`."""
    program.packages["python"] = version_of("python")
    reader = _Reader(program, script)
    reader.value(function, Place("", USER), 0)
    return values.digest(repr(reader.words).encode())


class _Reader:
    def __init__(self, program: Listing, script: Mapping[str, str]) -> None:
        self.words: list[Any] = []
        self._program, self._script = program, script
        self._seen: dict[int, Any] = {}  # the values are kept, or their ids would be used again

    def value(self, value: Any, place: Place, depth: int) -> None:
        if isinstance(value, PurePath):
            value = value.name if value.suffix else None  # a folder may be moved
        if values.is_data(value) or _is_column(value):
            self.words.append("constant")
            self._program.add(place, value)
        elif id(value) not in self._seen and depth < _DEEPEST:
            self._seen[id(value)] = value
            for inner in self._contents(value, place, depth):
                self.value(inner, place, depth + 1)

    def _contents(self, value: Any, place: Place, depth: int) -> list[Any]:
        """What `value` holds. Of a package's object, that is only what the user put in."""
        match value:
            case Mapping():
                return [x for item in value.items() for x in item]
            case list() | tuple():
                return list(value)
            case set() | frozenset():
                return sorted(value, key=repr)
            case Namespace() | SimpleNamespace():
                return [vars(value)]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case Dynamics():
                return [parts.of_dynamics(value)]
            case parts.Composed() if parts.is_ours(value):
                self._program.packages["bptt_fit"] = version_of("bptt_fit")
                return [x for x in value.parts().values() if not isinstance(x, parts.Default)]
            case parts.Call():
                return [value.function]
            case parts.Within():
                return [value.part]
            case FunctionType() if is_users(value):
                self._visit(value.__code__)
                self._code(value.__code__, _scope(value), depth)
                return [value.__defaults__, value.__kwdefaults__]
            case type() | ModuleType():
                return []  # `_code` follows the attributes that are named
        if "__wrapped__" in dir(value):  # under `jax.jit` or `functools.cache`
            return [value.__wrapped__]
        if isinstance(value, FunctionType) or not _is_users_class(type(value)):
            self.words.append(getattr(value, "__name__", type(value).__name__))
            leaves = jax.tree.leaves(value)
            return _arrays_in(value) if leaves and leaves[0] is value else leaves
        members = inspect.getmembers_static(value)
        return [x for name, x in members if name == "__call__" or not name.startswith("__")]

    def _visit(self, code: CodeType) -> None:
        """All the lines of the body: which of them hold instructions depends on the Python."""
        spans = [(first, last) for first, last, *_ in code.co_positions() if first and last]
        body = [span for span in spans if span[0] > code.co_firstlineno] or spans
        for number in range(min(x[0] for x in body), max(x[1] for x in body) + 1):
            self._program.visit(Place(line_of(code.co_filename, number, self._script), USER))

    def _code(self, code: CodeType, scope: Mapping[str, Any], depth: int) -> None:
        steps = [x for x in dis.get_instructions(code) if x.opname not in ("NOP", "EXTENDED_ARG")]
        outputs = {x.argval for x in steps if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        numbers: dict[Any, int] = {}
        for index, step in enumerate(steps):
            line = step.positions.lineno if step.positions else None
            place = Place(line_of(code.co_filename, line, self._script), USER)
            self.words.append(step.opname)
            if isinstance(step.argval, CodeType):
                self._code(step.argval, scope, depth)
            elif step.opcode in dis.hasconst:
                self.value(step.argval, place, depth + 1)
            elif step.opcode in (*dis.haslocal, *dis.hasfree) or step.opname == "LOAD_GLOBAL":
                names = step.argval if isinstance(step.argval, tuple) else [step.argval]
                self.words += [numbers.setdefault(name, len(numbers)) for name in names]
                is_outer = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
                if is_outer and step.argval not in outputs and not _collects(steps, index):
                    # A builtin, or an enclosing function's local, is known by its name alone.
                    named = step.argval if step.opname == "LOAD_GLOBAL" else None
                    self.value(
                        _named(scope.get(step.argval, named), steps, index), place, depth + 1
                    )
            elif step.opcode not in (*dis.hasjrel, *dis.hasjabs):
                self.words.append(step.argval)


def _arrays_in(value: Any, levels: int = 2) -> list[np.ndarray]:
    """The data of a package's object, such as a table, or a spline and its inner object."""
    package = lambda x: str(type(x).__module__).partition(".")[0]
    if isinstance(value, np.ndarray):
        return [value]
    if package(value) == "pandas" and hasattr(value, "to_numpy"):
        return [value.to_numpy()]
    if not levels or package(value) == "builtins":
        return []
    members = (member for _, member in inspect.getmembers_static(value))
    slots = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
    held = [*members, *(getattr(value, name, None) for name, _ in slots)]
    inner = (x for x in held if isinstance(x, np.ndarray) or package(x) == package(value))
    return [array for x in inner for array in _arrays_in(x, levels - 1)]


def _scope(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    filled = {name: cell.cell_contents for name, cell in cells if "empty" not in repr(cell)}
    return function.__globals__ | filled


def _named(value: Any, steps: list[dis.Instruction], index: int) -> Any:
    """`value`, or for a module or class of the user's, the attribute of it that is then read."""
    for step in steps[index + 1 :]:
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or not _is_users_namespace(value):
            break
        value = getattr(value, step.argval, None)
    return value


def _collects(steps: list[dis.Instruction], index: int) -> bool:
    """Whether the name is loaded to store a result in it, as in `seen.append(x)`."""
    following = steps[index + 1 : index + 3]
    is_method = following[0].opname in ("LOAD_ATTR", "LOAD_METHOD")
    adds = is_method and following[0].argval in _COLLECTING
    return adds or following[-1].opname == "STORE_SUBSCR"


def _is_column(value: Any) -> bool:
    is_long = isinstance(value, list | tuple) and len(value) > _MOST_APART
    return is_long and all(isinstance(x, int | float) for x in value)


def _is_users_namespace(value: Any) -> bool:
    if isinstance(value, Namespace | SimpleNamespace):  # such as the command line's arguments
        return True
    if isinstance(value, ModuleType):
        return package_of(getattr(value, "__file__", None) or "<frozen>") == USER
    return isinstance(value, type) and _is_users_class(value)


def _is_users_class(cls: type) -> bool:
    module = inspect.getmodule(cls)
    return module is None or module.__name__ == "__main__" or _is_users_namespace(module)
