"""Sweeps: 16 one-core fits on two cores, against one after another; and 1,000 tiny members."""

import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import bptt_fit as bf

CASES, CORES = ("speed", "many"), 2
HEADER = "what", "figure"


def liquid(kT=0.3):
    """A fit on the fused kernel."""
    morse = lambda p, r: p["depth"] * ((1 - jnp.exp(-5 * (r - 1.2))) ** 2 - 1)
    dynamics = bf.md.langevin(bf.md.pair(morse, cutoff=2.5), n=64, box=(10.0, 10.0), kT=kT, dt=2e-3)
    loss = lambda params, state: jnp.mean(jnp.cos(state.position) ** 2)
    simulation = bf.truncated_bptt(dynamics, loss, windows=4, steps_per_window=50)
    optimizer = optax.adam(0.02)
    step = bf.fit_bptt(simulation, optimizer.update)
    return bf.Experiment(step, {"depth": 1.0}, optimizer.init, dynamics.init, replicas=8)


def tiny(target=0.0):
    """A fit that is all overhead. Each target is another program."""

    def simulation(params, noise, aux):
        error = (params["x"] - target + noise)[:, None]
        return SimpleNamespace(grad={"x": 2 * error}, loss=error**2), aux

    optimizer = optax.sgd(0.3)
    return bf.Experiment(
        bf.fit_bptt(simulation, optimizer.update, clipping=None),
        {"x": 0.0},
        optimizer.init,
        lambda key, params: jax.random.uniform(key),
        replicas=2,
        evaluate=lambda params, key: {"miss": params["x"] - target, "passed": True},
    )


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def speed(folder, iterations=250):
    grid, seeds = {"kT": [0.2, 0.3, 0.4, 0.5]}, range(4)
    sweep = partial(bf.sweep, liquid, grid=grid, quiet=True)
    sweep(1, folder / "warm")
    runs, parallel = timed(lambda: sweep(iterations, folder / "sweep", seeds=seeds))
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "import bptt_fit as bf; from benchmarks.sweeps import liquid\n"
        f"for kT in {grid['kT']}:\n"
        f"  for seed in {seeds}:\n"
        f"    bf.train(liquid, {iterations}, seed=seed, settings={{'kT': kT}}, quiet=True)"
    )
    command = [sys.executable, "-W", "ignore", "-c", code]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    _, serial = timed(lambda: subprocess.run(command, cwd=folder, env=variables, check=True))
    lone = [bf.load(folder / "runs" / run.path.name) for run in runs]
    same = sum(np.array_equal(a["loss"], b["loss"]) for a, b in zip(runs, lone, strict=True))
    return [
        ["16 fits, one after another on one core", f"{serial:.1f} s"],
        ["as a sweep on two", f"{parallel:.1f} s"],
        ["members whose losses equal their lone run's bit for bit", f"{same} of 16"],
    ]


def many(folder, count=1000):
    samples, over, me = [], threading.Event(), psutil.Process()

    def watch():
        while not over.wait(1):
            try:
                workers = [child.memory_info().rss for child in me.children()]
            except psutil.Error:
                continue
            done = len(list(folder.glob("*.h5")))
            samples.append((done, me.memory_info().rss / 1e6, max(workers, default=0) / 1e6))

    threading.Thread(target=watch, daemon=True).start()
    grid, seeds = {"target": np.arange(10.0)}, range(count // 10)
    sweep = lambda: bf.sweep(tiny, 3, folder, grid=grid, seeds=seeds, quiet=True)
    _, whole = timed(sweep)
    over.set()
    code = "import sys, bptt_fit as bf; print(bf.load(sys.argv[1]).table().status.value_counts())"
    _, loading = timed(lambda: subprocess.run([sys.executable, "-c", code, folder], check=True))
    _, again = timed(sweep)
    marks = [count // 10, count // 2, count]
    quarter = lambda mark: [s for s in samples if mark - count // 10 < s[0] <= mark]
    peaks = lambda k: ", ".join(f"{max(s[k] for s in quarter(mark)):.0f}" for mark in marks)
    return [
        [f"{count:,} members", f"{whole:.0f} s"],
        [f"peak memory of the sweep's process, near members {marks}", f"{peaks(1)} MB"],
        ["of a worker", f"{peaks(2)} MB"],
        ["the table, in a new process, with its imports", f"{loading:.1f} s"],
        ["the same sweep again", f"{again:.1f} s"],
    ]


def rows(case, seeds):
    return {"speed": speed, "many": many}[case](Path.cwd())
