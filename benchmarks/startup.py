"""The whole `bptt-fit run curvature` beside the first release's: cold, warm, and edited."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure

ROOT, RELEASE = Path(__file__).resolve().parents[1], "658ad70"
# What each version's `bptt-fit` does.
COMMAND = "import sys; from bptt_fit import cli; sys.exit(getattr(cli, 'command', cli.main)())"

RUNS = {
    # an edit to the script, and the settings
    "empty caches": (("", ""), []),
    "a second run": (("", ""), []),
    "another number in the energy": (("depth = 12 *", "depth = 12.5 *"), []),
    "another radius": (("", ""), ["--set", "radius=2.8"]),
}


def checked_out(folder, commit):
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder / "bptt_fit", quiet=1)  # as an installation would
    return folder


def seconds(source, folder, edit, settings):
    script = (source / "experiments" / "curvature.py").read_text()
    assert edit[0] in script
    (folder / "curvature.py").write_text(script.replace(*edit))
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-c", COMMAND, "run", "curvature.py", *settings]
        environment = os.environ | {"PYTHONPATH": str(source), "BPTT_FIT_CACHE": str(folder)}
        start = time.perf_counter()
        options = {"cwd": folder, "env": environment, "capture_output": True}
        subprocess.run([*command, "--out", f"{out}/run.h5"], check=True, **options)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=f"{__doc__} It times the last commit.")
    parser.add_argument("--rounds", type=int, default=1)
    rounds, times = parser.parse_args().rounds, {name: ([], []) for name in RUNS}
    with tempfile.TemporaryDirectory() as scratch:
        sources = [checked_out(Path(scratch, commit), commit) for commit in (RELEASE, "HEAD")]
        for _ in range(rounds):
            caches = [Path(tempfile.mkdtemp(dir=scratch)) for _ in sources]
            for name, change in RUNS.items():
                for source, cache, found in zip(sources, caches, times[name], strict=True):
                    found.append(seconds(source, cache, *change))
    medians = {name: [*map(statistics.median, both)] for name, both in times.items()}
    warm = medians["a second run"][1]
    rows = [
        [name, f"{old:.1f}", f"{new:.1f}", f"{old / new:.2f}×", f"{new / warm:.2f}×"]
        for name, (old, new) in medians.items()
    ]
    print(f"{measure.machine()}.\n")
    print(measure.table(["", "the release, s", "now, s", "gain", "of a second run"], rows))


if __name__ == "__main__":
    main()
