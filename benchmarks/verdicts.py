"""Verdict against truth: does a fit say `converged` when, and only when, it is at its optimum?

A problem with a known answer is judged by its own check. Any other is judged by its own loss on
fresh replicas. A fit is off if that lies above a long reference fit's by three standard errors, and
by 5% of the whole fall.
"""

import functools
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import bptt_fit as bf
from bptt_fit.runs.definition.scripts import find

HERE = Path(__file__).parent / "problems"
BATCHES = 16  # iterations' worth of fresh replicas, for a fit's loss
SHOWN = ("epsilon", "rms", "bars_off", "rate", "work", "share", "miss")  # of a check
LONG = 80  # iterations of a reference fit, which also has twice the replicas


class Problem(NamedTuple):
    """A script, the settings of its set-ups, and those of its reference fit if it needs one."""

    script: str
    setups: dict[str, dict]
    reference: dict | None = None


def by(*estimators, **settings):
    return {name: {"estimator": name} | settings for name in estimators}


def own(name):
    return str(HERE / f"{name}.py")


PROBLEMS = {
    "argon, frames": Problem(
        own("argon"),
        {
            "defaults": {},
            "Å, kcal/mol": {"units": "angstrom"},
            "ε times 1,000": {"units": "scaled"},
            "damping=0.001": {"damping": 0.001},
        },
    ),
    "argon, transport": Problem(
        own("argon"),
        by("full", "evolution", data="transport")
        | {"evolution, Å": {"data": "transport", "estimator": "evolution", "units": "angstrom"}},
    ),
    "methanol": Problem(
        own("methanol"),
        {"match": {}, "Å, kcal/mol": {"angstrom": True}, "equal weights": {"weights": "equal"}},
    ),
    "escape": Problem(own("escape"), by("truncated", "evolution")),
    "cooling": Problem(own("cooling"), by("truncated", "evolution"), {"estimator": "evolution"}),
    "cooling, throughout": Problem(
        own("cooling"),
        by("truncated", throughout=True),
        {"estimator": "evolution", "throughout": True},
    ),
    "octahedron": Problem(
        own("octahedron"), by("truncated", "reweighting"), {"estimator": "reweighting"}
    ),
    "rings": Problem(own("rings"), by("truncated", "evolution"), {"estimator": "evolution"}),
    "tweezers": Problem(own("tweezers"), {name: {"rule": name} for name in ("kfac", "auto")}),
    # No rule was tuned on these three.
    "sediment": Problem(own("sediment"), {name: {"rule": name} for name in ("kfac", "auto")}),
    "chain": Problem(own("chain"), by("reweighting", "truncated")),
    "conveyor": Problem(own("conveyor"), by("truncated", "evolution"), {"estimator": "evolution"}),
    **{name: Problem(name, {"gallery": {}}, {}) for name in ("curvature", "shape", "shell")},
    **{name: Problem(name, {"gallery": {}}) for name in ("water", "protocol", "lattice")},
}


def reference_fit(problem, path):
    """Its final parameters, and the mean of those of its ten best iterations in a row."""
    built = find(problem.script)(**problem.reference)
    longer = lambda: replace(built, replicas=2 * built.replicas, evaluate=None, figure=None)
    run = bf.train(longer, LONG, path, seed=100, quiet=True)
    first = np.convolve(run["mean_loss"], np.ones(10), "valid").argmin()
    return [run.params, jax.tree.map(lambda x: x[first : first + 10].mean(0), run["params"])]


def loss_of(problem, settings, run):
    """`params -> (mean, standard error)`, of the loss that `run` was fitted to."""
    built = find(problem.script)(**settings)
    simulation = built.step.simulation
    if "steps_per_window" in run:
        simulation = simulation.replace(steps_per_window=int(run["steps_per_window"][-1]))

    @jax.jit
    def batch(params, key):
        replicas = jax.vmap(built.init, (0, None))(jax.random.split(key, built.replicas), params)
        return jnp.nanmean(simulation(params, replicas, None)[0].loss)

    def loss(params):
        params = built.step.constraints.project(jax.tree.map(jnp.float32, params))
        losses = [float(batch(params, jax.random.key(10**6 + k))) for k in range(BATCHES)]
        return np.mean(losses), np.std(losses, ddof=1) / BATCHES**0.5

    return loss


CASES, CORES = tuple(PROBLEMS), None
HEADER = "problem", "set-up", "verdicts", "results; one in brackets is off"


def rows(case, seeds):
    warnings.simplefilter("ignore")
    problem = PROBLEMS[case]
    references = functools.cache(lambda: reference_fit(problem, "reference.h5"))
    for index, (setup, settings) in enumerate(problem.setups.items()):
        options = {"settings": settings, "seeds": seeds, "quiet": True}
        runs = list(bf.sweep(find(problem.script), None, f"set-up {index}", **options))
        truths = (
            map(by_check, runs)
            if problem.reference is None
            else by_loss(runs, loss_of(problem, settings, runs[0]), references())
        )
        results = (x["result"] if x["reached"] else f"({x['result']})" for x in truths)
        yield case, setup, ", ".join(run["verdict"][-1] for run in runs), "; ".join(results)


def by_check(run):
    shown = [p for p, shape in run.shapes.items() if p.startswith("evaluation/") and not shape]
    numbers = [p for p in shown if p.split("/")[1] in SHOWN]
    result = ", ".join(f"{run[path]:.3g}" for path in numbers)
    return {"reached": bool(run["evaluation/passed"]), "result": result}


def by_loss(runs, loss, references):
    lowest, doubt = min(map(loss, references))
    fall = np.mean([run["mean_loss"][0] for run in runs]) - lowest
    for run in runs:
        mean, error = loss(run.params)
        off = mean - lowest > max(3 * np.hypot(error, doubt), 0.05 * fall)
        yield {"reached": not off, "result": f"{(mean - lowest) / fall:+.0%}"}
