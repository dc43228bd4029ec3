"""The gallery: how many seeds pass their check. The runs are kept, and `draw` pictures six."""

import io
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.image import imread

import bptt_fit as bf
from bptt_fit.runs.definition.scripts import find

DESIGNS = {
    # the script; its settings; the results to show
    "curvature": ("curvature", {}, ["median_radius"]),
    "shape": ("shape", {}, ["median_radius", "bond_length"]),
    "shell": ("shell", {}, ["yield"]),
    "crowded_shell": ("crowded_shell", {}, ["yield_in_100000"]),
    "square": ("lattice", {}, ["share"]),
    "honeycomb": ("lattice", {"lattice": "honeycomb"}, ["share"]),
    "rings": ("rings", {}, ["goal"]),
    "cluster": ("cluster", {}, ["goal"]),
    "swimmers": ("swimmers", {}, ["gathered"]),
    "water": ("water", {}, ["rms"]),
    "mw_water": ("mw_water", {}, ["density", "heat"]),
    "silicon": ("silicon", {}, ["lattice", "c44"]),
    "polymer": ("polymer", {}, ["radius", "stiffness"]),
    "packing": ("packing", {}, ["ratio"]),
    "hexane": ("hexane", {}, []),
    "protocol": ("protocol", {}, ["work"]),
    "anneal": ("anneal", {}, ["goal"]),
}
CASES, CORES = tuple(DESIGNS), None
HEADER = "experiment", "seeds that pass", "check", "iterations"
LONG = ("crowded_shell",)  # which takes one seed
PICTURED = ("curvature", "shape", "shell", "water", "protocol", "honeycomb")


def rows(case, seeds):
    script, settings, results = DESIGNS[case]
    seeds = seeds[:1] if case in LONG else seeds
    table = bf.sweep(find(script), None, "runs", settings=settings, seeds=seeds).table()
    span = lambda column: f"{table[column].min():.3g} to {table[column].max():.3g}"
    checks = "; ".join(f"`{result}` {span(result)}" for result in results)
    # A design from a goal has no mark to reach.
    passed = table["passed"].eq(True) if "passed" in table else table["verdict"] == "settled"
    name = f"`{script}`" if case == script else f"`{script}`, {case}"
    yield name, f"{passed.sum()} of {len(table)}", checks, span("iterations")


def draw(out, path):
    """The last panel of each script's own picture, for its first seed."""
    sheet = Figure(figsize=(10.5, 6.6), dpi=100, layout="constrained")
    for ax, name in zip(sheet.subplots(2, 3).flat, PICTURED, strict=True):
        script, settings, _ = DESIGNS[name]
        own, image = find(script)(**settings).figure(bf.load(out / name / "runs")[0]), io.BytesIO()
        own.draw_without_rendering()
        last = max(own.axes, key=lambda panel: panel.get_position().x1)
        inches = last.get_tightbbox().transformed(own.dpi_scale_trans.inverted()).padded(0.05)
        own.set_layout_engine("none")
        own.savefig(image, format="png", dpi=200, bbox_inches=inches)
        ax.imshow(imread(io.BytesIO(image.getvalue())))
        ax.set_title(script, weight="bold")
        ax.set_axis_off()
    sheet.savefig(path)


if __name__ == "__main__":
    draw(Path("runs/benchmarks/gallery"), "docs/gallery.png")
