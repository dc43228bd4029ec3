"""Finding a user's `experiment` function, and calling it."""

import copy
import dis
import functools
import importlib
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from bptt_fit import experiments
from bptt_fit.errors import InputError, MissingFileError
from bptt_fit.runs.definition import settings
from bptt_fit.runs.definition.experiment import Experiment

PREFIX = "_bptt_fit_script_"
"""Of a script's module, so that one called, say, random.py does not replace that module."""


class Packed:
    """An experiment with its script as it is now, for a process that cannot read that later."""

    def __init__(self, experiment: Callable[..., Any]) -> None:
        self.text = text(experiment)
        self.__wrapped__ = experiment
        self.__signature__ = settings.signature(experiment)  # its annotations may name globals

    def __call__(self, **values: Any) -> Any:
        return self.__wrapped__(**values)


def shipped() -> list[str]:
    """The names of the experiments that come with the package."""
    modules = pkgutil.iter_modules(experiments.__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def find(target: str) -> Callable[..., Experiment]:
    """The function `experiment` of a shipped experiment's name, or of a script's path."""
    path = Path(target).expanduser()
    if target in shipped():
        module = importlib.import_module(f"{experiments.__name__}.{target}")
    elif path.suffix == ".h5":
        raise InputError(f"{target} is a stored run. Name its script, or its shipped experiment")
    elif path.is_file():
        module = _execute(path.resolve())
    else:
        raise InputError(
            f"{target!r} is neither a script nor a shipped experiment ({', '.join(shipped())})"
        )
    if not callable(getattr(module, "experiment", None)):
        raise InputError(
            f"{target} has no function `experiment`: define one that returns a bf.Experiment"
        )
    return module.experiment


def checked(experiment: Any) -> Callable[..., Experiment]:
    """Refuse an `Experiment` in place of the function that returns it."""
    if not callable(experiment):
        raise TypeError(
            f"pass the function that returns an Experiment, not {type(experiment).__name__}: "
            'write `experiment` with no call, and choose its arguments by settings={"kT": 0.4}'
        )
    function: Callable[..., Experiment] = experiment
    return function


def unwrapped(experiment: Callable[..., Any]) -> Callable[..., Any]:
    """The function under any decorators and `functools.partial`."""
    function: Callable[..., Any] = inspect.unwrap(experiment)
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    return function


def origin(experiment: Callable[..., Any]) -> tuple[Path | None, str]:
    """The file that defines `experiment` (none in a notebook), and its name there."""
    function = unwrapped(experiment)
    file = getattr(function, "__globals__", {}).get("__file__")
    return Path(file) if file else None, getattr(function, "__name__", type(function).__name__)


def text(experiment: Callable[..., Any]) -> str | None:
    """The whole script, or in a notebook the function, as it was typed."""
    if isinstance(experiment, Packed):
        return experiment.text
    (file, _), function = origin(experiment), unwrapped(experiment)
    if file and file.is_file():
        return _first_read(function, file)
    with suppress(OSError, TypeError):  # typed at a prompt that keeps no source
        return inspect.getsource(function)
    return None


@functools.lru_cache(16)
def _first_read(function: Callable[..., Any], file: Path) -> str:
    """Kept for each function, since editing its file does not change a running script."""
    return decode_source(file.read_bytes())


def build(experiment: Callable[..., Experiment], values: Mapping[str, Any]) -> Experiment:
    """Call `experiment`. If it rejects the settings chosen, the error names them."""
    try:
        built = experiment(**copy.deepcopy(values))  # the originals are recorded
    except FileNotFoundError as error:
        cure = f"A relative path starts from {Path.cwd()}"
        raise MissingFileError(f"{_with_chosen(experiment, values)}{error}. {cure}") from error
    except ValueError as error:
        chosen = _with_chosen(experiment, values)
        if not chosen or not _deliberate(error, origin(experiment)[0]):
            raise
        raise InputError(f"{chosen}{error}") from error
    if not isinstance(built, Experiment):
        raise InputError(f"`experiment` must return a bf.Experiment, not {type(built).__name__}")
    return built


def _with_chosen(experiment: Callable[..., Experiment], values: Mapping[str, Any]) -> str:
    """The start of a message that names the settings away from their defaults, if any are."""
    chosen = settings.chosen(experiment, values)
    names = ", ".join(f"{name}={settings.show(value)}" for name, value in chosen.items())
    return f"with {names}: " if chosen else ""


def _execute(path: Path) -> types.ModuleType:
    """Run a script as `python` would, but not as `__main__`."""
    module = types.ModuleType(f"{PREFIX}{path.stem.replace('.', '_')}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _deliberate(error: Exception, script: Path | None) -> bool:
    """Whether a `raise` in the script or in this package made `error`.

    One from a bad unpacking, or from deep in NumPy, is a bug and needs its traceback.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    frame = last.tb_frame
    ours = frame.f_globals.get("__name__", "").startswith("bptt_fit.")
    theirs = script is not None and Path(frame.f_code.co_filename).parent == script.parent
    return (ours or theirs) and frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
