"""The code that an experiment depends on, to tell when it has been edited.

Comments, docstrings, layout and whatever the function does not use are left out. So a script may
ask for more iterations, or gain a plot, and still go on with its run.
"""

import ast
import dis
import functools
import inspect
import json
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from types import CodeType
from typing import Any

from bptt_fit.runs import scripts, settings

_RUNNERS = ("train", "diagnose", "sweep", "search")


class Packed:
    """An experiment with its code as it is now, for a process that cannot read that code later."""

    def __init__(self, experiment: Callable[..., Any]) -> None:
        self.code, self.text = essence(experiment), text(experiment)
        self.__wrapped__ = experiment
        self.__signature__ = settings.signature(experiment)  # its annotations may name globals

    def __call__(self, **values: Any) -> Any:
        return self.__wrapped__(**values)


def essence(experiment: Callable[..., Any]) -> str:
    """The statements that `experiment` depends on, with the modules beside its script."""
    if isinstance(experiment, Packed):
        return experiment.code
    file, _ = scripts.origin(experiment)
    function = scripts.unwrapped(experiment)
    if not (file and file.is_file()):
        return "\n".join(_of_value("", experiment, getattr(function, "__globals__", {}), set()))
    names = {name for name, value in function.__globals__.items() if value is experiment}
    names.add(function.__qualname__.split(".")[0])
    return _of_script(function, file, frozenset(names))


def text(experiment: Callable[..., Any]) -> str | None:
    """The whole script, or in a notebook the function, as it was typed."""
    if isinstance(experiment, Packed):
        return experiment.text
    file, _ = scripts.origin(experiment)
    function = scripts.unwrapped(experiment)
    if file and file.is_file():
        return _script(function, file)
    with suppress(OSError, TypeError):  # typed at a prompt that keeps no source
        return inspect.getsource(function)
    return None


# Both are kept for each function, since editing its file does not change a running script.
@functools.lru_cache(16)
def _script(function: Callable[..., Any], file: Path) -> str:
    return decode_source(file.read_bytes())


@functools.lru_cache(16)
def _of_script(function: Callable[..., Any], file: Path, names: frozenset[str]) -> str:
    body = _parsed(_script(function, file)).body
    opened = lambda node: node.body if _is_main_block(node) else [node]
    statements = [statement for node in body for statement in opened(node)]
    runs = [any(map(_is_run, ast.walk(statement))) for statement in statements]
    plain = [isinstance(s, ast.Expr | ast.Assign | ast.For) for s in statements]
    end = next((k for k, run in enumerate(runs) if run and plain[k]), len(statements))
    # What is called after the fit, such as a plot, cannot have changed it.
    affected = [
        _assigned(s) | (_called_on(s) if k < end else set()) for k, s in enumerate(statements)
    ]
    needed, used = {*names, "*"}, [run and "<lambda>" in names for run in runs]
    while True:
        kept = [statement for statement, is_used in zip(statements, used, strict=True) if is_used]
        needed |= _loaded(compile(ast.Module(kept, []), file, "exec"))
        if (
            more := [was or bool(x & needed) for was, x in zip(used, affected, strict=True)]
        ) == used:
            break
        used = more
    module = ast.Module(kept, [])
    return "\n".join([ast.unparse(module), *_neighbours(module, file, file.parent, {file})])


def _neighbours(module: ast.Module, file: Path, folder: Path, seen: set[Path]) -> Iterator[str]:
    """The modules under the script's `folder` that `module` imports, and those that they do."""
    for node in ast.walk(module):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, base = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            place = file.parents[level - 1] if level else folder
            parts = f"{base}.{alias.name}".strip(".").split(".")
            for part in parts * (parts[0] != "bptt_fit"):  # a script may lie beside a checkout
                place /= part
                for other in (place.with_suffix(".py"), place / "__init__.py"):
                    if other not in seen and other.is_file():
                        seen.add(other)
                        body = [
                            s for s in _parsed(other.read_bytes()).body if not _is_main_block(s)
                        ]
                        yield ast.unparse(neighbour := ast.Module(body, []))
                        yield from _neighbours(neighbour, other, folder, seen)


def _of_value(name: str, value: Any, notebook: dict[str, Any], seen: set[str]) -> Iterator[str]:
    """A notebook has no file: take a function, and the code and plain data that it names."""
    if isinstance(value, functools.partial):
        yield from _of_value(name, [value.args, value.keywords], notebook, seen)
        yield from _of_value(name, value.func, notebook, seen)
    elif inspect.isclass(value) and value.__module__ == notebook.get("__name__"):
        for member, content in vars(value).items():
            if inspect.isfunction(content) or not member.startswith("__"):
                yield from _of_value(f"{name}.{member}", content, notebook, seen)
    elif not callable(value):
        with suppress(TypeError, ValueError):
            yield f"{name} = {json.dumps(value)}"
    elif getattr(function := inspect.unwrap(value), "__globals__", None) is notebook:
        with suppress(OSError, SyntaxError):
            yield ast.unparse(_parsed(textwrap.dedent(inspect.getsource(function))))
        for other in sorted(_loaded(function.__code__) & notebook.keys()):
            if other not in seen:
                seen.add(other)
                yield from _of_value(other, notebook[other], notebook, seen)


def _parsed(source: str | bytes) -> ast.Module:
    """With no docstrings, and nothing in a call of `train` but the experiment."""
    module = ast.parse(source)
    for node in ast.walk(module):
        kinds = ast.Module, ast.ClassDef, ast.FunctionDef
        if isinstance(node, kinds) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass(lineno=1, col_offset=0)]
        elif isinstance(node, ast.Call) and _is_run(node):
            node.args, node.keywords = node.args[:1], []
    return module


def _is_run(node: ast.AST) -> bool:
    forms = [f"{module}{name}" for name in _RUNNERS for module in ("", "bf.", "bptt_fit.")]
    return isinstance(node, ast.Call) and ast.unparse(node.func) in forms


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _called_on(statement: ast.stmt) -> set[str]:
    """`table` for the statement `table.update(...)`, and `np` for `np.random.seed(...)`."""
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return set()
    return {node.id for node in ast.walk(statement.value.func) if isinstance(node, ast.Name)}


def _assigned(statement: ast.AST) -> set[str]:
    """The module's names that the statement binds, or whose contents it assigns to."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {(statement.asname or statement.name).split(".")[0]}
    if isinstance(statement, ast.comprehension):
        return set()
    if isinstance(getattr(statement, "ctx", None), ast.Store):
        return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return {name for child in ast.iter_child_nodes(statement) for name in _assigned(child)}


def _loaded(code: CodeType) -> set[str]:
    """The global names that the code reads, in its inner functions too."""
    reads = (x for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (_loaded(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {x.argval for x in reads}.union(*inner)
