"""Build the runtime and the generated routines side by side, and make them callable from XLA."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

from bptt_fit.kernels import compiler

TARGET = "bptt_fit_"
"""How the names of the kernel's custom calls begin."""

_builders = ThreadPoolExecutor()
_builds: dict[tuple[str, ...], Future[ctypes.CDLL]] = {}
_runtimes: dict[str, ctypes.CDLL] = {}
_lock = threading.RLock()

Pending = dict[int, tuple[str, Future[ctypes.CDLL]]]
"""By a routine's name, its target and its build, which may be done."""

_routines: Pending = {}
_deferred: ContextVar[Pending | None] = ContextVar("deferred", default=None)


def load(sources: Sequence[str], dtype: Any) -> tuple[str, list[int]]:
    """Makes routines callable; returns the FFI target and their names there."""
    target, sources = TARGET + _real(dtype), [_prefix(dtype) + text for text in sources]
    names = [int(compiler.digest(source.encode())[:15], 16) for source in sources]
    with _lock:
        builds = {
            name: _routines.get(name) or (target, _build(source))
            for name, source in zip(names, sources, strict=True)
        }
        if target not in _runtimes:  # which also shows that the compiler works
            runtime = start_runtime(dtype).result()
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(runtime.bptt_execute), "cpu")
            _runtimes[target] = runtime
    if (pending := _deferred.get()) is None:
        wait_for(builds)
    else:
        pending |= builds
    return target, names


def wait_for(routines: Pending) -> None:
    """Makes them callable, or raises `UnsupportedError`."""
    for name, (target, build) in routines.items():
        if name not in _routines:
            _runtimes[target].bptt_register(ctypes.c_int64(name), build.result().bptt_routine)
            _routines[name] = target, build


def start_runtime(dtype: Any) -> Future[ctypes.CDLL]:
    """Begins to build what every routine needs, unless that has begun."""
    return _build(f'{_prefix(dtype)}#include "runtime.h"\n')


@contextmanager
def in_background() -> Iterator[Pending]:
    """Within it, `load` leaves the routines to be waited for, so that XLA can compile meanwhile."""
    pending: Pending = {}
    token = _deferred.set(pending)
    try:
        yield pending
    finally:
        _deferred.reset(token)


@contextmanager
def failing() -> Iterator[None]:
    """Within it, every call of the kernel fails at its next step, and so does its program."""
    runtimes = list(_runtimes.values())
    try:
        for runtime in runtimes:
            runtime.bptt_cancel(1)
        yield
    finally:
        for runtime in runtimes:
            runtime.bptt_cancel(0)


def _real(dtype: Any) -> str:
    return {4: "float", 8: "double"}[dtype.itemsize]


def _prefix(dtype: Any) -> str:
    return f"#define BPTT_REAL {_real(dtype)}\n"


def _build(source: str) -> Future[ctypes.CDLL]:
    key = (source, *compiler.compiler_command())
    with _lock:
        # One that failed is tried again, since Ctrl-C in a notebook also reaches the compiler.
        if key not in _builds or (_builds[key].done() and _builds[key].exception()):
            _builds[key] = _builders.submit(compiler.library, source)
        return _builds[key]
