"""Stored runs for the tests of reading, plotting and exporting, made without a simulation."""

from pathlib import Path

import numpy as np

import bptt_fit as bf
from bptt_fit.store.header import Header
from bptt_fit.store.writer import Writer

FORMAT_1 = Path(__file__).parent / "store" / "format_1.h5"


def altered(path, rows=None, settings=None, **trees):
    """The run in FORMAT_1, with only its first `rows`, or with other settings or `trees`."""
    run = bf.load(FORMAT_1)
    fields = {"id": "0", "experiment": run.experiment, "seed": 0, "advice": run.advice}
    header = Header(path=path, settings=settings or run.settings, **fields)
    empty = {name: run.read(name, slice(0)) for name in run.history}
    writer = Writer(header, empty | {"verdict": np.zeros(0, "U16")})
    columns = [run[path] for path in run if path.split("/")[0] in run.history]
    for row in list(zip(*columns, strict=True))[:rows]:
        writer.append(row)
    kept = {name: run[name] for name in ("final_params", "bounds")}
    writer.commit(header, kept | trees)
    return bf.load(path)


def ellipsoids(path, dimension=3, frames=4, n=5):
    """A run with a trajectory of oriented particles of two kinds, some far outside the box."""
    random = np.random.default_rng(0)
    turns = random.normal(size=(frames, n, 4))
    turns /= np.linalg.norm(turns, axis=-1, keepdims=True)
    trajectory = {
        "position": random.uniform(-9, 9, (frames, n, dimension)).astype(np.float32),
        "orientation": turns if dimension == 3 else random.uniform(-3, 3, (frames, n)),
        "box": np.tile([4.0, 5.0, 6.0][:dimension], (frames, 1)),
        "step": 10 * np.arange(frames),
        "time": 0.25 * np.arange(frames),
    }
    model = {"kind": np.arange(n) % 2, "semi_axes": np.array([0.4, 0.5, 0.625][:dimension])}
    return altered(path, trajectory=trajectory, model=model)
