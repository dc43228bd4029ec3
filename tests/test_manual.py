"""The manual's examples run as they are printed, and its reference is complete."""

import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import bptt_fit as bf
from bptt_fit import analysis, cli, md, plot
from bptt_fit.designing import landscapes
from bptt_fit.md import potentials

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
KEY = jax.random.key(0)
NEED_A_CLUSTER = {"--slurm", "--dask", "--coordinator"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text("utf-8"), re.S | re.M)


def run_page(page):
    """The names that a page's examples leave, after the index's imports."""
    names = {"__name__": "__main__"}
    for code in blocks("index") + blocks(page):
        exec(compile(code, f"docs/{page}.md", "exec"), names)
    return names


def script(name, *codes):
    Path(name).write_text("\n\n".join(codes), encoding="utf-8")


def first_script(page, name):
    script(name, *blocks("index"), blocks(page)[0])


def commands(page):
    """The arguments of each `bptt-fit` on a page."""
    lines = re.findall(r"^    bptt-fit (.*)", PAGES[page].read_text("utf-8"), re.M)
    return [shlex.split(line) for line in lines if "--help" not in line]


def run_commands(page, iterations):
    """As a user types them, but with fewer iterations."""
    for arguments in filter(NEED_A_CLUSTER.isdisjoint, commands(page)):
        shorter = ["--iterations", str(iterations)] * (arguments[0] in ("run", "sweep"))
        subprocess.run(
            [Path(sys.executable).with_name("bptt-fit"), *arguments, *shorter], check=True
        )


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: \S*?(\w+)$", PAGES["reference"].read_text("utf-8"), re.M)
    assert {*bf.__all__, *bf.optim.__all__, *bf.goals.__all__} - {*listed} == {
        "__version__",
        "goals",
    }


def test_no_page_with_examples_is_left_out():
    run = re.findall(r'(?:run_page|blocks)\(\s*"(\w+)"', Path(__file__).read_text("utf-8"))
    assert {page for page in PAGES if blocks(page)} == {*run}


def test_the_citation_and_the_changelog_have_this_version():
    assert f"version: {bf.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
    assert f"## {bf.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_every_command_has_known_options():
    """This reaches those that need a cluster too."""
    for arguments in (x for page in PAGES for x in commands(page)):
        assert cli._parser().parse_args(arguments).command


@pytest.mark.extended
def test_the_tutorial_and_the_pages_that_use_its_script(monkeypatch):
    script("bonds.py", *blocks("tutorial"))
    run = runpy.run_path("bonds.py", run_name="__main__")["run"]
    assert run["verdict"][-1] == "converged" and run["evaluation/passed"]
    assert run.params["r0"] == pytest.approx(1.07, abs=0.02)
    assert run_page("runs")["run"].iterations == run.iterations
    assert run_page("format")["settings"] == {"length": 1.15, "kT": 1.0}
    assert all(Path(name).exists() for name in ("runs/bonds.png", "fit.png"))
    monkeypatch.syspath_prepend(Path.cwd())
    assert list(run_page("scale")["runs"].table()["passed"]) == [True] * 4
    del sys.modules["bonds"]
    for page in ("tutorial", "runs", "trust", "scale"):
        run_commands(page, 2)
    assert bf.load("runs/longer.h5").iterations == 2 and Path("bonds.gsd").exists()


