import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bptt_fit as bf
from bptt_fit import md
from tests.goals.states import Frame, census, frame, polygon

CHAIN = [(0, 0), (1, 0), (2, 0)]
TAILED = [*polygon(6), (2, 0)]


def test_only_closed_rings_of_the_right_size_count():
    state = frame(polygon(6), polygon(3), polygon(3), CHAIN, TAILED, [(0, 0)])
    others = {"rings of 3": 6, "chains": 3, "branched": 7, "alone": 1}
    assert census(bf.goals.rings(6, 1.3), state) == (6, others)


def test_a_chain_through_the_periodic_box_is_no_ring():
    line = frame([(k, 0.5) for k in range(6)], box=6.0)
    assert census(bf.goals.rings(6, 1.3), line) == (0, {"chains": 6})


def test_between_patches_a_ring_needs_the_right_patches_to_face():
    discs = md.angular_patches(lambda p: p * jnp.array([0.5, -0.5]), 1 - np.eye(2))
    inwards = np.pi + np.pi / 2 * np.arange(4)
    state = frame(polygon(4), polygon(4), orientation=[*inwards, *(inwards + np.pi)])
    assert census(bf.goals.rings(4, discs), state, np.pi / 2) == (4, {"alone": 4})
    like_with_like = md.angular_patches([np.pi / 4, -np.pi / 4], np.eye(2))
    assert census(bf.goals.rings(4, like_with_like), state) == (0, {"alone": 8})


def test_structures_name_each_ring_and_its_bonds():
    found = bf.goals.rings(4, 1.3).structures(None, frame(polygon(4), CHAIN, polygon(4)))
    assert found["structure"].tolist() == [0] * 4 + [-1] * 3 + [7] * 4
    assert found["bonds"][0, :3].tolist() == [3, 1, -1]


def test_the_guide_is_zero_at_the_polygon_and_leads_there():
    guide = lambda x: bf.goals.rings(5, 1.3).guide(None, Frame(x, jnp.full(2, 30.0)))
    slope = jax.jit(jax.value_and_grad(guide))
    assert slope(jnp.asarray(polygon(5)))[0] < 1e-10
    bent = jnp.asarray(polygon(5) * (1.2, 0.85))
    value, grad = slope(bent)
    assert slope(bent - grad)[0] < 0.7 * value


def test_lost_neighbours_give_nan():
    heap = frame(np.random.default_rng(0).normal(0, 0.1, (40, 2)))
    assert np.isnan(jax.jit(bf.goals.rings(4, 1.3))(None, heap))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: bf.goals.rings(2, 1.3), "m must be an integer from 3"),
        (lambda: bf.goals.rings(4, -1.0), "bonds must be a finite number above 0"),
        (lambda: bf.goals.rings(4, md.pair(lambda p, r: r, cutoff=1.0)), "md.angular_patches"),
        (lambda: bf.goals.rings(4, 1.3)(None, frame(CHAIN)), "cannot form from 3 particles"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()
