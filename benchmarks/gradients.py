"""A window's gradient, beside jax-md at its best: time, compile time and peak memory.

Every contender has the same energy, assembled state, steps and precision (float32). They take
turns, and the medians count. Times are for one replica and step.
"""

import sys
import time
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import measure, peer
from benchmarks.models import MODELS
from benchmarks.systems import SYSTEMS
from bptt_fit.execution import Program

CASES, CORES = (*SYSTEMS, *MODELS), 1
HEADER = "system", "ours, µs", "jax-md, µs", "gain", "gain on XLA", "compile, s", "memory, MB"
ROUNDS = 3


@dataclass
class Entry:
    name: str
    compile_seconds: float
    megabytes: float
    replica_steps: int
    microseconds: float
    """For one replica and step."""


def rows(name, seeds, thorough=False):
    system = (SYSTEMS | MODELS)[name]()
    large = system.n > 1000
    steps, counts = (40, (1, 4)) if large else (100, (8, 32))
    entries, calls = [], []

    def compiled(function, replicas, as_train_does=False):
        start, args = time.perf_counter(), (system.params, replicas)
        if as_train_does:
            return Program(function).compiled(*args), time.perf_counter() - start
        return partial(jax.jit(function).lower(*args).compile()), time.perf_counter() - start

    def enter(label, program, compile_seconds, replicas):
        start = time.perf_counter()  # this call is also the warm-up
        megabytes = measure.peak_megabytes(program.func, *program.args, system.params, replicas)
        count = len(jax.tree.leaves(replicas)[0]) * steps
        first_time = 1e6 * (time.perf_counter() - start) / count
        entries.append(Entry(label, compile_seconds, megabytes, count, first_time))
        calls.append(partial(program, system.params, replicas))

    # Ours are compiled before the assembly, which would warm the kernel cache.
    keys = jax.random.split(jax.random.key(0), counts[0])
    shapes = jax.eval_shape(jax.vmap(system.dynamics("xla").init, (0, None)), keys, system.params)
    ours = {b: compiled(system.gradient(b, steps), shapes, True) for b in ("auto", "xla")}
    states = system.replicas(counts[1], 1000 if large else 5000)
    first = lambda count: jax.tree.map(lambda x: x[:count], states)
    check_forces(system, jax.tree.map(lambda x: x[0], states))
    for backend, (program, compile_seconds) in ours.items():
        enter(backend, program, compile_seconds, first(counts[0]))

    skins = sorted({*system.skins, *((0.06, 0.2) if thorough else ())})
    ways = [peer.Way("checked", counts[0], skin) for skin in skins]
    ways += [peer.Way("fixed", count, skin) for count in counts[not thorough :] for skin in skins]
    ways += [peer.Way("all", count) for count in counts if thorough and not large]
    for way in ways:
        every = steps_within_skin(system, first(way.replicas), way.skin, steps)
        bodies = peer.bodies(system, first(way.replicas))
        function = peer.gradient(system, way, steps, first(way.replicas), every)
        enter(str(way), *compiled(function, bodies), bodies)

    # A way that took twice as long as jax-md's best in the warm-up is not timed again.
    bar = 2 * min(entry.microseconds for entry in entries[2:])
    timed = [k for k, entry in enumerate(entries) if k < 2 or entry.microseconds < bar]
    for k, median in zip(timed, measure.medians([calls[k] for k in timed], ROUNDS), strict=True):
        entries[k].microseconds = 1e6 * median / entries[k].replica_steps
    for entry in entries:
        print(f"{name}: {entry}", file=sys.stderr, flush=True)
    best = min(entries[2:], key=lambda entry: entry.microseconds)
    if calls[entries.index(best)]()[1].any():
        print(f"{name}: jax-md's list overflowed, in its favour", file=sys.stderr)
    fused, xla = entries[:2]
    yield (
        system.title,
        *(f"{entry.microseconds:,.0f}" for entry in (fused, best)),
        f"**{best.microseconds / fused.microseconds:.0f}×**",
        f"{best.microseconds / xla.microseconds:.1f}×",
        f"{fused.compile_seconds:.0f} / {best.compile_seconds:.0f}",
        f"{fused.megabytes:.0f} / {best.megabytes:.0f}",
    )


def check_forces(system, state):
    def ours(position):
        params = system.schedule(system.params, 0.0) if system.schedule else system.params
        energy = system.interaction("auto").energy
        return energy(params, position, state.orientation, box=system.box)

    def theirs(position):
        body = peer.bodies(system, state.replace(position=position))
        return peer.energy(system, system.params, body, pairs, 0.0)

    wrapped = state.position % system.box[0]
    pairs = (
        peer.list_maker(system, system.cutoff).allocate(wrapped).idx
        if system.listed_energy
        else None
    )
    one, other = (jax.jit(jax.grad(f))(wrapped) for f in (ours, theirs))
    np.testing.assert_allclose(one, other, atol=1e-3 * float(abs(other).max()))


def steps_within_skin(system, states, skin, steps):
    """The longest divisor of `steps` in which no particle moves by half of the skin."""
    step = jax.jit(jax.vmap(system.dynamics("auto").step, (None, 0)))
    moved, longest = states, 1
    for count in range(1, steps + 1):
        moved = step(system.params, moved)
        distance = jnp.linalg.norm(moved.position - states.position, axis=-1).max()
        if distance > skin * system.cutoff / 2:
            break
        longest = count if steps % count == 0 else longest
    return longest
