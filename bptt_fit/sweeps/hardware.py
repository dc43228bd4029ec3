"""Sharing a machine's cores and GPUs among its workers."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Share(NamedTuple):
    """What one worker may use. Where a list is empty, it keeps what it inherits."""

    cores: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()


def cores() -> list[int]:
    """Those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def gpus() -> list[str]:
    """The NVIDIA GPUs that JAX would see. Asking JAX would take their memory."""
    jax = sys.modules.get("jax")
    platforms = jax.config.values["jax_platforms"] if jax else os.environ.get("JAX_PLATFORMS")
    if platforms == "cpu" or not any("cuda" in x.name for x in entry_points(group="jax_plugins")):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        try:
            query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            visible = subprocess.check_output(query, text=True, timeout=60)
        except (OSError, subprocess.SubprocessError):
            return []
    return [name for name in visible.replace(",", " ").split() if name != "-1"]


def capacity() -> int:
    """How many workers fill this machine: one for each GPU, or else for each core."""
    count = len(cores())
    with suppress(OSError, ValueError):  # a container may see more cores than it is allowed
        allowed, period = map(int, _QUOTA.read_text().split())
        count = min(count, math.ceil(allowed / period))
    return len(gpus()) or count


def share(index: int, among: int) -> Share:
    """That of worker `index`, of `among` on this machine."""
    if among == 1:
        return Share()
    return Share(_part(cores(), index % among, among), _part(gpus(), index % among, among))


def _part(items: list[T], index: int, among: int) -> tuple[T, ...]:
    if len(items) < among:
        return (items[index % len(items)],) if items else ()
    return tuple(items[index * len(items) // among : (index + 1) * len(items) // among])
