"""Where compiled code is kept between processes."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """`$BPTT_FIT_CACHE`, or else the user's cache folder. It may not exist, or be writable."""
    root = os.environ.get("BPTT_FIT_CACHE") or platformdirs.user_cache_dir("bptt_fit")
    return Path(root).expanduser().absolute()
