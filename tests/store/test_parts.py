"""Long runs, whose older rows lie in parts until they are finished."""

import pickle
import resource
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bptt_fit as bf
from bptt_fit.store import writer
from bptt_fit.store.header import Header

WIDTH = 2**15  # so that a part holds 7 rows
EMPTY = {
    "count": np.zeros(0, int),
    "deep": {
        "half": np.zeros((0, 2), ml_dtypes.bfloat16),
        "none": None,
        "wide": np.zeros((0, WIDTH)),
    },
    "text": np.zeros(0, "U4"),
}


def write(path, stop, finish=False, every=1):
    """Take the run at `path` to `stop` rows. Row k holds k throughout."""
    new = Header(path=path, id="0", experiment="toy", settings={}, seed=0)
    header = replace(new, iterations=bf.load(path).iterations) if path.exists() else new
    out = writer.Writer(header, EMPTY)
    for k in range(header.iterations, stop):
        out.append([k, k, k, f"σ{k}"])
        if (k + 1) % every == 0 or k + 1 == stop:
            out.commit(header, {"final_params": np.array(k + 1)})
    if finish:
        out.finish(replace(header, status="finished"), {"final_params": np.array(stop)})
    return bf.load(path)


def assert_whole(run, count):
    assert run.iterations == run.params == count
    assert run["count"].tolist() == run["deep/half"][:, 1].tolist() == list(range(count))
    assert run["deep/wide"][:, -1].tolist() == list(range(count))
    assert run["text"].tolist() == [f"σ{k}" for k in range(count)]


def test_a_commit_stays_small_and_no_published_file_changes(tmp_path):
    path = tmp_path / "run.h5"
    write(path, 10)
    before = {part: part.stat() for part in tmp_path.glob("*.parts/*")}
    assert_whole(write(path, 40), 40)
    assert before and all(
        part.stat().st_mtime_ns == was.st_mtime_ns for part, was in before.items()
    )
    assert path.stat().st_size < 1.1 * writer.PART_BYTES
    with h5py.File(path) as file:
        assert "count" not in file  # or the latest rows would pass for them all


def test_a_finished_run_is_one_file_and_can_be_extended(tmp_path):
    path = tmp_path / "run.h5"
    live = write(path, 20, every=20)
    finished = write(path, 25, finish=True)
    assert list(tmp_path.iterdir()) == [path]
    with h5py.File(path) as file:
        assert file["deep/wide"][:, 0].tolist() == list(range(25))
    assert_whole(write(path, 34, every=4), 34)
    assert_whole(write(path, 36, finish=True), 36)
    # What was loaded earlier is as it was, though its parts are gone and its file replaced.
    assert_whole(live, 20)
    assert_whole(finished, 25)
    assert live.shapes["deep/wide"] == (20, WIDTH) and list(live) == list(finished)
    assert pickle.loads(pickle.dumps(live)).iterations == 36


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    return write(tmp_path_factory.mktemp("live") / "run.h5", 24, every=24)


@given(st.slices(30) | st.integers(-24, 23))
def test_any_index_reads_as_numpy_would(live, index):
    assert live.read("count", index).tolist() == np.arange(24)[index].tolist()


def test_a_run_moved_without_its_parts_says_so(live, tmp_path):
    run = bf.load(shutil.copy(live.path, tmp_path / "moved.h5"))
    with pytest.raises(OSError, match=r"rename the folder moved\.h5\.parts with it"):
        run["count"]


@pytest.mark.extended
def test_a_reader_that_polls_never_sees_part_of_an_iteration(tmp_path):
    path, seen = tmp_path / "run.h5", set()
    code = "import sys, tests.store.test_parts as t; t.write(t.Path(sys.argv[1]), 60, finish=True)"
    with subprocess.Popen(
        [sys.executable, "-c", code, path], cwd=Path(__file__).parents[2]
    ) as process:
        while process.poll() is None:
            if path.exists():
                assert_whole(run := bf.load(path), run.iterations)
                seen.add(run.iterations)
    assert process.returncode == 0 and len(seen) > 3


@pytest.mark.parametrize("room", [3000, 600_000, 3_000_000], ids=["header", "commit", "merge"])
def test_a_full_disk_loses_nothing(tmp_path, room):
    path, usual = tmp_path / "run.h5", resource.getrlimit(resource.RLIMIT_FSIZE)
    write(path, 15, every=15)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))  # writes past it really fail
    try:
        with pytest.raises(OSError, match=r"cannot write .*saved before is intact"):
            write(path, 20, finish=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert_whole(bf.load(path), {3000: 15, 600_000: 16, 3_000_000: 20}[room])
    assert_whole(write(path, 20, finish=True), 20)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.extended
def test_killed_writers_lose_nothing_under_adam_kfac_and_lbfgs(tmp_path):
    code = (
        "import pathlib, sys; from benchmarks import kills\n"
        "for rule in kills.CASES: print(kills.stress(rule, 1, pathlib.Path(sys.argv[1]), 0))"
    )
    command, root = [sys.executable, "-c", code, tmp_path], Path(__file__).parents[2]
    printed = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    assert printed.stdout.count("'kills': 1") == 3
