from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from bptt_fit.pipeline import (
    TIME_WEIGHT_FN,
    adaptive_grad_clip,
    bounds_params,
    canonicalize_grad_results,
    get_grad_time_weights,
    map_into_bounds,
    normalize_param,
    unitwise_clip,
)


class Tuple(NamedTuple):
    a: float
    b: jax.Array


@jax.tree_util.register_dataclass
@dataclass
class Data:
    a: float
    b: jax.Array


PARAMS = {"a": 1.0, "b": np.array([3.0, 4.0], np.float32)}


def test_unitwise_clip_only_shrinks():
    clipped = unitwise_clip(jnp.array([10.0, 1.0, 0.0]), 2.0, jnp.array([10.0, 1.0, 0.0]))
    assert_allclose(clipped, [2, 1, 0], rtol=1e-6)


magnitudes = st.floats(-6, 37).map(lambda power: np.float32(10**power))


@given(arrays(np.float32, (2, 3, 2), elements=magnitudes | magnitudes.map(lambda x: -x)))
def test_clipping_agrees_with_float64_at_any_magnitude(grad):
    norms = np.linalg.norm(grad.astype(np.float64), axis=-1, keepdims=True)
    clipped = adaptive_grad_clip({"b": grad}, {"b": PARAMS["b"]}, 0.1)["b"]
    assert_allclose(clipped, grad * np.minimum(1, 0.5 / norms), rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e25])
def test_auto_clipping_limits_outliers_in_any_units_and_ignores_zeros(scale):
    grad = scale * jnp.array([[0, 0, 0, 0], [1, 2, -1e6, 0]])
    assert_allclose(adaptive_grad_clip(grad, 0.0, "auto") / scale, [[0] * 4, [1, 2, -20, 0]], 1e-6)
    assert_array_equal(adaptive_grad_clip(0 * grad, 0.0, "auto"), 0)


T = np.array([0, 0.25, 0.5, 0.75, 1])
WEIGHTS = {
    "constant": [1, 1, 1, 1, 1],
    "linear": [0, 1, 2, 3, 4],
    "quadratic": [0, 1, 4, 9, 16],
    "exponential": np.exp(T),
    "neg_linear": [4, 3, 2, 1, 0],
    "step_25": [0, 1, 1, 1, 1],
    "step_50": [0, 0, 1, 1, 1],
    "step_75": [0, 0, 0, 1, 1],
    "step_100": [0, 0, 0, 0, 1],
}


@pytest.mark.parametrize("name", sorted(WEIGHTS | TIME_WEIGHT_FN))
def test_schedules(name):
    weighted = get_grad_time_weights({"b": jnp.ones((2, 5, 3))}, TIME_WEIGHT_FN[name])["b"]
    assert_allclose(weighted[1, :, 2], WEIGHTS[name] / np.mean(WEIGHTS[name]), rtol=1e-6)
    assert_array_equal(get_grad_time_weights(jnp.ones((2, 1)), name), 1)


@pytest.mark.parametrize(
    ("name", "windows", "kept"), [("step_50", 83, 42), ("step_25", 165, 124), ("step_100", 50, 1)]
)
def test_step_schedules_include_their_edge(name, windows, kept):
    weights = jax.jit(lambda g: get_grad_time_weights(g, name))(jnp.ones((1, windows)))
    assert np.count_nonzero(weights) == kept


def test_negative_time_axis_needs_the_parameters():
    grad = {"a": jnp.ones((3, 2)), "b": jnp.ones((3, 2, 2))}
    weighted = get_grad_time_weights(grad, "linear", -1, params=PARAMS)
    assert_array_equal(weighted["b"][0], [[0, 0], [2, 2]])
    with pytest.raises(ValueError, match="pass params="):
        get_grad_time_weights(grad, "linear", -1)


def test_mean_has_the_parameters_shapes():
    grad = {"a": jnp.arange(6.0).reshape(3, 2), "b": jnp.arange(12.0).reshape(3, 2, 2)}
    mean = canonicalize_grad_results(grad, PARAMS)
    assert_allclose(mean["a"], 2.5)
    assert_allclose(mean["b"], [5, 6])
    with pytest.raises(ValueError, match=r"'b': \(3, 2\)"):
        canonicalize_grad_results({"a": grad["a"], "b": grad["a"]}, PARAMS)


@pytest.mark.parametrize("kind", [dict, Tuple, Data])
@pytest.mark.parametrize(
    ("span", "low", "high"),
    [((0, 2), 0, 2), ((0, None), 0, 9), ((None, 2), -9, 2), (None, -9, 9)],
)
def test_ranges_bound_named_fields_and_freeze_the_rest(kind, span, low, high):
    bounds = bounds_params(kind(**PARAMS), a=span)
    for a, expected in [(-9.0, low), (9.0, high)]:
        inside = map_into_bounds(kind(a=a, b=jnp.zeros(2)), *bounds)
        assert type(inside) is kind
        assert_array_equal(np.hstack(jax.tree.leaves(inside)), [expected, 3, 4])


def test_bounds_may_cover_a_subtree_or_each_entry():
    params = {"net": {"w": jnp.array([-5.0, 5.0]), "c": 7.0}, "b": jnp.array([3.0, 4.0])}
    inside = map_into_bounds(params, *bounds_params(params, net=(-1, 1), b=([0, 6], None)))
    assert_array_equal(np.hstack(jax.tree.leaves(inside)), [3, 6, 1, -1, 1])
    inside = map_into_bounds(params, None, {"net": None, "b": 3.5})
    assert_array_equal(np.hstack(jax.tree.leaves(inside)), [3, 3.5, 7, -5, 5])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"c": (0, 1)}, r"no field 'c'.*\['a', 'b'\]"),
        ({"a": (2, 1)}, "lower bound of 'a'"),
        ({"a": (np.nan, 1)}, "NaN"),
        ({"a": ([0, 0], None)}, r"'a' has shape \(\) but its bound has shape \(2,\)"),
        ({"a": 3.0}, "range of 'a'"),
    ],
)
def test_bad_ranges_are_refused(wrap, ranges, message):
    with pytest.raises(ValueError, match=message):
        wrap(lambda params: bounds_params(params, **ranges))(PARAMS)


@pytest.mark.parametrize("kind", [dict, Tuple, Data])
@pytest.mark.parametrize(("ord", "size"), [(None, 5), (1, 7), (np.inf, 4)])
def test_normalize_param(kind, ord, size):
    a, b = jax.tree.leaves(normalize_param(kind(**PARAMS), "b", ord))
    assert a == 1
    assert_allclose(b, PARAMS["b"] / size, rtol=1e-6)
