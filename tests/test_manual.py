"""The manual's Python examples run as they are printed, and its reference is complete."""

import ast
import functools
import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import bptt_fit as bf
from bptt_fit import analysis, cg, md, plot
from bptt_fit.md import potentials

DOCS = Path(__file__).parents[1] / "docs"
LIBRARY = {"bf": bf, "md": md, "analysis": analysis, "plot": plot, "potentials": potentials}
LIBRARY["cg"] = cg
STARTS_PROCESSES = re.compile(r"bf\.sweep\(|bf\.search\(|jax\.distributed")
PARAMS = {"k": 2.0}


def blocks(page):
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_page(page, **assumed):
    """The names that a page's examples leave, after the index's imports."""
    names = {"__name__": "__main__"}
    exec(blocks("index")[0], names)
    names |= assumed
    for code in blocks(page):
        if not STARTS_PROCESSES.search(code):
            exec(compile(code, f"docs/{page}.md", "exec"), names)
    return names


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trap():
    """What most fragments assume: a system, a loss, and the values made from them."""
    dynamics = bf.Dynamics(
        lambda key, params: jax.random.normal(key), lambda params, x: x * (1 - 0.01 * params["k"])
    )
    loss = lambda params, x: x**2
    optimizer = optax.sgd(0.1)
    return {
        "dynamics": dynamics,
        "loss": loss,
        "simulation": bf.truncated_bptt(dynamics, loss, windows=2, steps_per_window=5),
        "optimizer": optimizer,
        "params": PARAMS,
        "opt_state": optimizer.init(PARAMS),
        "md_state": jnp.array([1.0, 2.0]),
        "aux": None,
    }


@pytest.fixture
def fluid():
    pair = md.pair(lambda params, r: potentials.wca(r, params["k"]), cutoff=1.2, backend="xla")
    return pair, md.langevin(pair, n=16, box=(8.0, 8.0), kT=1.0, dt=0.005)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: \S*?(\w+)$", (DOCS / "reference.md").read_text("utf-8"), re.M)
    public = {*bf.__all__, *bf.optim.__all__, *bf.goals.__all__}
    assert public - {*listed} == {"__version__", "optim", "goals"}


@pytest.mark.parametrize("page", sorted(p.stem for p in DOCS.glob("*.md") if blocks(p.stem)))
def test_every_call_of_the_library_fits_its_signature(page):
    """This reaches what does not run too: unused functions, and whatever starts processes."""
    for call in ast.walk(ast.parse("\n".join(blocks(page)))):
        if isinstance(call, ast.Call) and re.fullmatch(r"[\w.]+", name := ast.unparse(call.func)):
            root, *path = name.split(".")
            if root in LIBRARY:
                signature = inspect.signature(functools.reduce(getattr, path, LIBRARY[root]))
                assert signature.bind(*call.args, **{k.arg: k.value for k in call.keywords})


def test_no_page_with_examples_is_left_out():
    pages = {path.stem for path in DOCS.glob("*.md") if blocks(path.stem)}
    run = re.findall(r'(?:run_page|blocks)\(\s*"(\w+)"', Path(__file__).read_text("utf-8"))
    assert pages - {*run} == {"sweeps"}


def tutorial(count):
    Path("bonds.py").write_text("\n\n".join(blocks("tutorial")[:count]), encoding="utf-8")
    return runpy.run_path("bonds.py", run_name="__main__")


@pytest.mark.extended
def test_the_tutorial_converges_and_passes_its_check():
    run = tutorial(4)["run"]
    assert run["verdict"][-1] == "converged"
    assert run["evaluation/passed"]
    assert Path("runs/bonds.png").exists()


@pytest.mark.extended
def test_the_tutorials_sweep():
    table = tutorial(5)["runs"].table()
    plt.close("all")
    assert list(table["passed"]) == [True] * 4


def test_runs_and_the_pages_that_use_its_experiment(trap):
    names = run_page("runs")
    run = names["run"]
    assert run.params["centre"] == pytest.approx(3, abs=0.01)
    assert run_page("format")["settings"] == {"target": 3.0}
    assert run_page("trust", experiment=names["experiment"], run=run)["found"].steps_per_window
    split = run_page("devices", **trap, experiment=names["experiment"])
    assert split["run"].params["centre"] == pytest.approx(2, abs=0.01)


def test_particles():
    names = run_page("particles")
    assert names["energy"] < 0
    values = {"depth": 1.0, "eigvals": jnp.ones(3)}
    for body in ("janus", "ellipsoids"):
        energy = jax.eval_shape(names[body], values, jnp.ones(3), jnp.eye(3), jnp.eye(3))
        assert energy.shape == ()


def test_molecules():
    names, key = run_page("molecules"), jax.random.key(0)
    params = dict.fromkeys(("bending", "epsilon", "c", "k", "speed", "align"), 1.0)
    for name in ("silicon", "copper", "biased"):
        energy = functools.partial(names[name].energy, box=(20, 20, 20))
        assert jax.eval_shape(energy, params, names["positions"]).shape == ()
    flock = names["flock"]
    assert jax.eval_shape(lambda: flock.step(params, flock.init(key, params))).orientation.ndim == 1


