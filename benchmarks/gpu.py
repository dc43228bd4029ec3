"""Check a GPU against the CPU, and time it beside jax-md. It stops with an error if a check fails.

For each system: the state and the gradient after a short window must be those of the CPU's fused
kernel, and a second call must give the same bits. Last, a fit is stopped and resumed.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

import bptt_fit as bf
from benchmarks import gradients, measure, peer
from benchmarks.systems import SYSTEMS
from bptt_fit.compiling import REPEATABLE, full_precision
from bptt_fit.experiments import curvature
from bptt_fit.kernels import backends, operations

# The Lennard-Jones points are too many for the matrix of all pairs.
CASES, CORES = ("patchy", "morse", "spline", "lennard_jones", "resuming"), None
HEADER = "system", "difference from the CPU", "ours, µs", "jax-md, µs", "gain"
REPLICAS = 32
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


def compare(bench, name):
    system = SYSTEMS[name]()
    steps, count = (40, 1) if system.n > 1000 else (100, REPLICAS)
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
    error = difference(there(), here())
    assert error < TOLERANCE, f"{name} differs from the CPU by {error:.0e}"
    assert difference(there(), there()) == 0, f"two calls of {name} differ"

    ours = bench.ready(system.gradient("auto", steps), system.params, states)
    bodies = jax.device_put(peer.bodies(system, states), bench.device)
    ways = [peer.Way("fixed", count, 0.12), *[peer.Way("all", count)] * (system.n < 1000)]
    # With JAX's defaults, which are its fastest.
    peers = [jax.jit(peer.gradient(system, way, steps, states, every)) for way in ways]
    calls = [ours, *(partial(function, system.params, bodies) for function in peers)]
    jax.block_until_ready([call() for call in calls])
    time, *others = (1e6 * x / steps / count for x in measure.medians(calls, 3))
    times = [f"{time:,.1f}", f"{min(others):,.1f}", f"{min(others) / time:.1f}×"]
    return system.title, f"{error:.0e}", *times


def resume(bench):
    bench.choose_code(for_gpu=True)
    experiment = lambda: replace(
        curvature.experiment(steps_per_window=48), evaluate=None, figure=None
    )
    train = lambda name, count: bf.train(experiment, count, name, quiet=True)
    train("stopped.h5", 1)
    whole, resumed = (train(name, 2).params["pattern"] for name in ("whole.h5", "stopped.h5"))
    assert np.array_equal(whole, resumed), "a resumed fit ends elsewhere"
    return "a resumed fit", "the same bits as an unbroken one", "", "", ""


def checked(bench, case):
    return resume(bench) if case == "resuming" else compare(bench, case)


def rows(case, seeds):
    if jax.default_backend() != "gpu":
        raise SystemExit('JAX finds no GPU. Install it with pip install ".[cuda]".')
    yield checked(Bench(rehearse=False), case)
