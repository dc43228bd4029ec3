"""A short form of each experiment improves its check. The `gallery` benchmark has them whole."""

import ast
import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import bptt_fit as bf
from bptt_fit import cli, md
from bptt_fit.experiments import crowded_shell, lattice, shell, water
from bptt_fit.runs.definition import scripts

off = lambda name, target: lambda check: abs(target / check[name] - 1)

SHORT = {
    # settings; iterations; window; how far a check is from its goal; the share of that to remain
    "curvature": ({}, 6, 96, off("median_radius", 3), 0.3),
    "shape": ({}, 8, 96, lambda check: abs(check["bond_length"] - 1.2), 0.5),
    "shell": ({}, 15, 48, lambda check: 1 - check["yield"], 0.6),
    "water": ({}, 4, None, lambda check: check["rms"], 0.2),
    "protocol": ({}, 4, None, lambda check: check["work"] - 25 / 3, 0.3),
    "lattice": ({"replicas": 2}, 20, None, lambda check: 1 - check["share"], 0.6),
    "polymer": ({}, 4, None, off("stiffness", 0.5), 0.2),
    "swimmers": ({"replicas": 4}, 3, 100, lambda check: 1 - check["gathered"], 0.3),
    "crowded_shell": ({}, 8, None, lambda check: 1 - check["yield_in_100000"], 0.9),
}
MARKS = {
    "water": (pytest.mark.extended, pytest.mark.optimised),
    "crowded_shell": pytest.mark.slow,
}


@pytest.mark.filterwarnings("ignore::bptt_fit.GradientWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=MARKS.get(x, pytest.mark.extended)) for x in SHORT]
)
def test_a_short_fit_improves_its_check(tmp_path, monkeypatch, name):
    settings, iterations, window, distance, share = SHORT[name]
    sample = md.sample

    def briefly(*args, replicas, frames=1, **sizes):
        return sample(*args, replicas=max(2, replicas // 8), frames=min(frames, 64), **sizes)

    if name != "crowded_shell":  # its gain needs the whole check
        monkeypatch.setattr(md, "sample", briefly)
    built = scripts.find(name)(**settings)
    if window:  # a scan would take as long as the fit
        simulation = built.step.simulation.replace(steps_per_window=window)
        built = dataclasses.replace(
            built, step=dataclasses.replace(built.step, simulation=simulation)
        )
    run = bf.train(lambda: built, iterations, tmp_path / "run.h5")
    before = built.evaluate(
        jax.tree.map(jax.numpy.asarray, run.read("params", 0)), jax.random.key(0)
    )
    assert not before["passed"]
    assert distance(run["evaluation"]) < share * distance(before)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "iterations", "least"),
    [
        pytest.param("cluster", 14, 0.5, marks=pytest.mark.extended),
        pytest.param("cluster", None, 0.85, marks=pytest.mark.slow),
        pytest.param("rings", None, 0.8, marks=pytest.mark.slow),
        pytest.param("anneal", None, 0.32, marks=pytest.mark.slow),
    ],
)
def test_a_design_reaches_its_yield(tmp_path, name, iterations, least):
    found = bf.train(scripts.find(name), iterations, tmp_path / "run.h5")["evaluation"]
    assert found["start_goal"] < least / 3 and found["goal"] > least
    assert found["goal"] + sum(found["by_products"].values()) == pytest.approx(1, abs=1e-5)


@pytest.mark.filterwarnings("ignore::bptt_fit.GradientWarning")
@pytest.mark.parametrize(
    ("name", "iterations", "published"),
    [
        pytest.param("packing", 12, {}, marks=pytest.mark.extended),
        pytest.param(
            "silicon",
            10,
            {"epsilon": 2.1683, "sigma": 2.0951, "strength": 21},
            marks=pytest.mark.extended,
        ),
        pytest.param("mw_water", None, {"epsilon": 6.189, "sigma": 2.3925}, marks=pytest.mark.slow),
        pytest.param("hexane", None, {}, marks=pytest.mark.slow),
    ],
)
def test_a_solid_or_a_liquid_is_recovered(tmp_path, name, iterations, published):
    try:
        run = bf.train(scripts.find(name), iterations, tmp_path / "run.h5")
    finally:
        jax.config.update("jax_enable_x64", False)  # `packing` turns it on
    assert run["evaluation/passed"]
    assert {key: run.params[key] for key in published} == pytest.approx(published, rel=0.01)


