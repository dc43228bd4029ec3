"""A system's curves in one frame, in the same bins as the targets'."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import md
from bptt_fit.cell import each_frame
from bptt_fit.cg import curves, geometry
from bptt_fit.cg.curves import Curve
from bptt_fit.cg.kinds import KINDS, Key
from bptt_fit.cg.model import pair_row, room
from bptt_fit.cg.system import System, items
from bptt_fit.cg.targets import Distribution
from bptt_fit.errors import InputError

_BINS = {"pair": 110, "bond": 160, "angle": 180, "dihedral": 120}
_BEADS_AT_ONCE = 2**16

Observable = Callable[[Any], dict[str, jax.Array]]
"""From a state to arrays by name."""


def observable(system: System, bins: Mapping[Key, Curve]) -> Observable:
    """The heights of each curve's bins, by its key's name."""
    pairs = {key: curve for key, curve in bins.items() if key.kind == "pair"}
    each = [_bonded(system, key, curve) for key, curve in bins.items() if key not in pairs]
    each += [_rdfs(system, pairs)] if pairs else []
    return lambda state: {name: y for some in each for name, y in some(state).items()}


def in_frames(function: Observable, frames: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`function` of each frame, on a leading axis."""
    position, boxes = frames["position"], each_box(frames)
    size = min(len(position), max(1, _BEADS_AT_ONCE // position.shape[1]))
    compiled = jax.jit(jax.vmap(lambda x, box: function(SimpleNamespace(position=x, box=box))))
    # The last batch is filled up from the start, so that all have one shape.
    batches = np.resize(np.arange(len(position)), (math.ceil(len(position) / size), size))
    found = [jax.device_get(compiled(position[some], boxes[some])) for some in batches]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(position)], *found)


def each_box(frames: Mapping[str, Any]) -> np.ndarray:
    """`[frame, 3]` or `[frame, 3, 3]`."""
    return each_frame(np.asarray(frames["box"], float), len(frames["position"]), 3)


def measured(
    system: System, targets: list[Distribution], frames: Mapping[str, Any]
) -> dict[Key, Curve]:
    """The curves of `targets` in these `frames` of `system`."""
    bins = {target.key: _bins(system, target, frames) for target in targets}
    found = in_frames(observable(system, bins), frames)
    means = {key: Curve(bins[key].x, found[str(key)].mean(0, float)) for key in bins}
    return {x.key: curves.trimmed(x.key, means[x.key], x.cutoff) for x in targets}


def _bins(system: System, target: Distribution, frames: Mapping[str, Any]) -> Curve:
    key, kind, count = target.key, KINDS[target.key.kind], _BINS[target.key.kind]
    low, high = kind.low, target.cutoff or kind.high
    if key.kind in ("bond", "angle"):
        some = slice(None, None, max(1, len(frames["position"]) // 32))
        listed = items(system, key)
        values = [
            _length_or_angle(geometry.cell(box).nearest(np.diff(x[listed], axis=1)))
            for x, box in zip(frames["position"][some], each_box(frames)[some], strict=True)
        ]
        least, most = np.min(values), np.max(values)
        if most - least < 1e-3 * most:
            raise InputError(
                f"The {key} is rigid in these frames. Give it a stiff cg.term instead."
            )
        low, high = max(low, 1.5 * least - most / 2), min(high, 1.5 * most - least / 2)
    x = low + (np.arange(count) + 0.5) * ((high - low) / count)
    return Curve(x, np.zeros(count))


def _length_or_angle(links: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(links, axis=-1)
    if lengths.shape[1] == 1:
        return np.asarray(lengths)
    return np.asarray(np.arccos(np.clip(-links.prod(1).sum(-1) / lengths.prod(1), -1, 1)))


def _bonded(system: System, key: Key, curve: Curve) -> Observable:
    listed = items(system, key)

    def density(state: Any) -> dict[str, jax.Array]:
        above = md.internal_coordinates(state, listed) - curve.edges[0]
        place = jnp.floor((above % math.tau if key.kind == "dihedral" else above) / curve.spacing)
        counts = jnp.zeros(len(curve.x), above.dtype)
        counts = counts.at[place.astype(int)].add(1, mode="drop", wrap_negative_indices=False)
        return {str(key): counts / (len(listed) * curve.spacing)}

    return density


def _rdfs(system: System, bins: Mapping[Key, Curve]) -> Observable:
    """Counts are the gradient of a sum of a table's entries, which the fused kernel finds."""
    names, kinds, sizes = np.unique(system.types, return_inverse=True, return_counts=True)
    types = {key: np.searchsorted(names, key.beads) for key in bins}
    rows = {key: int(pair_row(*two)) for key, two in types.items()}
    # Each row has a spare bin at either end.
    shape = len(names) * (len(names) + 1) // 2, max(len(x.x) for x in bins.values()) + 2
    starts, rates = np.zeros((2, shape[0]))
    for key, curve in bins.items():
        starts[rows[key]], rates[rows[key]] = curve.edges[0], 1 / curve.spacing

    def entry(table: jax.Array, r: jax.Array, i: Any, j: Any) -> jax.Array:
        row = pair_row(i, j).astype(int)
        place = jnp.floor((r - jnp.asarray(starts)[row]) * jnp.asarray(rates)[row])
        return table[row, jnp.clip(place + 1, 0, shape[1] - 1).astype(int)]

    cutoff = float(max(curve.edges[-1] for curve in bins.values()))
    excluded = system.exclusions if len(system.exclusions) else None
    total = md.pair(
        entry,
        cutoff=cutoff,
        per_particle=kinds,
        exclude=excluded,
        max_neighbors=room(system, cutoff),
    ).energy

    def rdfs(state: Any) -> dict[str, jax.Array]:
        counts = jax.grad(total)(jnp.zeros(shape), state.position, box=state.box)
        volume, found = len(system) / md.density(state), {}
        for key, curve in bins.items():
            pairs = float(sizes[types[key]].prod()) / (2 if len({*key.beads}) == 1 else 1)
            ideal = pairs * np.diff(KINDS["pair"].volume(curve.edges))
            found[str(key)] = counts[rows[key], 1 : len(ideal) + 1] * (volume / ideal)
        return found

    return rdfs
