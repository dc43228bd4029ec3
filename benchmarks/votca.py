"""The time to coarse-grain hexane, beside VOTCA with LAMMPS, on two cores.

Both get the same curves, 150 molecules, cutoff and time step. A model is done when a long
simulation of it has every g(r) within an RMS of 0.012, and the bond and the angle within 1% of
their peaks. That simulation is off the clock. Our time runs from the command, with empty caches, to
the last iteration. VOTCA's model is checked after 1, 2, 4 and 10 times as long. It needs Debian's
`votca`, `votca-tutorials` and `lammps`.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

import bptt_fit as bf
from bptt_fit import cg

CASES, CORES = ("hexane",), 2
HEADER = "method", "seconds", "iterations", "worst miss"
TUTORIAL = Path("/usr/share/votca/csg-tutorials/hexane/ibi_all")
LIMITS = {"A-A": 0.012, "A-B": 0.012, "B-B": 0.012, "bond": 0.01, "angle": 0.01}
GRIDS = dict.fromkeys(["A-A", "A-B", "B-B"], (0.3, 1.1, 0.01))
GRIDS |= {"bond": (0.204, 0.28, 0.002), "angle": (1.6, 3.14, 0.02)}
KT, CHECKED_STEPS = 2.494, 120_000
STEPS = 30_000  # in one of VOTCA's iterations

OURS = """
from dataclasses import replace
from pathlib import Path

from bptt_fit import cg

def experiment():
    system = cg.read_system("beads.data", kT=2.494)
    types = {"A": "1", "B": "2"}
    pairs = "AA", "AB", "BB"
    targets = [cg.rdf(types[a], types[b], f"{a}-{b}.tgt", cutoff=1.1) for a, b in pairs]
    targets += [cg.bond("1", "2", "bond.tgt"), cg.angle("1", "2", "1", "angle.tgt")]
    built = cg.fit(system, targets, dt=0.004)

    def evaluate(params, key):
        Path("fitted").touch()
        return built.evaluate(params, key)

    return replace(built, evaluate=evaluate)
"""
LAMMPS = """
units real
atom_style molecular
special_bonds lj 0 0 0
read_data beads.data
pair_style table linear 1000
pair_coeff 1 1 A-A.table VOTCA 11
pair_coeff 1 2 A-B.table VOTCA 11
pair_coeff 2 2 B-B.table VOTCA 11
bond_style table linear 1000
bond_coeff 1 bond.table VOTCA
angle_style table linear 1000
angle_coeff 1 angle.table VOTCA
neighbor 1.5 bin
neigh_modify delay 0
timestep 4
velocity all create 300 ${seed}
fix 1 all nve
fix 2 all langevin 300 300 1000 ${seed}
run 1250
dump 1 all custom 25 traj.dump id type x y z
run ${steps}
"""
TOPOLOGY = """<topology><molecules><molecule name="HEX" nmols="150" nbeads="3">
<bead name="A1" type="A" mass="29.062" q="0"/><bead name="B" type="B" mass="28.054" q="0"/>
<bead name="A2" type="A" mass="29.062" q="0"/></molecule></molecules><bonded>
<bond><name>bond</name><beads>HEX:A1 HEX:B HEX:B HEX:A2</beads></bond>
<angle><name>angle</name><beads>HEX:A1 HEX:B HEX:A2</beads></angle></bonded></topology>"""
# Each bead stands for itself. VOTCA tells a bond from an angle only by such a file.
MAPPING = """<cg_molecule><name>HEX</name><ident>HEX</ident><topology><cg_beads>
<cg_bead><name>A1</name><type>A</type><mapping>one</mapping><beads>1:HEX:A1</beads></cg_bead>
<cg_bead><name>B</name><type>B</type><mapping>one</mapping><beads>1:HEX:B</beads></cg_bead>
<cg_bead><name>A2</name><type>A</type><mapping>one</mapping><beads>1:HEX:A2</beads></cg_bead>
</cg_beads><cg_bonded><bond><name>bond</name><beads>A1 B B A2</beads></bond>
<angle><name>angle</name><beads>A1 B A2</beads></angle></cg_bonded></topology>
<maps><map><name>one</name><weights>1</weights></map></maps></cg_molecule>"""


def from_tutorial(folder):
    """The curves of all-atom hexane, from VOTCA's tutorial."""
    system = cg.read_system(TUTORIAL / "conf.gro", TUTORIAL / "topol.top", kT=KT, molecules=150)
    write_system(folder, system)
    for name, (low, high, step) in GRIDS.items():
        x = np.arange(low, high + step / 2, step)
        y = np.interp(x, *np.loadtxt(TUTORIAL / f"{name}.dist.tgt", usecols=(0, 1), unpack=True))
        y /= 1 if "-" in name else y.sum() * step
        np.savetxt(folder / f"{name}.tgt", np.column_stack([x, y]), "%.8g %.8g i")


