"""How a window's gradient grows with the particles, for one replica of Lennard-Jones points."""

from functools import partial

import jax

from benchmarks import measure
from benchmarks.systems import lennard_jones

CASES, CORES = ("all",), 1
HEADER = "particles", "ns a particle and step", "peak memory, MB", "of which stored states"
SIZES, STEPS = (1000, 10_000, 100_000), 40


def rows(case, seeds):
    calls, peaks = [], []
    for system in map(lennard_jones, SIZES):
        args = system.params, system.replicas(1, 300)
        program = jax.jit(system.gradient("auto", STEPS)).lower(*args).compile()
        peaks.append(measure.peak_megabytes(program, *args))
        calls.append(partial(program, *args))
    for n, peak, time in zip(SIZES, peaks, measure.medians(calls, 5), strict=True):
        stored = 1.5 * (STEPS + 2) * n * 24 / 1e6  # two halves, one of which is held twice
        yield f"{n:,}", f"{1e9 * time / STEPS / n:,.0f}", f"{peak:.0f}", f"{stored:.0f}"
