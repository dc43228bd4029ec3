"""One system with its targets, checked against each other before anything is fitted."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bptt_fit.cg import geometry, histograms, mistakes
from bptt_fit.cg.curves import Curve
from bptt_fit.cg.kinds import Key
from bptt_fit.cg.mistakes import UNLIKE
from bptt_fit.cg.system import System, at_density, check_key
from bptt_fit.cg.targets import Distribution, Forces, Pressure, Target, as_frames, converted
from bptt_fit.errors import InputError


@dataclass(frozen=True, eq=False)
class StatePoint:
    system: System
    curves: dict[Key, Curve]
    pressure: Pressure | None
    forces: Forces | None

    @classmethod
    def of(cls, system: System, targets: Sequence[Target], dt: float) -> Self:
        if not isinstance(system, System):
            raise InputError(f"cg.fit takes a cg.System first; got a {type(system).__name__}.")
        if not (isinstance(targets, Sequence) and all(isinstance(x, Target) for x in targets)):
            raise InputError(
                "targets must be a list of cg.rdf, cg.bond, cg.angle, cg.dihedral, cg.pressure, "
                "cg.density and cg.forces. A term that is not fitted goes in fixed=."
            )
        if (massless := system.types[system.mass == 0]).size:
            raise InputError(f"The type {str(massless[0])!r} has no mass, so it cannot be moved.")
        distributions = [x for x in targets if isinstance(x, Distribution)]
        pressures = [x for x in targets if isinstance(x, Pressure)]
        forces = [x for x in targets if isinstance(x, Forces)]
        names = [*(str(x.key) for x in distributions), *["pressure or density"] * len(pressures)]
        names += ["forces"] * len(forces)
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"There are two targets for the {twice[0]}. Leave one out.")
        for target in distributions:
            check_key(target.key, [system])
        if pressures and (density := pressures[0].density):
            if not 1 / UNLIKE < density / system.density < UNLIKE:
                raise InputError(
                    f"The system has {system.density:.4g} kg/m³, far from the target of "
                    f"{density:g}. Give the target in kg/m³, and check the beads' masses."
                )
            system = at_density(system, density)
        for target in distributions:
            if target.cutoff:
                check_cutoff(system, target.key, target.cutoff)
        curves = _curves(system, distributions)
        for key, curve in curves.items():
            mistakes.check_curve(system, key, curve, dt)
        return cls(system, curves, next(iter(pressures), None), next(iter(forces), None))

    @property
    def has_barostat(self) -> bool:
        """In the check, and in what is exported."""
        return bool(self.pressure and self.pressure.density)


def check_cutoff(system: System, key: Key, cutoff: float) -> None:
    if (half := geometry.cell(system.box).width / 2) < cutoff:
        needed = math.ceil((system.molecule.max() + 1) * (cutoff / half) ** 3)
        raise InputError(
            f"The cutoff of the {key}, {cutoff:g} nm, is past half of the box, {half:.3g} nm. "
            f"Shorten it, or use {needed:,} molecules or more. If it is in Å, divide it by 10."
        )


def owner(system: System, frames: Mapping[str, Any]) -> System:
    """Whichever the `frames` are of: the system, or the one that it was resized from."""
    n = frames["position"].shape[1]
    found = next((x for x in (system.original, system) if len(x) == n), None)
    if found is None:
        raise InputError(
            f"The frames have {n:,} particles, but the system has {len(system.original):,} beads. "
            "If they are atoms, map them with cg.map_frames."
        )
    ratio = geometry.cell(histograms.each_box(frames)[0]).width / geometry.cell(found.box).width
    if not 1 / UNLIKE < ratio < UNLIKE:
        raise InputError(
            f"The frames' box is {ratio:.3g} times as wide as the system's. They must be in nm: if "
            'LAMMPS wrote them, give the target units="real" or "metal"; or else pass a dict of '
            "position and box in nm."
        )
    return found


def _curves(system: System, targets: list[Distribution]) -> dict[Key, Curve]:
    found, by_frames = {}, defaultdict(list)
    for target in targets:
        if target.frames is None:
            found[target.key] = _renormalised(system, target)
        else:
            by_frames[id(target.frames["position"]), target.units].append(target)
    for (_, units), group in by_frames.items():
        frames = converted(as_frames(group[0].frames), units)
        source = owner(system, frames)
        for target in group:
            check_cutoff(source, target.key, target.cutoff or 0)
        found |= histograms.measured(source, group, frames)
    return {target.key: found[target.key] for target in targets}


def _renormalised(system: System, target: Distribution) -> Curve:
    """From LAMMPS's N(N − 1) like pairs to N². A mixture's potentials feel even that difference."""
    key, curve = target.key, target.curve
    assert curve is not None
    if target.units == "gromacs" or key.kind != "pair" or len({*key.beads}) > 1:
        return curve
    count = np.count_nonzero(system.original.types == key.beads[0])
    return Curve(curve.x, curve.y * (1 - 1 / count))
