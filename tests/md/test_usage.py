"""What a newcomer writes either works, or says what to write instead."""

import jax
import numpy as np
import pytest

from bptt_fit import md
from bptt_fit.md import potentials

KEY = jax.random.key(0)
PARAMS = {"k": 2.0}


def soft(p, r):
    return p["k"] * (2 - r) ** 2 / 2


def aligning(p, x, frame):
    return frame[0, 0]


SOFT = md.pair(soft, cutoff=2)
BODIES = md.field(aligning, oriented=True)


def system(interaction=SOFT, integrator=md.langevin, **options):
    return integrator(interaction, **{"n": 2, "box": (5, 5), "kT": 1, "dt": 0.1, **options})


def start(*args, **options):
    return system(*args, **options).init(KEY, PARAMS)


def test_lists_integers_and_a_legacy_key_work_and_no_friction_is_nve():
    options = {"box": np.array([5, 5]), "kT": 0, "positions": [[0, 0], [1, 0]], "mass": [1, 2]}
    for dynamics in (system(gamma=0, **options), system(integrator=md.nve, **options)):
        state = dynamics.step({"k": 2}, dynamics.init(jax.random.PRNGKey(0), {"k": 2}))
        np.testing.assert_allclose(state.position, [[-0.01, 0], [1.005, 0]], rtol=1e-6)
    assert dynamics.advance(PARAMS, state, 0).time == state.time


@pytest.mark.parametrize("backend", ["fused", "xla"])
def test_a_lone_particle_coasts(backend):
    dynamics = system(md.pair(soft, cutoff=2, backend=backend), md.nve, n=1)
    state = dynamics.init(KEY, PARAMS)
    moved = dynamics.advance(PARAMS, state, np.int64(10))
    np.testing.assert_allclose(moved.position, state.position + state.momentum, rtol=1e-5)


def test_labels_may_be_a_tuple_or_a_range():
    for labels in ((2, 3), range(2, 4), [2.0, 3.0]):
        product = lambda p, r, a, b: a * b * r
        interaction = md.pair(product, cutoff=2, per_particle=labels, backend="xla")
        assert interaction.energy(None, [[0, 0], [4, 0]], box=[5, 5]) == pytest.approx(6)


def test_replaced_fields_take_the_states_precision(x64):
    dynamics = system(integrator=md.nve, positions=np.eye(2, dtype=np.float32))
    state = dynamics.init(KEY, PARAMS).replace(
        position=np.array([[0, 0], [5, 0]], np.float32),
        momentum=[[0, 0], [0, 0]],
        box=(6, 6),
        mass=2,
        time=3,
    )
    state = dynamics.step(PARAMS, state)
    np.testing.assert_allclose(state.position, [[0.005, 0], [4.995, 0]], rtol=1e-14)
    assert state.time == 3.1


def test_replaced_quaternions_need_not_be_normalised():
    dynamics = system(BODIES, box=(5, 5, 5))
    state = dynamics.init(KEY, None)
    one, other = (
        dynamics.step(None, state.replace(orientation=scale * state.orientation))
        for scale in (1, 3)
    )
    np.testing.assert_allclose(one.angular_momentum, other.angular_momentum, atol=1e-5)


@pytest.mark.parametrize(("n", "box"), [(50, (9, 6)), (100, (5, 5, 5)), (7, (30, 2, 2))])
def test_the_default_start_is_random_and_roomy(n, box):
    dynamics = system(md.field(lambda p, x: 0.0), n=n, box=box)
    one, other = jax.vmap(dynamics.init, (0, None))(jax.random.split(KEY), None).position
    gaps = (one[:, None] - one + np.divide(box, 2)) % np.array(box) - np.divide(box, 2)
    nearest = np.linalg.norm(gaps, axis=-1)[np.triu_indices(n, 1)].min()
    assert nearest > 0.7 * (np.prod(box) / n) ** (1 / len(box))
    assert not np.allclose(one, other)


def energy(fn, **options):
    return md.pair(fn, cutoff=2, **options).energy(PARAMS, np.eye(2), box=(5, 5))


