"""What recording costs, whether that grows with a run's length, and how fast a large run reads."""

import itertools
import resource
import time
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax

import bptt_fit as bf
from bptt_fit.experiments import curvature
from bptt_fit.runs.saving.recorder import Recorder

CASES, CORES = ("long", "curvature", "large"), 2
HEADER = "what", "figure"
LONG = 101_000


def timed(method, log):
    """`method`, noting when each call began and ended, and the peak memory by then."""

    calls = itertools.count()

    def call(*arguments):
        start = time.perf_counter()
        method(*arguments)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        log[next(calls) % len(log)] = start, time.perf_counter(), memory

    return call


def walk(size=16):
    """Next to no simulation, so that the time is the loop's and the store's."""

    def simulation(params, noise, aux):
        grad = params - 1 + noise[..., None]
        return SimpleNamespace(grad=grad, loss=(grad**2).mean(-1)), aux

    optimizer, init = optax.sgd(0.01), lambda key, _: jax.random.normal(key, (4,))
    step = bf.fit_bptt(simulation, optimizer.update, clipping=None)
    return bf.Experiment(step, jnp.zeros(size), optimizer.init, init, replicas=8)


def rows(case, seeds):
    warnings.simplefilter("ignore", bf.GradientWarning)
    # Filled now, so that the log itself does not grow the memory.
    appends, finishes = np.ones((LONG, 3)), np.ones((1, 3))
    Recorder.append = timed(Recorder.append, appends)
    Recorder.finish = timed(Recorder.finish, finishes)
    if case == "long":
        bf.train(walk, LONG, "run.h5", quiet=True)
        for end in (10_000, 100_000):
            each, peak = (appends[end][1] - appends[end - 9000][1]) / 9, appends[end][2] / 1e3
            yield f"trivial iteration {end:,}", f"{each:.2f} ms, with a peak of {peak:.0f} MB"
    elif case == "curvature":
        run = bf.train(curvature.experiment, out="run.h5", quiet=True)
        starts, ends, _ = appends[: run.iterations].T
        share = np.sum(ends - starts) / (ends[-1] - starts[0])
        yield "recording, as a share of `curvature`'s iterations", f"{share:.1%}"
    else:
        sizes = {"settings": {"size": 15_000}, "record": ["gradients"]}
        path, start = bf.train(walk, 500, "run.h5", quiet=True, **sizes).path, time.perf_counter()
        bf.load(path)["loss"]
        read, size = time.perf_counter() - start, path.stat().st_size / 1e9
        yield f"reading the loss of a run of {size:.1f} GB", f"{read:.3f} s"
        yield "merging its parts", f"{finishes[-1][1] - finishes[-1][0]:.1f} s"
        path.unlink()
