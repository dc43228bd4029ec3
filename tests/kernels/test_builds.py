"""The generated code under other compilers, vector widths and the sanitizers."""

import platform
import subprocess

import pytest

pytestmark = pytest.mark.extended

# Covers tables, attributes, bonds, triplets, a schedule, noise, both kinds of pair loop, and
# slanted and open cells.
SCRIPT = """
import os, jax, jax.numpy as jnp, numpy as np
from bptt_fit import md
from bptt_fit.md import potentials

def well(p, r, a_i, a_j):
    return p["depth"][a_i + a_j] * potentials.spline(r, p["spline"], 0.0, 0.2)

def aligned(p, dr, frame_i, frame_j):
    r = jnp.linalg.norm(dr)
    return jnp.exp(frame_i[2] @ frame_j[2] - r) * jnp.log(2 + jnp.sin(r)) * (1 - r) ** 2

def gradient(backend, n, side):
    interaction = (
        md.pair(well, cutoff=1.0, per_particle=np.arange(n) % 2, backend=backend)
        + md.oriented_pair(aligned, cutoff=1.0)
        + md.triplets(lambda p, a, b, c: p["depth"][0] * ((1 - a) * (1 - b) * c) ** 2, cutoff=1.0)
        + md.bonds(lambda p, r, b: 1e-3 * b * r**2, [(0, n - 1)], per_bond=[2.0])
    )
    options = {
        "schedule": lambda p, time: {**p, "depth": p["depth"] + time},
        "positions": lambda key: side * jax.random.uniform(key, (n, 3)),
    }
    box = side * np.array([(1, 0, 0), (0.1, 1, 0), (0, 0, 1)])
    options |= {"n": n, "box": box, "periodic": (True, True, False)}
    dynamics = md.langevin(interaction, kT=1.0, dt=0.02, **options)
    loss = lambda p, state: jnp.sin(dynamics.advance(p, state, 12).position).mean()
    return dynamics.init(jax.random.key(0), params), jax.jit(jax.value_and_grad(loss))

for double, tolerance in ((True, 1e-9), (False, 2e-3)):
    jax.config.update("jax_enable_x64", double)
    params = {"depth": jnp.array([1.0, 2.0, 0.5]), "spline": jnp.array([3.0, 2.0, 1.0])}
    for n, side in SIZES:
        state, fused = gradient("fused", n, side)
        ours = np.hstack(jax.tree.leaves(fused(params, state)))
        assert np.isfinite(ours).all()
        if "LD_PRELOAD" not in os.environ:  # under the sanitizers, XLA takes minutes to compile
            theirs = np.hstack(jax.tree.leaves(gradient("xla", n, side)[1](params, state)))
            np.testing.assert_allclose(ours, theirs, atol=tolerance * abs(theirs).max())
        for bad in (np.nan, np.inf, -1e30, 1e9):
            for which in (0, slice(None)):
                value, _ = fused(params, state.replace(position=state.position.at[which].set(bad)))
                assert np.isfinite(bad) or np.isnan(value)
print("agreed")
"""


# Every other kind of term, with lists that are empty, short, and shared among threads.
TERMS = """
import jax, jax.numpy as jnp, numpy as np
from bptt_fit import md
from tests.md.term_cases import CASES

for name, double in SIZES:
    case = CASES[name]
    jax.config.update("jax_enable_x64", double)
    for n in (32, 2104):
        dynamics = case.dynamics(n, "fused")
        loss = lambda p, state: jnp.sin(dynamics.advance(p, state, 6).position).mean()
        gradient = jax.jit(jax.value_and_grad(loss))
        state = dynamics.init(jax.random.key(0), case.params)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient(case.params, state)))
        gradient(case.params, state.replace(position=9 * state.position, box=9 * state.box))
        for bad in (np.nan, np.inf, -1e30):
            for which in (0, slice(40)):
                broken = state.replace(position=state.position.at[which].set(bad))
                assert np.isfinite(bad) or np.isnan(gradient(case.params, broken)[0])

# Runs that are shorter than their room, and energies that are vectors.
soft = md.pair(lambda k, r: k * (1 - r) ** 2, cutoff=1.0, backend="fused")
squeezed = md.langevin(soft, n=2104, box=(40, 40), kT=1.0, dt=0.01, pressure=1.0)
start = squeezed.init(jax.random.key(0), 1.0).replace(clock=47)
assert np.isfinite(jax.grad(lambda k: squeezed.advance(k, start, 8).box.prod())(1.0))
print("agreed")
"""


def check(python, sizes, script=SCRIPT, **environment):
    output = python(f"SIZES = {sizes}\n{script}", **environment).communicate()[0]
    assert output.strip() == "agreed", output


@pytest.mark.parametrize(
    "command", ["clang++", "g++ -DBPTT_PORTABLE", "g++ -march=x86-64", "g++ -march=x86-64-v3"]
)
def test_other_builds_agree_with_the_reference(python, program, command):
    program(command.split()[0])
    if "x86" in command and platform.machine() != "x86_64":
        pytest.skip("that is an x86 target")
    check(python, [(31, 2.2)], CXX=command)


@pytest.mark.skipif(platform.system() != "Linux", reason="preloads the sanitizer's library")
@pytest.mark.parametrize(
    ("script", "sizes"),
    [
        # No pairs at all; counts that do not fill a vector; and several parts on several threads.
        (SCRIPT, [(2, 50.0), (31, 2.2), (2101, 10.0)]),
        (TERMS, [("molecules", False), ("metal", False), ("flat swimmers", True)]),
    ],
    ids=["pairs", "other terms"],
)
def test_sanitizers_find_nothing(python, script, sizes):
    def path(library):
        return subprocess.check_output(["g++", f"-print-file-name={library}"], text=True).strip()

    check(
        python,
        sizes,
        script,
        CXX="g++ -O1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
        LD_PRELOAD=f"{path('libasan.so')} {path('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",
        BPTT_FIT_THREADS="3",
    )
