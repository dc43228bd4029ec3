"""JAX fixes its devices when it starts, so most of these run in processes of their own."""

import json
import signal

import jax
import pytest

import bptt_fit as bf
from bptt_fit.cli import main
from tests.devices import fluid, loopback
from tests.devices.two_processes import FLUIDS, drift

SCRIPT = """
from tests.devices.two_processes import drift
experiment = drift(summary=lambda run: "the summary")
"""
COMMAND = """
import sys
from bptt_fit.cli import main
from tests.devices.loopback import confine_collectives
confine_collectives()
sys.exit(main())
"""


def succeed(commands, folder):
    statuses, logs = loopback.run_together(commands, folder)
    assert not any(statuses), "\n".join(logs)
    return logs


def two_processes(folder, *scenes):
    address = loopback.free_address()
    return [["-m", "tests.devices.two_processes", k, address, folder, *scenes] for k in (0, 1)]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("scene", "settings"),
    [
        ("matches", {"persistent": True}),
        ("matches", {"estimator": "automatic"}),
        ("matches", {"estimator": "full", "rule": "lbfgs"}),
        ("matches", {"estimator": "ensemble", "rule": "kfac"}),
        ("matches", {"estimator": "rerun"}),
        ("matches", {"estimator": "reweighting", "rule": "kfac", "pooled": False}),
        ("matches", {"estimator": "entropy", "rule": "kfac"}),
        ("matches", {"estimator": "evolution", "rule": "gradient_kfac"}),
        ("matches", {"estimator": "joint", "rule": "routed", "persistent": True}),
        ("matches", {"backend": "xla"}),
        ("resumes", {}),
        ("by_hand", {}),
        ("designs", {}),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(map(str, x.values())),
)
def test_four_devices(tmp_path, scene, settings):
    command = ["-m", "tests.devices.four_devices", tmp_path, scene, json.dumps(settings)]
    succeed([command], tmp_path)


@pytest.mark.extended
def test_two_processes_stop_and_go_on_together(tmp_path):
    first, second = succeed(two_processes(tmp_path, "stops", "disagreements"), tmp_path)
    assert "the summary" in first and "Saved 6 iterations" in first
    assert "the summary" not in second and "Saved" not in second


@pytest.mark.extended
def test_a_signal_ends_two_processes_in_an_endless_iteration(tmp_path):
    statuses, logs = loopback.run_together(two_processes(tmp_path, "overdue"), tmp_path, 120)
    assert statuses == [143, 143], logs
    run = bf.load(tmp_path / "long.h5")
    assert (run.status, run.iterations) == ("interrupted", 3)


@pytest.mark.extended
def test_two_processes_meet_other_trouble(tmp_path):
    succeed(two_processes(tmp_path, "more_trouble"), tmp_path)


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_two_processes_match_one_device_on_the_fused_kernel(tmp_path, x64):
    succeed(two_processes(tmp_path, "fluids"), tmp_path)
    for name, settings in FLUIDS.items():
        run = bf.load(tmp_path / f"{name}.h5")
        assert (run.provenance[0]["backend"], run.provenance[0]["processes"]) == ("fused", 2)
        alone = bf.train(fluid.experiment, 3, tmp_path / f"{name}-alone.h5", settings=settings)
        fluid.assert_alike(run, alone)


@pytest.mark.extended
def test_a_killed_process_ends_the_other_and_loses_nothing(tmp_path, x64):
    statuses, logs = loopback.run_together(two_processes(tmp_path, "killed"), tmp_path, 120)
    assert statuses[0] != 0 and statuses[1] == -signal.SIGKILL
    assert "start them all again" in logs[0]
    out = tmp_path / "killed.h5"
    assert bf.load(out).iterations >= 2
    run = bf.train(drift(), 9, out, allow_edits=True)
    fluid.assert_alike(run, bf.train(drift(), 9, tmp_path / "whole.h5"))


@pytest.mark.extended
def test_the_command_starts_each_process(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    common = ["-c", COMMAND, "run", script, "--out", tmp_path / "run.h5", "--devices", 2]
    succeed([[*common, "--iterations", 2]], tmp_path)
    common += ["--iterations", 4, "--coordinator", loopback.free_address()]
    logs = succeed([[*common, "--process", f"{k}/2"] for k in (0, 1)], tmp_path)
    assert ["the summary" in log for log in logs] == [True, False]
    entries = bf.load(tmp_path / "run.h5").provenance
    assert [(entry["devices"], entry["processes"]) for entry in entries] == [(2, 1), (4, 2)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--devices 0", "--devices takes a number from 1"),
        ("--process 0/2", "go together"),
        ("--process 2/2 --coordinator 127.0.0.1:7000", "K from 0 to N - 1"),
        ("--process 0/2 --coordinator 127.0.0.1", "takes HOST:PORT"),
    ],
)
def test_the_command_refuses_wrong_options(options, cause, capsys):
    assert main(["run", "curvature", *options.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("mesh", [4, jax.sharding.AbstractMesh((1,), ("x",))])
def test_what_is_no_mesh_is_refused(tmp_path, mesh):
    with pytest.raises(ValueError, match=r"mesh must be a .*make_mesh"):
        bf.train(drift(), 1, tmp_path / "run.h5", mesh=mesh)
