"""A melt, water and a metal: each for us, for jax-md and for LAMMPS, in units of kT and one size.

jax-md's energies are written by hand, with long arrays for each axis and no pair taken twice.
"""

import jax.numpy as jnp
import numpy as np

from benchmarks.systems import System
from bptt_fit import md
from bptt_fit.md import potentials

LENGTH = 40  # of a chain


def vectors(x, i, j, side):
    """From i to the nearest j, by axis."""
    return [d - side * jnp.round(d / side) for d in jnp.unstack(x[j] - x[i], axis=-1)]


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def distances(x, i, j, side, cutoff):
    """And whether each counts. One that does not is harmless."""
    dr = vectors(x, i, j, side)
    counts = (j < len(x)) & (dot(dr, dr) < cutoff**2)
    return jnp.sqrt(jnp.where(counts, dot(dr, dr), cutoff**2 / 2)), counts


class Melt(System):
    """Kremer and Grest's, with a bending energy."""

    def interaction(self, backend):
        bonds, triples = self.lists["bond"], self.lists["angle"]
        return (
            md.pair(self.fn, cutoff=self.cutoff, exclude=bonds, backend=backend)
            + md.bonds(self.bond_fn, bonds)
            + md.angles(lambda p, theta: potentials.cosine_angle(theta, p["bending"]), triples)
        )

    def listed_energy(self, params, x, pairs):
        i, j = pairs
        r, counts = distances(x, i, j, self.box[0], self.cutoff)
        counts &= (abs(i - j) > 1) | (i // LENGTH != j // LENGTH)
        links = jnp.diff(x.T.reshape(3, -1, LENGTH))
        links -= self.box[0] * jnp.round(links / self.box[0])
        lengths = jnp.sqrt(dot(links, links))
        following = dot(links[..., 1:], links[..., :-1]) / (lengths[:, 1:] * lengths[:, :-1])
        bonded = self.bond_fn(params, lengths).sum() + params["bending"] * jnp.sum(1 - following)
        return jnp.sum(jnp.where(counts, self.fn(params, r), 0)) + bonded

    def lammps(self, folder):
        return f"""
            special_bonds fene
            pair_style lj/cut/opt {self.cutoff!r}
            pair_coeff 1 1 1.0 1.0
            pair_modify shift yes
            bond_style fene
            bond_coeff 1 30.0 1.5 1.0 1.0
            angle_style cosine
            angle_coeff 1 {self.params["bending"]}
            comm_modify cutoff 2.0
        """


def melt(n=4000):
    box = ((n / 0.85) ** (1 / 3),) * 3
    positions, bonds = md.place_chains(n // LENGTH, LENGTH, box=box, bond=0.97, spacing=0.93)
    return Melt(
        f"{n:,} beads in stiff chains",
        lambda p, r: potentials.wca(r, p["epsilon"]),
        {"epsilon": 1.0, "k": 30.0, "bending": 3.0},
        n,
        0.85,
        2 ** (1 / 6),
        0.005,
        bond_fn=lambda p, r: potentials.fene(r, p["k"]) + potentials.wca(r),
        positions=positions,
        skins=(0.25, 0.4),
        lists={"bond": bonds, "angle": md.paths(bonds, 3)},
    )


class Water(System):
    """Molinero and Moore's mW, at 298 K."""

    def interaction(self, backend):
        three = lambda p, *geometry: potentials.stillinger_weber_triplet(*geometry, **p)
        options = {"cutoff": self.cutoff, "backend": backend}
        return md.pair(self.fn, **options) + md.triplets(three, **options)

    def listed_energy(self, params, x, neighbors):
        """It takes each neighbour's factor once, which this potential's form allows."""
        i, j = jnp.arange(len(x)), neighbors.T
        r, counts = distances(x, i, j, self.box[0], self.cutoff)
        fade = counts * jnp.exp(1.2 / jnp.minimum(r / params["sigma"] - 1.8, -1e-3))
        unit = [d / r for d in vectors(x, i, j, self.box[0])]
        a, b = np.triu_indices(len(j), 1)
        cosine = dot([u[a] for u in unit], [u[b] for u in unit])
        three = jnp.sum(fade[a] * fade[b] * (cosine + 1 / 3) ** 2)
        two = jnp.sum(jnp.where(counts, self.fn(params, r), 0)) / 2
        return two + params["strength"] * params["epsilon"] * three

    def lammps(self, folder):
        numbers = f"10.45 1.0 1.8 23.15 1.2 {-1 / 3!r} 7.049556277 0.6022245584 4 0 0"
        (folder / "water.sw").write_text(f"O O O {numbers}\n")
        return "pair_style sw\npair_coeff * * water.sw O"


def water(n=4000):
    two = lambda p, r: potentials.stillinger_weber_pair(r, p["epsilon"], p["sigma"])
    params = {"epsilon": 10.45, "sigma": 1.0, "strength": 23.15}
    return Water(f"{n:,} mW waters", two, params, n, 0.4566, 1.8, 0.008, dense=True)


def metal_density(p, r):
    return (p["a"] / r) ** 6 * potentials.smooth_cutoff(r, 1.8, 2.1)


def metal_embedding(p, rho):
    return -p["epsilon"] * p["c"] * jnp.sqrt(rho)


class Metal(System):
    """Sutton and Chen's copper, at 1,500 K, and faded out between its third and fifth shells."""

    def interaction(self, backend):
        options = {"cutoff": self.cutoff, "backend": backend}
        return md.pair(self.fn, **options) + md.embedded(metal_density, metal_embedding, **options)

    def listed_energy(self, params, x, pairs):
        r, counts = distances(x, *pairs, self.box[0], self.cutoff)
        given = jnp.where(counts, metal_density(params, r), 0)
        rho = jnp.zeros(len(x), x.dtype).at[pairs[0]].add(given).at[pairs[1]].add(given)
        return (
            jnp.sum(jnp.where(counts, self.fn(params, r), 0)) + metal_embedding(params, rho).sum()
        )

    def lammps(self, folder):
        """With as few points as published tables have, which keeps them in the cache."""
        p, rho, r = self.params, np.arange(1000) * 0.4, np.maximum(np.arange(1000) * 0.00211, 0.3)
        tables = np.concatenate([metal_embedding(p, rho), metal_density(p, r), r * self.fn(p, r)])
        header = "\n\n\n1 Cu\n1000 0.4 1000 0.00211 2.1\n29 1.0 1.0 fcc"
        np.savetxt(folder / "cu.eam", tables.reshape(-1, 5), header=header, comments="")
        return "pair_style eam/alloy/opt\npair_coeff * * cu.eam Cu"


def metal(n=4000):
    two = lambda p, r: p["epsilon"] * (p["a"] / r) ** 9 * potentials.smooth_cutoff(r, 1.8, 2.1)
    params = {"epsilon": 0.0958, "a": 2**0.5, "c": 39.432}
    return Metal(f"{n:,} embedded atoms", two, params, n, 1.27, 2.1, 0.005)


MODELS = {make.__name__: make for make in (melt, water, metal)}
