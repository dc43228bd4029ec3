"""How much memory there is, and the refusal of a job that needs more."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.extend.core import jaxprs_in_params

from bptt_fit.errors import InputError
from bptt_fit.types import PyTree

CURE = (
    "Memory grows with the replicas and the particles, and with the windows and their steps or the "
    "frames that are kept. Lower one of those, or share the replicas among more machines or GPUs"
)

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers that a line names: none under cgroup v2.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def require(size: int, devices: Sequence[Any] = ()) -> None:
    """Refuse a job that needs `size` bytes on each of `devices`, or else on the default one."""
    own = [device for device in devices if device.process_index == jax.process_index()]
    with jax.ensure_compile_time_eval():
        device = own[0] if own else jax.device_put(np.zeros(0)).device
    if device.platform == "cpu":  # whose devices share one memory
        size *= max(1, len(own))
    most, owner = min(_limits(device))
    if size > most:
        raise InputError(
            f"this job needs at least {_shown(size)} of memory, and {owner} {_shown(most)}. {CURE}"
        )


def size_of(arrays: PyTree) -> int:
    """The bytes of arrays, or of their shapes and dtypes."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def zeros(shapes: PyTree) -> PyTree:
    """Arrays for the result of `jax.eval_shape`, if there is room for them."""
    require(size_of(shapes))
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def _limits(device: Any) -> Iterator[tuple[int, str]]:
    if most := (device.memory_stats() or {}).get("bytes_limit"):  # a CPU has no such figure
        yield most, f"JAX's share of the {device.device_kind} is"
        return
    swap = psutil.swap_memory().total
    yield psutil.virtual_memory().total + swap, "this machine has"
    for most in _group_limits():
        yield most + swap, "this process's container or batch job is allowed"
    if psutil.LINUX and (soft := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        yield soft, "`ulimit -v` allows"


def _group_limits() -> Iterator[int]:
    """Those of this process's control group and its ancestors, which Docker and SLURM set."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            group = PurePosixPath(name.lstrip("/"))
            for folder in (group, *group.parents):
                file = _GROUPS / controllers / folder / _LIMIT_FILES[controllers]
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    yield int(file.read_text())


def _shown(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


def largest_array(jaxpr: Any) -> int:
    """The most entries that XLA's own code computes in one operation."""
    sizes = [1]
    for equation in jaxpr.eqns:
        if inner := list(jaxprs_in_params(equation.params)):
            sizes += map(largest_array, inner)
        elif equation.primitive.name not in ("pair_kernel", "transpose", "broadcast_in_dim"):
            sizes += [getattr(x.aval, "size", 0) for x in equation.outvars]
    return max(sizes)
