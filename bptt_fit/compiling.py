"""Options for XLA."""

QUICK_BUILD = {"xla_backend_optimization_level": 1}
"""For a program that runs too seldom to repay full optimisation."""
