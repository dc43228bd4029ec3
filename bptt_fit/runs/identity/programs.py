"""What a function computes, as a record, and how two such records differ."""

import functools
import linecache
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import bptt_fit
from bptt_fit.runs.identity import values
from bptt_fit.runs.identity.values import Value

USER = ""
"""In place of a package's name, for code that is in none."""

_SIMPLE = (-2, -1, -0.5, 0, 0.5, 1, 2)
_PACKAGE = Path(bptt_fit.__file__).resolve().parent


class Place(NamedTuple):
    """The user's line that led to an operation, and the package whose code performed it."""

    line: str
    package: str


@dataclass
class Listing:
    """A function's operations, and the numbers in them.

    Attributes:
        digest: of the operations and how they are wired, without the numbers or any name.
        constants: `[line's index, package, value]` for each number or array, in order of use.
        lines: the user's lines of code that took part.
        packages: the version of each package whose code took part. Another version may give
            other operations for the same function.
    """

    digest: str = ""
    constants: list[list[Any]] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    packages: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """From its JSON."""
        return cls(**record)

    def visit(self, place: Place) -> None:
        """Note that the code at `place` takes part."""
        if place.line not in self.lines:
            self.lines.append(place.line)
        if place.package != USER:
            self.packages[place.package] = version_of(place.package)

    def add(self, place: Place, value: Any) -> None:
        """Note a number or an array that is used at `place`."""
        self.visit(place)
        self.constants.append([self.lines.index(place.line), place.package, values.record(value)])

    def by_place(self) -> dict[Place, list[Value]]:
        """The constants that are used at each place."""
        found = defaultdict(list)
        for index, package, value in self.constants:
            found[Place(self.lines[index], package)].append(value)
        return found


class Change(NamedTuple):
    """A difference. It is not `certain` if an upgrade could have made it."""

    text: str
    certain: bool = True


class Circumstances(NamedTuple):
    """What else has changed since a run was stored.

    Attributes:
        moved: the packages or the processor.
        edited: the script's statements, though perhaps none that matters.
        typed: the numbers that are new in the script, without their signs.
    """

    moved: bool = False
    edited: bool = False
    typed: frozenset[float] = frozenset()

    def excuse(self, old: Value, new: Value) -> bool:
        """Whether the move alone could have turned `old` into `new`."""
        resampled = not self.edited and values.could_be_resampled(old, new)
        return self.moved and (resampled or values.same(old, new, elsewhere=True))

    def was_typed(self, value: Value) -> bool:
        """Whether `value` is one of the script's new numbers."""
        return isinstance(value, float) and any(values.same(abs(value), x) for x in self.typed)


def are_equal(there: Listing, here: Listing) -> bool:
    """Whether they have the same operations and numbers."""
    pairs = zip(there.constants, here.constants, strict=True)
    return there.digest == here.digest and all(values.same(old[2], new[2]) for old, new in pairs)


def changes(there: Listing, here: Listing, since: Circumstances) -> list[Change]:
    """How `here` differs from `there`.

    Under the same packages every difference counts. After an upgrade only those do that show in the
    user's own lines and numbers.
    """
    if are_equal(there, here):
        return []
    upgraded = {name for name, old in there.packages.items() if here.packages.get(name, old) != old}
    found = []
    for place, old, new in _replaced(there.by_place(), here.by_place()):
        # JAX's own constants say nothing to the user, and Python's are names and None.
        if place.package == "jax" or ("python" in upgraded and isinstance(old, str | None)):
            continue
        where = f", in `{_cut(place.line)}`" if place.line else ""
        # JAX writes the derivatives in the user's lines, with such numbers.
        are_jaxs = "jax" in upgraded and old in _SIMPLE and new in _SIMPLE
        excused = place.package in upgraded or are_jaxs or since.excuse(old, new)
        found.append(Change(contrast(old, new) + where, since.was_typed(new) or not excused))
    gone, come = _only_in(there.lines, here.lines), _only_in(here.lines, there.lines)
    if gone or come:
        found.append(Change(f"{gone or 'nothing'} there, {come or 'nothing'} here"))
    if not found and (since.edited or not upgraded):
        found.append(Change("it computes something else", certain=not upgraded))
    return found


def _replaced(
    there: Mapping[Place, list[Value]], here: Mapping[Place, list[Value]]
) -> Iterator[tuple[Place, Value, Value]]:
    """The constants that have gone, each with one that has come at the same place."""
    for place in there:
        gone, come = [], list(here.get(place, []))
        for old in there[place]:
            match = next((k for k, new in enumerate(come) if values.same(old, new)), None)
            if match is None:
                gone.append(old)
            else:
                del come[match]
        yield from ((place, old, new) for old, new in zip(gone, come, strict=False))


def _only_in(lines: list[str], others: list[str]) -> str:
    return _cut(" ".join(f"`{line}`" for line in lines if line and line not in others))


def contrast(there: Value, here: Value) -> str:
    """Two values that differ, in words."""
    old, new = values.show(there), values.show(here)
    return f"{old}, has other entries here" if old == new else f"{old} there and {new} here"


def _cut(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:160]}…"


def line_of(file: str, number: int | None, script: Mapping[str, str]) -> str:
    """A line of code without its comment. `script` has the text of a file that may have changed."""
    lines = script[file].splitlines() if file in script else linecache.getlines(file)
    text = lines[number - 1] if number and number <= len(lines) else ""
    return " ".join(text.partition("#")[0].split())


@functools.cache
def package_of(file: str) -> str:
    """The installed package that holds `file`; "python" for the standard library; or `USER`."""
    if file.startswith("<frozen"):
        return "python"
    path = Path(file).resolve()
    if path.is_relative_to(_PACKAGE) and not path.is_relative_to(_PACKAGE / "experiments"):
        return "bptt_fit"
    for folder in (*site.getsitepackages(), site.getusersitepackages()):
        if path.is_relative_to(root := Path(folder).resolve()):
            return path.relative_to(root).parts[0].removesuffix(".py")
    if path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()):
        return "python"
    return USER


def version_of(package: str) -> str:
    """This library's own includes a checksum, since a checkout changes under one number."""
    if package == "python":
        return "{}.{}".format(*sys.version_info)
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    return f"{version}+{_source_digest()}" if package == "bptt_fit" else version


@functools.cache
def _source_digest() -> str:
    return values.digest(b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))))
