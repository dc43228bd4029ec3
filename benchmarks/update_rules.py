"""Update rules on the water fit: the iterations to an RMS error of 0.01 in g(r).

Each rule's settings are searched on one seed. The best few then run on the given seeds, and the
best of those is reported.
"""

import itertools

import jax
import jax.numpy as jnp
import optax

import bptt_fit as bf
from benchmarks import water
from bptt_fit.experiments.water import KT, SIMULATED, R, energy, smoothed

GOAL, LONGEST, SEARCH_SEED, FINALISTS = 0.01, 100, 1000, 3
NEVER = 1e9


def falling(rate, hold):
    """`rate` for `hold` iterations, then falling as 1 / iteration."""
    return lambda count: rate * jnp.minimum(1, hold / (count + 1))


def by_gradient(make):
    def iterate(target, settings, params, opt_state, states):
        step = bf.fit_bptt(water.simulation(target), make(**settings).update)
        params, opt_state, results, _, _ = step(params, opt_state, states, None)
        return params, opt_state, results.state, jnp.sqrt(results.info.loss)

    return lambda settings: make(**settings).init(water.START), jax.jit(iterate)


def kfac(curvature):
    return by_gradient(lambda rate, hold: bf.optim.kfac(falling(rate, hold), curvature=curvature))


@jax.jit
def boltzmann_inversion(target, settings, params, count, states):
    """U += rate × kT ln(g / target), fitted to the splines with little weight where g is empty."""
    states, g = water.sample(params, states)
    basis = jax.jacfwd(energy)(params, R)["spline"] / KT
    weight = jnp.minimum(jnp.sqrt(g * target), 1)
    change = jnp.log((g + 1e-4) / (target + 1e-4))
    normal = (basis.T * weight) @ basis + settings["ridge"] * jnp.eye(basis.shape[1])
    step = jnp.linalg.solve(normal, basis.T @ (weight * change))
    spline = params["spline"] + falling(settings["rate"], settings["hold"])(count) * step
    return {"spline": spline}, count + 1, states, jnp.sqrt(jnp.mean((g - target) ** 2))


def grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


RULES = {
    "kfac, constant rate": (kfac("auto"), grid(rate=(1.0, 0.8, 0.6), hold=(NEVER,))),
    "kfac, falling rate": (kfac("auto"), grid(rate=(1.0, 0.8), hold=(3.0, 5.0))),
    "Boltzmann inversion": (
        (lambda settings: 0, boltzmann_inversion),
        grid(rate=(1.3, 1.0, 1.6), hold=(5.0, 3.0, NEVER), ridge=(1e-2, 1e-3)),
    ),
    "Adam": (
        by_gradient(lambda rate, hold, b1: optax.adam(falling(rate, hold), b1, 0.99)),
        grid(rate=(0.3, 0.6, 0.15), hold=(40.0, 15.0, NEVER), b1=(0.7, 0.85, 0.5)),
    ),
    "kfac, Fisher": (kfac("fisher"), grid(rate=(500.0, 350.0), hold=(15.0,))),
    "kfac, samples": (kfac("samples"), grid(rate=(0.5, 0.3), hold=(10.0,))),
}
CASES, CORES = tuple(RULES), None
HEADER = "rule", "settings tried", "the best", "iterations"


def fit(rule, settings, target, seed):
    """Yield the parameters after each update, and their RMS error on the next one's frames."""
    init, iterate = RULES[rule][0]
    start = water.START, init(settings), water.replicas(water.START, seed)
    *carry, _ = iterate(target, settings, *start)
    while True:
        params = carry[0]
        *carry, rms = iterate(target, settings, *carry)
        yield params, float(rms)


def iterations_to_goal(rule, settings, target, seed, limit=LONGEST):
    """The first count of updates that reaches the goal on fresh frames, or None."""
    # A check costs ten iterations, so it waits until the fit's own frames are near the goal.
    near = GOAL * (1.3 if seed == SEARCH_SEED else 1.6)
    for count, (params, rms) in zip(range(1, limit + 1), fit(rule, settings, target, seed)):  # noqa: B905
        if rms < near and water.error(params, target, 1000 * seed + count) <= GOAL:
            return count
    return None


def rows(case, seeds):
    target, searched = smoothed(SIMULATED), []
    count = lambda settings, *more: iterations_to_goal(case, settings, target, *more)
    for settings in RULES[case][1]:
        # A setting that falls behind the finalists so far need not finish.
        limit = sorted([found for found, _ in searched] + [LONGEST] * FINALISTS)[FINALISTS - 1]
        searched.append((count(settings, SEARCH_SEED, limit) or 2 * LONGEST, settings))
    finalists = [settings for _, settings in sorted(searched, key=lambda x: x[0])[:FINALISTS]]
    finals = [(each, [count(each, seed) for seed in seeds]) for each in finalists]
    best, counts = min(finals, key=lambda final: sum(x or 2 * LONGEST for x in final[1]))
    yield case, len(searched), best, ", ".join(str(x or f"over {LONGEST}") for x in counts)
