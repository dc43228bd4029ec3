"""What each feature of a model or a loss costs, as a multiple of its plainest form."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

import bptt_fit as bf
from benchmarks import measure
from bptt_fit import md
from bptt_fit.execution import Program
from bptt_fit.md import potentials

CASES, CORES = ("models", "losses", "observables"), 1
HEADER = "feature", "cost"
N, STEPS, CUTOFF, DT = 200, 100, 2.4, 0.005
SPLINE = 0.5 * np.cos(np.arange(35) / 3) * np.linspace(1, 0, 35)
SPECIES, R = np.arange(N) % 4, np.linspace(0.8, CUTOFF, 66)
side = lambda n: (n / 0.9) ** (1 / 3)
wavy = lambda params, state: jnp.mean(jnp.cos(state.position))
splined = lambda params, r: r**-12 + potentials.spline(r, params, 0.7, 0.047)
plain = lambda params, r: potentials.lennard_jones(r, params[0], params[1])
pair = partial(md.pair, cutoff=CUTOFF)
two_digits = lambda x: np.format_float_positional(x, 2, fractional=False, trim="-")


def fluid(interaction, n=N, **options):
    return md.langevin(
        interaction, **{"n": n, "box": (side(n),) * 3, "kT": 1.0, "dt": DT} | options
    )


def settled(dynamics, params, replicas):
    one = lambda key: dynamics.advance(params, dynamics.init(key, params), 300)
    return jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), replicas))


def ready(function, *args):
    compiled = Program(function).compiled(*args)  # as `train` would
    jax.block_until_ready(compiled(*args))
    return partial(compiled, *args)


def gradient(dynamics, params, loss=wavy, **options):
    """Of a window, with its error bars."""
    simulation = bf.truncated_bptt(dynamics, loss, windows=1, steps_per_window=STEPS, **options)
    step = bf.fit_bptt(simulation, lambda grad, state, params: (grad, state), clipping=None)
    measured = lambda params, states: step(params, (), states, None)[2].info.grad_error
    return ready(measured, params, settled(dynamics, params, 8))


def models():
    params, both = jnp.ones(2), jnp.ones((2, 4, 4))
    base = gradient(fluid(pair(plain)), params)
    by_pair = pair(lambda p, r, a, b: plain(p[:, a, b], r), per_particle=SPECIES)
    yield "ε and σ for each pair of four species", gradient(fluid(by_pair), both), base
    sized = pair(lambda p, r, i, j: plain((1, (p[i] + p[j]) / 2), r), per_particle=np.arange(N))
    yield "a learned size for each particle", gradient(fluid(sized), jnp.ones(N)), base
    timed = {"schedule": lambda p, t: p * (1 + t / 100), "kT": lambda p, t: p[0] - t / 100}
    yield "a schedule and a learned kT", gradient(fluid(pair(plain), **timed), params), base
    slanted = side(N) * np.array([(1, 0, 0), (0.2, 1, 0), (0, 0, 1)])
    yield "a slanted cell", gradient(fluid(pair(plain), box=slanted), params), base
    others = pair(plain, exclude=np.arange(N).reshape(-1, 2))
    others += md.pair(lambda p, r: potentials.wca(r), cutoff=1.13)
    yield "exclusions and a second cutoff", gradient(fluid(others), params), base
    walled = pair(plain) + md.field(lambda p, x: p[0] * jnp.cos(x[0]))
    yield "an external field", gradient(fluid(walled), params), base
    pressed = fluid(pair(plain, tail=True), pressure=3.0)
    yield "a barostat and tail corrections", gradient(pressed, params), base
    swirled = pair(plain) + md.pair_force(lambda p, dr: p[0] * jnp.roll(dr, 1) / 9, cutoff=CUTOFF)
    yield "a pair force with no energy", gradient(fluid(swirled), params), base
    biased = pair(plain) + md.whole(lambda p, x, box: p[0] * jnp.cos(x).mean() ** 2)
    yield "a further energy through `md.whole`", gradient(fluid(biased), params), base
    salt = pair(plain) + md.coulomb((-1.0) ** np.arange(N), cutoff=CUTOFF)
    yield "Ewald charges", gradient(fluid(salt), params), base
    four = pair(lambda p, r, a, b: splined(p[a, b], r), per_particle=SPECIES)
    yield (
        "a spline for each pair of four species, beside one spline",
        gradient(fluid(four), jnp.broadcast_to(SPLINE, (4, 4, 35))),
        gradient(fluid(pair(splined)), SPLINE),
    )


def losses():
    path = jnp.linspace(0, 5, 11)
    centre = lambda path, time: jnp.interp(time, jnp.linspace(0, 5, 11), path)
    trap = md.field(lambda centre, x: (x[0] - centre) ** 2 / 2)

    def work(path, state):
        x, before, after = state.position[:, 0], *(centre(path, state.time - t) for t in (DT, 0))
        return jnp.mean((x - after) ** 2 - (x - before) ** 2) / 2

    dragged = {
        "one bead": fluid(trap, 1, schedule=centre, periodic=False),
        "256 free beads": fluid(trap, 256, schedule=centre, periodic=False),
        "a liquid": fluid(trap + pair(lambda _, r: plain((1, 1), r)), schedule=centre),
    }
    for name, dynamics in dragged.items():
        both = (gradient(dynamics, path, work, running=running) for running in (True, False))
        yield f"a trap's running work on {name}", *both
    g = lambda params, state: md.radial_distribution(state, R, 0.03)
    of_mean = bf.ensemble_loss(g, lambda params, mean: jnp.sum((mean - 1) ** 2))
    liquid = fluid(pair(splined))
    yield (
        "a fit of the mean g(r) at 66 distances",
        gradient(liquid, SPLINE, of_mean),
        gradient(liquid, SPLINE),
    )


def observables():
    params, interaction = jnp.ones(2), pair(plain)
    each = {
        "g(r) out to the cutoff": lambda state: md.radial_distribution(state, R, 0.03),
        "`coordination`": partial(md.coordination, cutoff=1.4),
        "`pressure`": partial(md.pressure, interaction, params),
        "`bond_order` with a cutoff": partial(md.bond_order, symmetry=6, cutoff=1.4),
        "`cluster_size`": partial(md.cluster_size, cutoff=1.4),
    }

    @cache
    def liquid(n):
        dynamics = fluid(interaction, n)
        states = settled(dynamics, params, 8 if n < 1000 else 1)
        return states, ready(jax.vmap(lambda state: dynamics.advance(params, state, STEPS)), states)

    def in_steps(observable, n):
        states, steps = liquid(n)
        # Ten frames in one call, as in a fit, so that Python's share is small.
        frames = jax.tree.map(lambda x: jnp.stack([x] * 10), states)
        measured = ready(partial(jax.lax.map, jax.vmap(observable)), frames)
        return two_digits(measure.ratio(measured, steps) * STEPS / 10)

    for name, observable in each.items():
        few, many = (in_steps(observable, n) for n in (200, 4096))
        yield name, f"{few} steps at 200 particles, {many} at 4,096"


def rows(case, seeds):
    if case == "observables":
        yield from observables()
    else:
        for name, feature, plainest in {"models": models, "losses": losses}[case]():
            yield name, f"{two_digits(measure.ratio(feature, plainest))}×"