@pytest.mark.extended
@pytest.mark.optimised
def test_measurements():
    names, r = run_page("measurements"), np.linspace(0.85, 2.4, 64)
    liquid = md.pair(lambda _, r: potentials.lennard_jones(r), cutoff=2.5, tail=True)
    truth = md.langevin(liquid, n=200, box=(6.4,) * 3, kT=1.2, dt=0.005)
    frames = md.sample(truth, 0.0, KEY, replicas=8, frames=64, steps=40, burn_in=1000)
    position, box = frames["position"], frames["box"]
    edges = np.append(r, 2 * r[-1] - r[-2]) - (r[1] - r[0]) / 2
    apart = [np.linalg.norm(analysis.bonds(x, box, 2.5).vector, axis=1) for x in position]
    ideal = len(position) * 200**2 / 6.4**3 * np.diff(4 / 3 * np.pi * edges**3)
    np.savetxt("rdf.csv", np.c_[r, np.histogram(np.concatenate(apart), edges)[0] / ideal])
    forces = jax.vmap(lambda x: liquid.forces(0.0, x, box=box))(position)
    state = truth.init(KEY, 0.0)
    pressure = jax.vmap(lambda x: md.pressure(liquid, 0.0, state.replace(position=x), 1.2))
    settings = {"pressure": float(pressure(position).mean())}
    run = bf.train(names["experiment"], 15, settings=settings, quiet=True)
    assert run["evaluation/passed"] and (found := run.params)
    assert found["sigma"] == pytest.approx(1, abs=0.01)
    assert found["epsilon"] == pytest.approx(1, abs=0.1)

    first_script("measurements", "liquid.py")
    Path("rdf.csv").rename("my_rdf.csv")
    run_commands("measurements", 1)
    assert Path("liquid.table").exists()

    soft = md.pair(lambda depth, r: potentials.lennard_jones(r, depth), cutoff=2.5)
    dynamics = md.langevin(soft, n=200, box=(6.4,) * 3, kT=1.2, dt=0.005)
    states = jax.vmap(dynamics.init, (0, None))(jax.random.split(KEY, 2), 1.0)
    # Deeper wells slow the diffusion, and the target is no motion at all.
    assert jax.jit(names["diffusion"](dynamics, 0.0))(1.0, states, None)[0].grad.mean() < 0

    with Path("forces.xyz").open("w") as file:
        for rows in np.concatenate([position, forces], -1)[::16]:
            file.write('200\nLattice="6.4 0 0 0 6.4 0 0 0 6.4" ')
            file.write("Properties=species:S:1:pos:R:3:forces:R:3\n")
            np.savetxt(file, rows, "Ar" + " %.6f" * 6)
    metrics = bf.train(names["from_forces"], 15, quiet=True).read("metrics/forces", -1)
    assert metrics["held_out"] < 0.1 * metrics["size"]


@pytest.mark.extended
def test_protocols():
    names = run_page("protocols")
    first_script("protocols", "drag.py")
    run_commands("protocols", 25)
    run = bf.load("runs/drag.h5")
    assert run["mean_loss"][-5:].mean() == pytest.approx(25 / 3, rel=0.02)
    path = run["params/path"][5:].mean(0)
    np.testing.assert_allclose(path, np.linspace(5 / 3, 10 / 3, 6), atol=0.05)
    run = bf.train(names["anneal"], 1, quiet=True)
    assert plot.schedule(run).lines and 0 < run["evaluation/goal"] < 1


@pytest.mark.extended
@pytest.mark.optimised
def test_assembly(monkeypatch):
    first_script("assembly", "squares.py")
    run_commands("assembly", 1)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(bf, "landscape", partial(bf.landscape, replicas=2))
    monkeypatch.setitem(landscapes._POINTS, 2, 4)
    found = run_page("assembly")["found"]
    del sys.modules["squares"]
    assert found.axes["angle"][found.goal.max(1).argmax()] == pytest.approx(90, abs=5)
    assert Path("landscape.png").exists()


@pytest.mark.extended
@pytest.mark.optimised
def test_the_gallerys_command():
    run_commands("gallery", 1)
    assert bf.load("runs")[0].settings["lattice"] == "honeycomb"


@pytest.mark.extended
@pytest.mark.optimised
def test_the_readmes_design_finds_a_right_angle():
    script("squares.py", blocks("README")[0])
    assert cli.main(["run", "squares.py", "--out", "squares.h5", "--iterations", "25"]) == 0
    run = bf.load("squares.h5")
    assert run.params["angle"] == pytest.approx(np.pi / 2, abs=0.25)
    assert run["evaluation/goal"] > 0.5


@pytest.mark.extended
def test_models():
    names = run_page("models")
    assert 200 * 15 < names["energy"] < 200 * 25  # a bond of Kremer and Grest's has about 21 kT
    apart = jnp.array([[0.0, 0.0], [1.0, 0.0]] + [[3.0 * k, 9.0] for k in range(62)])
    depths = {"depth": jnp.array([[1.0, 2.0], [2.0, 3.0]])}
    assert names["mixture"].energy(depths, apart, box=(200, 20)) == pytest.approx(-2)
    facing = jnp.array([0, 0, 1.15]), jnp.eye(3), jnp.diag(jnp.array([1.0, -1, -1]))
    assert names["janus"]({"depth": 3.0}, *facing) == pytest.approx(-3)
    # A bond across the box's edge, and one that makes an angle of 120° with it.
    position = np.array([[7.5, 4], [0.5, 4], [1, 4 + 0.75**0.5], [4, 1]])
    chain = SimpleNamespace(position=position, box=np.full(2, 8.0))
    cosine = jax.jit(lambda: names["mean_cosine_between_bonds"](chain))()
    assert cosine == pytest.approx(-0.5, abs=1e-5)
    trap, params = names["trap"], {"k": 2.0}
    assert 0 < abs(trap.step(params, trap.init(KEY, params))["x"]) < 1


