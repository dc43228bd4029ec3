"""What an iteration computes and exchanges, and the scaling over devices that follows from that.

python benchmarks/devices.py traffic    # from the compiled programs; it times nothing
python benchmarks/devices.py scaling    # needs two idle cores
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import measure

sys.path.append(str(Path(__file__).parents[1]))
from tests.devices import loopback

CASES = {
    "patchy": "64 patchy rigid bodies, truncated BPTT, Adam",
    "spline": "128 points on a spline, reweighting of an average, K-FAC, persistent",
}
REPLICAS, FEW, ITERATIONS = 64, 8, 5
NETWORKS = {"10 Gb/s, 50 µs": (1.25e9, 50e-6), "100 Gb/s, 2 µs": (12.5e9, 2e-6)}
COUNTS = (2, 4, 16, 64)


def experiment(case="patchy", replicas=REPLICAS):
    import jax.numpy as jnp
    import optax
    import systems

    import bptt_fit as bf

    system = getattr(systems, case)()
    dynamics, side = system.dynamics("fused"), system.box[0]
    if case == "patchy":
        loss = lambda params, state: systems.loss(state.position, side)
        simulation = bf.truncated_bptt(dynamics, loss, burn_in=400, windows=4, steps_per_window=50)
        rule = optax.adam(1e-3)
    else:
        waves = lambda params, state: jnp.cos(2 * jnp.pi / side * state.position).mean(0)
        loss = bf.ensemble_loss(waves, lambda params, mean: ((mean - 0.1) ** 2).sum())
        simulation = bf.reweighting(dynamics, loss, windows=10, steps_per_window=50)
        rule = bf.optim.kfac(1e-3)
    step, persistent = bf.fit_bptt(simulation, rule.update), case == "spline"
    return bf.Experiment(
        step, system.params, rule.init, dynamics.init, replicas=replicas, persistent=persistent
    )


def fit(case, replicas, folder, mesh, iterations=ITERATIONS):
    """The run, and the median seconds from one iteration's end to the next, recording included."""
    import bptt_fit as bf
    from bptt_fit.runs.recorder import Recorder

    ends, append = [], Recorder.append

    def noting(*arguments):
        append(*arguments)
        ends.append(time.perf_counter())

    options = {"settings": {"case": case, "replicas": replicas}, "quiet": True, "mesh": mesh}
    with patch.object(Recorder, "append", noting):
        run = bf.train(experiment, iterations, Path(folder, f"{case}{replicas}.h5"), **options)
    return run, statistics.median(b - a for a, b in pairwise(ends))


def traffic(folder):
    """For each case on four devices: the collectives, their results' bytes, and those gathered."""
    import jax

    from tests.devices import hlo

    found = {}
    for case in CASES:
        with hlo.compiled_programs() as programs:
            run, _ = fit(case, REPLICAS, folder, jax.make_mesh((4,), ("replicas",)), 2)
        calls = [call for text in programs for call in hlo.collectives(text)]
        assert all(call.times for call in calls), "a loop's length depends on the data"
        by_replica = [
            run[path].nbytes // (2 if path.split("/")[0] in run.history else 1)
            for path, shape in run.shapes.items()
            if REPLICAS in shape and path.split("/")[0] in [*run.history, "checkpoint"]
        ]
        found[case] = {
            "calls": sum(call.times for call in calls),
            "bytes": sum(call.times * call.bytes for call in calls),
            "gathers": len(by_replica),
            "gathered": sum(by_replica),
        }
    return found


def times(folder, counts, mesh):
    return {case: [fit(case, count, folder, mesh)[1] for count in counts] for case in CASES}


def work(part, folder, cores, process=None, address=None):
    """One process of a measurement. Its last line of output is the result."""
    os.sched_setaffinity(0, cores)
    import jax

    from bptt_fit.cache import keep_compiled_code

    warnings.simplefilter("ignore")  # these fits are not meant to get anywhere
    keep_compiled_code()
    jax.config.update("jax_num_cpu_devices", {"traffic": 4, "devices": 2}.get(part, 1))
    if address:
        loopback.join(process, 2, address)
    if part == "traffic":
        result = traffic(folder)
    elif part == "alone":
        result = times(folder, [FEW, REPLICAS], None)
    else:
        result = times(folder, [REPLICAS], jax.make_mesh((2,), ("replicas",)))
    print(json.dumps(result | {"machine": measure.machine()}))


def launch(part, *processes):
    with tempfile.TemporaryDirectory() as folder:
        commands = [[__file__, "work", json.dumps([part, folder, *own])] for own in processes]
        statuses, logs = loopback.run_together(commands, folder)
    if any(statuses):
        sys.exit("\n".join(logs))
    return json.loads(next(x for x in reversed(logs[0].splitlines()) if x.startswith("{")))


def expected(fixed, each, sent, devices, bandwidth, latency):
    """Seconds for an iteration, with a process for each device and ring collectives.

    A ring all-reduce takes 2 (D - 1) hops and moves twice its result. No collective does more.
    """
    calls = sent["calls"] + sent["gathers"] + 2  # and the meetings before the two programs
    hops, moved = 2 * (devices - 1) * calls, 2 * (sent["bytes"] + sent["gathered"])
    return fixed + each * REPLICAS / devices + hops * latency + moved / bandwidth


def report_traffic(sent):
    header = ["fit", "collectives", "their results, kB", "arrays gathered", "gathered, kB"]
    rows = [
        [title, x["calls"], f"{x['bytes'] / 1e3:.1f}", x["gathers"], f"{x['gathered'] / 1e3:.1f}"]
        for title, x in ((title, sent[case]) for case, title in CASES.items())
    ]
    print(measure.table(header, rows), end="\n\n")


def report_scaling(sent, cores):
    address = loopback.free_address()
    alone, devices = launch("alone", [cores[:1]]), launch("devices", [cores])
    processes = launch("processes", *([[core], k, address] for k, core in enumerate(cores)))
    measured, predicted = [], []
    for case in CASES:
        few, one = alone[case]
        each = (one - few) / (REPLICAS - FEW)
        fixed = max(0, one - each * REPLICAS)
        seconds = [one, fixed + each * REPLICAS / 2, *devices[case], *processes[case]]
        measured.append([case, *(f"{1e3 * x:.1f}" for x in (fixed, each))])
        measured[-1] += [f"{1e3 * x:.0f}" for x in seconds]
        for name, network in NETWORKS.items():
            gains = [one / expected(fixed, each, sent[case], n, *network) for n in COUNTS]
            predicted.append([case, name, *(f"{gain:.1f}" for gain in gains)])
    header = ["ms", "fixed", "a replica", "one core", "ideal on two", "2 devices", "2 processes"]
    print(f"{devices['machine']}\n\n{measure.table(header, measured)}\n")
    print(measure.table(["expected speed-up", "network", *COUNTS], predicted))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["traffic", "scaling", "work"])
    parser.add_argument("arguments", nargs="?", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part == "work":
        work(*options.arguments)
    else:
        cores = sorted(os.sched_getaffinity(0))[:2]
        report_traffic(sent := launch("traffic", [cores]))
        if options.part == "scaling":
            report_scaling(sent, cores)
