"""The processes that train members, seen from the process that watches over them.

A member has a process of its own under every executor, since nothing else can be stopped when it
hangs, or can crash without harm. The process is kept for the sweep's next member.
"""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from bptt_fit.sweeps import hardware

GRACE = 3.0
"""The seconds that a worker gets to commit its run, before it is killed."""

_lock = threading.Lock()
_busy: set[int] = set()
_idle: dict[tuple[Path, int], "Worker"] = {}


class Worker:
    """A new interpreter, since JAX hangs after a fork.

    It is no `multiprocessing.Process`, which would run the user's script again, and which Dask's
    daemonic workers may not start.
    """

    def __init__(
        self, experiment_file: Path, share: hardware.Share, environment: Mapping[str, str]
    ) -> None:
        variables = variables_for(environment)
        if share.cores:
            names = ("BPTT_FIT_THREADS", "OMP_NUM_THREADS")
            variables |= dict.fromkeys(names, str(len(share.cores)))
        if share.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(share.gpus)
        self._connection, theirs = Pipe()
        with theirs:
            arguments = [str(experiment_file), *map(str, (theirs.fileno(), *share.cores))]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bptt_fit.sweeps.serving", *arguments],
                env=variables,
                stdin=subprocess.PIPE,  # it ends when this closes, so it never outlives us
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the sweep to pass on
            )

    @property
    def alive(self) -> bool:
        """Whether the process is still there."""
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        """Pass it on. If the worker is dead, `receive` says so."""
        with suppress(OSError):
            self._connection.send(message)

    def receive(self, timeout: float) -> Any:
        """The next message, or None if there is none yet. Raises `EOFError` if it is dead."""
        alive = self.alive  # a child of its own may keep the connection open
        with suppress(ConnectionError):
            if self._connection.poll(timeout):
                return self._connection.recv()
            if alive:
                return None
        raise EOFError

    def log_stack(self) -> None:
        """Have it write down where it is."""
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.3)  # or the signal that stops it may be handled first

    def stop(self) -> int:
        """End it and whatever it started, and return its exit status."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._connection.close()
        if self._process.returncode is None:
            try:
                self._process.wait(GRACE)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


@contextmanager
def borrowed(experiment_file: Path, among: int, environment: Mapping[str, str]) -> Iterator[Worker]:
    """A worker for the sweep that wrote `experiment_file`, on a free share of the machine."""
    release()
    with _lock:
        index = next(index for index in itertools.count() if index not in _busy)
        _busy.add(index)
        worker = _idle.pop((experiment_file, index), None)
    try:
        worker = worker or Worker(experiment_file, hardware.share(index, among), environment)
        yield worker
        with _lock:
            _idle[experiment_file, index], worker = worker, None
    finally:
        if worker:
            worker.stop()
        with _lock:
            _busy.remove(index)


def release() -> None:
    """Stop the idle workers whose sweep has ended, and forget those that have died."""
    with _lock:
        over = [key for key, worker in _idle.items() if not (worker.alive and key[0].exists())]
        workers = [_idle.pop(key) for key in over]
    for worker in workers:
        worker.stop()


def variables_for(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment of a process that builds the experiment."""
    variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(_search_path())}
    variables.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a GPU may be shared
    return variables


def _search_path() -> list[str]:
    """Enough to import this very package. The user's entries come later, behind the libraries."""
    root = str(Path(__file__).parents[2])
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [entry for entry in [*given, root * ("-packages" not in root)] if entry]
