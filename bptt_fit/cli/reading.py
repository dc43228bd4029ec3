"""`show` and `export`, the commands that take a run. They need no JAX."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from bptt_fit.errors import InputError


def add_commands(commands: Any) -> None:
    """Add them to argparse's subparsers."""
    show = commands.add_parser(
        "show",
        help="print a run's summary and write its report, or print a sweep's table",
        description="Print a run's summary, and write a one-page report. Of a sweep's folder, "
        "print the table. Either may be live.",
    )
    show.set_defaults(command=_show)
    show.add_argument("run", metavar="RUN")
    show.add_argument("--out", metavar="FILE", help="the report (default: RUN_report.png)")

    export = commands.add_parser(
        "export",
        help="write a run's particles, potential or history for another tool",
        description="Write part of a run for another tool.",
    )
    export.set_defaults(command=_export)
    add = export.add_argument
    add("run", metavar="RUN")
    add(
        "out",
        metavar="FILE",
        help=".gsd, .h5md or .xyz: particles; .table: the potential, for LAMMPS; .csv: the "
        "history, or the table of a sweep's folder; no suffix: a coarse-grained model's folder",
    )
    add(
        "--source",
        choices=["trajectory", "snapshot", "evaluation"],
        help="which particles (default: the first of these that the run has)",
    )
    add("--overwrite", action="store_true", help="replace FILE if it is there")


def _show(arguments: argparse.Namespace) -> None:
    from bptt_fit.store import files, folder, picture

    print(run := folder.load(arguments.run), flush=True)
    if isinstance(run, folder.Sweep):
        if arguments.out:
            raise InputError("a sweep has no report: drop --out, or name one of its runs")
        print(folder.overview(run))
        return
    from bptt_fit.plot import report

    path = Path(arguments.out or run.path.with_name(f"{run.path.stem}_report.png")).expanduser()
    with files.sole_writer(path):
        if picture.save_picture(path, "report", partial(report, run)):
            print(f"Saved the report in {path}", file=sys.stderr)


def _export(arguments: argparse.Namespace) -> None:
    from bptt_fit.exchange import export

    export(arguments.run, arguments.out, source=arguments.source, overwrite=arguments.overwrite)
    print(f"Saved {arguments.out}", file=sys.stderr)
