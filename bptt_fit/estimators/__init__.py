"""Estimators: each turns a `Dynamics` and a loss into a simulation for `fit_bptt`."""

from bptt_fit.estimators.truncated import truncated_bptt

__all__ = ["truncated_bptt"]
