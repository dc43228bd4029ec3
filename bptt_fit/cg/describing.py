"""What a run stores of a coarse-grained model, so that it can be exported without its script."""

from typing import Any

import numpy as np

from bptt_fit.cg import geometry
from bptt_fit.cg.liquids import Liquid
from bptt_fit.cg.model import Model
from bptt_fit.cg.system import System, exclusion_depth

_POINTS = 1201


def describe(liquid: Liquid, params: Any) -> dict[str, Any]:
    """The arrays under `model/`. docs/format.md lists those of `model/beads`."""
    system, model, pressure = liquid.point.system, liquid.model, liquid.point.pressure
    types = np.unique(system.types)
    tables = {
        str(key): table | {"kind": np.array(key.kind), "beads": np.array(key.beads)}
        for key, table in model.tables(params, _POINTS).items()
    }
    beads = {"types": types, "tables": tables, "is_whole": np.array(not liquid.others)}
    beads["system"] = _stored(system.original, model, types)
    if system.original is not system:
        beads["fitted_system"] = _stored(system, model, types)
    if pressure and pressure.density:
        beads["pressure"] = np.array(pressure.bar)
    if (depth := exclusion_depth(system.original)) is not None:
        beads["exclusion_depth"] = np.array(depth)
    usual: Any = liquid.dynamics().describe
    return dict(usual(params)) | {"beads": beads}


def _stored(system: System, model: Model, types: np.ndarray) -> dict[str, Any]:
    kinds = ("bond", "angle", "dihedral")
    return {
        "position": system.position,
        "vectors": geometry.cell(system.box).vectors,
        "kind": np.searchsorted(types, system.types),
        "mass": system.mass,
        "molecule": system.molecule,
        "items": {str(key): x for kind in kinds for key, x in model.listed(system, kind).items()},
    }
