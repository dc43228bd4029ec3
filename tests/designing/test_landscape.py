import jax.numpy as jnp
import numpy as np
import pytest

import bptt_fit as bf
from tests.designing.toys import START, chance, scatter, trapped


def table():
    goal = lambda params, state: jnp.where(state[0][2, 2] < 0.9, state[0].sum(), jnp.nan)
    return bf.design(scatter(0), goal, {"x": jnp.zeros((3, 3))}, steps=1, bounds=(0, 1))


def test_a_scan_follows_the_closed_form():
    found = bf.landscape(trapped(), "centre", params=START | {"k": 4.0}, replicas=64)
    np.testing.assert_allclose(found.axes["centre"], np.linspace(-4, 4, 25))
    exact = np.array([chance({"centre": x, "k": 4.0}) for x in found.axes["centre"]])
    assert np.all(abs(found.goal - exact) < 4 * np.sqrt(exact * (1 - exact) / 64) + 0.02)
    assert abs(float(str(found).split("centre = ")[1].split(":")[0]) - 2) < 0.4
    assert found.figure().axes[0].get_xlabel() == "centre"


def test_an_entry_of_a_symmetric_table_moves_with_its_mirror_and_lost_runs_are_shown():
    found = bf.landscape(table(), {"x[0, 1]": [0, 1, 2], "x[2,2]": [0.5, 1]}, replicas=2)
    np.testing.assert_allclose(found.goal, [[0.5, np.nan], [2.5, np.nan], [4.5, np.nan]])
    assert "3 points lost runs" in str(found)
    assert found.figure().axes[0].get_ylabel() == "x[2,2]"


@pytest.mark.parametrize(
    ("over", "words"),
    [
        ("depth", "names no parameter"),
        (["k", "k"], "one or two different"),
        ({"k": [1, np.nan]}, "list of numbers"),
        ({"k": np.arange(1, 20_000)}, "number of runs"),
    ],
)
def test_a_wrong_scan_is_refused(over, words):
    with pytest.raises(ValueError, match=words):
        bf.landscape(trapped(), over)
