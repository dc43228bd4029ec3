"""Undifferentiated Lennard-Jones steps beside LAMMPS, on one core. It needs `lmp` on the path.

Both start from the same liquid and run constant-energy steps, rebuilding their lists whenever a
pair could be missed. LAMMPS computes in float64; its fastest skin counts.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import measure

STEPS = 500
SKINS = (0.2, 0.3, 0.45)

SCRIPT = """
units lj
read_data liquid.data
pair_style lj/cut/opt 2.5
pair_coeff 1 1 1.0 1.0
neighbor {skin} bin
neigh_modify every 1 delay 0 check yes
timestep {dt}
fix move all nve
thermo_style custom step pe
thermo_modify norm no format float %.12g
run {steps}
"""


def write_data(path, position, velocity, side):
    lines = ["liquid", "", f"{len(position)} atoms", "1 atom types"]
    lines += [f"0 {side!r} {axis}lo {axis}hi" for axis in "xyz"]
    lines += ["", "Masses", "", "1 1.0", "", "Atoms", ""]
    lines += [f"{k} 1 {x!r} {y!r} {z!r}" for k, (x, y, z) in enumerate(position.tolist(), 1)]
    lines += ["", "Velocities", ""]
    lines += [f"{k} {x!r} {y!r} {z!r}" for k, (x, y, z) in enumerate(velocity.tolist(), 1)]
    path.write_text("\n".join(lines) + "\n")


def lammps(folder, skin, dt):
    """The seconds in its loop, and the energy at the start."""
    script = SCRIPT.format(skin=skin, dt=dt, steps=STEPS)
    options = {"cwd": folder, "capture_output": True, "text": True, "check": True}
    log = subprocess.run(["lmp", "-log", "none"], input=script, **options).stdout
    found = re.search(r"Loop time of (\S+)", log), re.search(r"PotEng\s+0\s+(\S+)", log)
    return [float(match[1]) for match in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    measure.use_cores(1)

    import jax
    import numpy as np
    from systems import KT, lennard_jones

    from bptt_fit import md

    jax.config.update("jax_enable_x64", True)
    system = lennard_jones()
    interaction, side = system.interaction("fused"), system.box[0]
    state = jax.tree.map(lambda x: x[0], system.replicas(1, 1000))
    dynamics = md.nve(interaction, n=system.n, box=system.box, kT=KT, dt=system.dt)
    ours = {
        f"bptt_fit, {dtype}": partial(
            dynamics.advance,
            jax.tree.map(np.dtype(dtype).type, system.params),
            state.replace(position=state.position.astype(dtype)),
            STEPS,
        )
        for dtype in ("float32", "float64")
    }
    jax.block_until_ready([run() for run in ours.values()])
    energy = interaction.energy(system.params, state.position, box=system.box)

    times = {}
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder, "liquid.data"), state.position % side, state.momentum, side)
        for _ in range(rounds):
            for skin in SKINS:
                loop, theirs = lammps(folder, skin, system.dt)
                np.testing.assert_allclose(energy, theirs, rtol=1e-9)
                times.setdefault(f"LAMMPS, float64, skin {skin}", []).append(loop)
            for name, run in ours.items():
                times.setdefault(name, []).append(measure.seconds(run))

    medians = {name: statistics.median(values) for name, values in times.items()}
    best = min(value for name, value in medians.items() if name not in ours)
    rows = [[name, f"{1e6 * t / STEPS:,.0f}", f"{best / t:.2f}×"] for name, t in medians.items()]
    print(f"{measure.machine()}. {system.title}; the energies agree to 1e-9.\n")
    print(measure.table(["program", "µs a step", "against LAMMPS's best"], rows))


if __name__ == "__main__":
    main()
