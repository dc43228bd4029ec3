"""What `design` makes of its arguments, before any run."""

import jax.numpy as jnp
import numpy as np
import pytest

import bptt_fit as bf
from bptt_fit.designing.problem import split_bounds
from tests.designing.toys import BOUNDS, START, near, scatter
from tests.systems import square, trap

NESTED = {"a": jnp.zeros(2), "b": {"c": 0.0, "d": jnp.zeros((2, 2))}}


def design(**changes):
    given = {"dynamics": trap(), "goal": near(2), "params": START, "steps": 5, "bounds": BOUNDS}
    return bf.design(**given | changes)


@pytest.mark.parametrize(
    ("bounds", "upper"),
    [
        ((-1, 1), ([1, 1], 1, 1)),
        (np.array([-1, 1]), ([1, 1], 1, 1)),
        ({"a": [-1, 2], "b": (0, 3)}, ([2, 2], 3, 3)),
        ({"a": ([0, 0], [1, 2]), "b": {"c": (0, None), "d": (0, 0)}}, ([1, 2], np.inf, 0)),
    ],
)
def test_a_pair_bounds_all_that_lies_below_it(bounds, upper):
    _, found = split_bounds(NESTED, bounds)
    assert (found["a"].tolist(), found["b"]["c"]) == upper[:2]
    np.testing.assert_array_equal(found["b"]["d"], np.full((2, 2), upper[2]))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"dynamics": square}, TypeError, "takes a Dynamics first"),
        ({"goal": 0.9}, TypeError, "goal must be a function"),
        ({"goal": lambda params, state: jnp.ones(3)}, ValueError, "one number.*Take a mean"),
        ({"guide": lambda params, state: None}, ValueError, "guide must return one number"),
        ({"steps": 0}, ValueError, "steps"),
        ({"iterations": -1}, ValueError, "iterations"),
        ({"bounds": {"centre": (0, 1)}}, ValueError, "one for each of"),
        ({"bounds": BOUNDS | {"k": 3}}, ValueError, "'k' must be a pair"),
        ({"bounds": BOUNDS | {"k": (3, 0.5)}}, ValueError, "'k'"),
        ({"bounds": BOUNDS | {"k": [(1, 2), (3, 4)]}}, ValueError, r"\(lows, highs\)"),
        ({"bounds": (1, 1)}, ValueError, "freeze every parameter"),
        ({"params": START | {"k": np.nan}}, ValueError, "NaN"),
    ],
)
def test_a_mistake_is_named(changes, error, words):
    with pytest.raises(error, match=words):
        design(**changes)


def test_a_start_outside_the_bounds_is_moved_with_a_warning():
    with pytest.warns(UserWarning, match="'k' starts outside"):
        assert design(params=START | {"k": 20.0}).params["k"] == 9


def test_only_the_methods_that_apply_are_tried():
    names = lambda built: [method.name for method in built.step.methods]
    assert names(design()) == ["search", "reweighting the goal"]
    assert len(names(design(guide=square))) == 4
    smooth, many = lambda params, state: state[0].sum(), {"x": jnp.zeros(20)}
    driven = design(dynamics=scatter(), goal=smooth, params=many, bounds=(-1, 1))
    assert names(driven) == ["backpropagation", "search"]
