"""The gradient of a loss at a minimum, beside jax-md, in float64 on one core.

The system is a jammed packing of Hertzian spheres, and the gradient is in their diameters. jax-md
goes down by its FIRE with a tight neighbour list, to the same force, and is differentiated
implicitly by conjugate gradients. Backpropagating through FIRE would cost far more.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax_md import minimize, partition, space

from benchmarks import measure
from bptt_fit import analysis, md

CASES, CORES = ("2D", "3D"), 1
HEADER = "packing", "start", "ours, ms", "jax-md, ms", "gain", "our memory, MB"
N, CUTOFF, FRACTIONS = 1024, 1.2, {2: 0.92, 3: 0.72}


def hertz(contact, r):
    overlap = jnp.maximum(1 - r / contact, 1e-100)
    return overlap * overlap * jnp.sqrt(overlap)


def loss(position, pairs, side):
    """The mean squared length of some contacts, which no zero mode changes."""
    dr = position[pairs[0]] - position[pairs[1]]
    return ((dr - side * (dr / side).round()) ** 2).sum(1).mean()


def peer(side, template, tolerance):
    """`(diameters, start) -> the minimum`, with implicit derivatives."""
    displacement, shift = space.periodic(side)

    def energy(position, diameters, pairs):
        first, second = pairs
        dr = jax.vmap(displacement)(position[first], position[second])
        r = jnp.sqrt(jnp.where(first != second, sum(x * x for x in dr.T), CUTOFF**2))
        return hertz((diameters[first] + diameters[second]) / 2, r).sum()

    def minimum(diameters, start):
        frozen = lax.stop_gradient(diameters)
        force = lambda x, pairs: -jax.grad(energy)(x, frozen, pairs)
        init, apply = minimize.fire_descent(force, shift, dt_start=0.2, dt_max=0.8)

        def step(carry):
            found = carry[1].update(carry[0].position)
            return apply(carry[0], pairs=found.idx), found

        found = template.update(start)
        goes_on = lambda carry: abs(carry[0].force).max() > tolerance
        state, found = lax.while_loop(goes_on, step, (init(start, pairs=found.idx), found))
        slope = lambda x: jax.grad(energy)(x, diameters, found.idx)
        cg = lambda hessian, b: jax.scipy.sparse.linalg.cg(hessian, b, tol=1e-10)[0]
        solve = partial(lax.custom_linear_solve, solve=cg, symmetric=True)
        return lax.custom_root(slope, state.position, lambda _, x: x, solve)

    return minimum


def rows(case, seeds):
    jax.config.update("jax_enable_x64", True)
    n, dimension = N, int(case[0])
    diameters = np.linspace(0.8, CUTOFF, n)
    volume = np.pi / (2 * dimension) * np.sum(diameters**dimension) / FRACTIONS[dimension]
    side = volume ** (1 / dimension)
    box, start = (side,) * dimension, np.random.default_rng(0).uniform(0, side, (n, dimension))
    pair = lambda diameters, r, i, j: hertz((diameters[i] + diameters[j]) / 2, r)
    spheres = md.pair(pair, cutoff=CUTOFF, per_particle=np.arange(n))
    ours = lambda diameters, start: md.minimize(spheres, diameters, start, box=box).position
    packed = np.asarray(ours(diameters, start)) % side
    i, j, vector = analysis.bonds(packed, box, CUTOFF)
    pressed = np.linalg.norm(vector, axis=1) < 0.49 * (diameters[i] + diameters[j])
    options = {"dr_threshold": 0.15, "capacity_multiplier": 1.05, "format": partition.OrderedSparse}
    lists = partition.neighbor_list(space.periodic(side)[0], side, CUTOFF, **options)
    tolerance = float(abs(spheres.forces(diameters, packed, box=box)).max())
    theirs = peer(side, lists.allocate(start), tolerance)
    of = lambda minimum: lambda *given: loss(minimum(*given), (i[pressed], j[pressed]), side)
    programs = [jax.jit(jax.grad(of(minimum))) for minimum in (ours, theirs)]
    found, expected = (program(diameters, packed) for program in programs)
    np.testing.assert_allclose(found, expected, atol=1e-6 * abs(expected).max())

    changed = diameters * (1 + np.random.default_rng(1).normal(0, 1e-3, n)).clip(max=1)
    cases = {"random": (diameters, start), "a nearby minimum": (changed, packed)}
    for name, given in cases.items():
        times = measure.medians([partial(program, *given) for program in programs], 3)
        shown = (f"{1e3 * time:,.0f}" for time in times)
        megabytes = measure.peak_megabytes(programs[0].lower(*given).compile(), *given)
        gain = f"{times[1] / times[0]:.1f}×"
        yield case, name, *shown, gain, f"{megabytes:.1f}"
