import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bptt_fit import md


def test_knots_are_joined_by_lines_and_held_beyond_the_ends():
    schedule = md.knots(lambda p: p, [1.0, 2.0, 4.0])
    values = jnp.array([[3.0, 0], [1, 1], [2, 5]])
    found = [schedule(values, time) for time in (0.0, 1.5, 3.0, 9.0)]
    np.testing.assert_allclose(found, [[3, 0], [2, 0.5], [1.5, 3], [2, 5]])
    np.testing.assert_allclose(jax.grad(schedule)(values[:, 0], 3.5), [0, 0.25, 0.75])


def test_a_system_tabulates_what_changes_with_time():
    kT, params = md.knots(lambda p: p["kT"], 2.0), {"kT": jnp.array([3.0, 1.0]), "k": 2.0}
    trap = md.field(lambda p, x: p["k"] * x @ x)
    system = lambda **more: md.langevin(trap, n=1, box=(9.0, 9.0), dt=0.01, **more)
    found = system(kT=kT, schedule=lambda p, t: p | {"k": p["k"] * t}).protocol(params, 400)
    assert set(found["values"]) == {"kT", "k"}
    np.testing.assert_allclose(found["time"][::100], [0, 2, 4])
    np.testing.assert_allclose(found["values"]["kT"][::50], [3, 2, 1, 1, 1], rtol=1e-6)
    np.testing.assert_allclose(found["values"]["k"], 2 * found["time"])
    assert system(kT=1.0).protocol(params, 400) == {}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: md.knots("kT", 1.0), "values must be a function"),
        (lambda: md.knots(lambda p: p, 0.0), "above 0"),
        (lambda: md.knots(lambda p: p, [2.0, 1.0]), "times that ascend"),
        (lambda: md.knots(lambda p: p, [1.0, 2.0])(jnp.ones(3), 0.0), "a row for each time"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()
