"""The curvature command's wall time, with empty caches and then with warm ones."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure


def run(folder, seed):
    """The seconds until the first iteration is saved, those in all, and the C++ files compiled."""
    out, kernels = folder / f"seed{seed}.h5", folder / "cache" / "kernels"
    command = [Path(sys.executable).with_name("bptt-fit"), "run", "curvature"]
    command += ["--seed", str(seed), "--out", out]
    environment = {**os.environ, "BPTT_FIT_CACHE": str(folder / "cache")}
    known, start, first = len(list(kernels.glob("*.so"))), time.perf_counter(), None
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if first is None and out.exists() and iterations(out):
                first = time.perf_counter() - start
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(process.returncode)
    total = time.perf_counter() - start
    return f"{first:.1f}", f"{total:.1f}", len(list(kernels.glob("*.so"))) - known


def iterations(path):
    import bptt_fit as bf

    return bf.load(path).iterations


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = [[name, *run(Path(folder), seed)] for seed, name in enumerate(["empty", "warm"])]
    print(f"{measure.machine()}.\n")
    header = ["caches", "first iteration done, s", "whole command, s", "C++ files compiled"]
    print(measure.table(header, rows))


if __name__ == "__main__":
    main()
