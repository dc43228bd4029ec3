"""Building blocks for a term's function. Each is plain JAX, and runs on the fused back end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bptt_fit.checks import check_count
from bptt_fit.md import arguments, harmonics

__all__ = [
    "belt",
    "cosine_angle",
    "fene",
    "harmonic",
    "harmonic_pattern",
    "lennard_jones",
    "morse",
    "network",
    "network_layers",
    "patches",
    "periodic_spline",
    "reaction_field",
    "smooth_cutoff",
    "spline",
    "sticky_pattern",
    "stillinger_weber_pair",
    "stillinger_weber_triplet",
    "torsion",
    "wca",
    "yukawa",
]

_Number: TypeAlias = jax.Array | float
_Layers: TypeAlias = Sequence[tuple[jax.Array, jax.Array]]


def lennard_jones(r: _Number, epsilon: _Number = 1.0, sigma: _Number = 1.0) -> jax.Array:
    """4ε [(σ/r)¹² − (σ/r)⁶]."""
    sixth = jnp.asarray(sigma / r) ** 6
    return 4 * epsilon * sixth * (sixth - 1)


def wca(r: _Number, epsilon: _Number = 1.0, sigma: _Number = 1.0) -> jax.Array:
    """Lennard-Jones's repulsion alone: raised by ε, and zero beyond its minimum at 2^(1/6) σ."""
    return epsilon * jnp.maximum(2 * jnp.asarray(sigma / r) ** 6 - 1, 0) ** 2


def morse(r: _Number, depth: _Number = 1.0, r0: _Number = 1.0, alpha: _Number = 5.0) -> jax.Array:
    """depth [(1 − e)² − 1], with e = exp(−α (r − r0))."""
    decay = jnp.exp(alpha * (r0 - r))
    return depth * decay * (decay - 2)


def yukawa(r: _Number, strength: _Number = 1.0, kappa: _Number = 1.0) -> jax.Array:
    """strength × exp(−κ r) / r."""
    return strength * jnp.exp(-kappa * r) / r


def harmonic(r: _Number, k: _Number = 1.0, r0: _Number = 0.0) -> jax.Array:
    """k (r − r0)² / 2."""
    return k / 2 * jnp.square(r - r0)


def fene(r: _Number, k: _Number = 30.0, r_max: _Number = 1.5) -> jax.Array:
    """−k r_max² log(1 − (r/r_max)²) / 2. With `wca`, it is Kremer and Grest's bond.

    From `r_max` on it is NaN, and so is its force, so a bond that breaks is a fault.
    """
    # The logarithm alone would have a finite slope there, which pushes outwards.
    return -k * r_max**2 * jnp.log(jnp.sqrt(1 - (r / r_max) ** 2))


def cosine_angle(theta: _Number, k: _Number = 1.0, theta0: _Number = math.pi) -> jax.Array:
    """k [1 − cos(θ − θ₀)]. By default that is k (1 + cos θ), the worm-like chain's."""
    arguments.in_radians("theta0", theta0)
    return k * (1 - jnp.cos(theta - theta0))


def torsion(phi: _Number, amplitudes: ArrayLike, phases: ArrayLike = 0.0) -> jax.Array:
    """Σ kₙ [1 + cos(nφ − δₙ)], for n = 1, 2, and so on. OPLS and TraPPE have δ = (0, π, 0, π)."""
    arguments.in_radians("phases", phases)
    if jnp.asarray(phases).shape not in ((), jnp.asarray(amplitudes).shape):
        raise ValueError("phases must be one number, or have one for each of the amplitudes.")
    amplitudes, phases = jnp.broadcast_arrays(jnp.asarray(amplitudes), jnp.asarray(phases))
    if amplitudes.ndim != 1:
        raise ValueError(f"amplitudes must be a vector; got shape {list(amplitudes.shape)}.")
    with_cos, with_sin = amplitudes * jnp.cos(phases), amplitudes * jnp.sin(phases)
    once = jnp.cos(phi), jnp.sin(phi)
    total, (cos, sin) = amplitudes.sum(), once
    for n in range(len(amplitudes)):
        total += with_cos[n] * cos + with_sin[n] * sin
        cos, sin = cos * once[0] - sin * once[1], sin * once[0] + cos * once[1]
    return total


