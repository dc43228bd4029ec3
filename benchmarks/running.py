"""Measure one case of a benchmark: in a fresh process, with empty caches, on its own cores.

A benchmark is a module with `CASES`, which are names; the `CORES` that it may use, or None for all;
its table's `HEADER`; and `rows(case, seeds)`, which yields that case's rows. It runs in a folder of
its own, where it may keep files.
"""

import importlib
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from benchmarks import measure

_CORES = sorted(os.sched_getaffinity(0))


def benchmark(name):
    return importlib.import_module(f"benchmarks.{name}")


def result(name, case, seeds, out, resume):
    """The case's rows, and the machine that gave them."""
    folder = out / case
    kept = folder / f"seeds {' '.join(map(str, seeds))}.json"
    if resume and kept.exists():
        return json.loads(kept.read_text())
    if not resume and folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Measuring {name}: {case}", file=sys.stderr, flush=True)
    os.sched_setaffinity(0, _CORES[: benchmark(name).CORES])
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as process:
        # With several malloc arenas, freed memory stays with its thread and hides the next use.
        os.environ.update(BPTT_FIT_CACHE=cache, MALLOC_ARENA_MAX="1")
        found = process.submit(_measured, name, case, seeds, folder).result()
    kept.write_text(json.dumps(found))
    return found


def _measured(name, case, seeds, folder):
    os.chdir(folder)
    rows = [[str(cell) for cell in row] for row in benchmark(name).rows(case, seeds)]
    return {"rows": rows, "machine": measure.machine()}