@pytest.mark.extended
def test_gradients():
    names, rule = run_page("gradients"), bf.optim.auto()
    drift = bf.Dynamics(lambda key, params: jnp.zeros(()), lambda p, x: (x + p["depth"]) / 2)
    loss = lambda params, x: (x + 1) ** 2
    assert names["my_loop"](drift, loss, {"depth": 0.0})[0]["depth"] == pytest.approx(-1, abs=0.05)
    params = {"depth": 0.0, "pattern": jnp.array([0.0, 2.0])}
    simulation = bf.truncated_bptt(drift, loss, windows=1, steps_per_window=4)
    step = names["constrained"](simulation, rule, params)
    moved = step(params, rule.init(params), jnp.zeros(2), None)[0]
    assert moved["depth"] == 0 and moved["pattern"].tolist() == [0, 1]


def write_chains(structure, topology, types, bond):
    """A structure, a topology and a trajectory, of 150 chains that shake in place."""
    mda, n = pytest.importorskip("MDAnalysis"), len(types)
    start, _ = md.place_chains(150, n, box=(3.3,) * 3, bond=bond, angle=2.0, spacing=0.2)
    rows = [f"{k + 1} {x} 1 HEX C{k + 1} 1 0 {84 / n}" for k, x in enumerate(types)]
    rows += ["[ bonds ]", *(f"{k} {k + 1} 1" for k in range(1, n)), "[ molecules ]", "HEX 150"]
    Path(topology).write_text("\n".join(["[ moleculetype ]", "HEX 3", "[ atoms ]", *rows]))
    universe = mda.Universe(topology, topology_format="ITP", to_guess=())
    random = np.random.default_rng(0)
    position = 10 * start + random.normal(0, 0.15, (16, *start.shape))
    universe.load_new(position, forces=0 * position + 1, dimensions=[33, 33, 33, 90, 90, 90])
    universe.atoms.write(structure)
    universe.atoms.write("atoms.trr", frames="all")


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:::MDAnalysis")  # of what the files that it writes will lack
def test_coarse_graining(program):
    write_chains("conf.gro", "topol.top", "ABA", 0.25)
    write_chains("atoms.gro", "atoms.top", "CCCCCC", 0.154)
    x = np.linspace(0.01, 3, 600)
    curves = dict.fromkeys(["A-A", "A-B", "B-B"], np.exp(-((0.4 / x) ** 8)))
    curves |= {"bond": np.exp(-(((x - 0.25) / 0.02) ** 2)), "angle": np.exp(-9 * (x - 2) ** 2)}
    for name, y in curves.items():
        np.savetxt(f"{name}.xvg", np.column_stack([x, y]))
    names = run_page("coarse_graining")
    assert len(names["experiment"]().params) == len(names["mapped"].params) == 5
    assert set(names["stiff"].params) == {"pair A A", "pair A B", "pair B B"}
    assert names["frames"]["force"] == pytest.approx(np.full((16, 450, 3), 20))
    first_script("coarse_graining", "beads.py")
    run_commands("coarse_graining", 1)
    subprocess.run([program("lmp"), "-in", "in.lammps"], cwd="model", check=True)
    script("readme.py", blocks("README")[1])
    names["readme"] = runpy.run_path("readme.py")["experiment"]()
    for name in ("readme", "stiff", "mapped"):
        unchecked = replace(names[name], evaluate=None, summary=None, figure=None)
        run = bf.train(lambda: unchecked, 1, f"{name}.h5", quiet=True)  # noqa: B023
        assert np.isfinite(run["mean_loss"]).all()


def test_contributing():
    names = run_page("contributing")
    film = names["areas"](lambda tension, area: tension * area, [(0, 1, 2)], backend="xla")
    corners = np.array([[0, 0, 0], [2, 0, 0], [0, 1, 0.0]])
    dynamics = names["boa"](film, n=3, box=(9, 9, 9), kT=0, dt=0.1, gamma=0, positions=corners)
    moved = dynamics.step(3.0, dynamics.init(jax.random.key(0), 3.0)).position
    np.testing.assert_allclose(moved[1], [2 - 1.5 * 0.1**2 / 2, 0, 0], atol=1e-6)
    decay = bf.Dynamics(lambda key, k: jnp.ones(()), lambda k, x: x * (1 - 0.01 * k))
    loss = lambda k, x: x**2
    simulation = names["ForwardMode"](dynamics=decay, loss=loss, windows=2, burn_in=0, steps=5)
    results, _ = simulation(2.0, jnp.ones(1), None)
    np.testing.assert_allclose(results.grad[0], [-0.1 * 0.98**9, -0.2 * 0.98**19], 1e-5)
