"""How far the gallery's results depend on each default: one choice is changed at a time.

Every fit gets the same iterations, and is judged by its script's own check. A result in
brackets fails it.
"""

import functools
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import optax

import bptt_fit as bf
from bptt_fit.compiling import QUICK_BUILD
from bptt_fit.estimators.rollout import advance
from bptt_fit.pipeline import clipping
from bptt_fit.runs.definition.scripts import find
from bptt_fit.types import Results

ITERATIONS = 25
DESIGNS = {
    # the result to show; the window that "auto" chooses, if the gradient is truncated
    "curvature": ("median_radius", 96),
    "shape": ("median_radius", 96),
    "shell": ("yield", 48),
    "protocol": ("work", None),
    "water": ("rms", None),
}


def settling(rule, rate):
    return rule(optax.cosine_decay_schedule(rate, ITERATIONS, 0.05))


RULES = {
    "the defaults": bf.optim.auto(),
    **{f"auto({share})": bf.optim.auto(share) for share in (0.01, 0.5)},
    **{f"SGD at {rate}": settling(optax.sgd, rate) for rate in (0.02, 0.2)},
    **{f"Adam at {rate}": settling(optax.adam, rate) for rate in (0.02, 0.2)},
}
OF_TRUNCATION = {
    "no clipping": {"medians": float("inf")},
    "clipping at 3 medians": {"medians": 3.0},
    "linear time weights": {"weights": "linear"},
    "the last window alone": {"weights": "step_100"},
    "a quarter of the window": {"stretch": 0.25},
    "four times the window": {"stretch": 4},
    "2 replicas": {"replicas": 2},
}
CHOICES = {name: {"rule": name} for name in RULES} | OF_TRUNCATION
CASES, CORES = tuple(DESIGNS), None
HEADER = "design", "choice", "results"


@functools.cache
def parts(design, stretch):
    """The experiment, and its draw and simulation, compiled once for all update rules."""
    built, window = find(design)(), DESIGNS[design][1]
    simulation = built.step.simulation
    if window:
        simulation = simulation.replace(steps_per_window=round(stretch * window))

    def draw(key, params):
        return advance(simulation.dynamics, params, built.init(key, params), built.warm_up)

    def simulate(params, states):
        results, _ = simulation(params, states, None)
        return Results(results.grad, results.loss, results.state, results.faults)

    quickly = functools.partial(jax.jit, compiler_options=QUICK_BUILD)
    return built, quickly(jax.vmap(draw, (0, None))), quickly(simulate)


def fits(design, seeds, rule="the defaults", medians=10.0, weights=None, stretch=1, replicas=None):
    """For each seed, the result and whether it passes."""
    (built, draw, simulate), rule = parts(design, stretch), RULES[rule]
    shown, window = DESIGNS[design]
    step = replace(
        built.step,
        simulation=lambda params, results, aux: (results, aux),
        optimizer_update=rule.update,
        clipping="auto" if window else None,
        schedule=bf.TIME_WEIGHT_FN[weights or "constant"],
    )
    for seed in seeds:
        params, states = jax.tree.map(jnp.float32, built.params), None
        state, (*keys, last) = (
            rule.init(params),
            jax.random.split(jax.random.key(seed), ITERATIONS + 1),
        )
        for key in keys:
            if states is None or not built.persistent:
                states = draw(jax.random.split(key, replicas or built.replicas), params)
            results = simulate(params, states)
            with mock.patch.object(clipping, "MEDIANS", medians):
                params, state, *_ = step(params, state, results, None)
            states = results.state
        try:
            check = built.evaluate(params, last)
            yield float(check[shown]), bool(check["passed"])
        except RuntimeError:  # the simulation blows up
            yield float("nan"), False


def rows(case, seeds):
    for choice in CHOICES if DESIGNS[case][1] else RULES:
        results = fits(case, seeds, **CHOICES[choice])
        yield case, choice, ", ".join(f"{x:.3g}" if ok else f"({x:.3g})" for x, ok in results)
