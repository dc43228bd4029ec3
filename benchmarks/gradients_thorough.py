"""`gradients`, with more ways for jax-md: other skins, fewer replicas at once, and all pairs."""

from functools import partial

from benchmarks import gradients

CASES, CORES, HEADER = gradients.CASES, gradients.CORES, gradients.HEADER
rows = partial(gradients.rows, thorough=True)
