"""Update rules on the water fit: iterations to an RMS error of 0.01, and curves of the error.

Each rule's settings are searched on one seed. The best few then run on three other seeds, and the
best of those is reported. Results are kept in `--out`, so a run that is cut short goes on.
"""

import argparse
import functools
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import measure
import numpy as np
import optax
import water

import bptt_fit as bf
from bptt_fit import md
from bptt_fit.experiments.water import CUTOFF, KT, SIMULATED, R, energy, liquid, smoothed

GOAL, LONGEST, SEEDS, SEARCH_SEED, FINALISTS = 0.01, 100, (0, 1, 2), 3, 3
CHECKED = (1, 2, 4, 7, 14, 30, 60, 100)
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


def curve(rule, settings, target, seed):
    steps = enumerate(itertools.islice(fit(rule, settings, target, seed), CHECKED[-1]), 1)
    return [water.error(p, target, 1000 * seed + k) for k, (p, _) in steps if k in CHECKED]


def remembered(folder, function, rule, settings, target, seed, *more):
    path = folder / f"{function.__name__} {rule} {list(settings.values())} {seed}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(function(rule, settings, target, seed, *more)))
        print(path.stem, path.read_text()[:40], flush=True)
    return json.loads(path.read_text())


def tuned(folder, rule, target):
    """The best settings, and their iterations on each seed."""
    count = functools.partial(remembered, folder, iterations_to_goal, rule)
    searched = []
    for settings in RULES[rule][1]:
        # A setting that falls behind the finalists so far need not finish.
        limit = sorted([found for found, _ in searched] + [LONGEST] * FINALISTS)[FINALISTS - 1]
        searched.append((count(settings, target, SEARCH_SEED, limit) or 2 * LONGEST, settings))
    finalists = [settings for _, settings in sorted(searched, key=lambda x: x[0])[:FINALISTS]]
    finals = [(each, [count(each, target, seed) for seed in SEEDS]) for each in finalists]
    return min(finals, key=lambda final: sum(found or 2 * LONGEST for found in final[1]))


def draw(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for rule, errors in curves.items():
        (line,) = axes.loglog(CHECKED, np.median(errors, 0), label=rule)
        spread = np.min(errors, 0), np.max(errors, 0)
        axes.fill_between(CHECKED, *spread, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.axhline(GOAL, color="gray", linestyle=":")
    axes.set(xlabel="simulations spent (8 replicas × 700 steps each)", ylabel="RMS error of g(r)")
    axes.set_xticks((1, 3, 10, 30, 100), ["1", "3", "10", "30", "100"])
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def cost_of_an_update(target):
    """Fit a network in place of the spline, and time K-FAC's update beside the whole iteration."""
    import equinox as eqx

    model = eqx.nn.MLP(1, "scalar", 16, 2, activation=jnp.tanh, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_inexact_array)
    network = lambda params, r: eqx.combine(params, static)((r[None] - 0.35) / 0.05)
    fade = lambda r: md.potentials.smooth_cutoff(r, 0.6, CUTOFF)
    dynamics = liquid(lambda p, r: energy(water.START, r) + KT * fade(r) * network(p, r))
    rule = bf.optim.route({2: bf.optim.kfac(falling(0.3, 20))}, default=optax.adam(0.003))
    step = bf.fit_bptt(water.simulation(target, dynamics), rule.update)
    opt_state, states = rule.init(params), water.replicas(params, 0, dynamics)
    before = water.error(params, target, 0, dynamics)
    for _ in range(40):
        params, opt_state, results, _, _ = step(params, opt_state, states, None)
        states = results.state

    @jax.jit
    def update(grad, opt_state, params, curvature):
        objective = bf.optim.Objective(None, curvature=curvature)
        return rule.update(grad, opt_state, params, value_fn=objective)

    calls = (
        lambda: update(results.info.grad, opt_state, params, results.curvature),
        lambda: step(params, opt_state, states, None),
    )
    alone, whole = measure.medians(calls, rounds=7)
    print(bf.optim.describe(opt_state))
    print(f"RMS {before:.3f}, and {water.error(params, target, 1, dynamics):.3f} after 40 updates")
    print(f"update {1e3 * alone:.1f} ms of {1e3 * whole:.0f} ms: {alone / whole:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default="runs/update_rules", help="a folder for results"
    )
    parser.add_argument("--measured", type=Path, help="also fit this text file of r in nm, and g")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES, metavar="RULE")
    parser.add_argument("--picture", help="where to save the curves")
    parser.add_argument("--cost", action="store_true", help="time K-FAC on a network instead")
    args = parser.parse_args()
    target = smoothed(SIMULATED)
    print(measure.machine())
    if args.cost:
        return cost_of_an_update(target)
    best = {rule: tuned(args.out, rule, target) for rule in args.rules}
    rows = [(rule, len(RULES[rule][1]), *found) for rule, found in best.items()]
    print(measure.table(["rule", "settings tried", "best", f"iterations to {GOAL}"], rows))
    if args.measured:
        count = functools.partial(remembered, args.out / args.measured.stem, iterations_to_goal)
        g = smoothed(args.measured)
        rows = [(rule, [count(rule, best[rule][0], g, seed) for seed in SEEDS]) for rule in best]
        print(measure.table(["rule", f"iterations on {args.measured.name}"], rows))
    if args.picture:
        errors = lambda rule, seed: remembered(args.out, curve, rule, best[rule][0], target, seed)
        draw({rule: [errors(rule, seed) for seed in SEEDS] for rule in best}, args.picture)


if __name__ == "__main__":
    main()
