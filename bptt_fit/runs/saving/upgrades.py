"""From a checkpoint that an earlier release stored to today's layout."""

from typing import Any

import jax
import numpy as np

from bptt_fit.estimators.frames import Configurations
from bptt_fit.md.state import Particles
from bptt_fit.optim.auto import LeafState
from bptt_fit.optim.kfac import KFACState
from bptt_fit.runs.saving.plain import branches, to_plain
from bptt_fit.store.tree import Tree
from bptt_fit.types import PyTree


def upgraded(stored: Tree, like: PyTree) -> Tree:
    """`stored`, where `like` is what it stands for now. What is simply different is left so."""
    if isinstance(stored, dict):
        stored, inner = _own_fields(stored, like), branches(like)
        return {name: upgraded(x, inner.get(name)) for name, x in stored.items()}
    if isinstance(stored, list | tuple):
        inner = branches(like)
        return type(stored)(upgraded(x, inner.get(index)) for index, x in enumerate(stored))
    return stored


def _own_fields(stored: dict[Any, Tree], like: PyTree) -> dict[Any, Tree]:
    match like:
        case Particles():  # its private fields hold what rounding dropped, and start at zero
            zeros = to_plain(jax.tree.map(np.zeros_like, like))
            return {name: x for name, x in zeros.items() if name.startswith("_")} | stored
        case Configurations() if "faults" in stored:  # which were stored under their sentences
            spoilt = any(flags.any() for flags in stored["faults"].values())
            kept = {name: x for name, x in stored.items() if name != "faults"}
            return kept | {"uses_left": np.where(spoilt, np.int32(0), stored["uses_left"])}
        case LeafState():  # it had no acceleration
            return dict(to_plain(jax.tree.map(np.zeros_like, like)) | stored)
        case KFACState() if "control" not in stored:
            # Its small matrices had Kronecker factors. With no average, it estimates one afresh.
            zeros = to_plain(jax.tree.map(np.zeros_like, like))
            zeros["control"]["turns"] = stored["iteration"]
            return zeros | {name: stored[name] for name in ("iteration", "velocity", "forecast")}
    return stored
