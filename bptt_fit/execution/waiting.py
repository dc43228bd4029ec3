"""Wait for a compiled program in a way that a signal can end.

Python handles a signal only in its main thread, between instructions, and XLA cannot cancel a
program. So another thread runs it. The fused kernel can be told to fail, which ends the program
around it. Any other is left running, and the process does not wait for it at its exit.
"""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

import jax

from bptt_fit import memory
from bptt_fit.errors import InputError
from bptt_fit.kernels import loading

_GLANCE, _GRACE = 0.1, 2.0  # seconds

_idle: list[SimpleQueue[Callable[[], None]]] = []  # each is read by a thread with nothing to do

_LEFT_RUNNING = (
    "JAX cannot cancel the program that was running, so further JAX work in this process waits for "
    "it. In a notebook, restart the kernel to be rid of it"
)


def result_of(call: Callable[[], Any], meanwhile: Callable[[], None] = lambda: None) -> Any:
    """The arrays of `call`, once they are ready. `meanwhile` may raise to end the wait."""
    outcome: Future[Any] = Future()
    x64 = jax.enable_x64(jax.config.read("jax_enable_x64"))  # each thread has its own setting

    def run() -> None:
        try:
            with x64:
                outcome.set_result(jax.block_until_ready(call()))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        _in_background(run)
        while not wait([outcome], _GLANCE).done:
            meanwhile()
    except BaseException as error:
        _give_up(outcome, error)
        raise
    try:
        return outcome.result()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(f"this job ran out of memory ({error}). {memory.CURE}") from error


def leave_at_exit(error: BaseException, stuck: Callable[[], bool] = lambda: True) -> None:
    """End the process ahead of JAX's own clean-up, if that would then wait or crash."""
    code = error.code if isinstance(error, SystemExit) else 128 + signal.SIGINT

    def leave() -> None:
        if stuck():
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os._exit(code if isinstance(code, int) else 1)

    atexit.register(leave)


def _in_background(job: Callable[[], None]) -> None:
    """Starting a thread costs more than a small program, and Python's pools are joined at exit."""

    def serve() -> None:
        while True:
            jobs.get()()
            _idle.append(jobs)

    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=serve, daemon=True).start()
    jobs.put(job)


def _give_up(outcome: Future[Any], error: BaseException) -> None:
    leave_at_exit(error, lambda: not outcome.done())  # first, since a second signal may follow
    with loading.failing():
        if not wait([outcome], _GRACE).done:
            error.add_note(_LEFT_RUNNING)