def reaction_field(
    r: _Number, strength: _Number, cutoff: _Number, dielectric: _Number = math.inf
) -> jax.Array:
    """strength × (1/r + k r² − c), with k = (ε − 1) / ((2ε + 1) cutoff³), and zero at the cutoff.

    It is Coulomb's law inside a sphere in a continuum of the relative permittivity `dielectric`
    (Tironi et al. 1995). `strength` is qᵢ qⱼ / 4πε₀.
    """
    k = (1 - 1 / dielectric) / ((2 + 1 / dielectric) * cutoff**3)
    return jnp.asarray(strength * (1 / r - 1 / cutoff + k * (r**2 - cutoff**2)))


def stillinger_weber_pair(
    r: _Number, epsilon: _Number = 1.0, sigma: _Number = 1.0, a: _Number = 1.8
) -> jax.Array:
    """A ε [B (σ/r)⁴ − 1] exp(σ / (r − aσ)), and zero from aσ on (Phys. Rev. B 31, 5262)."""
    core = 0.6022245584 * jnp.asarray(sigma / r) ** 4 - 1
    return 7.049556277 * epsilon * core * jnp.exp(_fading(r, sigma, a))


def stillinger_weber_triplet(
    r_ij: _Number,
    r_ik: _Number,
    cosine: _Number,
    epsilon: _Number = 1.0,
    sigma: _Number = 1.0,
    strength: _Number = 21.0,
    cosine0: _Number = -1 / 3,
    a: _Number = 1.8,
    gamma: _Number = 1.2,
) -> jax.Array:
    """λ ε (cos θ − cos θ₀)² exp(γσ / (r_ij − aσ) + γσ / (r_ik − aσ)), where λ is the `strength`."""
    fade = jnp.exp(gamma * (_fading(r_ij, sigma, a) + _fading(r_ik, sigma, a)))
    return strength * epsilon * (cosine - cosine0) ** 2 * fade


def _fading(r: _Number, sigma: _Number, a: _Number) -> jax.Array:
    """σ / (r − aσ), held at a value whose exponential is zero from just before aσ on."""
    return 1 / jnp.minimum(r / sigma - a, -1e-3)


def smooth_cutoff(r: _Number, onset: _Number, cutoff: _Number) -> jax.Array:
    """A factor that falls from 1 at `onset` to 0 at `cutoff`, with no slope at either.

    It is the XPLOR switch, a cubic in r², as in jax-md and CHARMM.
    """
    t = jnp.clip((cutoff**2 - r**2) / (cutoff**2 - onset**2), 0, 1)
    return t * t * (3 - 2 * t)


def spline(r: _Number, coefficients: ArrayLike, start: _Number, spacing: _Number) -> jax.Array:
    """Σ c_k B((r − start) / spacing − k), where B is the cubic B-spline on (−2, 2).

    It has two continuous derivatives, and is zero from two spacings beyond the first and the last
    centre. Its cost does not depend on the number of coefficients.
    """
    coefficients = jnp.asarray(coefficients)
    if coefficients.ndim != 1:
        raise ValueError(f"coefficients must be a vector; got shape {list(coefficients.shape)}.")
    # Each interval's cubic is worked out once for all pairs, which then need one row of it.
    padded = jnp.pad(coefficients, 4)
    a, b, c, d = padded[:-3], padded[1:-2], padded[2:-1], padded[3:]
    cubics = (
        jnp.stack([a + 4 * b + c, 3 * (c - a), 3 * (a - 2 * b + c), d - a + 3 * (b - c)], 1) / 6
    )
    x = (r - start) / spacing + 3
    interval = jnp.clip(jnp.floor(x), 0, len(cubics) - 1)
    t = x - interval
    row = cubics.at[interval.astype(jnp.int32)].get(mode="clip", wrap_negative_indices=False)
    return row[..., 0] + t * (row[..., 1] + t * (row[..., 2] + t * row[..., 3]))


def periodic_spline(phi: _Number, coefficients: ArrayLike) -> jax.Array:
    """A `spline` of period 2π, whose m coefficients are centred at −π + 2πk/m."""
    coefficients = jnp.asarray(coefficients)
    if coefficients.ndim != 1:
        raise ValueError(f"coefficients must be a vector; got shape {list(coefficients.shape)}.")
    turns = phi / (2 * math.pi) + 0.5
    wrapped = jnp.pad(coefficients, (1, 2), "wrap")
    return spline((turns - jnp.floor(turns)) * len(coefficients), wrapped, -1, 1)


