"""A program's numbers are arguments of its code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from bptt_fit.execution import Program, constants

X = np.linspace(0.5, 2, 5, dtype=np.float32)


def nested(a, b):
    """With numbers in a call, a loop, a branch, a table and a reduction's own region."""
    scaled = jax.jit(lambda x: a * x)

    def function(x):
        x = lax.fori_loop(0, 3, lambda _, x: scaled(jnp.sin(x)) + b, x)
        x = lax.cond(x[0] > b, lambda: x * np.linspace(a, b, 5, dtype=x.dtype), lambda: x - a)
        return scaled(x) + lax.reduce(x, np.float32(0), lambda u, v: jnp.minimum(u + v, 1e9), [0])

    return function


@pytest.mark.parametrize("double", [False, True])
def test_other_numbers_give_the_same_code_and_their_own_results(double):
    functions = [nested(1.3, 0.7), nested(-4.0, 0.1)]
    with jax.enable_x64(double):
        programs = [Program(function) for function in functions]
        assert programs[0].text(X) == programs[1].text(X)
        for program, function in zip(programs, functions, strict=True):
            np.testing.assert_allclose(program(X), function(X), rtol=1e-5)


def test_shapes_and_then_arrays_reach_the_same_numbers():
    program = Program(lambda x: x * 3.7)
    program.compiled(jax.ShapeDtypeStruct(X.shape, X.dtype))
    for x in (X, jnp.asarray(X), jax.device_put(X, jax.devices()[0])):
        np.testing.assert_allclose(program(x), X * 3.7, rtol=1e-6)


def test_numbers_that_find_no_room_stay_in_the_code():
    rows = np.random.default_rng(0).normal(size=(constants.ROOM // 4000 + 2, 4000)).astype("f4")
    found = Program(lambda x: sum(x * row for row in rows))(np.float32(2))
    np.testing.assert_allclose(found, 2 * rows.sum(0), atol=1e-4)


def test_an_ordered_print_keeps_its_place(capsys):
    def function(x):
        jax.debug.print("{}", x * 2.5, ordered=True)
        return x * 3.5

    assert Program(function)(np.float32(2)) == 7
    jax.effects_barrier()
    assert capsys.readouterr().out == "5.0\n"
