"""GROMACS's .xtc and .trr files, through MDAnalysis.

Its file classes are used, and not its readers, which leave hidden files beside the trajectory.
"""

from collections.abc import Iterator
from pathlib import Path

from MDAnalysis.lib.formats.libmdaxdr import TRRFile, XTCFile

from bptt_fit.exchange.collecting import Choice, FileFrame, cut_short


def read(path: Path, choice: Choice) -> Iterator[FileFrame]:
    """A .trr file's frames that hold only velocities or forces are left out."""
    is_trr = path.suffix.lower() == ".trr"
    with (TRRFile if is_trr else XTCFile)(str(path)) as file:
        numbers = choice.numbers(len(file))
        choice.check_size(len(numbers), file.n_atoms)
        for number in numbers:
            try:
                file.seek(number)
                frame = file.read()
            except (OSError, StopIteration) as error:
                raise cut_short(number) from error
            if not is_trr or frame.hasx:
                yield FileFrame(
                    number=number,
                    position=frame.x,
                    cell=frame.box,
                    force=frame.f if is_trr and frame.hasf else None,
                    step=frame.step,
                    time=frame.time,
                )
