"""The gallery: how many seeds pass their check. The runs are kept, and `draw` pictures six."""

import io
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.image import imread

import bptt_fit as bf
from bptt_fit.runs.definition.scripts import find

DESIGNS = {
    # the script; its settings; the results to show, and what each should be
    "curvature": ("curvature", {}, {"median_radius": "3 ± 12%"}),
    "shape": ("shape", {}, {"median_radius": "3 ± 12%", "bond_length": "1.2 ± 3%"}),
    "shell": ("shell", {}, {"yield": "≥ 0.85"}),
    "crowded_shell": ("crowded_shell", {}, {"yield_in_100000": "≥ 0.6"}),
    "square": ("lattice", {}, {"share": "≥ 0.85"}),
    "honeycomb": ("lattice", {"lattice": "honeycomb"}, {"share": "≥ 0.85"}),
    "rings": ("rings", {}, {"goal": "settled"}),
    "cluster": ("cluster", {}, {"goal": "settled"}),
    "swimmers": ("swimmers", {}, {"gathered": "≥ 0.9"}),
    "water": ("water", {}, {"rms": "≤ 0.007"}),
    "mw_water": ("mw_water", {}, {"density": "0.997 ± 1%", "heat": "10.68 ± 1%"}),
    "silicon": ("silicon", {}, {"lattice": "5.431 ± 0.2%", "c44": "56.45 ± 0.2%"}),
    "polymer": ("polymer", {}, {"radius": "2.6 ± 3%", "stiffness": "0.5 ± 0.015"}),
    "packing": ("packing", {}, {"ratio": "0.6 ± 0.02"}),
    "hexane": ("hexane", {}, {"targets/pair A A/miss": "≤ 0.015"}),
    "lennard_jones": ("lennard_jones", {}, {"params/sigma": "1 ± 2%"}),
    "protocol": ("protocol", {}, {"work": "8.333 ± 1%"}),
    "anneal": ("anneal", {}, {"goal": "settled"}),
}
WORDS = {
    "yield_in_100000": "yield after 100,000 steps",
    "share": "share of particles on the lattice",
    "goal": "share of particles in the structure",
    "gathered": "share of particles in clusters",
    "rms": "RMS miss of g(r)",
    "density": "density in g/cm³",
    "heat": "heat of vaporisation in kcal/mol",
    "lattice": "lattice constant in Å",
    "c44": "C₄₄ in GPa",
    "radius": "radius of gyration",
    "stiffness": "mean cosine of the bends",
    "ratio": "Poisson's ratio",
    "params/sigma": "diameter",
    "targets/pair A A/miss": "RMS miss of the A–A g(r)",
}
CASES, CORES = tuple(DESIGNS), None
HEADER = "experiment", "seeds that pass", "check", "wanted", "iterations"
LONG = ("crowded_shell",)  # which takes one seed
PICTURED = ("curvature", "shape", "shell", "water", "protocol", "honeycomb")


def rows(case, seeds):
    script, settings, results = DESIGNS[case]
    seeds = seeds[:1] if case in LONG else seeds
    table = bf.sweep(find(script), None, "runs", settings=settings, seeds=seeds).table()
    # A result that is named like a setting, such as a target, has this prefix.
    table = table.assign(**{x: table.get(f"evaluation/{x}", table[x]) for x in results})
    ends = lambda column: dict.fromkeys(f"{x:.4g}" for x in table[column].agg(["min", "max"]))
    span = lambda column: " to ".join(ends(column))
    checks = "; ".join(f"{WORDS.get(x, x.replace('_', ' '))}: {span(x)}" for x in results)
    # A design from a goal has no mark to reach.
    passed = table["passed"].eq(True) if "passed" in table else table["verdict"] == "settled"
    name = f"`{script}`" if case == script else f"`{script}`, {case}"
    yield (
        name,
        f"{passed.sum()} of {len(table)}",
        checks,
        "; ".join(results.values()),
        span("iterations"),
    )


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
