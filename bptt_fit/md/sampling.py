"""Frames from fresh replicas, for a check."""

from typing import Any

import jax
import numpy as np

from bptt_fit.checks import MAX_STEPS, check_count
from bptt_fit.estimators import rollout
from bptt_fit.execution import Program
from bptt_fit.md.neighborhood import geometry
from bptt_fit.types import Dynamics, Params, State


def sample(
    dynamics: Dynamics,
    params: Params,
    key: jax.Array,
    *,
    replicas: int,
    steps: int,
    frames: int = 1,
    burn_in: int = 0,
) -> dict[str, np.ndarray]:
    """Simulate fresh replicas with no gradient, and return their frames as `evaluate` stores them.

    Args:
        dynamics: a system whose state has a `position` and a `box`.
        params: its parameters.
        key: the source of the replicas.
        replicas: how many to draw.
        steps: the steps before each frame.
        frames: how many to take of each replica.
        burn_in: further steps before the first.

    Returns:
        `position` `[replicas × frames, n, d]`, wrapped into the box, one replica after another;
        `box`, as the system has it, or if it moves, for each frame; for rigid bodies
        `orientation`; and with an open axis, `periodic` `[d]`.

    Raises:
        ValueError: the frames need more memory than there is.
        RuntimeError: a replica has a fault, or is not finite.
    """
    check_count("replicas", replicas, 1)
    for name, count, least in (("steps", steps, 1), ("frames", frames, 1), ("burn_in", burn_in, 0)):
        check_count(name, count, least, MAX_STEPS)

    def frame(state: State) -> dict[str, Any]:
        position, cell = geometry(state)
        turn = getattr(state, "orientation", None)
        turned = {} if turn is None else {"orientation": turn}
        open_axes = {} if all(cell.periodic) else {"periodic": np.array(cell.periodic)}
        return {"position": cell.wrapped(position), "box": cell.box, **turned, **open_axes}

    def replica(params: Params, key: jax.Array) -> Any:
        state = rollout.advance(dynamics, params, dynamics.init(key, params), burn_in)
        return rollout.visit(dynamics, frame, params, state, frames, steps)[1:]

    def every_replica(params: Params, key: jax.Array) -> Any:
        return jax.vmap(replica, (None, 0))(params, jax.random.split(key, replicas))

    seen, faults = jax.device_get(Program(every_replica, brief=True)(params, key))
    if causes := [sentence for sentence, flags in faults.items() if flags.any()]:
        raise RuntimeError(f"md.sample lost a replica. {' '.join(causes)}")
    joined = {name: array.reshape(-1, *array.shape[2:]) for name, array in seen.items()}
    return with_one_cell(joined)


def with_one_cell(frames: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`frames`, with `box` and `periodic` given once if they are the same in all."""
    present = {name: frames[name] for name in ("box", "periodic") if name in frames}
    # With d frames, one matrix could be taken for each frame's sides.
    is_plain = lambda x: x.ndim < 3 or len(x) != x.shape[-1]
    return frames | {name: x[0] for name, x in present.items() if (x == x[0]).all() and is_plain(x)}
