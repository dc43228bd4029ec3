"""The estimators side by side: bias, variance and cost; and full BPTT's memory."""

import argparse
from dataclasses import replace
from functools import partial

import measure

REPLICAS, STEPS, WARM_UP = 256, 2400, 2000


def problems():
    """Each is a system, its parameter, a loss, and the true derivative of the loss's mean."""
    import jax
    import jax.numpy as jnp

    import bptt_fit as bf
    from bptt_fit import md

    trap = md.langevin(
        md.field(lambda k, x: k * x @ x / 2),
        n=1,
        box=(50.0, 50.0),
        kT=1.0,
        dt=0.02,
        gamma=3.0,
        positions=jnp.zeros((1, 2)),
    )
    yield "a trap: d⟨x²⟩/dk", trap, 2.0, lambda k, state: jnp.mean(state.position**2), (-1 / 4, 0)

    pair = md.pair(lambda s, r: md.potentials.lennard_jones(r, 1.0, s), cutoff=2.4)
    fluid = md.langevin(pair, n=64, box=(5.0, 5.0, 5.0), kT=1.5, dt=0.005, gamma=2.0)
    bonds = lambda sigma, state: md.coordination(state, 1.3)
    # Long, independent runs on either side share nothing with the estimators' formulas.
    sample = bf.reweighting(fluid, bonds, windows=500, steps_per_window=40)
    means = [
        sample(sigma, warmed(fluid, sigma, 128, seed), None)[0].loss.mean(1)
        for seed, sigma in enumerate((1.02, 0.98), start=1)
    ]
    slopes = jax.device_get(means[0] - means[1]) / 0.04
    truth = slopes.mean(), slopes.std() / len(slopes) ** 0.5
    yield "64 Lennard-Jones points: d⟨neighbours⟩/dσ", fluid, 1.0, bonds, truth


def warmed(dynamics, params, count, seed=0):
    import jax

    replica = lambda key: dynamics.advance(params, dynamics.init(key, params), WARM_UP)
    return jax.jit(jax.vmap(replica))(jax.random.split(jax.random.key(seed), count))


def compare():
    import jax

    import bptt_fit as bf

    for title, dynamics, params, loss, (truth, doubt) in problems():
        windowed = lambda steps: {"windows": STEPS // steps, "steps_per_window": steps}
        simulations = {
            **{
                f"truncated, {steps} steps": bf.truncated_bptt(dynamics, loss, **windowed(steps))
                for steps in (12, 48, 200)
            },
            "full": bf.full_bptt(dynamics, loss, steps=STEPS),
            "reweighting": bf.reweighting(dynamics, loss, **windowed(48)),
            "evolution": bf.evolution(
                dynamics, loss, steps=STEPS - 240, windows=45, burn_in=240, sigma=0.02 * params
            ),
        }
        states = warmed(dynamics, params, REPLICAS)
        calls = [
            partial(jax.jit(lambda p, x, s=s: s(p, x, None)[0].grad.mean(1)), params, states)
            for s in simulations.values()
        ]
        ratios = [jax.device_get(call()).astype(float) / truth for call in calls]
        rows = []
        for name, ratio, seconds in zip(
            simulations, ratios, measure.medians(calls, 3), strict=True
        ):
            error, each = ratio.std() / REPLICAS**0.5, seconds / REPLICAS
            cells = f"{ratio.mean():.3g} ± {error:.2g}", f"{ratio.std():.2g}"
            rows.append(
                [
                    name,
                    *cells,
                    f"{1e6 * each / STEPS:.2g}",
                    f"{each * (ratio.std() / 0.05) ** 2:.2g}",
                ]
            )
        header = ["estimator", "mean / true", "one replica's spread", "µs a step", "s to ±5%"]
        print(f"\n{title} = {truth:.3f} ± {doubt:.3f}\n\n{measure.table(header, rows)}", flush=True)


def memory():
    import jax
    import systems

    import bptt_fit as bf

    rows, steps = [], 100_000
    for system in (replace(systems.lennard_jones(64), density=0.5), systems.patchy()):
        dynamics, states = system.dynamics("fused"), system.replicas(8, 1000)
        loss = lambda params, state, side=system.box[0]: systems.loss(state.position, side)
        simulations = [
            bf.truncated_bptt(dynamics, loss, windows=steps // 1000, steps_per_window=100),
            bf.full_bptt(dynamics, loss, steps=steps),
        ]
        programs = [
            jax.jit(lambda p, x, s=s: s(p, x, None)[0].grad).lower(system.params, states).compile()
            for s in simulations
        ]
        megabytes = measure.peak_megabytes(programs[1], system.params, states)
        truncated, full = measure.medians([partial(p, system.params, states) for p in programs], 1)
        truncated, full = 1e7 * truncated / (8 * steps), 1e6 * full / (8 * steps)
        cells = f"{truncated:.1f}", f"{full:.1f}", f"{full / truncated:.2f}×", f"{megabytes:.0f}"
        rows.append([system.title, *cells])
    print(measure.table(["system", "truncated, µs", "full, µs", "ratio", "full's peak, MB"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["compare", "memory"])
    which = parser.parse_args().which
    measure.use_cores(1)
    print(f"{measure.machine()}.\n")
    {"compare": compare, "memory": memory}[which]()


if __name__ == "__main__":
    main()
