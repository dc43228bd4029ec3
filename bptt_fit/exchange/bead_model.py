"""A coarse-grained model as a folder that LAMMPS runs, in `real` units, with VOTCA's tables too."""

import itertools
import math
import warnings
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import numpy as np
from scipy import constants

from bptt_fit.errors import InputError
from bptt_fit.store import Run

GROUP = "model/beads"

_ANGSTROMS, _FEMTOSECONDS = 10.0, 1000.0  # in a nm, and in a ps
_KINDS = ("bond", "angle", "dihedral")
_SETTLING, _SAMPLING, _INTERVAL = 10.0, 50.0, 0.25  # ps

_NOT_WHOLE = (
    "The model has fixed interactions of md, which are not exported. Add them to in.lammps, or "
    "give them to cg.fit as cg.term."
)


def files(run: Run) -> dict[str, str]:
    """The text of each file, by its path in the folder."""
    model = run[GROUP]
    if "exclusion_depth" not in model:
        raise InputError(
            f"LAMMPS cannot exclude the pairs that {run.path} does. It takes those up to 1, 2 or 3 "
            "bonds apart, or whole molecules: fit again with such an exclude="
        )
    if not model["is_whole"]:
        warnings.warn(_NOT_WHOLE, stacklevel=3)
    if "evaluation/passed" in run and not run["evaluation/passed"]:
        warnings.warn(f"The model in {run.path} failed its check on fresh seeds.", stacklevel=3)
    tables = model["tables"]
    # The keyword of each table's section, in the order of LAMMPS's types.
    sections = {kind: _sections(model, kind) for kind in ("pair", *_KINDS)}
    found = {
        "in.lammps": _script(run, model, sections),
        "system.data": _data(model, "system", sections),
    }
    if "fitted_system" in model:
        found["fitted.data"] = _data(model, "fitted_system", sections)
    for kind, names in sections.items():
        if names:
            parts = (_section(keyword, tables[name]) for name, keyword in names.items())
            found[f"{kind}.table"] = _lines(["# UNITS: real", *itertools.chain(*parts)])
    for name, table in tables.items():
        stem = quote(name.replace(" ", "_"), safe="")
        while f"votca/{stem}.pot".lower() in map(str.lower, found):  # some disks ignore case
            stem += "_"
        rows = zip(table["x"], table["energy"], strict=True)
        found[f"votca/{stem}.pot"] = _lines(f"{x:.10g} {energy:.10g} i" for x, energy in rows)
    return found


def _sections(model: dict[str, Any], kind: str) -> dict[str, str]:
    def is_used(name: str, table: dict[str, Any]) -> bool:
        has_beads = np.isin(table["beads"], model["types"]).all()
        return bool(table["kind"] == kind and has_beads) and (
            kind == "pair" or name in model["system"]["items"]
        )

    used = [name for name, table in model["tables"].items() if is_used(name, table)]
    return {name: f"{kind.upper()}_{number}" for number, name in enumerate(used, 1)}


def _section(keyword: str, table: dict[str, Any]) -> list[str]:
    kind = str(table["kind"])
    unit = _ANGSTROMS if kind in ("pair", "bond") else math.degrees(1)
    energies = np.stack([table["energy"], table["force"] / unit]) / constants.calorie
    # LAMMPS takes no pair at r = 0, and a dihedral's two ends only once.
    kept = {"pair": slice(1, None), "dihedral": slice(-1)}.get(kind, slice(None))
    rows = np.column_stack([unit * table["x"], *energies])[kept]
    numbered = (f"{k} {x:.10g} {u:.10g} {f:.10g}" for k, (x, u, f) in enumerate(rows, 1))
    return ["", keyword, f"N {len(rows)}", "", *numbered]


