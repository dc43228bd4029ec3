import itertools

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import bptt_fit as bf
from bptt_fit.goals.isomorphism import Shape, is_copy
from tests.goals.states import census, frame, polygon

OCTAHEDRON = np.repeat(np.eye(3), 2, 0) * np.tile([1, -1], 3)[:, None] / 2**0.5
# The other cluster of six spheres with twelve contacts.
TURN = np.arccos(-2 / 3) * np.arange(6)
HELIX = np.stack(
    [0.3 * 3**0.5 * np.cos(TURN), 0.3 * 3**0.5 * np.sin(TURN), np.arange(6) / 10**0.5], 1
)
OPPOSITE = [(a, b) for a in range(6) for b in range(a) if a // 2 != b // 2]
GOLDEN = (1 + 5**0.5) / 2
ICOSAHEDRON = (
    np.array([np.roll((0, a, b), k) for a in (1, -1) for b in (GOLDEN, -GOLDEN) for k in range(3)])
    / 2
)


def disguised(points, seed):
    """Turned, renumbered and shaken."""
    random = np.random.default_rng(seed)
    turned = Rotation.random(random_state=seed).apply(random.permutation(points))
    return turned + random.normal(0, 0.03, points.shape)


@pytest.mark.parametrize("given", [{"positions": OCTAHEDRON}, {"contacts": OPPOSITE}])
def test_an_octahedron_is_told_from_the_other_cluster_with_twelve_contacts(given):
    goal = bf.goals.cluster(1.25, **given)
    state = frame(disguised(OCTAHEDRON, 0), HELIX, disguised(OCTAHEDRON, 1), HELIX[:4], [(0, 0, 0)])
    assert census(goal, state) == (12, {"other shapes": 6, "smaller": 4, "alone": 1})
    guide = jax.jit(goal.guide)
    assert guide(None, frame(OCTAHEDRON)) < 0.01 < guide(None, frame(HELIX))


@pytest.mark.extended
def test_labels_say_who_may_sit_where():
    swapped = OCTAHEDRON[[0, 2, 1, 3, 4, 5]]
    goal = bf.goals.cluster(1.25, contacts=OPPOSITE, labels=True)
    assert census(goal, frame(OCTAHEDRON[::-1], swapped)) == (6, {"other shapes": 6})
    assert goal.guide(None, frame(OCTAHEDRON)) < 0.01 < goal.guide(None, frame(swapped))
    # Two of the label 7 lie opposite each other, and the rest are alike.
    poles = bf.goals.cluster(1.25, positions=OCTAHEDRON, labels=[7, 7, 3, 3, 3, 3])
    assert census(poles, frame(OCTAHEDRON[[0, 1, 2, 4, 3, 5]], swapped))[0] == 6


def test_species_may_come_in_any_order_and_some_may_have_no_site():
    dimer = [(0, 0), (1, 0)]
    state, species = frame(dimer, dimer, dimer, [(0, 0)]), [2, 5, 5, 2, 2, 2, 9]
    goal = bf.goals.cluster(1.3, contacts=[(0, 1)], labels=[5, 2], species=species)
    assert census(goal, state) == (4, {"other shapes": 2, "alone": 1})
    assert 0 < goal.guide(None, state) < np.inf
    with pytest.raises(ValueError, match=r"No particle has the species \[0, 1\]"):
        bf.goals.cluster(1.3, contacts=[(0, 1)], labels=True, species=species)


def test_a_lower_tolerance_holds_a_chain_straight():
    straight, bent = [(0, 0), (1, 0), (2, 0)], [(0, 0), (1, 0), (1.5, 0.75**0.5)]
    goal = bf.goals.cluster(1.3, positions=straight, tolerance=0.05)
    assert goal.in_frames({"position": [straight, bent], "box": np.full(2, 9.0)}).tolist() == [1, 0]


def test_positions_tell_a_shape_where_contacts_cannot():
    straight, bent = [(0, 0), (1, 0), (2, 0)], [(0, 0), (1, 0), (1, 1)]
    state = frame(straight, bent, bent)
    assert census(bf.goals.cluster(1.3, contacts=[(0, 1), (1, 2)]), state)[0] == 9
    assert census(bf.goals.cluster(1.3, positions=bent), state)[0] == 6


def test_a_cluster_may_be_wider_than_half_of_the_box():
    goal = bf.goals.cluster(1.3, positions=ICOSAHEDRON)
    assert census(goal, frame(disguised(ICOSAHEDRON, 2), box=3.5)) == (12, {})


def test_copies_are_found_as_by_trying_every_numbering():
    random, orders = np.random.default_rng(0), np.array(list(itertools.permutations(range(6))))
    upper = np.triu(random.random((300, 6, 6)) < 0.5, 1)
    graphs = upper | upper.swapaxes(1, 2)
    # A prism and K₃,₃ both have three bonds at every corner.
    parity, ring = np.arange(6) % 2, abs(np.arange(6) - np.arange(6)[:, None])
    graphs[:2] = parity != parity[:, None], np.isin(ring, (2, 3, 4))
    others = np.stack([g[np.ix_(*[random.permutation(6)] * 2)] for g in graphs])
    others[::2] = np.roll(others, -1, 0)[::2]
    shape = lambda contacts: Shape(contacts, np.zeros(6, int), np.zeros((6, 6)))
    found = jax.vmap(lambda a, b: is_copy(shape(a), shape(b), np.ones((6, 6)), True))(
        graphs, others
    )
    renumbered = graphs[:, orders[:, :, None], orders[:, None]]
    np.testing.assert_array_equal(found, (renumbered == others[:, None]).all((2, 3)).any(1))


def test_graphs_that_no_count_of_neighbours_tells_apart():
    """A cube, and a ring of eight with its opposite corners joined: no triangles, three bonds."""
    k = np.arange(8)
    cube, ladder = np.isin(k ^ k[:, None], (1, 2, 4)), np.isin(abs(k - k[:, None]), (1, 4, 7))
    shape = lambda contacts: Shape(contacts, np.zeros(8, int), np.zeros((8, 8)))
    assert not is_copy(shape(cube), shape(ladder), np.ones((8, 8)), True)
    assert is_copy(shape(ladder[3 * k % 8][:, 3 * k % 8]), shape(ladder), np.ones((8, 8)), True)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, "needs positions"),
        ({"positions": 3 * polygon(4)}, "falls into 4 pieces"),
        ({"positions": [1.0, 2.0]}, r"must be \[m, 2\] or \[m, 3\]"),
        ({"contacts": [(0, 1), (2, 3)]}, "falls into 2 pieces"),
        ({"contacts": [(0, 1), (1, 2), (2, 2)]}, "two different particles"),
        ({"contacts": np.triu(np.ones((3, 3), bool), 1)}, "must be symmetric"),
        ({"contacts": OPPOSITE, "positions": polygon(4)}, "joins 6 particles, but positions has 4"),
        ({"contacts": OPPOSITE, "labels": [0, 1]}, "one for each of the cluster's 6"),
    ],
)
def test_mistakes_are_named(given, words):
    with pytest.raises(ValueError, match=words):
        bf.goals.cluster(1.3, **given)
