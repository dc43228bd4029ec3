"""The `bptt-fit` command. JAX is imported only once there is something to run."""

import argparse
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from tqdm import tqdm

from bptt_fit import __version__
from bptt_fit.cache import cache_root
from bptt_fit.errors import Error, InputError

_Action: TypeAlias = Callable[[argparse.Namespace, Any, dict[str, Any]], None]
"""What a command does with its arguments, the experiment and the settings given."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 2 for wrong input, 130 after Ctrl-C, 1 for other failures."""
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f"{unknown[0]} is no argument here. Give a setting as --set NAME=VALUE")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            arguments.command(arguments)
    except Error as error:
        _say(f"error: {error}", *getattr(error, "__notes__", ()))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as error:
        notes = getattr(error, "__notes__", ())
        _say("interrupted", *notes, *["The same command goes on from there"] * bool(notes))
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say(f"error: {message}", f"See `{self.prog} --help`")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="bptt-fit", description="Fit a simulation's parameters by backpropagating through it."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    add = _experiment_command(
        commands,
        "run",
        _run,
        "fit an experiment and store the run",
        "Fit an experiment and store the run. Repeat the command to go on with it.",
    )
    add("--iterations", type=int, metavar="N", help="where to stop (default: the experiment's own)")
    add("--out", metavar="FILE", help="default: runs/NAME_SETTINGS_seed=N.h5")

    add = _experiment_command(
        commands,
        "diagnose",
        _diagnose,
        "check an experiment's gradient, and recommend its settings",
        "Scan the window, check the gradient, and recommend a window, clipping and replicas.",
    )
    add(
        "--against",
        choices=["finite-differences", "reweighting"],
        default="finite-differences",
        help="the check (default: finite differences)",
    )
    add("--at", metavar="RUN", help="take this run's settings and final parameters")
    add("--out", metavar="FILE", help="the picture (default: runs/NAME_SETTINGS_diagnosis.png)")
    return parser


def _experiment_command(
    commands: Any, name: str, action: _Action, summary: str, description: str
) -> Callable[..., Any]:
    """Add a command that takes an experiment and its settings. Returns its `add_argument`."""
    parser = commands.add_parser(name, add_help=False, help=summary, description=description)
    parser.set_defaults(command=partial(_with_experiment, action), parser=parser)
    add: Callable[..., Any] = parser.add_argument
    add(
        "target",
        nargs="?",
        metavar="NAME-OR-SCRIPT",
        help="a shipped experiment, or a script with a function `experiment`",
    )
    add(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a setting, as JSON or text; may be repeated",
    )
    add("--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)")
    add("-h", "--help", action="store_true", help="show this, and the experiment's settings")
    return add


def _with_experiment(action: _Action, arguments: argparse.Namespace) -> None:
    from bptt_fit.runs import scripts, settings

    if arguments.target is None:
        names = ", ".join(scripts.shipped())
        if not arguments.help:
            raise InputError(f"name a script, or a shipped experiment: {names}")
        print(f"{arguments.parser.format_help()}\nshipped experiments: {names}")
        return
    _keep_compiled_code()  # before the script runs, so that its own choice wins
    experiment = scripts.find(arguments.target)
    if arguments.help:
        print(f"{arguments.parser.format_help()}\n{_settings_help(experiment)}")
        return
    known, given = settings.declared(experiment), {}
    for assignment in arguments.set:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {assignment!r}")
        given[name] = settings.lookup(known, name).parse(text)
    action(arguments, experiment, given)


def _run(arguments: argparse.Namespace, experiment: Any, given: dict[str, Any]) -> None:
    from bptt_fit.runs import train

    train(experiment, arguments.iterations, arguments.out, seed=arguments.seed, settings=given)


def _diagnose(arguments: argparse.Namespace, experiment: Any, given: dict[str, Any]) -> None:
    from bptt_fit.runs import diagnose, picture, settings, training
    from bptt_fit.store import files, load

    params = None
    if arguments.at:
        try:
            run = load(arguments.at)
        except FileNotFoundError as error:
            raise InputError(str(error)) from None
        params, given = run.params, run.settings | given
    stem = training.default_stem(experiment, settings.resolve(experiment, given))
    path = Path(arguments.out or f"runs/{stem}_diagnosis.png").expanduser()
    against = arguments.against.replace("-", "_")
    found = diagnose(
        experiment, seed=arguments.seed, settings=given, params=params, against=against
    )
    print(found)
    with files.sole_writer(path):
        if picture.save_picture(path, "diagnosis", found.figure):
            print(f"Saved the picture in {path}", file=sys.stderr)


def _settings_help(experiment: Callable[..., Any]) -> str:
    from bptt_fit.runs.settings import REQUIRED, declared, show

    lines = ["settings:"]
    for name, setting in declared(experiment).items():
        default = " (required)" if setting.default is REQUIRED else f"={show(setting.default)}"
        lines.append(f"  {name + default:<20}  {setting.kind}")
    if len(lines) == 1:
        lines.append("  none")
    return "\n".join([*lines, "", inspect.getdoc(experiment) or ""]).rstrip()


def _keep_compiled_code() -> None:
    """Turn JAX's persistent cache on, unless the user has set it up or it cannot be written."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_root() / "xla"
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))


def _say(*sentences: str) -> None:
    """Print one line, clear of the progress bar."""
    line = ". ".join(sentence.rstrip(".") for sentence in sentences)
    tqdm.write(f"bptt-fit: {' '.join(map(str.strip, line.splitlines()))}", file=sys.stderr)
