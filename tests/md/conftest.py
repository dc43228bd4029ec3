import jax
import pytest


@pytest.fixture
def unoptimised():
    """For small systems, which XLA takes far longer to optimise than to run."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
