import freud
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from bptt_fit import analysis


def test_a_cap_that_straddles_the_box_is_joined_and_measured():
    grid = np.array([(i + j / 2, j * 0.75**0.5) for i in range(-2, 3) for j in range(-2, 3)])
    cap = np.column_stack([grid, np.full(len(grid), 4.0)])
    cap *= 4 / np.linalg.norm(cap, axis=1, keepdims=True)
    box = np.full(3, 8.0)
    sheet, lone = analysis.clusters(np.vstack([(4, 4, 4), cap - (0, 0, 3.8)]) % box, box, 1.35)
    assert list(sheet.members) == list(range(1, 26)) and list(lone.members) == [0]
    assert analysis.fit_sphere(sheet.position)[1] == pytest.approx(4)
    assert analysis.fit_sphere(lone.position)[1] == np.inf


def test_a_square_lattice_has_four_bonds_a_site_through_the_walls():
    sites = np.indices((5, 4)).reshape(2, -1).T - 7.0
    i, j, vector = analysis.bonds(sites, (5, 4), 1.2)
    assert set(np.bincount(i)) == {4} and set(np.linalg.norm(vector, axis=1)) == {1}
    assert not np.any((sites[i] + vector - sites[j]) % (5, 4))


@pytest.mark.parametrize("dimension", [2, 3])
def test_g_agrees_with_freud(dimension):
    frames = np.random.default_rng(0).uniform(-3, 3, (3, 200, 3)) * [1, 1, dimension - 2]
    peer = freud.density.RDF(500, 2.5)
    for frame in frames:
        peer.compute((freud.Box(6, 6, 6 * (dimension - 2)), frame), reset=False)
    some = slice(150, 400, 10)
    g = analysis.radial_distribution(
        frames[..., :dimension], [6] * dimension, peer.bin_centers[some], 0.05
    )
    np.testing.assert_allclose(g, gaussian_filter1d(peer.rdf, 10)[some], atol=2e-3)


@pytest.mark.parametrize(
    ("position", "cutoff", "cure"),
    [
        (np.zeros((2, 5, 3)), 1, "Loop over the frames"),
        (np.full((5, 3), np.nan), 1, "Leave it out"),
        (np.zeros((5, 3)), 3, "half of the box"),
    ],
)
def test_a_wrong_frame_is_refused(position, cutoff, cure):
    with pytest.raises(ValueError, match=cure):
        analysis.clusters(position, (4, 4, 4), cutoff)