MISTAKES = {
    r"takes a function fn\(params, r\) first": lambda: md.pair(2.5, cutoff=2),
    "Wrap it, as in lambda": lambda: md.pair(potentials.lennard_jones, cutoff=2),
    "Wrap an energy function in md.pair": lambda: system(soft),
    r"fn\(params, r, a_i, a_j\)": lambda: energy(soft, per_particle=[0, 1]),
    "jnp.where for `if`": lambda: energy(lambda p, r: r if r < 1 else 0),
    "Use jnp for np": lambda: energy(lambda p, r: np.exp(r)),
    "must return one number": lambda: energy(lambda p, r: r * np.ones(3)),
    "returned None": lambda: energy(lambda p, r: None),
    "cutoff must be a finite number above 0": lambda: md.pair(soft, cutoff=np.inf),
    "cutoff must be a constant": lambda: jax.jit(lambda x: md.pair(soft, cutoff=x))(2.0),
    "backend must be one of": lambda: md.pair(soft, cutoff=2, backend="gpu"),
    "A sum runs on one back end": lambda: sum(
        md.pair(soft, cutoff=2, backend=backend) for backend in ("fused", "xla")
    ),
    "Number the species 0, 1, 2": lambda: md.pair(soft, cutoff=2, per_particle=["A", "B"]),
    "3 rows, but there are 2 particles": lambda: energy(soft, per_particle=[0, 1, 0]),
    "Pass an index": lambda: md.pair(soft, cutoff=2, per_particle=np.ones((2, 65))),
    r"shape \[bonds, 2\]": lambda: md.bonds(soft, [0, 1]),
    r"Bond 0 is \[1, 1\].*different particles": lambda: md.bonds(soft, [(1, 1)]),
    "numbered 0 to 1": lambda: system(md.bonds(soft, [(1, 2)])),
    "2 rows, but there are 1 bonds": lambda: md.bonds(soft, [(0, 1)], per_bond=[1.0, 2.0]),
    "2 or 3 side lengths": lambda: system(box=5.0),
    "Each side of box": lambda: system(box=(5, -5)),
    "box must be a constant": lambda: jax.jit(lambda side: system(box=(side, side)))(5.0),
    "number of particles must be an integer": lambda: system(n=2.0),
    "dt must be a finite number above 0": lambda: system(dt=0),
    "kT must be a finite number of 0 or more": lambda: system(kT=-1),
    r"kT\(params, time\) must return one number": lambda: start(kT=lambda p, t: np.ones(2)),
    "gamma must be a finite number above 0": lambda: system(integrator=md.brownian, gamma=0),
    "gamma must be one number": lambda: system(gamma=[1, 2]),
    r"mass must be one number or have shape \[2\]": lambda: system(mass=[1, 2, 3]),
    "inertia must be finite numbers": lambda: system(BODIES, box=(5, 5, 5), inertia=(1, 1, 0)),
    "schedule must be a function": lambda: system(schedule=[1, 2]),
    r"positions must have shape \[2, 2\]": lambda: system(positions=np.zeros((2, 3))),
    r"got \[3, 2\]": lambda: start(positions=lambda key: np.zeros((3, 2))),
    "positions holds NaN": lambda: system(positions=[[0, 0], [np.nan, 0]]),
    "no oriented term": lambda: system(orientations=[0, 0]),
    "quaternion of zeros": lambda: start(BODIES, box=(5, 5, 5), orientations=np.zeros((2, 4))),
    "angles in 2D. Got None": lambda: BODIES.energy(None, np.eye(2), box=(5, 5)),
    "to match the box": lambda: SOFT.energy(PARAMS, np.eye(3), box=(5, 5)),
    r"order is \(params, state\)": lambda: system().step(start(), PARAMS),
    "jax.vmap for several replicas": lambda: system().step(
        PARAMS, jax.tree.map(lambda x: x[None], start())
    ),
    "momentum has shape None": lambda: system().step(PARAMS, start(integrator=md.brownian)),
    "steps must be an integer": lambda: system().advance(PARAMS, start(), 1e3),
    "no such momenta": lambda: md.temperature(start(), rotational=True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_its_cause_and_cure(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


def test_bonds_warn_of_the_default_start():
    with pytest.warns(UserWarning, match="Pass positions="):
        system(md.bonds(soft, [(0, 1)]))
