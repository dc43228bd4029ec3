"""What all the rules promise: plain loops, chains, CUDA, several devices and resuming."""

import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bptt_fit as bf
from bptt_fit.optim import Objective, describing, fp32_master, gradient_kfac, kfac, lbfgs, route
from bptt_fit.runs.saving.plain import from_plain, to_plain
from bptt_fit.store import tree
from tests.optim.problems import assert_same, plain_fit, plain_step, simulation_of
from tests.systems import trap

RULES = {
    "kfac": kfac(0.5),
    "gradient_kfac": gradient_kfac(0.05, kl_clip=0.01),
    "lbfgs": lbfgs(),
    "fp32_master": fp32_master(optax.adam(0.1)),
    "route": route({2: kfac(0.5)}, default=lbfgs(0.5)),
}
X = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
ANSWER = {"w": np.linspace(-1, 1, 20, dtype=np.float32).reshape(5, 4), "b": np.ones(4, np.float32)}
START = jax.tree.map(np.zeros_like, ANSWER)


def outputs(params):
    return X @ params["w"] + params["b"]


def loss(params):
    return jnp.sum((outputs(params) - outputs(ANSWER)) ** 2) / (2 * len(X))


OBJECTIVE = Objective(loss, outputs=outputs, exact=True)


def bare(rule):
    return rule


def chained(rule):
    return optax.chain(optax.clip_by_global_norm(100.0), rule, optax.zero_nans())


@pytest.mark.parametrize("wrap", [chained, pytest.param(bare, marks=pytest.mark.extended)])
@pytest.mark.parametrize("name", RULES)
def test_a_plain_loop_finds_a_linear_model(name, wrap):
    params, _ = plain_fit(wrap(RULES[name]), OBJECTIVE, START, 200)
    for leaf, expected in zip(jax.tree.leaves(params), jax.tree.leaves(ANSWER), strict=True):
        np.testing.assert_allclose(leaf, expected, atol=1e-3)


@pytest.mark.parametrize("name", RULES)
def test_it_lowers_for_cuda_with_no_callback(name):
    rule = optax.with_extra_args_support(RULES[name])
    traced = plain_step(rule, OBJECTIVE).trace(START, jax.eval_shape(rule.init, START))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    targets = re.findall(r"custom_call @([\w.$]+)", text)
    assert not [target for target in targets if "callback" in target or "lapack" in target]
    assert "func.func public @main" in text


@pytest.mark.parametrize("name", RULES)
def test_it_keeps_its_types_beside_float64_and_maps_over_fits(x64, name):
    rule = optax.with_extra_args_support(RULES[name])
    step = plain_step(rule, Objective(lambda p: jnp.float64(loss(p)), outputs=outputs, exact=True))
    starts = jax.tree.map(lambda x: np.stack([x, x]), START)
    carry = jax.eval_shape(jax.vmap(lambda params: (params, rule.init(params))), starts)
    kinds = lambda tree: [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]
    assert kinds(jax.eval_shape(jax.vmap(step), *carry)) == kinds(carry)


def test_settings_can_be_injected():
    rule = optax.inject_hyperparams(kfac, static_args="max_dense")(learning_rate=0.5)
    _, state = jax.eval_shape(plain_step(rule, OBJECTIVE), START, rule.init(START))
    assert {"learning_rate", "max_step", "momentum"} <= state.hyperparams.keys()
    with pytest.raises(TypeError, match="static_args='max_dense'"):
        optax.inject_hyperparams(kfac)(learning_rate=0.5).init(START)


def test_a_finite_gradient_that_overflows_a_moment_is_rejected_every_time():
    rule = fp32_master(route({}, default=optax.adam(0.1)))
    step = bf.fit_bptt(simulation_of(lambda x: 1e30 * x), rule.update)
    carry = start = jnp.float32(1), rule.init(jnp.float32(1))
    for _ in range(20):
        *carry, results, _, _ = step(*carry, None, None)
        assert results.info.rejected
    assert_same(tuple(carry), start)


def stored_experiment():
    dynamics = trap()
    widened = lambda f: lambda params, x: f(jax.tree.map(jnp.float32, params), x)
    init = lambda key, params: dynamics.init(key, jax.tree.map(jnp.float32, params))
    system = bf.Dynamics(init, widened(dynamics.step))
    loss = bf.ensemble_loss(lambda p, s: jnp.stack([s.x, s.x**2]), lambda p, m: (m - 1) @ (m - 1))
    rule = fp32_master(route({"k*": kfac(0.01, momentum=0.5)}, default=lbfgs(0.01)))
    step = bf.fit_bptt(bf.full_bptt(system, loss, steps=8), rule.update)
    params = {"k": jnp.bfloat16(3), "centre": jnp.bfloat16(0.25)}
    return bf.Experiment(step, params, rule.init, init, replicas=256)


def test_the_states_come_back_from_a_file_as_they_were(tmp_path):
    rules = {2: kfac(0.5), "b": gradient_kfac(0.1)}
    params = jax.tree.map(jnp.bfloat16, START | {"c": 0.0})
    like = jax.eval_shape(fp32_master(route(rules, default=lbfgs(0.5))).init, params)
    rng = np.random.default_rng(0)
    state, like = (
        jax.tree.map(lambda x, k=k: rng.uniform(0, k, x.shape).astype(x.dtype), like)
        for k in (9, 0)
    )
    with h5py.File(tmp_path / "state.h5", "w") as file:
        tree.write(file, "state", to_plain(state))
    with h5py.File(tmp_path / "state.h5") as file:
        assert_same(from_plain(tree.read(file["state"]), like), state)


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_resumed_run_equals_one_that_never_stopped(tmp_path):
    whole = bf.train(stored_experiment, 6, tmp_path / "whole.h5")
    bf.train(stored_experiment, 3, tmp_path / "parts.h5")
    parts = bf.train(stored_experiment, 6, tmp_path / "parts.h5")
    assert_same(parts["checkpoint/opt_state"], whole["checkpoint/opt_state"])
    assert_same(parts.params, whole.params)
    master = parts["checkpoint/opt_state/master/k"]
    assert master.dtype == np.float32 and master not in (3, np.float32(parts.params["k"]))


@pytest.mark.extended
def test_four_devices_give_the_result_of_one():
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
    subprocess.run(
        [sys.executable, "-W", "error", "-m", "tests.optim.four_devices"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"},
        check=True,
    )


def test_describe_needs_something_to_describe():
    with pytest.raises(ValueError, match="holds a route or a kfac"):
        describing.describe(optax.adam(0.1))