def network(features: ArrayLike, layers: _Layers) -> jax.Array:
    """A perceptron with tanh units, from one pair's `features` (a number or vector) to a number.

    `layers` are pairs of a weight `[out, in]` and a bias `[out]`, as from `network_layers`.
    """
    x = jnp.atleast_1d(features)
    for weight, bias in layers[:-1]:
        x = jnp.tanh(weight @ x + bias)
    weight, bias = layers[-1]
    return (weight @ x + bias).reshape(())


def network_layers(key: jax.Array, hidden: Sequence[int], features: int = 1) -> _Layers:
    """Random layers for `network`, with `hidden` units in each inner layer."""
    sizes = list(itertools.pairwise([features, *hidden, 1]))
    keys = jax.random.split(key, (len(sizes), 2))
    return [
        (jax.random.normal(w, (outputs, inputs)) / inputs**0.5, jax.random.normal(b, (outputs,)))
        for (w, b), (inputs, outputs) in zip(keys, sizes, strict=True)
    ]


def patches(
    dr: jax.Array,
    frame_i: jax.Array,
    frame_j: jax.Array,
    sites: ArrayLike,
    depth: ArrayLike = 1.0,
    width: _Number = 0.2,
) -> jax.Array:
    """−Σ_ab depth_ab exp(−d_ab² / 2 width²), where d_ab runs from i's site a to j's site b.

    `sites` `[s, d]` lie in the body's frame; `depth` is a number or a symmetric `[s, s]` matrix.
    """
    sites, depth = jnp.asarray(sites), jnp.asarray(depth)
    depth = (depth + depth.T) / 2  # so that a learned matrix stays symmetric
    gaps = (dr + sites @ frame_j)[None] - (sites @ frame_i)[:, None]
    return -jnp.sum(depth * jnp.exp(jnp.sum(gaps * gaps, -1) * (-0.5 / width**2)))


def harmonic_pattern(direction: ArrayLike, coefficients: ArrayLike) -> jax.Array:
    """Σ c_lm Y_lm at unit vectors `[..., 3]`, in the order of `md.spherical_harmonics`."""
    coefficients = jnp.asarray(coefficients)
    l_max = math.isqrt(coefficients.size) - 1
    if coefficients.shape != ((l_max + 1) ** 2,):
        raise ValueError(
            "coefficients must be a vector of (l_max + 1)² numbers, such as 9 or 16; got shape "
            f"{list(coefficients.shape)}."
        )
    return harmonics.series(direction, coefficients, l_max)


def sticky_pattern(
    r: _Number,
    dr: jax.Array,
    frame_i: jax.Array,
    frame_j: jax.Array,
    pattern: ArrayLike,
    depth: _Number = 1.0,
) -> jax.Array:
    """Soft bodies of diameter 1 in 3D, which bind where both of their surfaces are sticky.

    The energy is 300 max(1 − r, 0)², plus s_i s_j times a Morse well (α = 4) that is flat inside
    r = 1 and fades between 1.5 and 2. A body's stickiness in the direction u of its own frame is
    s = sigmoid(14.2 `harmonic_pattern(u, pattern)` − 4.8), which suits a pattern of unit norm.

    Args:
        r: the distance in diameters: |dr| for spheres, and √`md.ellipsoid_contact` for ellipsoids.
        dr: as `md.oriented_pair` passes it.
        frame_i: the same.
        frame_j: the same.
        pattern: coefficients of spherical harmonics, such as `belt()`.
        depth: of the well. It may depend on the pair's alignment.
    """
    bond = dr / jnp.linalg.norm(dr)
    sticky = lambda u: jax.nn.sigmoid(14.2 * harmonic_pattern(u, pattern) - 4.8)
    well = morse(jnp.maximum(r, 1), depth, alpha=4) * smooth_cutoff(r, 1.5, 2)
    core = 300 * jnp.maximum(1 - r, 0) ** 2
    return core + well * sticky(frame_i @ bond) * sticky(-(frame_j @ bond))


def belt(l_max: int = 3) -> jax.Array:
    """A pattern of unit norm for `sticky_pattern`: sticky round the equator, so sheets are flat."""
    check_count("l_max", l_max, 2, 32)
    return jnp.zeros((l_max + 1) ** 2).at[0].set(2 / 3).at[6].set(-math.sqrt(5) / 3)
