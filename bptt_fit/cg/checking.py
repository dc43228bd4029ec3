"""The check of a coarse-grained model on fresh seeds, and its table."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

import bptt_fit as bf
from bptt_fit import md
from bptt_fit.cg import curves, geometry, histograms, units
from bptt_fit.cg.liquids import Liquid
from bptt_fit.store import summary

_REPLICAS, _BLOCKS = 4, 16
_BEADS, _LEAST_FRAMES, _MOST_FRAMES = 2**21, 256, 8192  # in all the frames together
_RISEN = 10  # times the least loss
_BURN_IN = 200  # of the fit's intervals between frames

# What a miss may be, besides twice its noise: of a curve's scale; in bar; of a density.
_CURVE, _PRESSURE, _DENSITY = 0.015, 20.0, 0.005


def check(liquids: Mapping[str, Liquid], params: Any, key: jax.Array) -> dict[str, Any]:
    """The first state point's frames, and under `targets` how each one came out."""
    keys = jax.random.split(key, len(liquids))
    found = [_sampled(x, params, k) for x, k in zip(liquids.values(), keys, strict=True)]
    targets = {
        f"{point}: {name}" if point else name: result
        for point, (_, results) in zip(liquids, found, strict=True)
        for name, result in results.items()
    }
    for result in targets.values():
        result["passed"] = bool(result["miss"] <= result["tolerance"] + 2 * result["noise"])
    return found[0][0] | {"targets": targets, "passed": all(x["passed"] for x in targets.values())}


def table(run: bf.Run) -> str:
    """Each target's miss beside its noise, and what to do if one fails."""
    lines = summary.targets(run)
    if not run["evaluation/passed"]:
        loss = run["mean_loss"]
        has_risen = len(loss) > 0 and loss[-3:].min() > _RISEN * loss.min()
        lines.append(
            "The loss fell and then rose, as when a long time step heats the beads. Halve dt."
            if has_risen
            else "If the loss was still falling, run the same command with more --iterations."
        )
    return "\n".join(lines)


def _sampled(liquid: Liquid, params: Any, key: jax.Array) -> tuple[dict[str, Any], dict[str, Any]]:
    point, system = liquid.point, liquid.point.system
    count = int(np.clip(_BEADS // len(system), _LEAST_FRAMES, _MOST_FRAMES))
    frames = md.sample(
        liquid.dynamics(barostat=point.has_barostat),
        params,
        key,
        replicas=_REPLICAS,
        frames=count // _BLOCKS * (_BLOCKS // _REPLICAS),
        steps=liquid.interval * (2 if point.pressure else 1),
        burn_in=_BURN_IN * liquid.interval,
    )
    seen = histograms.in_frames(partial(liquid.observe, params), frames)
    results = {}
    for name, curve in point.curves.items():
        mean, error = _mean_and_error(seen[str(name)])
        filled, scale = curve.y > 0, curves.scale(name, curve)
        rms = lambda x, filled=filled: np.sqrt(np.mean(x[filled] ** 2))
        noise = np.hypot(rms(error), curves.scatter(curve.y[filled]))
        unit = "RMS" if name.kind == "pair" else "RMS, of the peak"
        results[str(name)] = _result(
            curve.y, mean, rms(mean - curve.y) / scale, noise / scale, _CURVE, unit
        )
        results[str(name)] |= {"x": curve.x, "potential": str(name)}
    if point.pressure and (wanted := point.pressure.density):
        volumes = np.array([geometry.cell(box).volume for box in histograms.each_box(frames)])
        mean, error = _mean_and_error(system.mass.sum() / volumes / units.KG_PER_M3)
        results["density"] = _result(
            wanted, mean, abs(mean - wanted), error, _DENSITY * wanted, "kg/m³"
        )
    elif point.pressure:
        wanted, (mean, error) = point.pressure.bar, _mean_and_error(seen["pressure"] / units.BAR)
        results["pressure"] = _result(wanted, mean, abs(mean - wanted), error, _PRESSURE, "bar")
    return frames, results


def _result(*values: Any) -> dict[str, Any]:
    return dict(zip(("wanted", "found", "miss", "noise", "tolerance", "unit"), values, strict=True))


def _mean_and_error(values: np.ndarray) -> tuple[Any, Any]:
    """Over frames, from the means of blocks that are long enough to be independent."""
    blocks = values.reshape(_BLOCKS, -1, *values.shape[1:]).mean(1, float)
    return blocks.mean(0), blocks.std(0, ddof=1) / _BLOCKS**0.5
