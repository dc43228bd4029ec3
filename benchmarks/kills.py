"""Kill a writer at random moments, and check that nothing is lost and that resuming changes no bit.

The writer commits after every iteration and its parts hold a few rows, so that most of its time is
spent in the store. Some kills are aimed at the final merge.
"""

import collections
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import bptt_fit as bf
from bptt_fit.runs.saving import recorder
from bptt_fit.store import writer

CASES, CORES = ("adam", "kfac", "lbfgs"), None
HEADER = "rule", "kills", "in a commit", "in the merge", "runs, all unharmed"
KILLS = 333
ITERATIONS = 24


def experiment(rule="adam"):
    def step(params, state):
        key, draw = jax.random.split(state["key"])
        x = (state["x"] + params["centre"]) / 2 + 0.1 * jax.random.normal(draw, (2,))
        return {"x": x, "key": key}

    dynamics = bf.Dynamics(lambda key, params: {"x": jnp.zeros(2), "key": key}, step)
    loss = lambda params, state: jnp.sum((state["x"] - jnp.array([1.0, 2.0])) ** 2)
    optimizer = {"adam": optax.adam(0.1), "kfac": bf.optim.kfac(0.1), "lbfgs": bf.optim.lbfgs()}[
        rule
    ]
    fit = bf.fit_bptt(bf.full_bptt(dynamics, loss, steps=4, windows=2), optimizer.update)
    params = {"centre": jnp.zeros(2)}
    return bf.Experiment(fit, params, optimizer.init, dynamics.init, replicas=4, persistent=True)


def write(rule, path, cache, pipe):
    """Train, and tell `pipe` when the store begins or ends a task, and how many rows it has."""
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.simplefilter("ignore", bf.GradientWarning)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process leaks
    recorder._COMMIT_EVERY, writer.PART_BYTES = 0, 1000

    def announced(name, method):
        def task(self, *arguments):
            pipe.send((name, None))
            method(self, *arguments)
            pipe.send(("between tasks", self.iterations if name == "commit" else None))

        return task

    for name in ("__init__", "append", "commit", "finish"):
        setattr(writer.Writer, name, announced(name, getattr(writer.Writer, name)))
    bf.train(experiment, ITERATIONS, path, settings={"rule": rule}, quiet=True)


def attempt(context, arguments, trigger=None, delay=0.0):
    """Run a writer, and kill it `delay` seconds after the first event that is a `trigger`.

    Returns whether it was killed, and its events with their times.
    """
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=write, args=(*arguments, sender))
    process.start()
    sender.close()
    events = []
    try:
        while True:
            events.append((*receiver.recv(), time.perf_counter()))
            if trigger and trigger(events):
                time.sleep(delay)
                process.kill()
                trigger = None
    except EOFError:
        process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"a writer failed with {process.exitcode}"
    return process.exitcode != 0, events


def check(path, reference, committed):
    """The run opens, has every row that was committed, and equals the undisturbed one."""
    if committed is None and not path.exists():
        return False
    run = bf.load(path)
    assert run.iterations >= (committed or 0), f"{path} has lost iterations"
    finished = run.status == "finished"
    assert not finished or list(run) == list(reference)
    for name in run:
        if finished or name.split("/")[0] in run.history:
            expected = reference[name] if finished else reference[name][: run.iterations]
            found = run[name]
            same = (
                found.tolist() == expected.tolist()
                if found.dtype.kind == "U"
                else found.tobytes() == expected.tobytes()
            )
            assert same and found.shape == expected.shape, f"{name} differs in {path}"
    return finished


def stress(rule, kills, folder, seed):
    """Counts of where the kills landed, and of the runs that were finished."""
    # Some versions of XLA log a false alarm for each program that they take from the cache.
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # The server imports JAX and never runs it, so its forks are safe and start at once.
    context, chance = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(["bptt_fit.runs.training", "bptt_fit.optim"])
    cache, tally = str(folder / "cache"), collections.Counter()
    _, events = attempt(context, (rule, folder / f"{rule}.h5", cache))
    reference = bf.load(folder / f"{rule}.h5")
    commits = [when for name, _, when in events if name == "commit"]
    pace, merge = np.median(np.diff(commits)), events[-1][2] - events[-2][2]

    for number in itertools.count():
        path, committed, finished = folder / f"{rule}_{number}.h5", None, False
        while not finished:
            aim, count = chance.random(), chance.randint(1, 12)
            if tally["kills"] >= kills:
                plan = None, 0
            elif aim < 0.15:
                plan = (lambda events: events[-1][0] == "finish"), chance.uniform(0, 1.1 * merge)
            else:  # counted in events, since starting up takes far longer than the rest
                plan = (
                    (lambda events, count=count: len(events) >= count),
                    chance.uniform(0, 2 * pace),
                )
            killed, events = attempt(context, (rule, path, cache), *plan)
            committed = max((n for _, n, _ in events if n is not None), default=committed)
            tally.update(["kills", events[-1][0]] * killed)
            finished = check(path, reference, committed)
        tally["runs"] += 1
        if tally["kills"] >= kills:
            return tally


def rows(case, seeds):
    tally = stress(case, KILLS, Path.cwd(), seeds[0])
    yield case, *(tally[name] for name in ("kills", "commit", "finish", "runs"))
