"""The gallery on ten seeds: how many pass their check, and how long a design takes.

Each design is first run alone on all cores, as a user would: with empty caches, and again with
another seed. Then its seeds are swept. Runs are kept in `--out`, so a command that is cut short
goes on.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
from matplotlib.figure import Figure
from matplotlib.image import imread

import bptt_fit as bf
from bptt_fit.runs.definition.scripts import find

DESIGNS = {
    # the script; its settings; the results to show
    "curvature": ("curvature", {}, ["median_radius"]),
    "shape": ("shape", {}, ["median_radius", "bond_length"]),
    "shell": ("shell", {}, ["yield"]),
    "water": ("water", {}, ["rms", "worst"]),
    "protocol": ("protocol", {}, ["work"]),
    "square": ("lattice", {}, ["share"]),
    "honeycomb": ("lattice", {"lattice": "honeycomb"}, ["share"]),
    "polymer": ("polymer", {}, ["radius", "stiffness"]),
    "swimmers": ("swimmers", {}, ["gathered"]),
    "mw_water": ("mw_water", {}, ["density", "heat"]),
    "silicon": ("silicon", {}, ["lattice", "c44"]),
    "packing": ("packing", {}, ["ratio"]),
    "hexane": ("hexane", {}, []),
    "random_start": ("curvature", {"start": "random"}, ["median_radius"]),
    "96_particles": ("curvature", {"n": 96, "replicas": 4}, ["median_radius"]),
    "crowded_shell": ("crowded_shell", {}, [f"yield_in_{k}000" for k in (15, 50, 100)]),
}
PICTURED = ("curvature", "shape", "shell", "water", "protocol", "honeycomb")


def seconds(command, cache):
    """Of the whole command: imports, compiling, the fit, the check and the picture."""
    environment, start = os.environ | {"BPTT_FIT_CACHE": cache}, time.perf_counter()
    subprocess.run(command, cwd=cache, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


def seconds_alone(folder, script, settings):
    """Of a first run and of a second."""
    if not (kept := folder / "seconds.json").exists():
        command = [Path(sys.executable).with_name("bptt-fit"), "run", script]
        command += [f"--set={name}={value}" for name, value in settings.items()]
        with tempfile.TemporaryDirectory() as empty:
            times = [seconds([*command, f"--seed={seed}"], empty) for seed in (0, 1)]
        folder.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(times))
    return [f"{each:.0f}" for each in json.loads(kept.read_text())]


def row(name, out, seeds, timed):
    script, settings, results = DESIGNS[name]
    alone = seconds_alone(out / name, script, settings) if timed else ["", ""]
    table = bf.sweep(find(script), None, out / name, settings=settings, seeds=range(seeds)).table()
    span = lambda column: f"{table[column].min():.3g} to {table[column].max():.3g}"
    checks = "; ".join(f"{result} {span(result)}" for result in results)
    passed = f"{table['passed'].eq(True).sum()} of {len(table)}"
    return name, passed, checks, span("iterations"), *alone


def draw(out, path):
    """The last panel of each script's own picture, for seed 0."""
    sheet = Figure(figsize=(10.5, 6.6), dpi=100, layout="constrained")
    for ax, name in zip(sheet.subplots(2, 3).flat, PICTURED, strict=True):
        script, settings, _ = DESIGNS[name]
        own, image = find(script)(**settings).figure(bf.load(out / name)[0]), io.BytesIO()
        own.draw_without_rendering()
        last = max(own.axes, key=lambda panel: panel.get_position().x1)
        inches = last.get_tightbbox().transformed(own.dpi_scale_trans.inverted()).padded(0.05)
        own.set_layout_engine("none")
        own.savefig(image, format="png", dpi=200, bbox_inches=inches)
        ax.imshow(imread(io.BytesIO(image.getvalue())))
        ax.set_title(script, weight="bold")
        ax.set_axis_off()
    sheet.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in DESIGNS if name != "crowded_shell"]  # it takes as long as the rest
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=usual, metavar="DESIGN")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--out", type=Path, default="runs/gallery")
    parser.add_argument("--untimed", action="store_true", help="for a machine that is not idle")
    parser.add_argument("--picture", help="where to save one picture of six of the designs")
    args = parser.parse_args()
    rows = [row(name, args.out, args.seeds, not args.untimed) for name in args.designs]
    print(f"{measure.machine()}.\n")
    header = ["design", "seeds that pass", "check", "iterations", "first run, s", "second, s"]
    print(measure.table(header, rows))
    if args.picture:
        draw(args.out, args.picture)


if __name__ == "__main__":
    main()
