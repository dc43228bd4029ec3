"""The `bptt-fit` command. JAX is imported only once there is something to run."""

import argparse
import gc
import signal
import warnings
from collections.abc import Sequence
from typing import NoReturn

from bptt_fit import __version__
from bptt_fit.cli import fitting, reading, sweeping
from bptt_fit.cli.console import say
from bptt_fit.errors import Error, InputError

_TERMINATED = 128 + signal.SIGTERM


def command() -> int:
    """`main`, in a process of its own. Collecting garbage less often saves a second or two."""
    gc.set_threshold(100_000)
    try:
        return main()
    finally:
        gc.freeze()  # or the exit would look through all that JAX has made


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 2 for wrong input, 128 + a signal that stopped it, else 1."""
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        hint = ". Give a setting as --set NAME=VALUE" if "set" in arguments else ""
        parser.error(f"{unknown[0]} is no argument here{hint}")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            arguments.command(arguments)
    except Error as error:
        say(f"error: {error}", *getattr(error, "__notes__", ()))
        return 2 if isinstance(error, InputError) else 1
    except (KeyboardInterrupt, SystemExit) as error:
        notes = getattr(error, "__notes__", ())
        if isinstance(error, SystemExit) and error.code != _TERMINATED:
            raise
        if notes:
            notes = [*notes, "The same command goes on from there"]
        say("interrupted", *notes)
        return _TERMINATED if isinstance(error, SystemExit) else 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message}", f"See `{self.prog} --help`")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="bptt-fit", description="Fit a simulation's parameters by backpropagating through it."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fitting.add_commands(commands)
    sweeping.add_commands(commands)
    reading.add_commands(commands)
    return parser
