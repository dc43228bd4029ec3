"""The file that holds a run. Reading and writing it needs no JAX."""

from bptt_fit.store.run import Run, load

__all__ = ["Run", "load"]
