import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import bptt_fit as bf
from bptt_fit.optim import fp32_master
from tests.optim.problems import fit, simulation_of


def test_bfloat16_ends_within_one_of_its_steps_of_the_float32_answer():
    target = np.array([1.337, 0.712, -2.05], np.float32)
    simulation = simulation_of(lambda x: jnp.sum(jnp.log(jnp.cosh(3 * (x - target)))))
    adam, start = optax.adam(1e-3), np.array([1.0, 1.0, -2.5])
    exact, _ = fit(adam, simulation, start.astype(np.float32), 1200)
    stuck, _ = fit(adam, simulation, start.astype(jnp.bfloat16), 50)
    rounded, state = fit(fp32_master(adam), simulation, start.astype(jnp.bfloat16), 1200)
    assert_allclose(exact, target, atol=1e-3)
    assert np.array_equal(stuck, start)
    assert rounded.dtype == jnp.bfloat16 and state.inner[0].mu.dtype == jnp.float32
    one_step = 2.0 ** (np.floor(np.log2(abs(exact))) - 7)
    assert (abs(rounded.astype(float) - exact) <= one_step).all()


def test_hooks_and_bounds_act_on_the_master_of_mixed_parameters():
    params = {"a": jnp.float16(1), "b": jnp.array([0.6, 0.8], jnp.bfloat16), "c": jnp.float32(1)}
    simulation = simulation_of(lambda p: p["c"] - p["a"] - p["b"].astype(float) @ jnp.ones(2))
    hook = functools.partial(bf.normalize_param, param_name="b")
    bounds = {"a": 1.1, "b": None, "c": None}
    rule = fp32_master(optax.sgd(1e-3))
    moved, state = fit(rule, simulation, params, 300, param_rescalings=[hook], upper_bounds=bounds)
    b = np.array([0.6015625, 0.80078125])
    for _ in range(300):
        b = (b + 1e-3) / np.linalg.norm(b + 1e-3)
    assert_allclose(state.master["b"], b, atol=1e-5)
    assert state.master["a"] == np.float32(1.1) and moved["a"] == np.float16(1.1)
    assert moved["c"] == pytest.approx(0.7, abs=1e-4)
    assert jax.tree.map(jnp.result_type, moved) == jax.tree.map(jnp.result_type, params)


def test_an_entry_that_was_moved_from_outside_is_copied_anew():
    rule, x = fp32_master(optax.sgd(1e-4)), jnp.ones(2, jnp.bfloat16)
    update = jax.jit(rule.update)
    _, state = update(x, rule.init(x), x)
    _, state = update(x, state, x.at[1].set(3))
    assert_allclose(state.master, [1 - 2e-4, 3 - 1e-4], rtol=1e-6)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"v": np.ones(2, jnp.bfloat16)}, "'v' is absent in the state"),
        ({"w": np.ones(3, jnp.bfloat16)}, r"bfloat16\[2\] in the state and bfloat16\[3\] here"),
        ({"w": np.ones(2, np.float16)}, r"bfloat16\[2\] in the state and float16\[2\] here"),
    ],
)
def test_a_state_for_other_parameters_is_refused(other, message):
    rule = fp32_master(optax.sgd(0.1))
    with pytest.raises(ValueError, match=message):
        rule.update(other, rule.init({"w": np.ones(2, jnp.bfloat16)}), other)


def test_the_inner_rule_must_be_a_transformation():
    with pytest.raises(TypeError, match="inner must be an optax transformation"):
        fp32_master(optax.adam)