def numbered_rows(*columns):
    numbered = enumerate(np.column_stack(columns), 1)
    return "".join(f"{k} {' '.join(f'{x:g}' for x in row)}\n" for k, row in numbered)


def write_system(folder, system):
    kinds, side = 1 + (system.types == "B"), 10 * system.box[0]
    (folder / "beads.data").write_text(
        "hexane\n\n450 atoms\n300 bonds\n150 angles\n2 atom types\n1 bond types\n1 angle types\n\n"
        + "".join(f"0 {side} {x}lo {x}hi\n" for x in "xyz")
        + f"\nMasses\n\n{numbered_rows([29.062, 28.054])}"
        + f"\nAtoms\n\n{numbered_rows(system.molecule + 1, kinds, 10 * system.position)}"
        + f"\nBonds\n\n{numbered_rows(np.ones(300), system.bonds + 1)}"
        + f"\nAngles\n\n{numbered_rows(np.ones(150), system.angles + 1)}"
    )
    (folder / "topol.xml").write_text(TOPOLOGY)
    (folder / "settings.xml").write_text(settings())


def measure_curves(folder, trajectory, suffix):
    command = f"csg_stat --top topol.xml --trj {trajectory} --options settings.xml --ext {suffix}"
    subprocess.run([*command.split(), "--nt", "2"], cwd=folder, check=True, capture_output=True)


def xml(**fields):
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


def settings():
    """Iterative Boltzmann inversion of all five potentials at once, VOTCA's quickest way here."""
    found = ""
    for name, (low, high, step) in GRIDS.items():
        is_pair = "-" in name
        begin, end = {"bond": (0.15, 0.35), "angle": (0, 3.14159265359)}.get(name, (0.2, 1.1))
        table = xml(
            table=f"{name}.table",
            scale=10,
            y_scale=0.239006,
            table_bins=0.25 if name == "angle" else step / 5,
        )
        table += xml(table_begin=begin, table_end=end)
        inverse = xml(target=f"{name}.tgt", lammps=table)
        # Without smoothing, the noise in a bond's update makes the next simulation blow up.
        inverse += xml(post_update="smooth")
        types = xml(type1=name[0], type2=name[2]) if is_pair else ""
        entry = xml(name=name, min=low, max=high, step=step, inverse=inverse) + types
        found += xml(**{"non-bonded" if is_pair else "bonded": entry})
    lammps = xml(script="in.lammps", topol="topol.xml", traj="traj.dump", command="./simulate")
    inverse = xml(
        kBT=KT, map="mapping.xml", program="lammps", lammps=lammps, initial_configuration="maindir"
    )
    inverse += xml(filelist="beads.data in.lammps topol.xml simulate", iterations_max=1000)
    inverse += xml(method="ibi")
    return xml(cg=found + xml(inverse=inverse + xml(simulation=xml(tasks=2))))


