import errno
import os

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bptt_fit as bf
from bptt_fit.store import tree
from bptt_fit.store.files import sole_writer
from bptt_fit.store.header import FORMAT_VERSION, Header
from bptt_fit.store.writer import Writer


def stored(path, data, **header):
    header = {"id": "0", "experiment": "toy", "settings": {}, "seed": 0} | header
    header = Header(path=path, **header)
    Writer(header, {}).commit(header, data)
    return bf.load(path)


def spelled(node):
    """A tree in a form whose equality sees order, container types and dtypes."""
    if isinstance(node, dict):
        return [(key, spelled(child)) for key, child in node.items()]
    if isinstance(node, list | tuple):
        return type(node), [spelled(child) for child in node]
    return None if node is None else (node.dtype, node.shape, node.tolist())


dtypes = st.sampled_from([bool, np.uint32, np.float32, np.float64, ml_dtypes.bfloat16, "U3"])
arrays = st.builds(np.full, st.sampled_from([(), (1,), (2, 3)]), st.just(1.5), dtypes)
names = st.text() | st.sampled_from(["", ".", "..", "a/b", "a%2Fb", "%", "\0", "\udcff", "σ"])
trees = st.recursive(
    arrays | st.none(),
    lambda below: (
        st.lists(below, max_size=3)
        | st.tuples(below, below)
        | st.dictionaries(names, below, max_size=3)
        | st.dictionaries(st.integers(), below, max_size=3)
    ),
    max_leaves=8,
)


@given(trees)
def test_any_tree_round_trips(tmp_path_factory, params):
    path = tmp_path_factory.getbasetemp() / "tree.h5"
    stored(path, {"final_params": params})
    assert spelled(bf.load(path).params) == spelled(params)


def test_awkward_names_stay_distinct(tmp_path):
    keys = ["", ".", "..", "a/b", "a%2Fb", "%", "\0", "\udcff", "σ"]
    params = {key: np.array(index) for index, key in enumerate(keys)}
    stored(tmp_path / "run.h5", {"params": params})
    run = bf.load(tmp_path / "run.h5")
    assert run["params"] == params
    assert [run[path] for path in run] == list(range(len(keys)))


def test_long_lists_and_long_settings_survive(tmp_path):
    settings = {"a/b": "=$'\"" * 20_000, "λ": [1, None]}
    stored(tmp_path / "run.h5", {"x": [np.array(i) for i in range(12)]}, settings=settings)
    run = bf.load(tmp_path / "run.h5")
    assert run["x"] == list(range(12))
    assert run.settings == settings


def test_plain_h5py_sees_bfloat16_values(tmp_path):
    stored(tmp_path / "run.h5", {"x": np.array([1.5, -2], ml_dtypes.bfloat16)})
    with h5py.File(tmp_path / "run.h5") as file:
        assert file["x"][:].tolist() == [1.5, -2]


def test_a_missing_path_lists_what_is_there(tmp_path):
    run = stored(tmp_path / "run.h5", {"params": {"depth": np.zeros(2)}})
    assert "params/depth" in run
    assert "params/dept" not in run
    with pytest.raises(KeyError, match="depth"):
        run["params/dept"]


def test_what_cannot_be_stored_is_refused_before_writing(tmp_path):
    deep = np.zeros(1)
    for _ in range(tree.MAX_DEPTH + 1):
        deep = [deep]
    with pytest.raises(ValueError, match="levels deep"):
        stored(tmp_path / "run.h5", {"x": deep})
    with pytest.raises(ValueError, match="x/y, of dtype object"):
        stored(tmp_path / "run.h5", {"x": {"y": np.array(object())}})
    assert not list(tmp_path.iterdir())


def test_load_says_why_a_path_is_no_run(tmp_path):
    path = tmp_path / "run.h5"
    with pytest.raises(FileNotFoundError):
        bf.load(path)
    with pytest.raises(OSError, match="is a folder"):
        bf.load(tmp_path)
    h5py.File(path, "w").close()
    with pytest.raises(OSError, match="not a bptt_fit run"):
        bf.load(path)
    stored(path, {"loss": np.zeros(1000)})
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = FORMAT_VERSION + 1
    with pytest.raises(OSError, match=f"format version {FORMAT_VERSION + 1}.*upgrade"):
        bf.load(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(OSError, match=r"not a readable.*cut short"):
        bf.load(path)


def test_a_failure_to_sync_leaves_the_last_save(tmp_path, monkeypatch):
    run = stored(tmp_path / "run.h5", {"loss": np.zeros(1)})

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*intact"):
        stored(run.path, {"loss": np.ones(1)})
    assert bf.load(run.path)["loss"] == 0
    assert list(tmp_path.iterdir()) == [run.path]


def test_an_open_reader_keeps_its_version(tmp_path):
    stored(tmp_path / "run.h5", {"loss": np.zeros(1)})
    with h5py.File(tmp_path / "run.h5") as reader:
        stored(tmp_path / "run.h5", {"loss": np.ones(2)})
        assert reader["loss"][:].tolist() == [0]
        assert bf.load(tmp_path / "run.h5")["loss"].tolist() == [1, 1]


def test_one_writer_at_a_time_under_any_name(tmp_path):
    path, link = tmp_path / "run.h5", tmp_path / "link.h5"
    link.symlink_to(path)
    with sole_writer(path), pytest.raises(OSError, match="another process"), sole_writer(link):
        pass
    with sole_writer(link):
        stored(link, {})
    assert link.is_symlink()
    assert sorted(tmp_path.iterdir()) == [link, path]
