"""The cache, and what happens where the fused back end cannot be had."""

import os
import shutil
import subprocess
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bptt_fit import md
from bptt_fit.execution import Program
from bptt_fit.kernels import backends, compiler
from bptt_fit.kernels.graph import UnsupportedError

SOURCE = '#define BPTT_REAL float\n#include "routine.h"\nBPTT_EXPORT int answer() { return 42; }\n'
PAIR = np.array([[0.0, 0.0], [1.5, 0.0]], np.float32)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and a compiler that logs its calls."""
    wrapper = tmp_path / "logging compiler"
    wrapper.write_text(
        f'#!/bin/sh\necho call >> "$0.log"\nsleep 0.5\nexec {shutil.which("c++")} "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{wrapper}'")
    monkeypatch.setenv("BPTT_FIT_CACHE", str(tmp_path / "a $cache [1]"))
    return tmp_path / "a $cache [1]"


def calls(cache):
    return len((cache.parent / "logging compiler.log").read_text().split())


def ask(python):
    return python(
        f"from bptt_fit.kernels import compiler; print(compiler.library({SOURCE!r}).answer())"
    )


@pytest.mark.extended
def test_processes_that_ask_at_once_compile_once(cache, python):
    processes = [ask(python) for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == ["42\n"] * 3
    assert compiler.library(SOURCE).answer() == 42
    assert calls(cache) == 1


@pytest.mark.extended
def test_a_damaged_library_is_built_again(cache, python):
    assert ask(python).communicate()[0] == "42\n"
    (library,) = cache.rglob("*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert compiler.library(SOURCE).answer() == 42
    assert calls(cache) == 2


def test_a_cache_that_cannot_be_written_is_reported(cache):
    cache.write_text("a file, where the folder should be")
    with pytest.warns(UserWarning, match="Set BPTT_FIT_CACHE to a writable folder"):
        assert compiler.library(SOURCE).answer() == 42


def test_a_read_only_cache_serves_what_it_has(cache, monkeypatch):
    compiler.library(SOURCE)

    def refuse(*args, **options):  # permissions do not stop a test that runs as root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("pathlib.Path.mkdir", refuse)
    assert compiler.library(SOURCE).answer() == 42


def test_numbers_and_sizes_do_not_recompile(monkeypatch):
    def step(n, side, kT, dt, mass, depth, reach):
        interaction = md.pair(lambda p, r: p * depth * (reach - r) ** 2, cutoff=reach)
        dynamics = md.langevin(interaction, n=n, box=(side, side), kT=kT, dt=dt, mass=mass)
        return dynamics.step(1.0, dynamics.init(jax.random.key(0), 1.0))

    step(4, 5.0, 1.0, 0.01, 1.0, 3.0, 2.2)
    monkeypatch.setattr(compiler, "library", lambda source: pytest.fail(source))
    assert np.isfinite(step(9, 7.0, 0.3, 0.02, 2.5, 4.0, 2.7).position).all()


WIDE = np.full((150, 150), 1 / 150, np.float32)

OBSTACLES = {
    "`lgamma`": (lambda p, r: p * jax.lax.lgamma(r), None),
    "`while`": (lambda p, r: p * r * jax.lax.while_loop(lambda k: k < r, lambda k: k + 1, 0), None),
    "limit is 20,000|more than 60,000": (
        lambda p, r: jnp.sum(p * WIDE @ jnp.sin(r * np.arange(150))),
        None,
    ),
    "was not found": (lambda p, r: p * r**7, "no-such-compiler"),
    "failed": (lambda p, r: p * r**9, "c++ --no-such-flag"),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_auto_falls_back_and_says_why_once_and_fused_refuses(monkeypatch, cause):
    fn, command = OBSTACLES[cause]
    monkeypatch.setattr(backends, "_reported", set())
    if command:
        monkeypatch.setenv("CXX", command)

    def energy(backend):
        return md.pair(fn, cutoff=2.0, backend=backend).energy(2.0, PAIR, box=(9, 9))

    with pytest.warns(UserWarning, match=f"slower.*({cause})") as caught:
        values = [energy("auto"), energy("auto")]
    assert len(caught) == 1
    np.testing.assert_allclose(values, fn(2.0, jnp.float32(1.5)), rtol=1e-3)
    with pytest.raises(ValueError, match=f'({cause}).*backend="xla"'):
        energy("fused")
    with warnings.catch_warnings(action="error"):
        assert energy("xla") == values[0]


@pytest.mark.extended
def test_a_routine_that_fails_while_xla_compiles_falls_back_too(monkeypatch):
    build = compiler.library

    def fail_late(source):
        if "bptt_routine" not in source:
            return build(source)
        time.sleep(0.3)
        raise UnsupportedError("the compiler was killed")

    monkeypatch.setattr(backends, "_reported", set())
    monkeypatch.setattr(compiler, "library", fail_late)
    energy = md.pair(lambda p, r: p * r**11, cutoff=2.0).energy
    with pytest.warns(UserWarning, match="slower.*was killed"):
        found = Program(lambda p: energy(p, PAIR, box=(9, 9)))(np.float32(2))
    assert found == pytest.approx(2 * 1.5**11)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts Linux's threads")
def test_threads_outlive_a_call_and_serve_several_callers(monkeypatch):
    dynamics = md.langevin(
        md.pair(lambda p, r: p * (2 - r) ** 2, cutoff=2.0), n=40, box=(9, 9), kT=1.0, dt=0.01
    )
    start = jax.vmap(dynamics.init, (0, None))(jax.random.split(jax.random.key(0), 7), 1.0)
    compiled = jax.jit(jax.vmap(lambda state: dynamics.advance(1.0, state, 50).position))
    run = lambda _=None: np.asarray(compiled(start))
    threads = lambda: set(Path("/proc/self/task").iterdir())
    monkeypatch.setenv("BPTT_FIT_THREADS", "1")
    alone, before = run(), threads()
    monkeypatch.setenv("BPTT_FIT_THREADS", "7")
    run()
    assert (helpers := threads() - before)
    with ThreadPoolExecutor(3) as callers:
        assert all((found == alone).all() for found in callers.map(run, range(30)))
    assert helpers <= threads()


@pytest.mark.extended
@pytest.mark.parametrize("real", ["float", "double"])
@pytest.mark.parametrize("target", ["x86-64", "sandybridge", "haswell", "skylake-avx512"])
def test_the_headers_compile_for_other_vector_widths(real, target):
    if "-march=native" not in compiler.compiler_command():
        pytest.skip("these are x86 targets")
    source = f'#define BPTT_REAL {real}\n#include "noise.h"\n#include "replica.h"\n'
    source += "void run(bptt::Replica& replica, bptt::Member& member) { replica.run(member); }\n"
    source += "auto draw(const bptt::Call& call) { return bptt::normals(call, 0, 0, 1); }\n"
    flags = [
        f"-march={target}",
        "-O0",
        "-c",
        "-o",
        os.devnull,
        "-I",
        str(compiler._HEADERS),
        "-x",
        "c++",
        "-",
    ]
    result = subprocess.run(
        [*compiler.compiler_command(), *flags], input=source, text=True, capture_output=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="affinity masks are Linux's")
def test_threads_follow_the_affinity_mask(monkeypatch):
    monkeypatch.delenv("BPTT_FIT_THREADS", raising=False)
    budget = compiler.library(
        '#define BPTT_REAL float\n#include "routine.h"\n#include "team.h"\n'
        "BPTT_EXPORT int budget() { return bptt::thread_budget(); }\n"
    ).budget
    allowed = os.sched_getaffinity(os.getpid())
    assert budget() == len(allowed)
    try:
        os.sched_setaffinity(os.getpid(), [min(allowed)])
        assert budget() == 1
    finally:
        os.sched_setaffinity(os.getpid(), allowed)
