"""Reading, resizing and mapping a system."""

import numpy as np
import pytest
from MDAnalysis.lib.formats.libmdaxdr import TRRFile
from numpy.testing import assert_allclose

import bptt_fit as bf
from bptt_fit import analysis, cg, md
from bptt_fit.cg import mapping

BEADS = {"TRI": [("X", "A1 B"), ("Y", "A2")], "SOL": [(None, "*")]}


def test_a_gromacs_system_is_read_in_nm_with_whole_molecules(files):
    system = cg.read_system(*files, kT=2.5)
    assert system.types.tolist() == list("ABAABAWW")
    assert system.mass.tolist() == [29, 28, 29, 29, 28, 29, 18, 18]
    assert system.bonds.tolist() == system.exclusions.tolist() == [[0, 1], [1, 2], [3, 4], [4, 5]]
    assert system.angles.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert_allclose(system.position[:3, 0], [2.9, 3.15, 3.35], atol=1e-6)
    assert system.density == pytest.approx(208 * 1.66054 / 27, rel=1e-5)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("[ bonds ]", "[BONDS]").encode(),
        lambda text: text.replace(" ", "\t").replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"; 3 Å\n#ifdef X\n[ molecules ]\nSOL 9\n#endif\n{text}".encode("latin-1"),
    ],
)
def test_a_topology_as_users_save_it_gives_the_same(files, saved):
    clean = cg.read_system(*files, kT=2.5)
    files[1].write_bytes(saved(files[1].read_text()))
    np.testing.assert_equal(
        *({**vars(x), "original": 0} for x in (cg.read_system(*files, kT=2.5), clean))
    )


def test_exclusions_are_the_topologys_unless_they_are_given(files):
    files[1].write_text(files[1].read_text().replace("[ bonds ]", "[ exclusions ]\n1 3\n[ bonds ]"))
    assert cg.read_system(*files, kT=2.5).exclusions.tolist()[:3] == [[0, 1], [0, 2], [1, 2]]
    assert cg.read_system(*files, kT=2.5, exclude=0).exclusions.size == 0


def test_another_size_keeps_the_density_the_composition_and_the_molecules(files):
    system = cg.read_system(*files, kT=2.5, molecules=40)
    assert "".join(system.types) == "ABA" * 20 + "W" * 20
    assert system.density == pytest.approx(system.original.density)
    assert system.angles.tolist() == np.arange(60).reshape(20, 3).tolist()
    assert_allclose(md.internal_coordinates(system, system.exclusions), 0.25, atol=1e-5)
    i, j, _ = analysis.bonds(system.position, system.box, 0.3)
    assert (system.molecule[i] == system.molecule[j]).all()


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda gro, top: cg.read_system(gro, top, kT=300), "kelvin"),
        (lambda gro, top: cg.read_system(gro, top, kT=2.5, molecules=3), "composition"),
        (lambda gro, top: cg.read_system(gro, kT=2.5), "'A1' has no mass"),
        (lambda gro, top: cg.read_system(top, gro, kT=2.5), "structure first"),
        (lambda *_: cg.System([(0, 0, 0)], ["a b"], box=(1, 1, 1), kT=1, mass=1), "one word"),
        (
            lambda *_: cg.System(
                np.eye(3), "A" * np.ones(3, object), box=(9, 9, 9), kT=1, mass=1, bonds=[(2, 3)]
            ),
            "from 0 to 2",
        ),
    ],
)
def test_a_wrong_system_is_refused(files, read, cause):
    with pytest.raises(ValueError, match=cause):
        read(*files)


def test_a_trajectory_is_mapped_in_pieces_and_across_the_box(files, tmp_path, monkeypatch):
    atoms, random = cg.read_system(*files, kT=2.5), np.random.default_rng(0)
    whole = atoms.position + random.uniform(-3, 3, (5, 1, 3))
    force = random.normal(size=whole.shape)
    with TRRFile(str(tmp_path / "atoms.trr"), "w") as file:
        for step, (x, f) in enumerate(zip(whole % 3, force, strict=True)):
            file.write(x, None, f, 3 * np.eye(3), step, step, 0, 8)
    monkeypatch.setattr(mapping, "_ATOMS_AT_ONCE", 16)
    system, frames = cg.map_frames(atoms, tmp_path / "atoms.trr", BEADS)
    assert system.types.tolist() == list("XYXY") and system.mass.tolist() == [57, 29] * 2
    assert system.bonds.tolist() == [[0, 1], [2, 3]]
    centre = (29 * whole[:, 0] + 28 * whole[:, 1]) / 57
    assert_allclose((frames["position"][:, 0] - centre + 1) % 3, 1, atol=1e-5)
    assert_allclose(frames["force"][:, 2], force[:, 3] + force[:, 4], atol=1e-6)

    real = {"position": 10 * whole, "force": force / 41.84, "box": (30, 30, 30)}
    assert_allclose(
        cg.map_frames(atoms, real, BEADS, units="real")[1]["force"], frames["force"], atol=1e-6
    )
    with pytest.raises(ValueError, match="10 times as wide"):
        cg.map_frames(atoms, real, BEADS)


@pytest.mark.parametrize(
    ("beads", "cause"),
    [
        ({"TRI": BEADS["TRI"]}, r"must name the residues \['TRI', 'SOL'\]"),
        (BEADS | {"TRI": [("X", "A1 B C")]}, "TRI has no atom 'C'"),
        (BEADS | {"TRI": [("X", "A*")]}, "B of TRI is in 0 beads"),
        (BEADS | {"TRI": [("X", "*"), ("Y", "B")]}, "B of TRI is in 2 beads"),
    ],
)
def test_a_wrong_mapping_is_refused(files, beads, cause):
    with pytest.raises(ValueError, match=cause):
        cg.map_frames(cg.read_system(*files, kT=2.5), files[0], beads)


def test_pieces_pass_the_limit_on_a_whole_trajectory(files, monkeypatch):
    files[0].write_text(files[0].read_text() * 5)
    monkeypatch.setattr("bptt_fit.exchange.text_frames.MAX_BYTES", 100)
    with pytest.raises(ValueError, match="pieces="):
        bf.read_frames(files[0])
    pieces = list(bf.read_frames(files[0], slice(1, None), pieces=3))
    assert [piece.step.tolist() for piece in pieces] == [[1, 2, 3], [4]]


def test_files_that_do_not_belong_together_are_refused(files):
    with pytest.raises(ValueError, match="mass names 'X'"):
        cg.read_system(*files, kT=2.5, mass={"X": 3})
    files[1].write_text(files[1].read_text().replace("TRI 2\nSOL 2", "SOL 2\nTRI 2"))
    with pytest.raises(ValueError, match="Atom 1 is A1 in the structure, but W in the topology"):
        cg.read_system(*files, kT=2.5)


def test_a_bead_of_atoms_that_are_not_joined_is_noticed(files):
    atoms = cg.read_system(*files, kT=2.5)
    frames = {"position": atoms.position[None], "box": atoms.box}
    with pytest.warns(UserWarning, match="A1 and A2 are in one bead"):
        cg.map_frames(atoms, frames, {"TRI": [("E", "A*"), ("M", "B")], "SOL": [("W", "W")]})
