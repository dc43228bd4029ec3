"""Force matching, against known potentials, finite differences and VOTCA's."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import bptt_fit as bf
from bptt_fit import md
from bptt_fit.md import potentials

pytestmark = pytest.mark.usefixtures("x64")

BOX = np.full(3, 5.0)
POSITION, BONDS = md.place_chains(12, 4, box=BOX, bond=1.0)
SPRINGS = md.bonds(lambda p, r: potentials.harmonic(r, p["k"], p["r0"]), BONDS)
TRUE = {"k": 3.0, "r0": 1.1}
START = {"k": np.array(2.0), "r0": np.array(1.0)}


def frames_of(interaction, params, count=10, box=BOX):
    position = POSITION + np.random.default_rng(0).normal(0, 0.12, (count, *POSITION.shape))
    force = jax.vmap(lambda x: interaction.forces(params, x, box=box))(position)
    return {"position": position, "force": np.array(force), "box": box}


def replicas_of(simulation, count=3):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.vmap(simulation.dynamics.init, (0, None))(keys, None)


def fitted(simulation, params, rule, iterations):
    step, state, replicas = (
        bf.fit_bptt(simulation, rule.update),
        rule.init(params),
        replicas_of(simulation),
    )
    for _ in range(iterations):
        params, state, results, *_ = step(params, state, replicas, None)
        replicas = results.state
    return params


@pytest.fixture(scope="module")
def springs():
    with jax.enable_x64():
        return frames_of(SPRINGS, TRUE)


def test_the_loss_its_gradient_and_its_curvature_are_those_of_the_frames_not_held_out(springs):
    errors = lambda p: frames_of(SPRINGS, p)["force"] - springs["force"]
    slopes = [(errors(START | {k: START[k] + 1}) - errors(START))[:8].ravel() for k in START]
    simulation = bf.force_matching(SPRINGS, springs, held_out=0.2)
    results, _ = simulation(START, replicas_of(simulation), None)
    missed = errors(START)
    assert results.loss.mean() == pytest.approx(np.mean(missed[:8] ** 2), rel=1e-12)
    assert results.metrics["forces"]["held_out"] ** 2 == pytest.approx(np.mean(missed[8:] ** 2))
    gradient = [results.grad[k].mean() for k in START]
    assert_allclose(gradient, 2 * np.mean(slopes * missed[:8].ravel(), 1), 1e-10)
    rows = np.stack(list(jax.jit(lambda f: f())(results.curvature["gauss_newton"]).values()))
    hessian = 2 * np.inner(slopes, slopes) / len(slopes[0])
    assert_allclose(rows @ rows.T, hessian, atol=0.1 * hessian.max())


@pytest.mark.extended
def test_known_splines_are_recovered_by_the_default_rule():
    ranges = {"pair": (0.5, 0.15, 10), "bond": (0.7, 0.07, 10), "angle": (1.2, 0.19, 10)}
    spline = lambda name: lambda p, x: potentials.spline(x, p[name], *ranges[name][:2])
    model = (
        md.pair(spline("pair"), cutoff=2.2, exclude=BONDS)
        + md.bonds(spline("bond"), BONDS)
        + md.angles(spline("angle"), md.paths(BONDS, 3))
    )
    random = np.random.default_rng(1)
    true = {name: random.normal(size=size) for name, (*_, size) in ranges.items()}
    simulation = bf.force_matching(model, frames_of(model, true, 40))
    found = fitted(simulation, jax.tree.map(jnp.zeros_like, true), bf.optim.kfac(), 40)
    for name in true:
        assert_allclose(found[name], true[name], atol=1e-6)


@pytest.mark.extended
def test_a_network_learns_a_pair_force_that_holds_in_the_frames_held_out(tmp_path):
    fade = lambda r: potentials.smooth_cutoff(r, 1.5, 2.0)
    frames = frames_of(md.pair(lambda _, r: jnp.exp(-r * r) * fade(r), cutoff=2.0), None, 20)
    model = md.pair(lambda layers, r: potentials.network(r, layers) * fade(r), cutoff=2.0)
    simulation, rule = bf.force_matching(model, frames, batch=8), optax.adam(0.03)

    def experiment():
        step, start = (
            bf.fit_bptt(simulation, rule.update),
            lambda k: potentials.network_layers(k, [6]),
        )
        return bf.Experiment(step, start, rule.init, simulation.dynamics.init, replicas=4)

    bf.train(experiment, 100, tmp_path / "run.h5")
    run = bf.train(experiment, 300, tmp_path / "run.h5")
    sizes = run.read("metrics/forces", -1)
    assert sizes["held_out"] < 0.1 * sizes["size"]
    assert "in the frames held out" in str(run)


def test_pieces_and_frames_without_forces_give_the_same_loss(springs):
    position, force = (np.repeat(springs[name], 2, 0) for name in ("position", "force"))
    force[::2] = np.nan
    pieces = (
        {"position": position[k : k + 7], "force": force[k : k + 7], "box": BOX} for k in (0, 7, 14)
    )
    simulations = [bf.force_matching(SPRINGS, frames) for frames in (springs, pieces)]
    losses = [x(START, replicas_of(x), None)[0].loss for x in simulations]
    assert_allclose(*losses, rtol=1e-14)


@pytest.mark.extended
def test_it_joins_another_loss_in_slanted_cells():
    """The forces know only k, and a bond's mean length knows r0."""
    box = np.array([(5, 0, 0), (1, 5, 0), (0, 1, 5.0)])
    stiffness = md.bonds(lambda p, r: potentials.harmonic(r, p["k"], 1.0), BONDS)
    frames = frames_of(stiffness, {"k": 30.0}, box=box)
    dynamics = md.langevin(SPRINGS, n=48, box=(20, 20, 20), kT=0.01, dt=0.05, positions=POSITION)
    length = bf.match(r=(lambda _, state: md.internal_coordinates(state, BONDS).mean(), 1.2, 0.01))
    both = {
        "forces": bf.force_matching(stiffness, frames | {"box": np.tile(box, (10, 1, 1))}),
        "size": bf.reweighting(dynamics, length, windows=32, steps_per_window=40, burn_in=200),
    }
    simulation, start = bf.state_points(both), {"k": jnp.array(20.0), "r0": jnp.array(1.0)}
    keys, rule = jax.random.split(jax.random.key(0), 4), bf.optim.kfac()
    replicas = jax.vmap(simulation.dynamics.init, (0, None))(keys, start)
    step, params, state = bf.fit_bptt(simulation, rule.update), start, rule.init(start)
    for _ in range(12):
        params, state, *_ = step(params, state, replicas, None)
    assert params == pytest.approx({"k": 30, "r0": 1.2}, rel=0.005)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda x: x | {"force": None}, {}, "have no force"),
        (lambda x: x | {"force": x["force"][1:]}, {}, "both have the shape"),
        (lambda x: x | {"force": np.nan * x["force"]}, {}, "None of the frames has forces"),
        (lambda x: x | {"force": np.where(x["force"] > 1, np.inf, 0)}, {}, "NaN or infinity"),
        (lambda x: x | {"box": (3.0, 3.0, 3.0)}, {}, "half"),
        (lambda x: iter([]), {}, "no frames"),
        (lambda x: x, {"held_out": 1}, "held_out"),
    ],
)
def test_bad_frames_are_refused(springs, change, options, cause):
    with pytest.raises(ValueError, match=cause):
        bf.force_matching(md.pair(lambda _, r: r, cutoff=2.0), change(springs), **options)


