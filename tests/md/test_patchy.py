import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bptt_fit import md


def by_hand(position, patches, binding, width):
    """Two particles with `patches` `[2, patch, d]` in the lab's frame, at r between 1 and 1.5."""
    dr = position[1] - position[0]
    r = np.linalg.norm(dr)
    t = (1.5**2 - r**2) / (1.5**2 - 1)
    i, j = (
        np.exp((side @ dr / r * sign - 1) / width**2)
        for side, sign in zip(patches, (1, -1), strict=True)
    )
    return -(i @ binding @ j) * t * t * (3 - 2 * t)


def test_discs_with_angles():
    angles, turns, binding = (
        np.array([0.3, 2.0]),
        np.array([-0.2, 1.3]),
        np.array([[1.0, 5], [5, 2]]),
    )
    position, lab = np.array([[0, 0], [1.1, 0.1]]), turns[:, None] + angles
    discs = md.angular_patches(lambda p: p, binding, backend="xla")
    wanted = by_hand(position, np.stack([np.cos(lab), np.sin(lab)], -1), binding, 0.25)
    assert wanted < -2
    assert discs.energy(angles, position, turns, box=(9, 9)) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("backend", ["xla", "fused"])
@pytest.mark.extended
def test_spheres_of_two_species(backend):
    random = np.random.default_rng(0)
    directions, binding = random.normal(size=(2, 3, 3)), random.uniform(1, 5, (6, 6))
    turns, position = Rotation.random(2, random_state=0), np.array([[0, 0, 0], [0.7, 0.6, 0.6]])
    spheres = md.angular_patches(
        directions, lambda p: p, width=0.9, species=[1, 0], backend=backend
    )
    units = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    lab = [turns[0].apply(units[1]), turns[1].apply(units[0])]
    wanted = by_hand(position, lab, (binding + binding.T)[3:, :3] / 2, 0.9)
    energy = lambda p: spheres.energy(p, position, np.roll(turns.as_quat(), 1, -1), box=(9, 9, 9))
    found, slope = jax.value_and_grad(energy)(jnp.asarray(binding))
    assert found == pytest.approx(wanted, rel=1e-4)
    np.testing.assert_allclose(slope, slope.T)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"directions": [[1.0, 0, 0]]}, r"must be vectors \[patch, 2\], or angles"),
        ({"directions": [[1.0, 0], [0, 0]]}, "vector of zeros"),
        ({"binding": np.ones((3, 3))}, r"a matrix \[2, 2\]"),
        ({"binding": [[0, 1.0], [0, 0]]}, "must be symmetric"),
        ({"species": [0, 1]}, r"\[2 species, patch, 2\]"),
        ({"species": [0.5, 1]}, "an integer from 0 up"),
        ({"cutoff": 0.9}, "above the particles' diameter"),
    ],
)
def test_mistakes_are_named(given, words):
    with pytest.raises(ValueError, match=words):
        discs = md.angular_patches(**{"directions": [0.0, 1.0], "binding": 1.0} | given)
        discs.energy(1.0, np.eye(2), np.zeros(2), box=(9, 9))