@pytest.mark.parametrize("name", scripts.shipped())
def test_a_script_imports_public_names_alone(name):
    path, _ = scripts.origin(scripts.find(name))
    public = {
        "bptt_fit": bf.__all__,
        "bptt_fit.md": md.__all__,
        "bptt_fit.experiments": scripts.shipped(),
    }
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("bptt_fit"):
            if node.module.startswith("bptt_fit.experiments."):  # one script may build on another
                continue
            assert {alias.name for alias in node.names} <= set(public.get(node.module, ()))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("curvature", "radius=0"),
        ("curvature", "gamma=-1"),
        ("shape", "bond=2"),
        ("protocol", "knots=1"),
        ("lattice", "lattice=kagome"),
        ("water", "target=absent.csv"),
        ("polymer", "stiffness=2"),
        ("swimmers", "speed=0"),
        ("mw_water", "sigma=3"),
        ("silicon", "strength=0"),
        ("packing", "ratio=2"),
        ("hexane", "start=guess"),
    ],
)
def test_a_wrong_value_gets_one_line(tmp_path, capsys, name, setting):
    assert cli.main(["run", name, "--set", setting, "--out", str(tmp_path / "a.h5")]) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert any(part in line for part in setting.split("="))


@pytest.mark.extended
def test_an_icosahedron_is_told_from_its_rivals():
    corners = lambda a, b: np.array(
        [np.roll([0, s * a, t * b], k) for s in (1, -1) for t in (1, -1) for k in range(3)]
    )
    regular = corners(0.5, (1 + 5**0.5) / 4)
    assert shell.is_icosahedron(Rotation.random(random_state=0).apply(regular) + 7)
    assert not shell.is_icosahedron(regular[1:])
    assert not shell.is_icosahedron(corners(0.5**0.5, 0.5**0.5))  # the cuboctahedron

    gas = np.indices((3, 3, 4)).reshape(3, -1).T * 2.0 + 10
    frames = {"position": np.vstack([regular, gas])[None], "box": np.full(3, 30.0)}
    assert shell.shells(frames) == [1]
    state = SimpleNamespace(position=frames["position"][0], box=30.0)
    assert crowded_shell.closed(state) == pytest.approx(1 / 4)


@pytest.mark.extended
def test_shells_that_touch_are_told_from_shells_that_have_fused():
    one = np.array(shell.CORNERS)
    apex = one[0] / np.linalg.norm(one[0])
    position = np.vstack([one, one + 2 * one[0] + 1.1 * apex])
    outwards = [Rotation.align_vectors([x], [(0, 0, 1)])[0].as_quat() for x in (*one, *one)]
    frames = {"position": position[None], "box": np.full(3, 12.0)}
    frames["orientation"] = np.roll(outwards, 1, 1)[None]
    assert shell.shells(frames) == [0]
    assert crowded_shell.SHELLS.in_frames(frames) == [1]
    frames["orientation"][0, 0] = frames["orientation"][0, 1]
    assert crowded_shell.SHELLS.in_frames(frames) == [0.5]


@pytest.mark.extended
def test_each_lattice_meets_its_own_rule_and_not_the_other():
    for cell, basis, counts, bonds, _ in lattice.LATTICES.values():
        sites = [np.multiply(at, cell) + site for at in np.ndindex(counts) for site in basis]
        box = np.multiply(cell, counts)
        assert lattice.on_lattice(np.array(sites), box, bonds).all()
        assert not lattice.on_lattice(np.array(sites), box, 7 - bonds).any()


@pytest.mark.parametrize(
    ("scale", "rows"), [(10, slice(None)), (1, slice(200)), (1, slice(40, None))]
)
def test_a_target_in_other_units_or_cut_short_is_refused(tmp_path, scale, rows):
    r, g = bf.read_curve(water.SIMULATED)
    np.savetxt(tmp_path / "g.txt", np.c_[scale * r, g][rows])
    with pytest.raises(ValueError, match="Give r in nm"):
        water.experiment(str(tmp_path / "g.txt"))