LIQUID = """
units real
atom_style atomic
lattice fcc 5.8
region box block 0 4 0 4 0 4
create_box 1 box
create_atoms 1 box
mass 1 40
pair_style sw
pair_coeff * * model.sw Ar
velocity all create 200 1
fix 1 all nve
fix 2 all langevin 200 200 500 1
timestep 5
run 600
dump 1 all custom 25 frames.dump id type x y z fx fy fz
dump_modify 1 sort id format float %.10g
unfix 2
run 975
"""
SETTINGS = """<cg><fmatch><constrainedLS>true</constrainedLS><frames_per_block>40</frames_per_block>
</fmatch><non-bonded><name>pair</name><type1>*</type1><type2>*</type2><fmatch><min>0.24</min>
<max>0.64</max><step>0.01</step><out_step>0.01</out_step></fmatch></non-bonded></cg>"""


@pytest.mark.extended
def test_it_agrees_with_votca_on_forces_that_are_not_of_pairs(tmp_path, program):
    (tmp_path / "model.sw").write_text("Ar Ar Ar 0.4 3.5 1.8 2 1.2 -0.3333 7.05 0.6022 4 0 0\n")
    (tmp_path / "settings.xml").write_text(SETTINGS)
    run = lambda *command, **given: subprocess.run(command, cwd=tmp_path, check=True, **given)
    run(program("lmp"), input=LIQUID.encode())
    files = "--top", "frames.dump", "--trj", "frames.dump", "--options", "settings.xml"
    run(program("csg_fmatch"), *files, "--no-map")
    r, theirs = np.loadtxt(tmp_path / "pair.force", usecols=(0, 1)).T

    energy = lambda c, r: potentials.spline(r, c, 2.1, 0.1)
    model = md.pair(energy, cutoff=6.4, check_cutoff=False)
    simulation = bf.force_matching(model, bf.read_frames(tmp_path / "frames.dump"), held_out=0)
    found = fitted(simulation, jnp.zeros(45), bf.optim.kfac(), 25)
    ours = -41.84 * jax.vmap(jax.grad(energy, 1), (None, 0))(found, 10 * r)
    assert_allclose(ours[r > 0.29], theirs[r > 0.29], rtol=0.01, atol=0.1)
    assert simulation(found, replicas_of(simulation), None)[0].metrics["forces"]["miss"] > 0.02
