"""What the tests of sweeps share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import bptt_fit as bf

WALK = Path(__file__).with_name("walk.py")


def assert_as_alone(run, experiment):
    """Every array of a member equals that of the same run made by `train`."""
    path = Path("alone", run.path.name)
    alone = bf.train(
        experiment, run.iterations, path, seed=run.seed, settings=run.settings, quiet=True
    )
    assert (run.status, run.experiment, list(run)) == ("finished", alone.experiment, list(alone))
    assert run.provenance[-1]["code"] == alone.provenance[-1]["code"]
    for name in alone:
        np.testing.assert_array_equal(run[name], alone[name], err_msg=name, strict=True)


def checks():
    """A line for each time that a member was checked."""
    return Path("ledger").read_text().splitlines()


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def waiting(count=1):
    """The ids of the workers that have come to the gate, each with its parent's."""
    until(lambda: len(list(Path().glob("waiting-*"))) >= count)
    return [tuple(map(int, path.name.split("-")[1:])) for path in Path().glob("waiting-*")]


def launch(*arguments):
    """`bptt-fit sweep walk.py`, as a process."""
    code = "import sys; from bptt_fit.cli import main; sys.exit(main())"
    return subprocess.Popen(
        [sys.executable, "-c", code, "sweep", WALK, "--out", "scan", *arguments],
        env=os.environ | {"PYTHONPATH": str(Path(bf.__file__).parents[1])},
    )
