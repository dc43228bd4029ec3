"""One fit on two cores: as one device, as two, and as two processes."""

import json
import os
import statistics
import sys
import time
import warnings
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import jax
import optax

import bptt_fit as bf
from benchmarks import systems
from bptt_fit.runs.saving.recorder import Recorder
from tests.devices import loopback

CASES, CORES = ("patchy", "spline"), 2
HEADER = "ms an iteration", "one core", "two devices", "two processes"


def experiment(case="patchy"):
    system, rule = systems.SYSTEMS[case](), optax.adam(1e-3)
    dynamics = system.dynamics("fused")
    loss = lambda params, state: systems.loss(state.position, system.box[0])
    simulation = bf.truncated_bptt(dynamics, loss, burn_in=400, windows=4, steps_per_window=50)
    step = bf.fit_bptt(simulation, rule.update)
    return bf.Experiment(step, system.params, rule.init, dynamics.init, replicas=64)


def work(out, case, cores, devices, process=None, address=None):
    """One process of a fit. It prints the median time from one iteration's end to the next."""
    os.sched_setaffinity(0, cores)
    warnings.simplefilter("ignore")  # these fits are not meant to get anywhere
    jax.config.update("jax_num_cpu_devices", devices)
    if address:
        loopback.join(process, 2, address)
    ends, append = [], Recorder.append

    def noting(*arguments):
        append(*arguments)
        ends.append(time.perf_counter())

    mesh = jax.make_mesh((jax.device_count(),), ("replicas",))
    with patch.object(Recorder, "append", noting):
        bf.train(experiment, 6, out, settings={"case": case}, quiet=True, mesh=mesh)
    print("ms:", round(1e3 * statistics.median(b - a for a, b in pairwise(ends))))


def launch(*processes):
    commands = [["-m", "benchmarks.devices", json.dumps(own)] for own in processes]
    statuses, logs = loopback.run_together(commands, Path.cwd())
    if any(statuses):
        raise RuntimeError("\n".join(logs))
    return logs[0].split("ms:")[1].split()[0]


def rows(case, seeds):
    out = lambda name: str(Path(f"{name}.h5").absolute())
    cores, address = sorted(os.sched_getaffinity(0)), loopback.free_address()
    yield (
        case,
        launch([out("alone"), case, cores[:1], 1]),
        launch([out("devices"), case, cores, 2]),
        launch(*([out("processes"), case, [core], 1, k, address] for k, core in enumerate(cores))),
    )


if __name__ == "__main__":
    work(*json.loads(sys.argv[1]))
