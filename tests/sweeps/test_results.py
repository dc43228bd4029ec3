"""The table, the plots and the export, of runs that are made without a simulation."""

import csv
import itertools
from pathlib import Path

import numpy as np
import pytest

import bptt_fit as bf
from bptt_fit.cli import main
from bptt_fit.figure import Figure
from bptt_fit.store.header import Header
from bptt_fit.store.writer import Writer

TAGS = ["=$\\x$", "_b"]


def store(path, settings, seed, status="finished", **evaluation):
    header = Header(path=path, id="0", experiment="e", settings=settings, seed=seed, status=status)
    writer = Writer(header, {"loss": np.zeros((0, 1, 1)), "mean_loss": np.zeros(0)})
    for loss in (4.0, 2.0, 1.0 + seed):
        writer.append([loss, loss])
    checked = {name: np.asarray(value) for name, value in evaluation.items()}
    writer.commit(header, {"final_params": np.array(0.5), "evaluation": checked})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for index, (a, tag, seed) in enumerate(itertools.product([10, 2], TAGS, [0, 1])):
        status = "failed" if index == 3 else "finished"
        settings, y = {"a": a, "tag": tag, "box": [1, 2]}, a + 2 * seed + 100 * (tag == "_b")
        store(folder / f"{index}.h5", settings, seed, status, y=y, many=[1, 2])
    return folder


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()  # a label that is read as mathematics fails only here


def test_a_folder_is_a_sequence_of_runs_in_the_order_of_their_settings(folder):
    runs = bf.load(folder)
    assert [(run.settings["a"], run.seed) for run in runs[3:5]] == [(2, 1), (10, 0)]
    assert repr(runs).endswith("8 members, 7 finished, 1 failed>")
    table = runs.table()
    assert list(table.loss[:2]) == [1, 2] and set(table.box) == {(1, 2)} and "many" not in table


def test_no_column_hides_another():
    store(Path("a.h5"), {"seed": 5, "radius": 2}, 1, radius=2.5, loss=7)
    row = bf.load(".").table().iloc[0]
    assert (row["settings/seed"], row.seed, row.radius, row["evaluation/radius"]) == (5, 1, 2, 2.5)
    assert (row.loss, row["evaluation/loss"], row["params"]) == (2, 7, 0.5)


def test_a_damaged_file_is_a_failed_row_and_an_empty_folder_is_no_sweep():
    with pytest.raises(FileNotFoundError, match="no runs"):
        bf.load(".")
    store(Path("a.h5"), {}, 0)
    Path("b.h5").write_bytes(Path("a.h5").read_bytes()[:999])
    assert len(runs := bf.load(".")) == 1
    assert "cut short" in runs.table().set_index("file").cause["b.h5"]


def test_a_scan_has_a_line_for_each_other_setting_and_leaves_failures_out(folder, ax):
    bf.plot.scan(bf.load(folder), "a", "y", ax)
    first, second = ax.containers
    np.testing.assert_array_equal(first[0].get_xydata(), [[2, 3], [10, 11]])
    np.testing.assert_allclose(first[2][0].get_segments()[0][:, 1], [3 - 2**0.5, 3 + 2**0.5])
    np.testing.assert_array_equal(second[0].get_xydata(), [[2, 103], [10, 110]])
    assert ax.get_legend().get_texts()[1].get_text() == 'tag="_b"'
    assert ax.get_title("right") == "1 of 8 members have no result"


def test_a_heat_map_holds_the_means(folder, ax):
    bf.plot.heat_map(bf.load(folder).table(), "a", "tag", "y", ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), [[3, 11], [103, 110]])
    assert [label.get_text() for label in ax.get_yticklabels()] == TAGS


def test_losses_share_a_colour_over_seeds(folder, ax):
    bf.plot.losses(bf.load(folder), ax)
    assert [line.get_color() for line in ax.lines] == [f"C{k // 2}" for k in range(8)]
    assert list(ax.lines[1].get_ydata()) == [4, 2, 2]


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        ("scan", ["b", "y"], "not among the settings"),
        ("scan", ["a", "z"], "not among the results"),
        ("heat_map", ["a", "box", "y"], "tag varies too"),
    ],
)
def test_a_plot_refuses_what_it_cannot_show(folder, plot, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(bf.plot, plot)(bf.load(folder), *arguments)


def test_the_commands_show_and_export_the_table(folder, capsys):
    assert main(["show", str(folder)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-9].split()[:4] == ["a", "tag", "seed", "status"]
    assert main(["export", str(folder), "table.csv"]) == 0
    rows = list(csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines()))
    assert (len(rows), rows[0]["tag"], rows[0]["y"]) == (8, "'" + TAGS[0], "2")
    assert main(["export", str(folder), "table.xyz"]) == 2
