import os
import shutil
import tempfile

import jax
import pytest
from hypothesis import settings

# No deadline: an example's first call may compile.
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Keep the tests out of the user's cache, from collection on, and make them compile quickly."""
    # Compiling is most of the suite's time. The slow tests take XLA as users get it.
    if config.option.markexpr != "slow":
        flags = ["--xla_backend_optimization_level=1"]
        flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    if not os.environ.get("BPTT_FIT_CACHE"):
        folder = tempfile.TemporaryDirectory(prefix="bptt_fit-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["BPTT_FIT_CACHE"] = folder.name


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """XLA takes far longer to optimise most tests than to run them. Subprocesses follow."""
    plain = not (item.get_closest_marker("optimised") or item.get_closest_marker("slow"))
    jax.config.update("jax_disable_most_optimizations", plain)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(plain)


@pytest.fixture(autouse=True)
def same_compilation_cache():
    """Some tests choose their own, and a later test's fit would take that for the user's choice."""
    before = jax.config.jax_compilation_cache_dir
    yield
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.fixture
def x64():
    """Enable float64 for one test."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture(scope="session")
def program():
    """The path of another program, such as `lmp`. Without it a test is skipped, or in CI fails."""

    def find(name):
        if path := shutil.which(name):
            return path
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return find
