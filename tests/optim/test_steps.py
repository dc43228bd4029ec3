"""Steps where a bound, a warm-up or noiseless samples could mislead a rule."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from bptt_fit import optim


@pytest.mark.extended
def test_an_entry_leaves_its_bound_by_the_full_newton_step():
    rows, target, start = jnp.array([[2.0, 1.0], [0.0, 1.0]]), jnp.ones(2), jnp.array([0.0, 2.0])
    project, curvature = lambda x: jnp.clip(x, 0, 5), {"gauss_newton": lambda: rows}
    objective = optim.Objective(None, project=project, curvature=curvature)
    rule = optim.kfac(1.0, damping=0.0, max_step=2.0)
    grad = rows.T @ rows @ (start - target)
    step, _ = rule.update(grad, rule.init(start), start, value_fn=objective)
    assert_allclose(start + step, target, rtol=1e-4)


def test_samples_with_no_spread_still_heed_the_rate():
    rule, start = optim.kfac(1e-3), jnp.zeros(1)
    objective = optim.Objective(None, samples=jnp.ones((8, 1)))
    step, _ = rule.update(jnp.ones(1), rule.init(start), start, value_fn=objective)
    assert_allclose(step, -2e-3, rtol=1e-5)
    with pytest.raises(TypeError, match="another rule's state"):
        rule.update(jnp.ones(1), optax.adam(0.1).init(start), start, value_fn=objective)


def test_a_warm_up_does_not_defeat_the_kl_clip():
    def longest(rate):
        rule, grad = optim.gradient_kfac(rate), jnp.array([[1.0, 2.0], [3.0, 4.0]])
        state = rule.init(grad)
        for _ in range(6):
            step, state = rule.update(grad, state, grad, value=0.0)
        return np.linalg.norm(step)

    assert longest(optax.linear_schedule(0, 1, 5)) <= longest(1.0)
