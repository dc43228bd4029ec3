"""One loop of a generated routine.

One item's arithmetic is a long chain, and a core looks too little ahead to overlap two turns of a
loop by itself. So a turn takes several vectors side by side: a line with a `#` is repeated for
each, with its number in that place.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from bptt_fit.kernels.graph import ZERO, Value, is_plain_number
from bptt_fit.kernels.routines import BLOCK, ITEM_NUMBER, WEIGHT, Column, Noise, Routine, Rows
from bptt_fit.kernels.uniforms import Slot, Uniform

STRIP = 4
"""As `kStrip` in `cpp/routine.h`."""

_MOST_IN_REGISTERS = 100


class Lanes(NamedTuple):
    """How a loop finds its lanes' particles, in C++."""

    head: str
    rows: Callable[[int], str]
    """Of a member."""
    live: str
    checks_cutoff: bool = True


_AT = "(start + # * kLanes)"
_UP_TO = "for (uint32_t start = 0; start < {0}; start += {{copies}} * kLanes)"

PARTICLES = Lanes(
    _UP_TO.format("count"),
    lambda _: f"Consecutive<kWidth>{{call.first + {_AT}}}",
    f"first_lanes(count - {_AT})",
)

_OWNERS, _PARTNERS = "items + strip", "items + (1 + #) * stride + strip"
STRIPS = Lanes(
    "for (uint32_t strip = 0; strip < count; strip += kLanes)",
    lambda member: f"Listed<1>({_PARTNERS if member else _OWNERS})",
    f"are_pairs({_OWNERS}, {_PARTNERS})",
)

KEPT = Lanes(
    _UP_TO.format("found"),
    lambda member: f"Listed<1>(kept.{'second' if member else 'first'} + {_AT})",
    f"first_lanes(found - {_AT})",
    checks_cutoff=False,
)


def listed(members: int) -> Lanes:
    rows = lambda member: f"Listed<{members}>(items + size_t{_AT} * {members} + {member})"
    return PARTICLES._replace(rows=rows)


@dataclass
class Preamble:
    """What is the same in all lanes, and so comes before a routine's loops."""

    values: dict[str, str] = field(default_factory=dict)
    numbers: list[float] = field(default_factory=list)

    def lines(self) -> list[str]:
        # Where they could not all stay in registers anyway, say so: GCC takes minutes to find out.
        kind = "volatile V" if len(self.values) > _MOST_IN_REGISTERS else "V"
        return [f"{kind} {name} = {expression};" for name, expression in self.values.items()]

    def number(self, x: float) -> str:
        if not is_plain_number(x):
            self.numbers.append(x)
            return f"splat(numbers[{len(self.numbers) - 1}])"
        if math.isfinite(x):
            return f"splat({x!r})"
        return f"splat({'kNaN' if math.isnan(x) else 'kInfinity' if x > 0 else '-kInfinity'})"


