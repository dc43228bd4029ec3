"""Update rules: ordinary optax transformations, and what the step offers them."""

from bptt_fit.pipeline import Objective

__all__ = ["Objective"]
