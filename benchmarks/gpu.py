"""Check a GPU against the CPU, and time it beside jax-md. It ends with status 1 if a check fails.

For each system: the state and the gradient after a short window must be those of the CPU's fused
kernel, and a second call must give the same bits. Then a fit is stopped and resumed.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import gradients
import jax
import measure
import numpy as np
import peer
from systems import SYSTEMS

import bptt_fit as bf
from bptt_fit.compiling import REPEATABLE, full_precision
from bptt_fit.experiments import curvature
from bptt_fit.kernels import backends, operations

NAMES = ("patchy", "morse", "spline", "lennard_jones")  # the last is too large for all pairs
CHECKED_STEPS, TOLERANCE = 20, 1e-3  # chaos has not yet magnified float32's rounding


class Bench:
    """The device to check. In a rehearsal it is the CPU, running the code that a GPU would."""

    def __init__(self, rehearse):
        self.cpu, self.rehearse = jax.devices("cpu")[0], rehearse
        self.device = self.cpu if rehearse else jax.devices("gpu")[0]

    def choose_code(self, for_gpu):
        elsewhere = lambda platform: "accelerator" if for_gpu and platform else platform
        if self.rehearse:
            operations.choose = lambda *args: backends.choose(*args[:-1], elsewhere(args[-1]))

    def ready(self, function, *args, on_gpu=True):
        self.choose_code(on_gpu)
        args = jax.device_put(args, self.device if on_gpu else self.cpu)
        with full_precision():
            lowered = jax.jit(function).lower(*args)
        return partial(lowered.compile(REPEATABLE), *args)


def difference(one, other):
    pairs = zip(*(jax.tree.leaves(jax.device_get(x)) for x in (one, other)), strict=True)
    return max(float(np.abs(x - y).max() / np.abs(y).max()) for x, y in pairs)


def compare(bench, name, replicas):
    system = SYSTEMS[name]()
    steps, count = (40, 1) if system.n > 1000 else (100, replicas)
    bench.choose_code(for_gpu=False)
    with jax.default_device(bench.cpu):
        states = jax.device_get(system.replicas(count, 1000))
        every = gradients.steps_within_skin(system, states, 0.12, steps)

    def short_window():
        dynamics, gradient = system.dynamics("auto"), system.gradient("auto", CHECKED_STEPS)
        end = jax.vmap(lambda p, x: dynamics.advance(p, x, CHECKED_STEPS).position, (None, 0))
        return lambda *args: (end(*args), gradient(*args))

    here, there = (
        bench.ready(short_window(), system.params, states, on_gpu=on_gpu)
        for on_gpu in (False, True)
    )
    error, repeats = difference(there(), here()), difference(there(), there()) == 0

    ours = bench.ready(system.gradient("auto", steps), system.params, states)
    bodies = jax.device_put(peer.bodies(system, states), bench.device)
    ways = [peer.Way("fixed", count, 0.12), *[peer.Way("all", count)] * (system.n < 1000)]
    # With JAX's defaults, which are its fastest.
    peers = [jax.jit(peer.gradient(system, way, steps, states, every)) for way in ways]
    calls = [ours, *(partial(function, system.params, bodies) for function in peers)]
    jax.block_until_ready([call() for call in calls])
    time, *others = (1e6 * x / steps / count for x in measure.medians(calls, 3))
    checks = [f"{error:.0e}", "yes" if repeats else "NO"]
    times = [f"{time:,.1f}", f"{min(others):,.1f}", f"{min(others) / time:.1f}×"]
    return error < TOLERANCE and repeats, [system.title, *checks, *times]


def resumes_exactly(bench):
    bench.choose_code(for_gpu=True)
    experiment = lambda: replace(
        curvature.experiment(steps_per_window=48), evaluate=None, figure=None
    )
    with tempfile.TemporaryDirectory() as folder:
        train = lambda name, count: bf.train(experiment, count, Path(folder, name), quiet=True)
        train("stopped.h5", 1)
        whole, resumed = (train(name, 2).params["pattern"] for name in ("whole.h5", "stopped.h5"))
    return np.array_equal(whole, resumed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=NAMES)
    parser.add_argument("--replicas", type=int, default=32)
    parser.add_argument("--rehearse", action="store_true", help="run the GPU's code on the CPU")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.rehearse:
        parser.error('JAX finds no GPU. Install it with pip install ".[cuda]", or use --rehearse')
    bench = Bench(options.rehearse)
    passed, rows = zip(*(compare(bench, x, options.replicas) for x in options.systems), strict=True)
    header = ["system", "difference from the CPU", "repeats", "µs", "jax-md, µs", "gain"]
    print(f"{measure.machine()}. Times are for one replica and step of a window's gradient.\n")
    print(measure.table(header, rows), flush=True)
    resumed = resumes_exactly(bench)
    print(f"\nA resumed fit {'ends with the same bits' if resumed else 'ENDS ELSEWHERE'}.")
    sys.exit(0 if all(passed) and resumed else 1)


if __name__ == "__main__":
    main()
