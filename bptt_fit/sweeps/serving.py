"""A worker's own side: train the members that arrive, one at a time."""

import faulthandler
import gc
import hashlib
import os
import select
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from bptt_fit.errors import BusyError, Error
from bptt_fit.sweeps.jobs import STARTED, Job, Reply
from bptt_fit.sweeps.workers import GRACE

_MOST_IDLE = 600.0  # seconds; the sweep's own process may have been killed
_MOST_WARNINGS = 10


def serve(experiment_file: Path, connection: Connection) -> NoReturn:
    """Until the sweep ends, or the process that started this one does."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so that `train` takes it, and commits
    content, idle_since = b"", time.monotonic()
    while experiment_file.exists() and time.monotonic() - idle_since < _MOST_IDLE:
        if not connection.poll(1.0):
            continue
        job: Job = connection.recv()
        cause, busy = "", False
        with _logged(job.member.log_path), _collected() as raised:
            try:
                content = content or _set_up(job)
                connection.send(STARTED)
                _train(_fresh(content, job), job)
            except BusyError:
                busy = True
            except (Exception, SystemExit) as error:
                if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
                    signal.raise_signal(signal.SIGTERM)
                ours = isinstance(error, Error)
                cause = str(error) if ours else f"{type(error).__name__}: {error}"
                if not ours:
                    traceback.print_exc()
        connection.send(Reply(cause, raised[:_MOST_WARNINGS], busy))
        gc.collect()  # a member's compiled programs go with its functions, which lie in cycles
        idle_since = time.monotonic()
    os._exit(0)


def _set_up(job: Job) -> bytes:
    """The packed experiment, with all that it needs imported."""
    content = job.experiment_file.read_bytes()
    if hashlib.sha256(content).hexdigest() != job.digest:
        raise Error(
            f"{job.experiment_file} has been changed since the sweep wrote it: run the sweep again"
        )
    _fresh(content, job)
    gc.freeze()  # or each collection would walk through all of JAX
    return content


def _fresh(content: bytes, job: Job) -> Any:
    """The experiment as the sweep had it, whatever an earlier member did to its globals."""
    from bptt_fit.sweeps.shipping import unpack

    if Path(job.directory).is_dir():
        os.chdir(job.directory)
    return unpack(content)


def _train(experiment: Any, job: Job) -> None:
    from bptt_fit.runs import train

    member, options = job.member, job.order._asdict()
    train(
        experiment,
        out=member.path,
        seed=member.seed,
        settings=member.settings,
        quiet=True,
        **options,
    )


def _end_with_parent() -> None:
    """Standard input closes when the parent stops this worker, and when the parent dies."""
    select.select([0], [], [])
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    os.killpg(0, signal.SIGKILL)


@contextmanager
def _logged(path: Path) -> Iterator[None]:
    """Send all that is printed, by compiled code too, to the end of a file."""
    saved = [os.dup(1), os.dup(2)]
    with path.open("ab") as log:
        for number in (1, 2):
            os.dup2(log.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number, original in enumerate(saved, 1):
            os.dup2(original, number)
            os.close(original)


@contextmanager
def _collected() -> Iterator[list[str]]:
    """The distinct warnings that are raised."""
    messages: list[str] = []

    def keep(message: Any, *_: Any, **__: Any) -> None:
        # JAX may read an entry that another worker is still writing. It then compiles for itself.
        if str(message) not in messages and "persistent compilation cache" not in str(message):
            messages.append(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = keep
        yield messages


if __name__ == "__main__":
    descriptor, *cores = map(int, sys.argv[2:])
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)  # before XLA counts them
    try:
        serve(Path(sys.argv[1]), Connection(descriptor))
    except (EOFError, ConnectionError):  # the parent has gone
        os._exit(0)
