"""Particles under an interaction and an integrator, as a `Dynamics`."""