def test_cells():
    names, key = run_page("cells"), jax.random.key(0)
    params = {"epsilon": 1.0, "charge": 0.5}
    film, state = (jax.eval_shape(names[x].init, key, params) for x in ("film", "liquid"))
    assert film.box.shape == (3, 3) and film.periodic == (True, True, False)
    assert jax.eval_shape(names["misfit"], params, state).shape == ()
    forces = functools.partial(names["salt"].forces, box=(9, 9, 9))
    assert jax.eval_shape(forces, params, state.position).shape == (500, 3)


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
def test_coarse_graining():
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


def test_design():
    built = run_page("design")["experiment"]()
    assert built.step.upper_bounds == {"angle": 180, "depth": 20}


def test_observables(fluid):
    state = jax.eval_shape(fluid[1].init, jax.random.key(0), PARAMS)
    names = run_page("observables")
    assert jax.eval_shape(names["loss"], PARAMS, state).shape == ()
    # A bond across the box's edge, and one that makes an angle of 120° with it.
    position = np.array([[7.5, 4], [0.5, 4], [1, 4 + 0.75**0.5], [4, 1]])
    chain = SimpleNamespace(position=position, box=np.full(2, 8.0))
    assert jax.jit(lambda: names["bond_angle"](chain))() == pytest.approx(-0.5, abs=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from importing jax-md
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype.*float64")  # from its sums
def test_simulations():
    names = run_page("simulations")
    assert names["results"].grad["k"].shape == (64, 4)
    state = jax.eval_shape(names["dynamics"].init, jax.random.key(0), {"sigma": 1.0})
    assert state.position.shape == (64, 2)


def test_estimators(trap, fluid):
    pair, dynamics = fluid
    point = trap["simulation"]
    assumed = trap | {"dynamics": dynamics, "fluid": pair, "cold": point, "hot": point}
    assumed |= {"steps": 10, "dt": 0.005, "kT": 1.0, "centre": lambda params, time: time}
    assumed |= {"r": np.linspace(1, 2, 5), "g_target": 1.0, "pressure_target": 1.0}
    names = run_page("estimators", **assumed)
    state = jax.eval_shape(dynamics.init, jax.random.key(0), PARAMS)
    mean = jax.eval_shape(names["observable"], PARAMS, state)
    assert jax.eval_shape(names["misfit"], PARAMS, mean).shape == ()
    assert jax.eval_shape(names["work"], PARAMS, state).shape == ()


def test_step(trap):
    objective = {"g": PARAMS, "objective": None, "optimizer_update": lambda *args, **keywords: None}
    names = run_page("step", **trap, **objective)
    assert not names["results"].info.rejected
    assert names["lower"]["range"] == names["upper"]["range"] == 1.5


def test_update_rules(trap):
    names = run_page("update_rules", **trap)
    assert names["loss"](names["params"]) < 1e-3


def test_files(fluid):
    gsd = pytest.importorskip("gsd.hoomd")
    Path("rdf.xvg").write_text("@ title\n0.1 0\n0.2 1.5\n0.3 1\n", encoding="utf-8")
    frame = gsd.Frame()
    frame.configuration.box, frame.particles.N = [8, 8, 8, 0, 0, 0], 128
    frame.particles.position = np.random.default_rng(0).uniform(-4, 4, (128, 3))
    with gsd.open("melt.gsd", "w") as file:
        file.append(frame)
    names = run_page("files", pair=fluid[0])
    assert names["frames"].position.shape == (1, 128, 3)


def test_architecture(trap):
    names = run_page("architecture")
    assert names["gaussian_core"](0.0) == 1
    film = names["areas"](lambda tension, area: tension * area, [(0, 1, 2)], backend="xla")
    corners = np.array([[0, 0, 0], [2, 0, 0], [0, 1, 0.0]])
    dynamics = names["boa"](film, n=3, box=(9, 9, 9), kT=0, dt=0.1, gamma=0, positions=corners)
    moved = dynamics.step(3.0, dynamics.init(jax.random.key(0), 3.0)).position
    np.testing.assert_allclose(moved[1], [2 - 1.5 * 0.1**2 / 2, 0, 0], atol=1e-6)
    simulation = names["ForwardMode"](
        dynamics=trap["dynamics"], loss=trap["loss"], windows=2, burn_in=0, steps=5
    )
    rule = names["sign_descent"](0.5)
    step = bf.fit_bptt(simulation, rule.update)
    params, _, results, *_ = step(PARAMS, rule.init(PARAMS), trap["md_state"], None)
    assert params["k"] == 2.5
    np.testing.assert_allclose(results.grad["k"][0], [-0.1 * 0.98**9, -0.2 * 0.98**19], 1e-5)
