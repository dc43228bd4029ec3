"""A run in a few lines, as text or as HTML."""

import json
import re
from html import escape
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np

from bptt_fit.store.tables import entry_name
from bptt_fit.store.tree import leaves

if TYPE_CHECKING:
    from bptt_fit.store.run import Run

_MOST_ENTRIES = 8  # of one array
_MOST_LINES = 24  # of one kind
_WIDEST_SETTING = 80
_PASSED, _BEST_GOAL = "evaluation/passed", "metrics/best/goal"
_NO_BAR = ", with no error bar"
_FOR_BARS = (
    "More iterations may give the missing error bars. If they do not, the loss does not determine "
    "those parameters."
)


def facts(run: "Run") -> dict[str, list[str]]:
    """Lines, by their heading."""
    found = {
        "run": [f"{run.experiment}, seed {run.seed}, in {run.path}"],
        "status": [f"{run.status}, {run.iterations:,} iterations", *run.message.splitlines()],
        "settings": [f"{name} = {_setting(value)}" for name, value in run.settings.items()],
    }
    if _BEST_GOAL in run:
        found["goal"] = yields(run)
    elif run.iterations and "loss" in run:
        first, last = (run.read("mean_loss", index) for index in (0, -1))
        found["loss"] = [f"{first:.4g} at the start, {last:.4g} in the last iteration"]
    if run.iterations:
        found["verdict"] = [advice(run)]
        found["earlier"] = [
            run.advice[name]
            for name in ("too long", "noise", "clipped", "no signal", "rising")
            if name in run.advice and run.advice[name] not in found["verdict"]
        ]
        counts = {"samples dropped": run["dropped"].sum(), "steps rejected": run["rejected"].sum()}
        found["trouble"] = [*(f"{n:,} {what}" for what, n in counts.items() if n), *run.cautions]
    found["best"] = best(run)
    found["match"] = misses(run)
    found["parameters"] = parameters(run)
    if is_checked_model(run):
        found["check"] = targets(run)
    elif not _is_checked_design(run):
        found["check"] = [
            f"{unquote(path.removeprefix('evaluation/'))}{_value(run, path, shape)}"
            for path, shape in run.shapes.items()
            if path.startswith("evaluation/")
        ]
    found["made with"] = [_origin(entry) for entry in run.provenance]
    return {heading: _shortened(lines) for heading, lines in found.items() if lines}


def advice(run: "Run") -> str:
    """On the last verdict. A gradient at its noise is no reason to go on, if the check passes."""
    verdict = str(run.read("verdict", -1))
    if verdict == "unclear" and _PASSED in run and np.all(run[_PASSED]):
        return "The fit passes its check, though it has not been shown to be at an optimum."
    return str(run.advice[verdict])


def parameters(run: "Run") -> list[str]:
    """A line for each entry of a small parameter, and one for each large parameter."""
    errors = dict(leaves(run["uncertainty"])) if "uncertainty" in run else {}
    holds, lines = _errors_hold(run), []
    for path, stored in leaves(run.params):
        name, values, error = unquote(path) or "params", stored.astype(float), errors.get(path)
        if values.size <= _MOST_ENTRIES:
            for index in np.ndindex(values.shape):
                known = "" if error is None else _determined(float(error[index]), holds)
                lines.append(f"{entry_name(name, index)} = {values[index]:.5g}{known}")
            continue
        line = f"{name}: {values.size:,} entries from {values.min():.3g} to {values.max():.3g}"
        if error is not None and holds:
            finite = error[np.isfinite(error)]
            if len(finite):
                line += f"; {len(finite):,} have an error bar, typically ± {np.median(finite):.2g}"
        lines.append(line)
    lacks_bars = any(line.endswith(_NO_BAR) for line in lines)
    return _shortened(lines) + [_FOR_BARS] * lacks_bars


def best(run: "Run") -> list[str]:
    """A line on the best iteration, if the fit ended clearly above it."""
    if "best" not in run:
        return []
    where = f"Iteration {run['best/iteration']} was better, with a loss of {run['best/loss']:.4g}."
    return [f'{where} Its parameters are run["best/params"].']


def misses(run: "Run") -> list[str]:
    """The last iteration's line for each measurement of a `match`, and each `force_matching`."""
    lines = []
    for path in run.shapes if run.iterations else ():
        if found := re.fullmatch(r"metrics/(.+/)?match/(.+)/miss", path):
            miss, noise = (run.read(path[:-4] + name, -1) for name in ("miss", "noise"))
            name = unquote((found[1] or "") + found[2])
            lines.append(printable(f"{name} is off by {miss:.2g}, with a noise of {noise:.2g}"))
        elif found := re.fullmatch(r"(metrics/(.+/)?forces)/miss", path):
            sizes = run.read(found[1], -1)
            held = (
                f", by {sizes['held_out']:.3g} in the frames held out"
                if "held_out" in sizes
                else ""
            )
            name, size = unquote(found[2] or ""), f"{sizes['size']:.3g}"
            lines.append(
                printable(f"{name}forces of RMS {size} are off by {sizes['miss']:.3g}{held}")
            )
    return _shortened(lines)


