"""`run` and `diagnose`, the commands that take an experiment."""

import argparse
import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from bptt_fit.cache import cache_root, made_writable
from bptt_fit.cli import devices
from bptt_fit.errors import InputError

_Action: TypeAlias = Callable[[argparse.Namespace, Any, dict[str, Any]], None]
"""What a command does with its arguments, the experiment and the settings given."""


def add_commands(commands: Any) -> None:
    """Add them to argparse's subparsers."""
    add = experiment_command(
        commands,
        "run",
        _run,
        "fit an experiment and store the run",
        "Fit an experiment and store the run. Repeat the command to go on with it.",
    )
    add("--out", metavar="FILE", help="default: runs/NAME_SETTINGS_seed=N.h5")
    training_options(add)
    devices.add_arguments(add)

    add = experiment_command(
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


def training_options(add: Callable[..., Any]) -> None:
    """Add the options that are passed on to `train`."""
    add(
        "--iterations",
        type=int,
        metavar="N",
        help="where to stop (default: the script's, or at convergence)",
    )
    add(
        "--record",
        action="append",
        default=[],
        choices=["gradients", "snapshots"],
        help="also keep these of each iteration; may be repeated",
    )
    add(
        "--trajectory",
        type=int,
        metavar="STRIDE",
        help="record a replica under the final parameters, every STRIDE steps",
    )
    add("--allow-edits", action="store_true", help="go on though what the run computes has changed")


def training_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """The values of `training_options`, and `--out`."""
    names = ("iterations", "out", "record", "trajectory", "allow_edits")
    return {name: getattr(arguments, name) for name in names}


def experiment_command(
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
    if arguments.target is not None and not arguments.help:
        _start_building()
    from bptt_fit.runs.definition import scripts, settings

    if arguments.target is None:
        names = ", ".join(scripts.shipped())
        if not arguments.help:
            raise InputError(f"name a script, or a shipped experiment: {names}")
        print(f"{arguments.parser.format_help()}\nshipped experiments: {names}")
        return
    if "devices" in arguments:  # before the script, which may start JAX
        arguments.mesh = devices.mesh(arguments)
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


def _start_building() -> None:
    """Most experiments need the kernel's runtime, and a core is idle while the rest is imported."""
    import numpy as np

    from bptt_fit.kernels import can_compile, loading

    # Without a cache it would be built in vain at every start.
    if made_writable(cache_root() / "kernels") and can_compile():
        loading.start_runtime(np.dtype(np.float32))


def _run(arguments: argparse.Namespace, experiment: Any, given: dict[str, Any]) -> None:
    from bptt_fit.runs import train

    options = training_arguments(arguments)
    train(experiment, seed=arguments.seed, settings=given, mesh=arguments.mesh, **options)


def _diagnose(arguments: argparse.Namespace, experiment: Any, given: dict[str, Any]) -> None:
    from bptt_fit.runs import diagnose
    from bptt_fit.runs.definition import naming, settings
    from bptt_fit.store import files, load, picture

    params = None
    if arguments.at:
        run = load(arguments.at)
        params, given = run.params, run.settings | given
    stem = naming.default_stem(experiment, settings.resolve(experiment, given))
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
    from bptt_fit.runs.definition.settings import REQUIRED, declared, show

    lines = ["settings:"]
    for name, setting in declared(experiment).items():
        default = " (required)" if setting.default is REQUIRED else f"={show(setting.default)}"
        lines.append(f"  {name + default:<20}  {setting.kind}")
    if len(lines) == 1:
        lines.append("  none")
    return "\n".join([*lines, "", inspect.getdoc(experiment) or ""]).rstrip()
