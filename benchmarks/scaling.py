"""How a window's gradient scales with the number of particles, and with the number of cores."""

import argparse
import os
from functools import partial
from itertools import cycle
from pathlib import Path

import measure

STEPS = 40


def compiled_gradient(system, backend, replicas, steps):
    import jax

    states = system.replicas(replicas, 300 if system.n > 500 else 5000)
    return jax.jit(system.gradient(backend, steps)).lower(system.params, states).compile(), states


def particles(options):
    from models import MODELS
    from systems import lennard_jones

    os.environ["BPTT_FIT_THREADS"] = "1"
    rows, calls = [], []
    for n in options.particles:
        system = MODELS.get(options.system, lennard_jones)(n)
        program, states = compiled_gradient(system, options.backend, 1, STEPS)
        peak = measure.peak_megabytes(program, system.params, states)
        stored = (STEPS + 1) * n * 6 * 4 / 1e6
        rows.append([f"{n:,}", f"{peak:.1f}", f"{stored:.1f}", f"{(peak - stored) / n * 1e6:,.0f}"])
        calls.append(partial(program, system.params, states))
    for row, n, time in zip(
        rows, options.particles, measure.medians(calls, options.rounds), strict=True
    ):
        row.insert(1, f"{1e9 * time / STEPS / n:,.0f}")
    header = ["particles", "ns a particle and step", "peak MB", "stored states, MB"]
    print(f"{options.system}, one replica, one thread, {STEPS} steps, {options.backend}:\n")
    print(measure.table([*header, "other bytes a particle"], rows))


def cores(options):
    from systems import lennard_jones, morse, patchy

    count = len(os.sched_getaffinity(0))

    def on_threads(threads, call):
        os.environ["BPTT_FIT_THREADS"] = str(threads)
        return call()

    rows = []
    for system, replicas in (
        (patchy(), 8),
        (morse(), 8),
        (lennard_jones(), 1),
        (lennard_jones(32_000), 1),
    ):
        program, states = compiled_gradient(system, options.backend, replicas, 100)
        call = partial(program, system.params, states)
        calls = [partial(on_threads, threads, call) for threads in (1, count)]
        one, many = measure.medians(calls, options.rounds)
        times = (f"{1e6 * time / 100 / replicas:,.1f}" for time in (one, many))
        rows.append([system.title, replicas, *times, f"{one / many:.2f}×"])
    print("A window of 100 steps; µs for one replica and step:\n")
    print(measure.table(["system", "replicas", "1 thread", f"{count} threads", "gain"], rows))


def gallery(options):
    """Each design whose windows are truncated, on one core and on all."""
    import jax

    from bptt_fit.execution import Program
    from bptt_fit.runs.definition.experiment import simulation_of
    from bptt_fit.runs.definition.scripts import find
    from bptt_fit.runs.loop.iteration import start

    every = sorted(os.sched_getaffinity(0))

    def on(cores, program, *args):
        chosen = next(cores)
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), chosen)
        return program(*args)

    def gain(*call):
        # The cores differ in speed from moment to moment, so each takes its turn alone.
        alone = partial(on, cycle([core] for core in every), *call)
        return f"{measure.ratio(alone, partial(on, cycle([every]), *call), 4):.2f}×"

    def row(name):
        experiment = find(name)()
        simulation, params = simulation_of(experiment).run, start(experiment, 0).params
        dynamics, keys = (
            simulation.dynamics,
            jax.random.split(jax.random.key(0), experiment.replicas),
        )
        fresh = jax.vmap(dynamics.init, (0, None))(keys, params)
        burn_in = Program(
            jax.vmap(lambda state: dynamics.advance(params, state, simulation.burn_in))
        )
        windows = simulation.replace(burn_in=0, steps_per_window=96)
        gradient = Program(lambda params, states: windows(params, states, None)[0].grad)
        gradient(params, states := burn_in(fresh))
        return [name, gain(burn_in, fresh), gain(gradient, params, states)]

    rows = [row(name) for name in ("curvature", "shape", "shell", "swimmers")]
    print(f"{len(every)} cores against one, with windows of 96 steps:\n")
    print(measure.table(["design", "burn-in", "windows"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["particles", "cores", "gallery"])
    parser.add_argument("--particles", type=int, nargs="+", default=[1000, 10_000, 100_000])
    systems = "lennard_jones", "melt", "water", "metal"
    parser.add_argument("--system", choices=systems, default=systems[0], help="for `particles`")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    if options.what == "particles":
        measure.use_cores(1)
    print(f"{measure.machine()}.\n")
    {"particles": particles, "cores": cores, "gallery": gallery}[options.what](options)


if __name__ == "__main__":
    main()
