"""The process that starts a sweep leaves a GPU to the workers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import bptt_fit as bf

SWEEP = """
import bptt_fit as bf
from jax._src import xla_bridge
from tests.sweeps import walk

bf.sweep(walk.experiment, 2, "scan", seeds=range(2), workers=1, quiet=True).table()
print(xla_bridge.backends_are_initialized())
"""


def output(script, folder, **variables):
    environment = {k: x for k, x in os.environ.items() if not k.startswith("XLA_PYTHON_CLIENT")}
    environment |= {"PYTHONPATH": str(Path(bf.__file__).parents[1]), **variables}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()


@pytest.mark.extended
def test_a_sweep_starts_no_device_in_its_own_process(tmp_path):
    assert output(SWEEP, tmp_path) == "False"


@pytest.mark.parametrize(
    ("variables", "setting"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}, "None"),
    ],
)
def test_a_script_that_starts_one_reserves_no_memory_unless_asked(tmp_path, variables, setting):
    script = "import os, bptt_fit; print(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE'))"
    assert output(script, tmp_path, **variables) == setting
