"""Curves and fixed terms that do not suit their system, such as those in other units."""

import math
import warnings
from collections.abc import Sequence

import numpy as np

from bptt_fit.cg.curves import Curve
from bptt_fit.cg.kinds import Key
from bptt_fit.cg.system import System, bond_lengths, exclusion_depth, items, keys, thermal_speed
from bptt_fit.cg.targets import FixedTerm
from bptt_fit.errors import InputError

UNLIKE = 3.0
"""A ratio of lengths or of densities, which means that the units are wrong."""

_LONGEST_STEP, _ADVISED_STEP = 1.0, 0.3  # radians of a bond's vibration


def check_curve(system: System, key: Key, curve: Curve, dt: float) -> None:
    if key.kind == "bond":
        _check_length(system, key, "curve", np.average(curve.x, weights=curve.y))
        # A Gaussian as high as the curve's peak.
        _check_step(system, key, system.kT * math.tau * curve.y.max() ** 2, dt)
    elif key.kind == "pair" and (bond := Key("bond", key.beads)) in keys(system, "bond"):
        ratio = curve.x / np.median(bond_lengths(system, bond))
        at, beyond = curve.y[abs(ratio - 1) < 0.1], curve.y[(ratio > 1.1) & (ratio < 1.5)]
        if len(system.exclusions) and at.max(initial=0) > 1 and beyond.min(initial=1) < 0.2:
            warnings.warn(
                f"The curve of the {key} has a peak at the length of their bond. It must leave out "
                "the pairs that the system excludes, as `gmx rdf -excl` does.",
                stacklevel=2,
            )


def check_term(term: FixedTerm, systems: Sequence[System], dt: float, *, is_fitted: bool) -> None:
    key = term.key
    if key.kind == "pair":
        return
    if is_fitted:
        raise InputError(
            f"The {key} has both a target and a fixed term. Leave one out; or if the term is a "
            "pair potential, give it a cutoff=."
        )
    system = next(x for x in systems if len(items(x, key)))
    if key.kind == "bond":
        r = np.linspace(0, 30 * np.median(bond_lengths(system, key)), 30_001)
        energy = term.at(r)
        if 0 < (rest := int(energy.argmin())) < len(r) - 1 and np.isfinite(energy[rest - 1]):
            _check_length(system, key, "fixed term", r[rest])
            _check_step(system, key, np.diff(energy[rest - 1 : rest + 2], 2)[0] / r[1] ** 2, dt)
        return
    x = np.linspace(-180, 180, 36_001)
    energy = term.at(x)
    if energy.min() < energy[abs(x) < math.tau].min() - system.kT and abs(x[energy.argmin()]) > 10:
        raise InputError(
            f"The fixed {key} is lowest at {x[energy.argmin()]:g}. It must take radians."
        )


def check_exclusions(system: System) -> None:
    if exclusion_depth(system) is None:
        warnings.warn(
            "This model cannot be exported: LAMMPS excludes the pairs up to 1, 2 or 3 bonds apart, "
            "or whole molecules. To export it, give such an exclude=.",
            stacklevel=3,
        )


def _check_length(system: System, key: Key, what: str, length: float) -> None:
    given = np.median(bond_lengths(system, key))
    if not 1 / UNLIKE < length / given < UNLIKE:
        raise InputError(
            f"The {what} of the {key} lies around {length:.3g}, but in the system that bond is "
            f"{given:.3g} nm long. Both must be in nm: if one is in Å, divide it by 10, or give "
            'a target from LAMMPS units="real".'
        )


def _check_step(system: System, key: Key, stiffness: float, dt: float) -> None:
    rate = thermal_speed(system, key) * math.sqrt(stiffness / system.kT)
    if rate * dt > _LONGEST_STEP:
        raise InputError(
            f"dt = {dt:g} ps is too long for the {key}, which vibrates in {math.tau / rate:.2g} "
            f"ps. Take {_ADVISED_STEP / rate:.1g} ps."
        )
