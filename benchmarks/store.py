"""What recording costs, whether that grows with a run's length, and how fast a large run reads."""

import resource
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import measure
import optax

import bptt_fit as bf
from bptt_fit.experiments import curvature
from bptt_fit.runs.recorder import Recorder


def timed(method, log):
    """`method`, noting when each call began and ended, and the peak memory by then."""

    def call(*arguments):
        start = time.perf_counter()
        method(*arguments)
        log.append((start, time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))

    return call


def walk(size=16):
    """Next to no simulation, so that the time is the loop's and the store's."""

    def simulation(params, noise, aux):
        grad = params - 1 + noise[..., None]
        return SimpleNamespace(grad=grad, loss=(grad**2).mean(-1)), aux

    optimizer, init = optax.sgd(0.01), lambda key, _: jax.random.normal(key, (4,))
    step = bf.fit_bptt(simulation, optimizer.update, clipping=None)
    return bf.Experiment(step, jnp.zeros(size), optimizer.init, init, replicas=8)


def main():
    warnings.simplefilter("ignore", bf.GradientWarning)
    appends, finishes = [], []
    Recorder.append, Recorder.finish = (
        timed(Recorder.append, appends),
        timed(Recorder.finish, finishes),
    )
    print(f"{measure.machine()}.\n")
    with tempfile.TemporaryDirectory() as folder:
        bf.train(walk, 101_000, Path(folder, "long.h5"), quiet=True)
        rows = [
            [
                f"{end:,}",
                f"{(appends[end][1] - appends[end - 9000][1]) / 9:.2f}",
                f"{appends[end][2] / 1e3:.0f}",
            ]
            for end in (10_000, 50_000, 100_000)
        ]
        print(measure.table(["iterations so far", "ms an iteration", "peak MB"], rows))

        appends.clear()
        bf.train(curvature.experiment, out=Path(folder, "sheet.h5"), quiet=True)
        spent = sum(end - start for start, end, _ in appends)
        loop = appends[-1][1] - appends[0][0]
        print(f"\nCurvature: recording took {spent:.2f} s of the iterations' {loop:.1f} s.")

        path = Path(folder, "large.h5")
        bf.train(walk, 500, path, settings={"size": 15_000}, record=["gradients"], quiet=True)
        start = time.perf_counter()
        bf.load(path)["loss"]
        read, merge = time.perf_counter() - start, finishes[-1][1] - finishes[-1][0]
        size = path.stat().st_size / 1e9
        print(
            f"A run of {size:.1f} GB: its loss was read in {read:.3f} s, its merge took {merge:.1f} s."
        )


if __name__ == "__main__":
    main()
