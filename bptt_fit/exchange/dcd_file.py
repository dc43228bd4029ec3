"""DCD files, through MDAnalysis, which knows each program's way to store the box."""

from collections.abc import Iterator
from pathlib import Path

from MDAnalysis.coordinates.DCD import DCDReader
from MDAnalysis.lib.formats.libdcd import DCDFile

from bptt_fit.exchange import mdanalysis
from bptt_fit.exchange.collecting import Choice, FileFrame, cut_short


def read(path: Path, choice: Choice) -> Iterator[FileFrame]:
    # The reader gives no steps, and always converts its times as if they were CHARMM's.
    with DCDFile(str(path)) as file:
        header = file.header
        # MDAnalysis counts the whole frames, and says nothing of the rest.
        is_cut = (path.stat().st_size - file._header_size - file._firstframesize) % file._framesize
    with mdanalysis.quietly():
        reader = DCDReader(str(path), convert_units=False)
    with reader:
        numbers = choice.numbers(len(reader) + bool(is_cut))
        choice.check_size(len(numbers), reader.n_atoms)
        for number in numbers:
            if number == len(reader):
                raise cut_short(number)
            timestep, step = reader[number], header["istart"] + number * header["nsavc"]
            yield FileFrame(
                number=number,
                position=timestep.positions.copy(),
                cell=mdanalysis.cell_of(timestep) if header["is_periodic"] else None,
                step=step,
                time=step * header["delta"],
            )
