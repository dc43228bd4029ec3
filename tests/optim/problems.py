"""Problems whose answers are known, and the loops that the tests of the update rules share."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax

import bptt_fit as bf
from bptt_fit.optim import Objective


def spd(rng, size, condition):
    """A symmetric matrix with random eigenvectors, and eigenvalues from 1 / condition to 1."""
    vectors, _ = np.linalg.qr(rng.normal(size=(size, size)))
    return vectors * np.geomspace(1 / condition, 1, size) @ vectors.T


def with_rows(rows, source="gauss_newton", loss=None, **fields):
    return Objective(loss, curvature={source: lambda: rows}, **fields)


def one_update(rule, grad, params, objective):
    return jax.jit(lambda g, p: rule.update(g, rule.init(p), p, value_fn=objective))(grad, params)


def simulation_of(loss, rows=None, exact=True):
    """One noiseless sample of `loss`, for `fit_bptt`."""

    def simulation(params, md_state, aux):
        value, grad = jax.value_and_grad(loss)(params)
        sample = jax.tree.map(lambda x: x[None, None], {"loss": value, "grad": grad})
        curvature = {} if rows is None else {"gauss_newton": jax.tree_util.Partial(lambda: rows)}
        return SimpleNamespace(**sample, curvature=curvature), aux

    simulation.exact = exact
    return simulation


def fit(rule, simulation, params, iterations, **options):
    """The parameters and the state after `iterations` calls of the step, none of them rejected."""
    step, state = bf.fit_bptt(simulation, rule.update, **options), rule.init(params)
    for _ in range(iterations):
        params, state, results, _, _ = step(params, state, None, None)
        assert not results.info.rejected
    return params, state


def plain_step(rule, objective):
    """One turn of an ordinary optax loop."""

    def step(params, state):
        value, grad = jax.value_and_grad(objective)(params)
        updates, state = rule.update(
            grad, state, params, value=value, grad=grad, value_fn=objective
        )
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


def plain_fit(rule, objective, params, iterations):
    step, state = plain_step(optax.with_extra_args_support(rule), objective), rule.init(params)
    for _ in range(iterations):
        params, state = step(params, state)
    return params, state


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def assert_same(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        assert a.dtype == b.dtype and np.array_equal(a, b)
