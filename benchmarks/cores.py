"""The gain from a second core, for each design of the gallery whose windows are truncated."""

import os
from functools import partial
from itertools import cycle
from pathlib import Path

import jax

from benchmarks import measure
from bptt_fit.execution import Program
from bptt_fit.runs.definition.scripts import find
from bptt_fit.runs.loop.iteration import start

CASES, CORES = ("curvature", "shape", "shell", "swimmers"), 2
HEADER = "design", "burn-in", "windows of 96 steps"


def on(cores, program, *args):
    chosen = next(cores)
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), chosen)
    return program(*args)


def gain(*call):
    # The cores differ in speed from moment to moment, so each takes its turn alone.
    every = sorted(os.sched_getaffinity(0))
    alone = partial(on, cycle([core] for core in every), *call)
    return f"{measure.ratio(alone, partial(on, cycle([every]), *call), 4):.2f}×"


def rows(case, seeds):
    experiment = find(case)()
    simulation, params = experiment.step.simulation, start(experiment, 0).params
    keys = jax.random.split(jax.random.key(0), experiment.replicas)
    fresh = jax.vmap(experiment.init, (0, None))(keys, params)
    advance = simulation.dynamics.advance
    burn_in = Program(jax.vmap(lambda state: advance(params, state, simulation.burn_in)))
    windows = simulation.replace(burn_in=0, steps_per_window=96)
    gradient = Program(lambda params, states: windows(params, states, None)[0].grad)
    gradient(params, states := burn_in(fresh))
    yield f"`{case}`", gain(burn_in, fresh), gain(gradient, params, states)
