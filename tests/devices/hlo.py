"""What a compiled program's text says of the work on one device, and of its traffic."""

import math
import re
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import jax

_COLLECTIVE = r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


class Collective(NamedTuple):
    shapes: list[tuple[int, ...]]
    bytes: int  # of its result
    times: int | None  # how often it runs; None in a loop whose length depends on the data


@contextmanager
def compiled_programs():
    """A list that fills with the text of each program compiled ahead of time, as a mesh's are."""
    texts, compile_ = [], jax.stages.Lowered.compile

    def keeping(self, *arguments, **options):
        compiled = compile_(self, *arguments, **options)
        texts.append(compiled.as_text())
        return compiled

    with patch.object(jax.stages.Lowered, "compile", keeping):
        yield texts


def kernel_shapes(text):
    """The shape of the coordinates in each call of the fused kernel."""
    results = re.findall(r'= (.*?) custom-call\(.*custom_call_target="bptt_fit_', text)
    return [_arrays(result)[0][1] for result in results]


def collectives(text):
    """Those of one call of the program. Every branch of a conditional counts."""
    blocks = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    bodies = {name: body for _, name, body in blocks}

    def within(name, times):
        for line in bodies[name].splitlines():
            line = line.split("metadata=")[0] + " ".join(
                re.findall(r'"known_trip_count":\S*', line)
            )
            if found := re.search(rf"= (.*?) (?:{_COLLECTIVE})(?:-start)?\(", line):
                arrays = _arrays(found[1])
                size = sum(width * math.prod(shape) for width, shape in arrays)
                yield Collective([shape for _, shape in arrays], size, times)
            elif " while(" in line:
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                for part in re.findall(r"(?:condition|body)=%([\w.-]+)", line):
                    yield from within(part, times and trips and times * int(trips[1]))
            elif " conditional(" in line or " call(" in line:
                for part in re.findall(r"%([\w.-]+)", line.rpartition(")")[2]):
                    yield from within(part, times)

    return list(within(next(name for entry, name, _ in blocks if entry), 1))


def _arrays(types):
    """The bytes of an entry, and the shape, of each array in a type such as `(f32[2,3], s8[])`."""
    return [
        (int(bits or 8) // 8, tuple(map(int, filter(None, shape.split(",")))))
        for bits, shape in re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    ]
