"""JAX's cache of compiled programs, as a fit sets it up."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax._src.compilation_cache import compress_executable

import bptt_fit as bf
from bptt_fit import cache
from tests.sweeps import walk

PROGRAM = """
import jax
from bptt_fit.cache import keep_compiled_code

keep_compiled_code()
jax.monitoring.register_event_listener(lambda event, **_: print(event.rsplit("/")[-1]))
jax.jit(lambda x: x + 1)(1.0)
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BPTT_FIT_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(bf.__file__).parents[1]))


def test_entries_cut_short_are_removed_and_whole_ones_kept(tmp_path):
    whole = compress_executable(os.urandom(1000))
    (tmp_path / "whole-cache").write_bytes(whole)
    for length in (0, 3, 500, len(whole) - 1):  # each after the check that followed the last
        (tmp_path / "cut-cache").write_bytes(whole[:length])
        cache._remove_damaged.__wrapped__(tmp_path)
        assert [path.name for path in tmp_path.glob("*-cache")] == ["whole-cache"]


@pytest.mark.extended
def test_a_program_whose_entry_was_cut_short_is_compiled_once_more():
    run = lambda: subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()
    assert "cache_misses" in run()
    (entry,) = Path("xla").glob("jit__lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert "cache_hits" not in run()
    assert "cache_hits" in run()


SCRIPT = """
import sys, jax
import bptt_fit as bf
from bptt_fit import md
from bptt_fit.kernels import compiler

DEPTH, CUTOFF, KT, TARGET = map(float, sys.argv[2:])

def experiment():
    well = lambda params, r: DEPTH * (r - params["r0"]) ** 2 * (CUTOFF - r) ** 2
    pairs = md.pair(well, cutoff=CUTOFF, check_cutoff=False)
    dynamics = md.langevin(pairs, n=8, box=(6.0, 6.0), kT=KT, dt=0.01)
    loss = lambda params, state: (state.position.var() - TARGET) ** 2
    simulation = bf.truncated_bptt(dynamics, loss, windows=1, steps_per_window=4)
    rule = bf.optim.auto()
    step = bf.fit_bptt(simulation, rule.update)
    return bf.Experiment(step, {"r0": 1.1}, rule.init, dynamics.init, replicas=2)

print(bf.train(experiment, 1, sys.argv[1], quiet=True)["mean_loss"][0])
"""


@pytest.mark.extended
def test_a_script_with_other_numbers_compiles_no_kernel_and_no_iteration(monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "1")  # as importing JAX leaves it
    Path("fit.py").write_text(SCRIPT)

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "fit.py", *arguments], capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        kinds = "kernels/*.so", "xla/jit_iterate*", "xla/jit_supply*", "xla/jit__potential*"
        return float(done.stdout), {path for kind in kinds for path in Path().glob(kind)}

    first, built = run("a.h5", "3.3", "2.4", "0.7", "1.7")
    second, kept = run("b.h5", "5.1", "2.6", "0.9", "6.5")
    assert {path.parent.name for path in built} == {"kernels", "xla"}
    assert kept == built
    monkeypatch.setenv("BPTT_FIT_CACHE", str(Path("empty").absolute()))
    assert first != second == run("c.h5", "5.1", "2.6", "0.9", "6.5")[0]


def test_a_fit_uses_the_cache_and_leaves_jax_as_it_was():
    before = dict(jax.config.values)
    bf.train(walk.experiment, 1, "run.h5", quiet=True)
    entries = set(Path("xla").glob("*-cache"))
    jax.jit(lambda x: x * 17 - 3)(1.0)
    assert entries and set(Path("xla").glob("*-cache")) == entries
    assert jax.config.values == before


def test_a_users_own_cache_wins(tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "mine"))
    with cache.compiled_code_kept():
        assert jax.config.jax_compilation_cache_dir == str(tmp_path / "mine")
    assert jax.config.jax_compilation_cache_dir == str(tmp_path / "mine")


@pytest.mark.extended
def test_a_member_that_loads_a_cached_program_logs_nothing(monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "1")  # as importing JAX leaves it

    runs = bf.sweep(walk.experiment, 2, "scan", seeds=range(2), workers=1, quiet=True)
    assert len(runs) == 2 and list(Path("xla").glob("*-cache"))
    assert [log.read_text() for log in Path("scan").glob("*.log")] == []
