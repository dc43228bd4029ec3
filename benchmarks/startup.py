"""The whole `bptt-fit run curvature` of the last commit, beside the first release's."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES, CORES = ("all",), 2
HEADER = "run", "the first release, s", "now, s", "gain"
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


def rows(case, seeds):
    with tempfile.TemporaryDirectory() as scratch:
        sources = [checked_out(Path(scratch, commit), commit) for commit in (RELEASE, "HEAD")]
        sides = [(source, Path(tempfile.mkdtemp(dir=scratch))) for source in sources]
        for name, change in RUNS.items():
            old, new = (seconds(*side, *change) for side in sides)
            yield name, f"{old:.1f}", f"{new:.1f}", f"{old / new:.1f}×"
