"""Give a water run's exported table to LAMMPS, and compare that g(r) with the run's target."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import bptt_fit as bf
from bptt_fit.experiments.water import CUTOFF, KT, SIDE, WIDTH, N, R

FRAMES = 4096


def frames_from_lammps(run, folder):
    """Its reduced units are any consistent ones, so nm, ps and kJ/mol need no converting."""
    bf.export(run, folder / "water.table")
    start = run.read("evaluation/position", 0)
    script = [
        f"region cube block 0 {SIDE} 0 {SIDE} 0 {SIDE}\ncreate_box 1 cube\nmass 1 18.015",
        *(f"create_atoms 1 single {x} {y} {z} units box" for x, y, z in start),
        f"pair_style table spline 2000\npair_coeff 1 1 water.table PAIR_1_1 {CUTOFF}",
        "neighbor 0.1 bin\nneigh_modify every 1 delay 0\ntimestep 0.004",
        f"fix 1 all nve\nfix 2 all langevin {KT} {KT} 0.5 7\nrun 5000\nreset_timestep 0",
        "dump 1 all xyz 40 frames.xyz",
        f"run {40 * (FRAMES - 1)}\n",
    ]
    subprocess.run(
        ["lmp", "-screen", "none"], input="\n".join(script), text=True, cwd=folder, check=True
    )
    lines = np.array((folder / "frames.xyz").read_text().splitlines()).reshape(FRAMES, N + 2)
    return np.loadtxt(lines[:, 2:].ravel(), usecols=(1, 2, 3)).reshape(FRAMES, N, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="from bptt-fit run water")
    run = bf.load(parser.parse_args().run)
    with tempfile.TemporaryDirectory() as folder:
        frames = frames_from_lammps(run, Path(folder))
    miss = (
        bf.analysis.radial_distribution(frames, [SIDE] * 3, R, WIDTH) - run["evaluation/target_g"]
    )
    print(f"RMS {np.sqrt(np.mean(miss**2)):.4f}, at worst {abs(miss).max():.4f}")


if __name__ == "__main__":
    main()
