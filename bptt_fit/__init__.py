"""Fit a simulation's parameters by backpropagating through it."""

import os

import lazy_loader

__version__ = "0.2.0"

# Else one `jnp` constant at the top of a sweep's script takes 75% of a GPU from the workers.
if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Names are imported on first use, so that reading a run does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.append("__version__")
