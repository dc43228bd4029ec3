"""Time and memory."""

import ctypes
import platform
import statistics
import time
from importlib.metadata import version
from pathlib import Path

import jax


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def medians(functions, rounds):
    """Each function's median time, taking turns so that the machine's drift hits all alike."""

    def alone(function):
        time.sleep(0.2)  # XLA frees a call's buffers after it returns, at the next one's cost
        return seconds(function)

    times = [[alone(function) for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def ratio(function, other, least_seconds=1.5):
    """The median ratio of their times, over quick turns, in which the machine drifts little."""
    ratios, start = [], time.perf_counter()
    while len(ratios) < 5 or time.perf_counter() - start < least_seconds:
        ratios.append(seconds(function) / seconds(other))
    return statistics.median(ratios)


def peak_megabytes(compiled, *args):
    """What one call adds to the process's resident memory, or XLA's own buffers if that is more."""

    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    seconds(lambda: compiled(*args))
    return max(status("VmHWM") - before, compiled.memory_analysis().temp_size_in_bytes) / 1e6


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    vectors = ", AVX-512" if any("avx512f" in line for line in lines) else ""
    return (
        f"{(names or [platform.machine()])[0]}{vectors}, "
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, jax-md {version('jax-md')}"
    )
