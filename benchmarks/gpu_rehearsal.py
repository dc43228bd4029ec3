"""The `gpu` benchmark with no GPU: the CPU runs the code that one would. Its times mean nothing."""

from benchmarks import gpu

CASES, CORES, HEADER = gpu.CASES, gpu.CORES, gpu.HEADER


def rows(case, seeds):
    yield gpu.checked(gpu.Bench(rehearse=True), case)
