"""The four kinds of potential, and the key that names one."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from bptt_fit.errors import InputError


class Kind(NamedTuple):
    """A coordinate of `members` beads, which runs from `low` to `high`.

    Attributes:
        volume: the integral of its Jacobian, up to a value.
    """

    members: int
    low: float
    high: float
    volume: Callable[[np.ndarray], np.ndarray]


def _ball(r: np.ndarray) -> np.ndarray:
    return 4 / 3 * math.pi * r**3


KINDS = {
    "pair": Kind(2, 0, math.inf, _ball),
    "bond": Kind(2, 0, math.inf, _ball),
    "angle": Kind(3, 0, math.pi, lambda theta: -np.cos(theta)),
    "dihedral": Kind(4, -math.pi, math.pi, lambda phi: phi),
}


class Key(NamedTuple):
    """A kind, and the types of its beads, which mean the same either way round."""

    kind: str
    beads: tuple[str, ...]

    @classmethod
    def of(cls, kind: str, *beads: str) -> Self:
        if not all(isinstance(bead, str | int) for bead in beads):
            raise InputError(f"A {kind} takes the names of {len(beads)} types; got {beads!r}.")
        names = tuple(map(str, beads))
        return cls(kind, min(names, names[::-1]))

    def __str__(self) -> str:
        return " ".join([self.kind, *self.beads])
