"""PDB files, through MDAnalysis, a model at a time."""

from collections.abc import Iterator
from pathlib import Path

from MDAnalysis.coordinates.PDB import PDBReader

from bptt_fit.exchange import mdanalysis, text_frames
from bptt_fit.exchange.collecting import Choice, FileFrame
from bptt_fit.exchange.text_frames import Block, Lines

_ATOMS = ("ATOM  ", "HETATM")


def read(path: Path, choice: Choice) -> Iterator[FileFrame]:
    return text_frames.read_text(path, choice, _split, _parse)


def _split(lines: Lines) -> Iterator[Block]:
    """A model's titles, box and atoms. A box holds for the models after it, until the next."""
    titles: Block = []
    box: list[str] = []
    atoms: Block = []
    for number, line in lines:
        if line.startswith(_ATOMS):
            atoms.append((number, line))
        elif line.startswith("CRYST1"):
            box = [line]
        elif line.startswith("TITLE"):
            titles.append((number, line))
        elif atoms and line.startswith(("END", "MODEL")):  # VMD ends each frame with END alone
            yield _model(titles, box, atoms)
            titles, atoms = [], []
    if atoms:
        yield _model(titles, box, atoms)


def _model(titles: Block, box: list[str], atoms: Block) -> Block:
    """The box may be far above, so a message counts it with the first atom's line."""
    return [*titles, *((atoms[0][0], line) for line in box), *atoms]


def _parse(number: int, lines: list[str]) -> FileFrame:
    names = mdanalysis.atom_names(lines, "PDB")
    with (
        mdanalysis.quietly(),
        PDBReader(mdanalysis.stream(lines), n_atoms=len(names), convert_units=False) as reader,
    ):
        timestep, title = reader.ts, " ".join(reader.title)
    return FileFrame(
        number=number,
        position=timestep.positions,
        cell=mdanalysis.cell_of(timestep),
        types=names,
        step=text_frames.step_in(title),
        time=text_frames.time_in(title),
    )
