import dataclasses
import re

import jax
import numpy as np
import pytest

import bptt_fit as bf
from bptt_fit import cli
from bptt_fit.experiments import _sheet_check, curvature


def test_the_check_recovers_a_cap_that_straddles_the_box():
    grid = np.array([(i + j / 2, j * 0.75**0.5) for i in range(-2, 3) for j in range(-2, 3)])
    cap = np.column_stack([grid, np.full(len(grid), 4.0)])
    cap *= 4 / np.linalg.norm(cap, axis=1, keepdims=True)
    box = np.full(3, 8.0)
    cluster = _sheet_check.largest_cluster(np.vstack([(4, 4, 4), cap - (0, 0, 3.8)]) % box, box)
    assert len(cluster) == len(cap)
    assert _sheet_check.fit_sphere(cluster)[1] == pytest.approx(4)


@pytest.mark.parametrize("setting", ["radius=0", "lr=-1", "gamma=-1", "replicas=0"])
def test_a_wrong_value_gets_one_line(tmp_path, capsys, setting):
    assert cli.main(["run", "curvature", "--set", setting, "--out", str(tmp_path / "a.h5")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert setting.split("=")[0] in line


@pytest.mark.slow
def test_the_whole_step_lowers_for_cuda_without_a_host_callback():
    experiment = curvature.experiment(steps_per_window=100)
    params, keys = experiment.params, jax.random.split(jax.random.key(0), experiment.replicas)
    states = jax.eval_shape(jax.vmap(experiment.init, (0, None)), keys, params)
    step = jax.jit(lambda *args: jax.tree.leaves(experiment.step(*args, None)))
    exported = jax.export.export(step, platforms=["cuda"])(
        params, experiment.opt_state(params), states
    )
    text = exported.mlir_module()
    assert "stablehlo.while" in text
    targets = re.findall(r"custom_call @([\w.$]+)", text)
    assert not [name for name in targets if "callback" in name or "bptt_fit" in name]
    assert "is_host_transfer" not in text


def unchecked(steps_per_window=100):
    built = curvature.experiment(steps_per_window=steps_per_window)
    return dataclasses.replace(built, evaluate=None, summary=None, figure=None)


@pytest.mark.slow
def test_a_window_of_500_is_called_out_at_once(tmp_path):
    with pytest.warns(bf.GradientWarning, match="At iteration 0: The window is too long"):
        bf.train(unchecked, 5, tmp_path / "sheet.h5", settings={"steps_per_window": 500})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_window_of_100_raises_no_alarm(tmp_path, seed):
    run = bf.train(unchecked, out=tmp_path / "sheet.h5", seed=seed)
    assert set(run["verdict"]) <= {"sound", "unclear", "converged"}


@pytest.mark.parametrize(
    ("radius", "gamma", "seed"),
    [
        pytest.param(*case, seed, marks=[] if (*case, seed) == (3.5, 1, 0) else pytest.mark.slow)
        for case in ((2.5, 1), (3.5, 1), (5.0, 1), (3.0, 5))
        for seed in range(3)
    ],
)
def test_the_gas_assembles_into_the_radius_asked_for(tmp_path, radius, gamma, seed):
    path, settings = tmp_path / "sheet.h5", {"radius": radius, "gamma": gamma}
    run = bf.train(curvature.experiment, out=path, seed=seed, settings=settings)
    assert np.median(run["evaluation/radius"]) == pytest.approx(radius, rel=0.12)
    if gamma == 1:  # the check's length is set for this friction; see docs/curvature.md
        assert np.mean(run["evaluation/cluster_size"] >= 20) >= 0.75
    assert run["evaluation/position"].shape == (64, 24, 3)
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