def yields(run: "Run") -> list[str]:
    """A design's goal: from its check, or until then from the trials, which favour it."""
    if not _is_checked_design(run):
        if not run.iterations:
            return []
        return [f"{run.read(_BEST_GOAL, -1):.3g} in the best point's trials, so far"]
    read = lambda name: run[f"evaluation/{name}"]
    shown = lambda name: f"{read(name):.3g} ± {read(f'{name}_error'):.2g}"
    lines = [
        f"The goal is {shown('goal')} on {len(read('goals'))} fresh seeds. "
        f"At the start it was {shown('start_goal')}."
    ]
    shares = read("by_products") if "evaluation/by_products" in run else {}
    if others := [x for x in sorted(shares, key=lambda x: -shares[x]) if shares[x] > 0]:
        lines.append(f"The other particles: {', '.join(f'{x} ({shares[x]:.1%})' for x in others)}.")
    if read("lost"):
        lines.append(f"{read('lost')} of these runs were lost, and count as the worst.")
    return lines


def _is_checked_design(run: "Run") -> bool:
    return _BEST_GOAL in run and "evaluation/start_goal_error" in run


def is_checked_model(run: "Run") -> bool:
    """Whether it is a finished run of `cg.fit`."""
    return "model/beads" in run and "evaluation/targets" in run


def targets(run: "Run") -> list[str]:
    """A table of a coarse-grained model's misses, beside their noise."""
    results = {printable(name): result for name, result in run["evaluation/targets"].items()}
    width = max(map(len, [*results, "target"]))
    lines = [
        f"The model {'passes' if run[_PASSED] else 'FAILS'} its check on fresh seeds",
        f"  {'target':{width}}      miss     noise",
    ]
    for name, result in results.items():
        numbers = "".join(f"{float(result[x]):10.2g}" for x in ("miss", "noise"))
        over = "" if result["passed"] else f", above the {float(result['tolerance']):.2g} allowed"
        lines.append(f"  {name:{width}}{numbers}  {result['unit']}{over}")
    return lines


def check(run: "Run") -> str:
    """The check's single numbers, and what its `passed` says; empty if it has none."""
    if _is_checked_design(run):
        return "\n  ".join(map(printable, yields(run)))
    names = [p for p, shape in run.shapes.items() if p.startswith("evaluation/") and not shape]
    lines = [
        printable(f"  {unquote(path.removeprefix('evaluation/'))}{_value(run, path, ())}")
        for path in names
        if path != _PASSED
    ]
    if _PASSED in names:
        heading = f"The design {'passes' if run[_PASSED] else 'FAILS'} its check on fresh seeds"
        return "\n".join([heading, *_shortened(lines)])
    return "\n".join(["The check on fresh seeds gives", *_shortened(lines)] if lines else [])


def text(run: "Run") -> str:
    """For a terminal."""
    return "\n".join(
        f"{'' if number else heading:<11} {printable(line)}"
        for heading, lines in facts(run).items()
        for number, line in enumerate(lines)
    )


def html(run: "Run") -> str:
    """For a notebook. The classes keep MathJax from reading a setting's `$` as mathematics."""
    cell = 'style="text-align: left; vertical-align: top"'
    rows = (
        f"<tr><th {cell}>{heading}</th>"
        f"<td {cell}>{'<br>'.join(escape(printable(line)) for line in lines)}</td></tr>"
        for heading, lines in facts(run).items()
    )
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def _errors_hold(run: "Run") -> bool:
    """They measure the distance to the gradient's zero, which must be known to be the optimum."""
    return bool(
        run.audits and run.audits[-1]["unbiased"] and run.read("verdict", -1) == "converged"
    )


def _determined(error: float, holds: bool) -> str:
    if np.isnan(error):
        return ", held at a bound"
    if not holds:
        return ""
    return f" ± {error:.2g}" if np.isfinite(error) else _NO_BAR


def _value(run: "Run", path: str, shape: tuple[int, ...]) -> str:
    if shape:
        return f": {' × '.join(map(str, shape))} values"
    value = run[path]
    return f" = {value:.5g}" if value.dtype.kind == "f" else f" = {value}"


def _setting(value: object) -> str:
    shown = json.dumps(value, ensure_ascii=False)
    return shown if len(shown) <= _WIDEST_SETTING else f"{shown[:_WIDEST_SETTING]}…"


def _origin(entry: dict[str, object]) -> str:
    versions: dict[str, str] = entry["versions"]  # type: ignore[assignment]
    digest, *dirty = str(entry["git_commit"]).partition("-")
    commit = f", commit {digest[:10]}{''.join(dirty)}" if entry["git_commit"] else ""
    return (
        f"bptt_fit {versions['bptt_fit']}, JAX {versions['jax']}, {entry['device']}, "
        f"{entry['backend']}{commit}, {entry['date']}"
    )


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1:,} more"]


def printable(line: str) -> str:
    """A name may hold a terminal's control codes, or half of a character."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
