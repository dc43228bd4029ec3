"""Options for XLA."""

QUICK_BUILD = {"xla_backend_optimization_level": 2}
"""For a program that does not repay the top level, which takes seconds over a few random draws."""
