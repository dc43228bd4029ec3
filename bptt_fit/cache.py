"""Where compiled code is kept between processes."""

import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """`$BPTT_FIT_CACHE`, or else the user's cache folder. It may not exist, or be writable."""
    root = os.environ.get("BPTT_FIT_CACHE") or platformdirs.user_cache_dir("bptt_fit")
    return Path(root).expanduser().absolute()


def keep_compiled_code() -> bool:
    """Turn JAX's persistent cache on, unless the user has set it up or it cannot be written.

    Returns whether the cache that is now in use is this package's.
    """
    import jax

    folder = cache_root() / "xla"
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
    return bool(jax.config.values["jax_compilation_cache_dir"] == str(folder))


def quiet_cache() -> None:
    """Call it before JAX is imported.

    XLA 0.10 logs a false alarm about the processor for each program that it takes from the cache.
    Real failures are raised as exceptions too.
    """
    if version("jaxlib").startswith("0.10."):
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
