"""The code that an experiment depends on, to tell when it has been edited.

Comments, docstrings, layout and whatever the function does not use are left out. So a script may
ask for more iterations, or gain a plot, and still go on with its run.
"""

import ast
import dis
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from types import CodeType
from typing import Any

from bptt_fit.runs import scripts


def essence(experiment: Callable[..., Any]) -> str:
    """The statements that `experiment` depends on, with the modules beside its script."""
    file, _ = scripts.origin(experiment)
    function = scripts.unwrapped(experiment)
    if file and file.is_file():
        return "\n".join(_of_script(file, getattr(function, "__qualname__", "").split(".")[0]))
    return "\n".join(_of_cell(function, set()))


def text(experiment: Callable[..., Any]) -> str | None:
    """The whole script, or in a notebook the function, as it was typed."""
    file, _ = scripts.origin(experiment)
    function = scripts.unwrapped(experiment)
    if file and file.is_file():
        return decode_source(file.read_bytes())
    with suppress(OSError, TypeError):  # typed at a prompt that keeps no source
        return inspect.getsource(function)
    return None


def _of_script(file: Path, name: str) -> Iterator[str]:
    module = _parsed(file.read_bytes())
    statements = [node for node in module.body if not _is_main_block(node)]
    if not any(name in _assigned(node) for node in statements):
        statements = module.body  # it is defined in that block, or has no name
    needed, used = {name}, [name == "<lambda>"] * len(statements)
    while more := [k for k, s in enumerate(statements) if not used[k] and _assigned(s) & needed]:
        for k in more:
            used[k] = True
            needed |= _loaded(compile(ast.Module([statements[k]], []), file, "exec"))
    kept = [node for node, is_used in zip(statements, used, strict=True) if is_used]
    yield from map(ast.unparse, kept)
    yield from _neighbours(ast.Module(kept, []), file.parent, {file})


def _neighbours(module: ast.Module, folder: Path, seen: set[Path]) -> Iterator[str]:
    """The modules in `folder` that `module` imports, and those that they do."""
    for node in ast.walk(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = getattr(node, "module", None) or ""
            for name in [base, *(f"{base}.{alias.name}".strip(".") for alias in node.names)]:
                file = folder / f"{name.replace('.', '/')}.py"
                if file not in seen and file.is_file():
                    seen.add(file)
                    yield ast.unparse(neighbour := _parsed(file.read_bytes()))
                    yield from _neighbours(neighbour, folder, seen)


def _of_cell(function: Any, seen: set[str]) -> Iterator[str]:
    """A notebook has no file: take the function, and the functions and numbers that it names."""
    if not inspect.isfunction(function):
        return
    with suppress(OSError, SyntaxError):
        yield ast.unparse(_parsed(textwrap.dedent(inspect.getsource(function))))
    for name in sorted(_loaded(function.__code__) & function.__globals__.keys() - seen):
        seen.add(name)
        value = inspect.unwrap(x) if callable(x := function.__globals__[name]) else x
        if isinstance(value, int | float | str):
            yield f"{name} = {value!r}"
        elif getattr(value, "__globals__", None) is function.__globals__:
            yield from _of_cell(value, seen)


def _parsed(source: str | bytes) -> ast.Module:
    module = ast.parse(source)
    for node in ast.walk(module):
        kinds = ast.Module, ast.ClassDef, ast.FunctionDef
        if isinstance(node, kinds) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return module


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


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