def worst(source, step):
    """The largest miss of the model in a `step`'s folder, in units of its limit."""
    for table in step.glob("*.table"):
        shutil.copy(table, source)
    (source / "in.lammps").write_text(LAMMPS)
    subprocess.run(lammps(CHECKED_STEPS), shell=True, cwd=source, check=True, capture_output=True)
    measure_curves(source, "traj.dump", "found")
    misses = []
    for name, limit in LIMITS.items():
        wanted, found = (np.loadtxt(source / f"{name}.{x}", usecols=1) for x in ("tgt", "found"))
        scale = 1 if "-" in name else wanted.max()
        misses.append(np.sqrt(np.mean((found - wanted)[wanted > 0] ** 2)) / scale / limit)
    print(
        step.name, *(f"{k} {x:.2f}" for k, x in zip(LIMITS, misses, strict=True)), file=sys.stderr
    )
    return max(misses)


def lammps(steps):
    mpi = "mpirun --allow-run-as-root --oversubscribe --mca btl self,vader -np 2"
    return f"{mpi} lmp -in in.lammps -var steps {steps} -var seed $$"


def ours(folder):
    (folder / "beads.py").write_text(OURS)
    command = [Path(sys.executable).with_name("bptt-fit"), "run", "beads.py", "--out", "run.h5"]
    caches, start = os.environ | {"BPTT_FIT_CACHE": str(folder / "cache")}, time.time()
    subprocess.run(command, cwd=folder, env=caches, check=True)
    seconds, run = (folder / "fitted").stat().st_mtime - start, bf.load(folder / "run.h5")
    limit = lambda name: LIMITS["A-A" if name.startswith("pair") else "bond"]
    return (
        seconds,
        run.iterations,
        max(x["miss"] / limit(k) for k, x in run["evaluation/targets"].items()),
    )


def theirs(source, folder, our_seconds):
    """The seconds, the iterations and the miss, at each check."""
    folder.mkdir()
    for name in ("beads.data", "topol.xml", *(f"{name}.tgt" for name in LIMITS)):
        shutil.copy(source / name, folder)
    (folder / "settings.xml").write_text(settings())
    (folder / "in.lammps").write_text(LAMMPS)
    (folder / "mapping.xml").write_text(MAPPING)
    (folder / "simulate").write_text(f"#!/bin/sh\n{lammps(STEPS)}\n")
    (folder / "simulate").chmod(0o755)
    command, quiet = ["csg_inverse", "--options", "settings.xml"], subprocess.DEVNULL
    started = lambda: sorted(folder.glob("step_*/log.lammps"))
    # On an error it ends its whole process group, so it needs one of its own.
    with subprocess.Popen(command, cwd=folder, stdout=quiet, start_new_session=True) as run:
        try:
            seconds = 0
            for factor in (1, 2, 4, 10):
                start = time.perf_counter()
                time.sleep(max(0, factor * our_seconds - seconds))
                before = started()
                while (now := started()) == before:  # until the next tables are ready
                    if run.poll() is not None:
                        raise SystemExit((folder / "inverse.log").read_text()[-2000:])
                    time.sleep(0.2)
                seconds += time.perf_counter() - start
                with paused(run):
                    miss = worst(source, now[-1].parent)
                yield seconds, len(now) - 1, miss
                if miss <= 1:
                    break
        finally:
            if run.poll() is None:
                os.killpg(run.pid, signal.SIGTERM)


@contextmanager
def paused(run):
    """MPI's ranks leave the process group, so each descendant is stopped by itself."""
    family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    for process in family:
        process.suspend()
    try:
        yield
    finally:
        for process in family:
            process.resume()


def rows(case, seeds):
    from_tutorial(folder := Path.cwd())
    shown = lambda seconds, iterations, miss: (f"{seconds:.0f}", iterations, f"{miss:.2f}")
    found = ours(folder)
    yield "`cg.fit`, from empty caches", *shown(*found)
    for check in theirs(folder, folder / "votca", found[0]):
        yield "VOTCA", *shown(*check)
