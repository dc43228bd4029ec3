"""Where compiled code is kept between processes."""

import importlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import platformdirs

_FOLDER, _LOGGING = "jax_compilation_cache_dir", "jax_logging_level"
_LEAST_TIME = "jax_persistent_cache_min_compile_time_secs"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def cache_root() -> Path:
    """`$BPTT_FIT_CACHE`, or else the user's cache folder. It may not exist, or be writable."""
    root = os.environ.get("BPTT_FIT_CACHE") or platformdirs.user_cache_dir("bptt_fit")
    return Path(root).expanduser().absolute()


def made_writable(folder: Path) -> bool:
    """Makes the folder if it can, and says whether it can be written."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def keep_compiled_code() -> bool:
    """Turn JAX's persistent cache on, unless the user has set it up or it cannot be written.

    Returns whether the cache that is now in use is this package's.
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    folder = cache_root() / "xla"
    if jax.config.values[_FOLDER] is None and made_writable(folder):
        jax.config.update(_FOLDER, str(folder))
        jax.config.update(_LEAST_TIME, 0)  # a fit has dozens of small programs
        compilation_cache.reset_cache()  # JAX remembers the folder that it had, or none
    if jax.config.values[_FOLDER] != str(folder):
        return False
    _remove_damaged(folder)
    _silence_false_alarm()
    return True


@contextmanager
def compiled_code_kept() -> Iterator[None]:
    """`keep_compiled_code`, for a time. The user's other programs are none of this cache's."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    before = {name: jax.config.values[name] for name in (_FOLDER, _LEAST_TIME)}
    turned_on = keep_compiled_code() and before[_FOLDER] is None
    try:
        yield
    finally:
        if turned_on:
            for name, value in before.items():
                jax.config.update(name, value)
            compilation_cache.reset_cache()


def _silence_false_alarm() -> None:
    """XLA 0.10 logs an error about the processor for each program that it takes from the cache.

    It is false because the processor is part of an entry's key. Real failures raise anyway.
    """
    import jax

    # Importing JAX sets the variable to 1, so that is no user's choice.
    level = jax.config.values[_LOGGING]
    is_chosen = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") != "1" or level not in (None, "NOTSET")
    if version("jaxlib").startswith("0.10.") and not is_chosen:
        jax.config.update(_LOGGING, "CRITICAL")
        jax.config.update(_LOGGING, level)  # which restores Python's loggers, but not XLA's


@cache  # once a process, since a worker asks for each of its members
def _remove_damaged(folder: Path) -> None:
    """JAX writes an entry in place and never again, so a kill or a full disk spoils it for good.

    Only entries that have changed since the last check are read. One that another process is
    writing just now may be removed too, which costs no more than one compilation.
    """
    record, checked = folder / "checked", 0
    with suppress(OSError, ValueError):
        checked = int(record.read_text())
    newest = checked
    for entry in folder.glob("*-cache"):
        with suppress(OSError):
            changed = entry.stat().st_ctime_ns  # a copy may keep an older time of modification
            if changed >= checked and not _is_whole(entry.read_bytes()):
                entry.unlink()
            newest = max(newest, changed)
    with suppress(OSError):
        record.write_text(str(newest))


def _is_whole(entry: bytes) -> bool:
    """JAX compresses with Zstandard where it has a module for that, and else with zlib."""
    if not entry.startswith(_ZSTD_MAGIC):
        with suppress(zlib.error):
            return bool(zlib.decompress(entry))
        return False
    for name in ("compression.zstd", "zstandard"):
        with suppress(ImportError):
            zstd = importlib.import_module(name)
            with suppress(zstd.ZstdError):
                return bool(zstd.decompress(entry))
            return False
    return True  # it is another installation's, which JAX does not read here