class Loop:
    """Writes either the `filter` or the `work`.

    Attributes:
        reports: lines for after the loop, which hand over its sums.
    """

    def __init__(self, routine: Routine, preamble: Preamble, lanes: Lanes, copies: int) -> None:
        self._routine, self._graph, self._preamble = routine, routine.graph, preamble
        self._lanes, self._copies = lanes, copies
        self.reports: list[str] = []
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._nodes: dict[int, str] = {}
        self._line_of: dict[int, int] = {}
        self._followers: dict[int, list[str]] = defaultdict(list)
        self._loaded: set[tuple[Rows, int, int]] = set()

    def filter(self) -> list[str]:
        """Goes on through the strips, until a batch of their pairs in range is full."""
        self._find_live()
        self._lines.append(f"found = kept.add(found, {_OWNERS}, {_PARTNERS}, live#);")
        return self._text("for (; strip < count && found < Kept::kBatch; strip += kLanes)")

    def work(self) -> list[str]:
        """Computes the results, and adds them to the rows and the sums."""
        needed = self._graph.needed_for(self._routine.results)
        self._loaded = {
            (tag.rows, tag.member, tag.index_in_row // BLOCK)
            for tag in (self._graph.nodes[n].tag for n in needed)
            if isinstance(tag, Column) and not tag.is_link
        }
        self._find_live()
        self._define(needed)
        self._write_columns()
        self._write_sums()
        return self._text(self._lanes.head.format(copies=self._copies))

    def _text(self, head: str) -> list[str]:
        lines = [x for k, line in enumerate(self._lines) for x in (line, *self._followers[k])]
        copies = lambda line: range(self._copies if "#" in line else 1)
        body = [f"  {line}".replace("#", str(k)) for line in lines for k in copies(line)]
        return [f"{head} {{", *body, "}"]

    def _rows(self, member: int) -> str:
        return self._lanes.rows(member).replace("kWidth", str(self._routine.width))

    def _find_live(self) -> None:
        routine, live = self._routine, self._lanes.live
        for square in routine.squares if self._lanes.checks_cutoff else ():
            self._define(self._graph.needed_for([square]))
            live += f" & ~({self._value(square)} >= {self._preamble.number(routine.cutoff**2)})"
        self._lines.append(f"const Mask live# = {live};")
        self._line_of.clear()  # nothing can be summed before `live` is known

    def _write_columns(self) -> None:
        blocks: dict[tuple[Rows, int], list[list[Value]]] = defaultdict(
            lambda: [[ZERO] * BLOCK for _ in range(self._routine.members)]
        )
        for (rows, member, index, _), value in sorted(self._routine.columns.items()):
            blocks[rows, index - index % BLOCK][member][index % BLOCK] = value
        if self._routine.group is None:
            for (rows, index), (values,) in blocks.items():
                block = _block(map(self._value, values))
                self._lines.append(f"scatter(rows{rows:d} + {index}, {self._rows(0)}, {block});")
            return
        blocks = {place: x for place, x in blocks.items() if any(map(_is_some, x))}
        while blocks:
            rows, index = min(blocks)
            both = [(rows, index), (rows, index + BLOCK)]
            taken = [blocks.pop(place) for place in both if place in blocks]
            self._add_blocks(f"rows{rows:d} + {index}", list(zip(*taken, strict=True)))

    def _add_blocks(self, target: str, of_members: list[tuple[list[Value], ...]]) -> None:
        """Each member has one block, or two that lie side by side."""
        (first, *more), *others = of_members
        opposite = [([self._graph.scale(-1.0, value) for value in first],)]
        if others == opposite and not more and self._lanes is not STRIPS:
            ends, block = f"{self._rows(0)}, {self._rows(1)}", self._masked_block(others[0][0])
            self._lines.append(f"scatter_opposite({target}, {ends}, {block});")
            return
        for member, blocks in reversed(list(enumerate(of_members))):
            if any(map(_is_some, blocks)):
                rows = self._rows(member)
                one = self._masked if "#" in rows else self._masked_total
                texts = ", ".join(_block(map(one, values)) for values in blocks)
                self._lines.append(f"scatter_add({target}, {rows}, {texts});")

    def _write_sums(self) -> None:
        """Adds up the energy, the bins and the uniforms' cotangents."""
        routine = self._routine
        sums = {f"call.energy[{k}]": x for k, x in enumerate(routine.energy) if x != ZERO}
        tables: dict[tuple[str, Value], list[Value]] = defaultdict(lambda: [ZERO] * BLOCK)
        tables |= {("call.energy", index): row for index, row in routine.bins}
        for slot, start, value in routine.cotangents:
            kind, place = routine.place(slot)
            if start is not None:
                column = self._column_in_block(slot, start)
                tables[f"bars{kind} + {place - column}", start][column] = value
            else:
                sums[f"bars{kind}[{place}]"] = value
        for (table, index), values in tables.items():
            rows, block = self._indexed(index), self._masked_block(values)
            added = block if _is_some(values[1:]) else self._masked(values[0])
            self._lines.append(f"add_to_table({table}, {rows}, {added});")
        for k, (target, value) in enumerate(sums.items()):
            self._preamble.values[f"sum{k}"] = "V{}"
            # Right after the value, which then need not be kept.
            line = f"sum{k} = sum{k} + masked(live#, {self._value(value)});"
            self._followers[self._line_of.get(value.node, len(self._lines) - 1)].append(line)
            self.reports.append(f"{target} += sum_lanes(sum{k});")

    def _masked(self, value: Value) -> str:
        if value == ZERO:
            return "V{}"
        size = self._value(Value(abs(value.factor), value.node))
        return ("" if value.factor > 0 else "-") + self._once(f"masked(live#, {size})")

    def _masked_total(self, value: Value) -> str:
        """Over the vectors side by side."""
        terms = [self._masked(value).replace("#", str(k)) for k in range(self._copies)]
        return "V{}" if value == ZERO else " + ".join(terms)

    def _masked_block(self, values: Iterable[Value]) -> str:
        return _block(map(self._masked, values))

    def _define(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number in self._nodes:
                continue
            expression = self._expression(number)
            if self._graph.nodes[number].op == "uniform":
                self._nodes[number] = expression  # a load that costs no more than a spilt value's
            elif self._graph.is_uniform[number]:
                self._nodes[number] = f"v{number}"
                self._preamble.values[f"v{number}"] = expression
            else:
                self._nodes[number] = f"v{number}{'_#' * ('#' in expression)}"
                self._line_of[number] = len(self._lines)
                self._lines.append(f"const V {self._nodes[number]} = {expression};")

    def _once(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = f"t{len(self._names)}{'_#' * ('#' in expression)}"
            self._lines.append(f"const auto {self._names[expression]} = {expression};")
        return self._names[expression]

    def _value(self, value: Value) -> str:
        if value.is_constant:
            return self._preamble.number(value.factor)
        name = self._nodes[value.node]
        if abs(value.factor) != 1:
            name = f"(real({abs(value.factor)!r}) * {name})"
        return name if value.factor > 0 else f"(-{name})"

    def _expression(self, number: int) -> str:
        op, args, tag = self._graph.nodes[number]
        if op == "input":
            return self._input(tag)
        if op == WEIGHT:
            return "splat(call.weight)"
        if isinstance(tag, Slot):
            kind, place = self._routine.place(tag)
            if not args:
                return f"splat(uniforms{kind}[{place}])"
            column, rows = self._column_in_block(tag, args[0]), self._indexed(args[0])
            block = self._once(f"gather(uniforms{kind} + {place - column}, {rows})")
            return f"{block}.column[{column}]"
        texts = [self._value(arg) for arg in self._graph.operands(number)]
        if op in ("add", "mul"):
            return f" {'+' if op == 'add' else '*'} ".join(texts)
        if op in ("frozen", "custom"):
            return texts[0]
        if op == "where":
            return f"select({texts[0]} {tag} {texts[1]}, {texts[2]}, {texts[3]})"
        if op in ("max", "min") and args[1].is_constant and not math.isnan(args[1].factor):
            op = "at_least" if op == "max" else "at_most"
        return f"bptt::{op}({', '.join(texts)})"

    def _input(self, tag: object) -> str:
        if isinstance(tag, Noise):
            draw = f"normals(call, call.first + {_AT}, {tag.number // 2}, {(tag.size + 1) // 2})"
            return f"{self._once(draw)}.value[{tag.number % 2}]"
        if not isinstance(tag, Column):
            assert tag == ITEM_NUMBER
            return f"lane_numbers() + real(call.first + {_AT})"
        block, column = divmod(tag.index_in_row, BLOCK)
        data = f"rows{tag.rows:d} + {block * BLOCK}"
        if not tag.is_link:
            return f"{self._once(f'gather({data}, {self._rows(tag.member)})')}.column[{column}]"
        ends = [tag._replace(member=tag.member + step, is_link=False) for step in (1, 0)]
        if self._lanes is STRIPS or all((x.rows, x.member, block) in self._loaded for x in ends):
            return " - ".join(map(self._input, ends))
        link = f"gather_link({data}, {self._rows(tag.member)}, {self._rows(tag.member + 1)})"
        return f"{self._once(link)}.column[{column}]"

    def _indexed(self, index: Value) -> str:
        return self._once(f"Indexed({self._value(index)})")

    def _column_in_block(self, slot: Slot, index: Value) -> int:
        """Neighbouring entries of a table share one load."""
        is_aligned = index.factor % BLOCK == 0
        return (slot.offset - (0 if is_aligned else self._first_entries[slot.table, index])) % BLOCK

    @cached_property
    def _first_entries(self) -> dict[tuple[Uniform, Value], int]:
        firsts: dict[tuple[Uniform, Value], int] = {}
        for _, args, slot in self._routine.nodes:
            if isinstance(slot, Slot) and args:
                key = slot.table, args[0]
                firsts[key] = min(slot.offset, firsts.get(key, slot.offset))
        return firsts


def _block(columns: Iterable[str]) -> str:
    return f"Block{{{{{', '.join(columns)}}}}}"


def _is_some(values: list[Value]) -> bool:
    return set(values) != {ZERO}
