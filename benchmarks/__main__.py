"""Measure benchmarks, and print their tables. Run nothing else meanwhile. It needs Linux.

With no name it measures every table of docs/performance.md, which takes about three hours.
"""

import argparse
from pathlib import Path

from benchmarks import page, running

NAMES = (
    *("gradients", "lammps", "minima", "votca", "startup", "features", "cores", "particles"),
    *("estimators", "gallery", "verdicts", "designs", "defaults", "update_rules"),
    *("sweeps", "devices", "store", "kills", "gpu", "gpu_rehearsal", "gradients_thorough"),
)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("name", nargs="?", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, all of that one's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of the fits")
    parser.add_argument("--out", type=Path, default="runs/benchmarks", help="keeps the results")
    parser.add_argument("--resume", action="store_true", help="skip the cases that are kept")
    parser.add_argument("--write", action="store_true", help="put the tables on that page")
    options = parser.parse_args()
    if options.write and (options.cases or options.name not in (None, *page.names())):
        parser.error(f"--write takes a whole table of the page: {', '.join(page.names())}")

    for name in [options.name] if options.name else page.names():
        known = running.benchmark(name).CASES
        if unknown := [case for case in options.cases if case not in known]:
            parser.error(f"{name} has no case {unknown[0]!r}. It has: {', '.join(known)}")
        cases, folder = options.cases or known, options.out.absolute() / name
        results = [running.result(name, x, options.seeds, folder, options.resume) for x in cases]
        table = page.table(running.benchmark(name).HEADER, [x for r in results for x in r["rows"]])
        machines = "; ".join(sorted({result["machine"] for result in results}))
        print(f"\n{name}, on {machines}\n\n{table}\n", flush=True)
        if options.write:
            page.write(name, table, machines)


main()
