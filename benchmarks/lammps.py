"""Plain steps, and a window's gradient, beside LAMMPS's plain steps on one core. It needs `lmp`.

Both start from the same liquid, and rebuild their lists whenever a pair could be missed. The plain
steps are at constant energy, and the window is Langevin's. LAMMPS computes in float64; its fastest
skin counts.
"""

import re
import subprocess
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks import measure
from benchmarks.models import MODELS
from benchmarks.systems import KT, SYSTEMS
from bptt_fit import md

CASES, CORES = ("lennard_jones", "melt", "water", "metal"), 1
HEADER = ("system", "LAMMPS, µs a step", "a step", "a gradient's step")
HEADER += ("a step, float64", "a gradient's, float64")
STEPS, WINDOW, ROUNDS = 300, 100, 3
SKINS = (0.2, 0.3, 0.45)

SCRIPT = """
atom_style {style}
read_data liquid.data
{interaction}
neighbor {skin} bin
neigh_modify every 1 delay 0 check yes
timestep {dt}
fix move all nve
thermo_style custom step pe
thermo_modify norm no format float %.12g
run {steps}
"""


def write_data(path, position, velocity, side, lists):
    rows = lambda array, *first: [
        " ".join(map(repr, (k, *first, *row))) for k, row in enumerate(array.tolist(), 1)
    ]
    lines = ["liquid", "", f"{len(position)} atoms", "1 atom types"]
    lines += [f"{len(x)} {name}s\n1 {name} types" for name, x in lists.items()]
    lines += [f"0 {side!r} {axis}lo {axis}hi" for axis in "xyz"]
    lines += ["\nMasses\n\n1 1.0\n\nAtoms\n", *rows(position, *((1, 1) if lists else (1,)))]
    lines += ["\nVelocities\n", *rows(velocity)]
    for name, indices in lists.items():
        lines += [f"\n{name.title()}s\n", *rows(indices + 1, 1)]
    path.write_text("\n".join(lines) + "\n")


def lammps(folder, **settings):
    """The seconds in its loop, and the energy at the start."""
    script = SCRIPT.format(steps=STEPS, **settings)
    options = {"cwd": folder, "capture_output": True, "text": True, "check": True}
    log = subprocess.run(["lmp", "-log", "none"], input=script, **options).stdout
    found = re.search(r"Loop time of (\S+)", log), re.search(r"PotEng\s+0\s+(\S+)", log)
    return [float(match[1]) for match in found]


def rows(case, seeds):
    jax.config.update("jax_enable_x64", True)
    system, folder = (SYSTEMS | MODELS)[case](), Path.cwd()
    interaction, side = system.interaction("fused"), system.box[0]
    states = system.replicas(1, 1000)
    state = jax.tree.map(lambda x: x[0], states)
    options = {"n": system.n, "box": system.box, "positions": state.position}
    plain = md.nve(interaction, kT=KT, dt=system.dt, **options)
    gradient, ours = jax.jit(system.gradient("fused", WINDOW)), []
    for dtype in (np.float32, np.float64):
        cast = lambda x, dtype=dtype: np.asarray(x, dtype) if np.asarray(x).dtype.kind == "f" else x
        params, one, all_ = jax.tree.map(cast, (system.params, state, states))
        ours += [partial(plain.advance, params, one, STEPS), partial(gradient, params, all_)]
    jax.block_until_ready([run() for run in ours])
    energy = interaction.energy(system.params, state.position, box=system.box)

    write_data(folder / "liquid.data", state.position % side, state.momentum, side, system.lists)
    settings = {"style": "angle" if system.lists else "atomic", "dt": system.dt}
    settings["interaction"] = system.lammps(folder)
    times = []
    for _ in range(ROUNDS):
        loops, energies = zip(*(lammps(folder, skin=x, **settings) for x in SKINS), strict=True)
        np.testing.assert_allclose(energy, energies, rtol=1e-7)
        times.append([*loops, *map(measure.seconds, ours)])
    each = 1e6 * np.median(times, 0) / ([STEPS] * len(SKINS) + [STEPS, WINDOW] * 2)
    best = each[: len(SKINS)].min()
    yield [system.title, f"{best:,.0f}", *(f"{x / best:.2f}" for x in each[len(SKINS) :])]
