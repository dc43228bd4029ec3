"""A window's gradient in jax-md, in each of the ways that can be its fastest.

Every way keeps each pair in range, checkpoints each step, and works out each body's frame once a
step. The lists hold each unordered pair once, unless there are triplets.
"""

import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax_md import partition, rigid_body, simulate, space

from benchmarks.systems import GAMMA, INERTIA, KT, loss
from bptt_fit.md.rotation import frame

warnings.filterwarnings("ignore", "Explicitly requested dtype.*float64", UserWarning)


@dataclass(frozen=True)
class Way:
    """`pairs` is "all", "fixed" (a new list every few steps) or "checked" (when it is needed).

    A checked list's branch turns into a search at every step under `vmap`, so those replicas run
    one after another.
    """

    pairs: str
    replicas: int
    skin: float = 0.0
    """In cutoffs."""

    def __str__(self):
        pairs = "all pairs" if self.pairs == "all" else f"{self.pairs} list, skin {self.skin:g}"
        return f"{pairs}, {self.replicas} replicas"


def bodies(system, states):
    """Our states as jax-md's."""
    position = states.position % system.box[0]
    if system.oriented:
        return rigid_body.RigidBody(position, rigid_body.Quaternion(states.orientation))
    return position


def energy(system, params, body, pairs, time):
    """Over a list of `pairs`, or if that is None over the full matrix of them."""
    if system.listed_energy:
        return system.listed_energy(params, body, pairs)
    displacement, _ = space.periodic(system.box[0])
    params = system.schedule(params, time) if system.schedule else params
    position = body.center if system.oriented else body

    def one_pair(first, second):
        dr = displacement(second["position"], first["position"])
        distinct = first["number"] != second["number"]
        inside = distinct & (_square(dr) < system.cutoff**2)
        dr = jnp.where(inside, dr, 0.5 * system.cutoff)
        args = [dr, first["frame"], second["frame"]] if system.oriented else [jnp.sqrt(_square(dr))]
        if system.species is not None:
            args += [first["species"], second["species"]]
        return jnp.where(inside, system.fn(params, *args), 0)

    particles = {"position": position}
    if system.oriented:
        particles["frame"] = frame(body.orientation.vec)
    if system.species is not None:
        particles["species"] = jnp.asarray(system.species)
    if pairs is None:
        particles["number"] = jnp.arange(system.n)
        total = space.map_product(one_pair)(particles, particles).sum() / 2
    else:
        ends = [{**jax.tree.map(lambda x, k=k: x[k], particles), "number": k} for k in pairs]
        total = jax.vmap(one_pair)(*ends).sum()
    if system.bonds is not None:
        lengths = space.distance(jax.vmap(displacement)(*position[system.bonds.T]))
        total += jnp.sum(system.bond_fn(params, lengths))
    return total


def list_maker(system, reach, skin=0.0):
    displacement, _ = space.periodic(system.box[0])
    layout = partition.Dense if system.dense else partition.OrderedSparse
    options = {"dr_threshold": skin, "capacity_multiplier": 1.0, "format": layout}
    return partition.neighbor_list(displacement, system.box[0], reach, **options)


def _square(dr):
    """XLA is several times slower at reducing a short last axis than at adding its columns."""
    return sum(x * x for x in dr.T)


def gradient(system, way, steps, states, rebuild_every):
    """`(params, bodies) -> (a window's gradient for each replica, whether a list overflowed)`."""
    _, shift = space.periodic(system.box[0])
    center = (lambda body: body.center) if system.oriented else (lambda body: body)
    if way.pairs != "all":
        skin, is_fixed = way.skin * system.cutoff, way.pairs == "fixed"
        lists = list_maker(system, system.cutoff + skin * is_fixed, skin * (not is_fixed))
        template = _tight_list(lists, states.position % system.box[0])
    both = lambda a, b: rigid_body.RigidBody(jnp.float32(a), jnp.float32(b))
    gamma = both(GAMMA, GAMMA) if system.oriented else GAMMA
    mass = both(np.ones(1), np.full((1, 3), INERTIA)) if system.oriented else 1.0

    def window(params, body):
        potential = lambda body, pairs, time: energy(system, params, body, pairs, time)
        init, apply = simulate.nvt_langevin(potential, shift, system.dt, KT, gamma)

        def search(body, found):
            if way.pairs == "all":
                return None, None
            found = found.update(lax.stop_gradient(center(body)))
            return found, found.idx

        def block(carry, times):
            state, found = carry
            found, pairs = search(state.position, found)
            step = lambda state, time: (apply(state, pairs=pairs, time=time), None)
            return (lax.scan(jax.checkpoint(step, prevent_cse=False), state, times)[0], found), None

        found, pairs = search(body, None if way.pairs == "all" else template)
        state = init(jax.random.key(0), body, mass=mass, pairs=pairs, time=0.0)
        length = {"all": steps, "fixed": rebuild_every, "checked": 1}[way.pairs]
        times = system.dt * jnp.arange(1, steps + 1).reshape(-1, length)
        (state, found), _ = lax.scan(block, (state, found), times)
        overflowed = False if found is None else found.did_buffer_overflow
        return loss(center(state.position), system.box[0]), overflowed

    one = jax.grad(window, has_aux=True)
    if way.pairs == "checked":
        return lambda params, bodies: lax.map(lambda body: one(params, body), bodies)
    return jax.vmap(one, (None, 0))


def _tight_list(lists, positions):
    """A list with little more room than the fullest replica needs: spare room costs time."""
    fullest = max((lists.allocate(x) for x in positions[:8]), key=lambda found: found.idx.shape[1])
    changes = {"max_occupancy": int(1.1 * fullest.max_occupancy)}
    changes["idx"] = jnp.zeros((len(fullest.idx), changes["max_occupancy"]), fullest.idx.dtype)
    # Far from every particle, so that the first update searches.
    changes["reference_position"] = fullest.reference_position + 1.0
    if fullest.cell_list_capacity:
        changes["cell_list_capacity"] = fullest.cell_list_capacity + 4
    return fullest.set(**changes)
