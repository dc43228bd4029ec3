"""GROMACS's .gro files, through MDAnalysis, which by itself reads only their first frame."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from MDAnalysis.coordinates.GRO import GROReader

from bptt_fit.exchange import mdanalysis, text_frames
from bptt_fit.exchange.collecting import Choice, FileFrame
from bptt_fit.exchange.text_frames import Block, Lines


def read(path: Path, choice: Choice) -> Iterator[FileFrame]:
    return text_frames.read_text(path, choice, _split, _parse)


def _split(lines: Lines) -> Iterator[Block]:
    """A title, which may be blank, the number of particles, a line for each, and the box."""
    for first in text_frames.filled(lines):
        second = next(text_frames.filled(lines), None)
        if second is None:
            yield [first]
            return
        rows = [second]
        if second[1].strip().isdecimal() or not first[1].strip().isdecimal():
            title, count, rows = first, second, []
        else:
            title, count = (first[0] - 1, "\n"), first
        rest = text_frames.particle_count(*count) + 1 - len(rows)
        yield [title, count, *rows, *islice(text_frames.filled(lines), rest)]


def _parse(number: int, lines: list[str]) -> FileFrame:
    text_frames.check_whole(lines, 3)
    text_frames.check_whole(lines, int(lines[1]) + 3)
    with mdanalysis.quietly():
        timestep = GROReader(mdanalysis.stream(lines), convert_units=False).ts
    return FileFrame(
        number=number,
        position=timestep.positions,
        cell=mdanalysis.cell_of(timestep),
        types=mdanalysis.atom_names(lines, "GRO"),
        step=text_frames.step_in(lines[0]),
        time=text_frames.time_in(lines[0]),
    )