def _data(model: dict[str, Any], which: str, sections: dict[str, dict[str, str]]) -> str:
    system = model[which]
    kinds, vectors = system["kind"], _ANGSTROMS * system["vectors"]
    # LAMMPS's cell is a lower triangle. A rotation takes it there, and never a reflection.
    vectors[2] *= np.sign(np.linalg.det(vectors))
    lower = np.linalg.cholesky(vectors @ vectors.T)
    position = _ANGSTROMS * system["position"] @ np.linalg.solve(vectors, lower)
    for row, column in ((2, 1), (2, 0), (1, 0)):  # the same lattice, with the least tilts
        lower[row] -= np.round(lower[row, column] / lower[column, column]) * lower[column]
    lists = {
        kind: [
            [number, *beads]
            for number, name in enumerate(sections[kind], 1)
            for beads in (system["items"][name] + 1).tolist()
        ]
        for kind in _KINDS
    }
    lines = ["A coarse-grained model from bptt_fit, in real units", "", f"{len(kinds)} atoms"]
    lines += [f"{len(lists[kind])} {kind}s" for kind in _KINDS]
    lines += [f"{len(model['types'])} atom types"]
    lines += [f"{len(sections[kind])} {kind} types" for kind in _KINDS]
    lines += [
        "",
        *(f"0 {side:.8g} {x}lo {x}hi" for x, side in zip("xyz", lower.diagonal(), strict=True)),
    ]
    if (tilts := lower[np.tril_indices(3, -1)]).any():
        lines += [f"{_row(tilts)} xy xz yz"]
    masses = np.bincount(kinds, system["mass"]) / np.bincount(kinds)
    named = enumerate(zip(masses, model["types"], strict=True), 1)
    lines += ["", "Masses", "", *(f"{k} {mass:.8g} # {_word(name)}" for k, (mass, name) in named)]
    images = np.floor(position @ np.linalg.inv(lower))
    rows = np.column_stack([system["molecule"] + 1, kinds + 1, position - images @ lower, images])
    tables = {"Atoms # molecular": rows.tolist()} | {f"{k.title()}s": lists[k] for k in _KINDS}
    for title, table in tables.items():
        if table:
            lines += ["", title, "", *(f"{k} {_row(row)}" for k, row in enumerate(table, 1))]
    return _lines(lines)


def _script(run: Run, model: dict[str, Any], sections: dict[str, dict[str, str]]) -> str:
    kelvin = float(run["model/kT"]) * constants.kilo / constants.R
    # LAMMPS's thermostat widens a stiff bond's distribution, by the square of the step.
    dt, depth = float(run["model/dt"]) / 2, float(model["exclusion_depth"])
    every = max(1, round(_INTERVAL / dt))
    steps = lambda time: every * round(time / _INTERVAL)
    lines = [
        "# A coarse-grained model from bptt_fit. Run it in this folder, as: lmp -in in.lammps",
        *([] if model["is_whole"] else [f"# {_NOT_WHOLE}"]),
        "# Set a variable as in: lmp -in in.lammps -var frames 1000",
        *(
            ["# fitted.data is the box in which the model was fitted."]
            if "fitted_system" in model
            else []
        ),
        "variable data index system.data",
        f"variable frames index {steps(_SAMPLING) // every}",
        "variable seed index 1",
        "",
        "units real",
        "atom_style molecular",
        f"special_bonds lj/coul {_row(np.arange(3) >= depth)}",
        "read_data ${data}",
        *(["neigh_modify exclude molecule/intra all"] if depth == math.inf else []),
        "",
    ]
    types, pairs = model["types"].tolist(), []
    beads = lambda name: model["tables"][name]["beads"]
    for kind, names in sections.items():
        if names:
            lines.append(f"{kind}_style table {'linear 4000' if kind == 'pair' else 'spline 1200'}")
        for number, (name, keyword) in enumerate(names.items(), 1):
            which = [number]
            if kind == "pair":
                pairs.append(which := sorted(types.index(x) + 1 for x in beads(name)))
            lines.append(f"{kind}_coeff {_row(which)} {kind}.table {keyword} # {_word(name)}")
    atmospheres = float(model.get("pressure", 0)) * constants.bar / constants.atm
    mover = f"nph iso {atmospheres:.6g} {atmospheres:.6g} 2000" if "pressure" in model else "nve"
    lines += [
        "",
        "neigh_modify delay 0 every 1 check yes",
        f"timestep {_FEMTOSECONDS * dt:.6g}",
        f"velocity all create {kelvin:.6g} ${{seed}}",
        f"fix move all {mover}",
        f"fix bath all langevin {kelvin:.6g} {kelvin:.6g} 1000 ${{seed}} zero yes",
        "thermo_style custom step temp press density pe",
        f"thermo {20 * every}",
        f"run {steps(_SETTLING)}",
        "",
        "reset_timestep 0",
        f"variable steps equal {every}*${{frames}}",
        f"dump frames all custom {every} trajectory.dump id mol type x y z ix iy iz",
    ]
    if pairs:
        lines += [
            f"compute rdf all rdf 200 {_row(np.ravel(pairs))}",
            f"fix rdf all ave/time {every} ${{frames}} ${{steps}} c_rdf[*] file rdf.out"
            " mode vector",
        ]
    return _lines([*lines, "run ${steps}"])


def _word(name: str) -> str:
    """For a comment, in which LAMMPS would still act on `&` and on quotes."""
    return quote(name, safe=" +-")


def _row(numbers: Iterable[Any]) -> str:
    return " ".join(f"{float(x):.10g}" for x in numbers)


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(lines) + "\n"
