"""Write a routine as C++ on vectors, one item or particle a lane.

The source holds only names made here and the plainest numbers: no text of the user's reaches it.
Other numbers are passed beside it, so that a change in one of them compiles nothing.
"""

from typing import NamedTuple

from bptt_fit.kernels.graph import UnsupportedError
from bptt_fit.kernels.loops import KEPT, PARTICLES, STRIP, STRIPS, Loop, Preamble, listed
from bptt_fit.kernels.routines import Routine, Rows

MAX_OPERATIONS = 20_000

# From this cost of a pair on, it pays to drop the list's pairs beyond the cutoff in a first pass.
_COST_WORTH_FILTERING = 300
_CHEAP = {"input", "add", "mul", "where", "abs", "max", "min", "floor", "trunc", "rint", "lookup"}
_COST_OF_A_FUNCTION = 10


class Code(NamedTuple):
    """A translation unit that exports `bptt_routine`, and the numbers that it is to be given."""

    source: str
    numbers: list[float]


def code(routine: Routine, *, over_strips: bool) -> Code:
    """`over_strips` says that its items are pairs from a search, as `cpp/lists.h` keeps them."""
    cost, preamble = _cost(routine), Preamble()
    if over_strips and cost > _COST_WORTH_FILTERING:
        loop = Loop(routine, preamble, KEPT, _copies(cost))
        lines = _filtered(Loop(routine, preamble, STRIPS, STRIP).filter(), loop.work())
    elif over_strips:
        loop = Loop(routine, preamble, STRIPS, STRIP)
        lines = loop.work()
    else:
        lanes = PARTICLES if routine.group is None else listed(routine.members)
        loop = Loop(routine, preamble, lanes, _copies(cost))
        lines = loop.work()
    given = ["const uint32_t* const items = call.items;", "const size_t stride = call.stride;"]
    given += ["const uint32_t count = call.count;", "const real* const numbers = call.numbers;"]
    given += [f"real* const rows{k:d} = call.rows[{k:d}];" for k in Rows]
    given += [f"const real* const uniforms{k} = call.uniforms[{k}];" for k in range(2)]
    given += [f"double* const bars{k} = call.uniform_bars[{k}];" for k in range(2)]
    body = "\n  ".join([*given, *preamble.lines(), *lines, *loop.reports])
    source = (
        '#include "noise.h"\n#include "rows.h"\n\nusing namespace bptt;\n\n'
        f"BPTT_EXPORT void bptt_routine(const Call& call) {{\n  {body}\n}}\n"
    )
    return Code(source, preamble.numbers)


def _cost(routine: Routine) -> int:
    graph = routine.graph
    varying = [n for n in graph.needed_for(routine.results) if not graph.is_uniform[n]]
    if len(varying) > MAX_OPERATIONS:
        raise UnsupportedError(
            f"it unrolls into {len(varying):,} operations a pair with its derivatives, and the "
            f"limit is {MAX_OPERATIONS:,}; make it smaller, or tabulate it with a spline"
        )
    return sum(1 if graph.nodes[n].op in _CHEAP else _COST_OF_A_FUNCTION for n in varying)


def _copies(cost: int) -> int:
    """How many vectors go through the loop side by side. Long programs lack the registers."""
    return 4 if cost <= 120 else 2 if cost <= 300 else 1


def _filtered(filling: list[str], work: list[str]) -> list[str]:
    """Takes turns at filling a batch with pairs in range, and working through it."""
    turn = ["uint32_t found = 0;", *filling, "kept.pad(found);", *work]
    return [
        "Kept kept;",
        "for (uint32_t strip = 0; strip < count;) {",
        *(f"  {x}" for x in turn),
        "}",
    ]
