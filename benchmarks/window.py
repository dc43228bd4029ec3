"""The curvature command with the automatic window, beside fixed ones: its time and its result."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure

WINDOWS, ROUNDS = ("auto", 48, 96), 4


def run(folder, gamma, window, seed):
    """The seconds taken, and the run."""
    import bptt_fit as bf

    out = folder / f"{gamma}_{window}_{seed}.h5"
    command = [Path(sys.executable).with_name("bptt-fit"), "run", "curvature", "--out", out]
    command += [
        "--set",
        f"gamma={gamma}",
        "--set",
        f"steps_per_window={window}",
        "--seed",
        str(seed),
    ]
    environment, start = (
        {
            **os.environ,
            "BPTT_FIT_CACHE": str(folder / "cache"),
            "JAX_COMPILATION_CACHE_DIR": str(folder / f"{gamma}_{window}"),
        },
        time.perf_counter(),
    )
    subprocess.run(command, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start, bf.load(out)


def main():
    rows = []
    with tempfile.TemporaryDirectory() as name:
        run(Path(name), 2.0, 10, 0)  # compiles the C++ kernels; each window has its own XLA cache
        for gamma in (1.0, 5.0):
            rounds = [[run(Path(name), gamma, w, seed) for w in WINDOWS] for seed in range(ROUNDS)]
            for window, results in zip(WINDOWS, zip(*rounds, strict=True), strict=True):
                times, runs = zip(*results, strict=True)
                used = sorted({int(steps) for run in runs for steps in run["steps_per_window"]})
                radii = [f"{statistics.median(run['evaluation/radius']):.2f}" for run in runs]
                label = f"auto: {', '.join(map(str, used))}" if window == "auto" else window
                rows.append(
                    [
                        gamma,
                        label,
                        f"{times[0]:.1f}",
                        f"{statistics.median(times[1:]):.1f}",
                        ", ".join(radii),
                    ]
                )
    print(f"{measure.machine()}.\n")
    print(measure.table(["γ", "window", "first run, s", "later runs, s", "radius, for 3"], rows))


if __name__ == "__main__":
    main()
