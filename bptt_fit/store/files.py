"""Putting files in place so that neither a crash nor a second writer can damage them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from bptt_fit.errors import StorageError


def publish(path: Path, content: bytes) -> None:
    """Make `path` hold `content`, all at once or not at all. Call it under `sole_writer`."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)  # left by a writer that was killed
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        with suppress(OSError):
            draft.unlink()
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Hold the right to publish `path`. The system frees it if this process dies."""
    path = path.resolve()
    marker = path.with_name(f".{path.name}.lock")
    lock = filelock.FileLock(marker, blocking=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise StorageError(
            f"another process is writing {path}: wait for it, or choose another path"
        ) from None
    except OSError as error:
        raise _unwritable(path, error) from error
    try:
        yield
    finally:
        # Removed while still held: filelock starts again if the file it locked has gone.
        with suppress(OSError):
            marker.unlink()
        lock.release()


def _unwritable(path: Path, error: OSError) -> StorageError:
    return StorageError(
        f"cannot write {path} ({error.strerror or error}). What was saved before is intact: "
        "mend the cause and run again, or choose another path"
    )
