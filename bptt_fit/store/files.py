"""Putting files in place so that neither a crash nor a second writer can damage them."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from bptt_fit.errors import BusyError, StorageError


class Draft(io.FileIO):
    """A file that keeps a failure to write for later, since HDF5 may crash when it meets one.

    HDF5 also reads back what it wrote. So from the failure until `check`, writes go to memory.
    """

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self._failure: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self._failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error
        if rest:
            self._unwritten.append((self.tell(), bytes(rest)))
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        start, view = self.tell(), memoryview(buffer).cast("B")
        count = super().readinto(view) or 0
        view[count:] = bytes(len(view) - count)
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(view), offset + len(data))
            if low < high:
                view[low - start : high - start] = data[low - offset : high - offset]
        return len(view) if self._failure else count

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = error
        return size or 0

    def check(self) -> None:
        """Raise the failure, if there was one."""
        if self._failure:
            raise self._failure


@contextmanager
def publishing(path: Path) -> Iterator[Draft]:
    """A file that becomes `path` all at once, or not at all. Call it under `sole_writer`."""
    path = path.resolve()
    hidden = path.with_name(f".{path.name}.draft")
    try:
        hidden.unlink(missing_ok=True)  # left by a writer that was killed
        with Draft(hidden, "x+") as draft:
            try:
                yield draft
            finally:
                draft.check()
            os.fsync(draft.fileno())
        hidden.replace(path)
    except StorageError:
        raise
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with suppress(OSError):
            hidden.unlink()
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def publish(path: Path, content: bytes) -> None:
    """Make `path` hold `content`. Call it under `sole_writer`."""
    with publishing(path) as draft:
        draft.write(content)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Hold the right to publish `path`. The system frees it if this process dies."""
    path, marker = path.resolve(), lock_path(path)
    lock = filelock.FileLock(marker, blocking=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise BusyError(
            f"another process is writing {path}: wait for it, or choose another path"
        ) from None
    except OSError as error:
        raise unwritable(path, error) from error
    try:
        yield
    finally:
        # Removed while still held: filelock starts again if the file it locked has gone.
        with suppress(OSError):
            marker.unlink()
        lock.release()


def lock_path(path: Path) -> Path:
    """The file that is there while `path` has a writer, and after one was killed."""
    path = path.resolve()
    return path.with_name(f".{path.name}.lock")


def unwritable(path: Path, error: OSError) -> StorageError:
    """The error for a failure to write `path`."""
    return StorageError(
        f"cannot write {path} ({error.strerror or error}). What was saved before is intact: "
        "mend the cause and run again, or choose another path"
    )
