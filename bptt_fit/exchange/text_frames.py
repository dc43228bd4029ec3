"""What the trajectories that are text share: finding the chosen frames, and a title's clock."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from bptt_fit.errors import InputError
from bptt_fit.exchange.collecting import Choice, FileFrame

MAX_BYTES = 2**31

Lines: TypeAlias = Iterator[tuple[int, str]]
"""Lines, each with its number in the file."""
Block: TypeAlias = list[tuple[int, str]]
"""The lines of one frame."""

# In order of preference, since "timestep" may be the step's length. "i" is CP2K's.
_STEP_KEYS = "(?i:step)", "(?i:timestep)", "i"
_TIME_KEYS = "(?i:time)", "t"  # and not T, a temperature
_WHOLE = r"\d+(?=(?:\.0*)?(?![\w.]))"
_REAL = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"


def read_text(
    path: Path,
    choice: Choice,
    split: Callable[[Lines], Iterator[Block]],
    parse: Callable[[int, list[str]], FileFrame],
) -> Iterator[FileFrame]:
    """The chosen frames, of which one at a time is held as text.

    Args:
        path: the file.
        choice: which frames.
        split: cuts the file's lines into frames.
        parse: reads a frame, given its number and its lines.
    """
    index = choice.index
    if choice.at_once and path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"it is larger than {MAX_BYTES:,} bytes: read it with pieces=, or convert it to TRR"
        )
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if "\0" in file.read(100):
            raise InputError("it is compressed, binary or UTF-16: unpack it, or save it as UTF-8")
        file.seek(0)
        from_start = all(x is None or x >= 0 for x in (index.start, index.stop, index.step))
        count = sum(
            1 for _ in islice(split(enumerate(file, 1)), index.stop if from_start else None)
        )
        numbers = choice.numbers(count)
        file.seek(0)
        blocks = islice(split(enumerate(file, 1)), numbers.start, None, numbers.step)
        for number, block in zip(numbers, blocks, strict=False):
            where = f"frame {number}, on lines {block[0][0]} to {block[-1][0]}"
            try:
                frame = parse(number, [line for _, line in block])
            except InputError as error:
                raise InputError(f"in {where}, {error}") from None
            except (ValueError, IndexError, KeyError, OSError, StopIteration) as error:
                raise InputError(
                    f"{where}, is damaged ({error}): mend it, or leave it out with "
                    "frames=slice(...)"
                ) from error
            yield frame


def filled(lines: Lines) -> Lines:
    """Those that are not blank."""
    return (numbered for numbered in lines if not numbered[1].isspace())


def particle_count(number: int, line: str) -> int:
    """The number of particles, from the line that should hold it alone."""
    if not line.strip().isdecimal():
        raise InputError(
            f"line {number} should give a frame's number of particles, but is {line[:40]!r}"
        )
    return int(line)


def check_whole(lines: list[str], expected: int) -> None:
    """Refuse a frame whose writing was interrupted."""
    if len(lines) < expected:
        raise InputError(
            "lines are missing: it was cut short. To leave out a last frame, pass frames=slice(-1)"
        )


def step_in(title: str) -> int | None:
    """From `step=5`, `Timestep: 5` or the like."""
    return None if (found := _value(title, _STEP_KEYS, _WHOLE)) is None else int(found)


def time_in(title: str) -> float | None:
    """From `Time=2.5`, `t= 2.5` or the like."""
    return None if (found := _value(title, _TIME_KEYS, _REAL)) is None else float(found)


def _value(title: str, keys: tuple[str, ...], spelling: str) -> str | None:
    matches = (re.search(rf'(?<![\w-]){key}\s*[=:]\s*"?({spelling})', title) for key in keys)
    return next((match[1] for match in matches if match), None)
