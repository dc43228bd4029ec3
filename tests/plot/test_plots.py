import io

import numpy as np
import pytest
from matplotlib.animation import PillowWriter
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from PIL import Image

import bptt_fit as bf
from bptt_fit import md, plot
from bptt_fit.cli import main
from tests.stored import FORMAT_1, altered, ellipsoids


@pytest.fixture(scope="module")
def run():
    return bf.load(FORMAT_1)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_the_loss_has_a_band_of_two_standard_errors(run, ax):
    assert plot.loss(run, ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), run["mean_loss"])
    band = ax.collections[0].get_paths()[0].vertices
    error = run["loss"][3].mean(1).std(ddof=1) / 2
    assert np.ptp(band[band[:, 0] == 3, 1]) == pytest.approx(4 * error, rel=1e-4)


def test_parameters_and_their_bounds(run, ax):
    assert plot.parameters(run, ax, names=["depth"]) is ax
    assert_allclose(ax.lines[1].get_ydata(), run["params/depth"][:, 1])
    assert {round(line.get_ydata()[0], 3) for line in ax.lines[3:]} == {0.9, 2}
    with pytest.raises(ValueError, match="among"):
        plot.parameters(run, ax, names=["dept"])


def test_the_maps_are_by_window_and_iteration(run, ax):
    assert plot.gradient_norm(run, ax) is plot.clipped_share(run, ax) is ax
    assert_allclose(ax.images[0].get_array(), np.median(run["sample_norm"], 1).T, rtol=1e-6)
    assert_allclose(ax.images[1].get_array().mean(0), run["clipped_share"])


def test_the_potential_shows_its_wells_and_not_its_core(run, ax):
    assert plot.potential(run, ax) is ax
    assert_allclose(
        [line.get_ydata().min() for line in ax.lines[:3]], -run.params["depth"], rtol=1e-4
    )
    assert -3 < ax.get_ylim()[0] < -run.params["depth"].max() and ax.get_ylim()[1] < 5


@pytest.mark.parametrize("dimension", [2, 3])
def test_a_patch_is_tabulated_and_drawn_where_it_is(tmp_path, ax, dimension):
    def energy(params, dr, frame_i, frame_j):
        facing = (frame_i @ dr)[0] - (frame_j @ dr)[0]  # 2 r when both x axes point along the bond
        return -facing / 2 / (dr @ dr) ** 0.5 * params["depth"]

    pair = md.oriented_pair(energy, cutoff=2.0, backend="xla")
    dynamics = md.langevin(pair, n=2, box=(5.0,) * dimension, kT=1.0, dt=0.01)
    model = dynamics.describe({"depth": 3.0, "eigvals": np.array([4.0, 1.0, 1.0][:dimension])})
    latitude, longitude, lowest = (
        np.asarray(model["pattern"][k]) for k in ("latitude", "longitude", "energy")
    )
    assert_allclose(lowest[0], -3 * np.outer(np.cos(latitude), np.cos(longitude)), atol=1e-5)

    model["pattern"] = {name: np.asarray(x) for name, x in model["pattern"].items()}
    assert plot.pattern(altered(tmp_path / "run.h5", model=model), ax) is ax
    picture = ax.images[0].get_array()
    # In 3D the first view is from +x, so along the long axis. In 2D, x points to the right.
    assert picture[150, 150 if dimension == 3 else 285] < -2.7
    assert picture[150].count() / 300 == pytest.approx(
        (0.5 if dimension == 3 else 1) / 1.05, abs=0.02
    )


def test_a_snapshot_draws_each_ellipse_turned(tmp_path, ax):
    run = ellipsoids(tmp_path / "run.h5", dimension=2)
    assert plot.snapshot(run, ax, frame=1) is ax
    (drawn,) = ax.collections
    bodies = drawn.get_widths() > 0.5
    assert_allclose(drawn.get_widths()[bodies], 1.0)
    assert_allclose(drawn.get_heights()[bodies], 0.8)
    long_axes = np.degrees(run.read("trajectory/orientation", 1)) + 90
    assert_allclose(drawn.get_angles()[bodies] % 180, long_axes % 180, atol=1e-6)


def test_an_animation_has_a_picture_for_each_frame(tmp_path, ax):
    plot.animation(ellipsoids(tmp_path / "run.h5"), ax).save(
        tmp_path / "a.gif", PillowWriter(), dpi=30
    )
    with Image.open(tmp_path / "a.gif") as image:
        assert image.n_frames == 4


@pytest.mark.parametrize("dimension", [2, 3])
def test_an_ideal_gas_has_no_structure(tmp_path, ax, dimension):
    position = np.random.default_rng(0).uniform(-8, 8, (40, 200, dimension))
    target = {"target_r": np.array([0.0, 3.0]), "target_g": np.ones(2)}
    evaluation = {"position": position, "box": np.full(dimension, 8.0), **target}
    assert plot.radial_distribution(altered(tmp_path / "run.h5", evaluation=evaluation), ax) is ax
    assert ax.lines[0].get_ydata()[50:].mean() == pytest.approx(199 / 200, abs=0.01)
    assert ax.lines[1].get_label() == "target" and ax.get_xlim() == (0, 3)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_run_that_has_hardly_begun_has_a_report(tmp_path, rows):
    page = plot.report(altered(tmp_path / "run.h5", rows))
    page.savefig(io.BytesIO(), dpi=20)
    assert f"running, {rows} iterations" in page.subfigs[0].texts[0].get_text()


def test_a_sweeps_table_has_the_entries_of_small_parameters(tmp_path):
    params = {"path": np.array([2.0, 3.0]), "spline": np.zeros(9), "frozen": None}
    altered(tmp_path / "run.h5", final_params=params)
    (row,) = bf.load(tmp_path).table().filter(like="params/").to_dict("records")
    assert row == {"params/path[0]": 2, "params/path[1]": 3}


def test_names_stay_text_in_summaries_plots_and_reports(tmp_path, capsys, ax):
    odd = "_$\\frac{$ <b>&σ"
    run = altered(
        tmp_path / "run.h5", settings={odd: "=$x$ '/'\x1b[2J"}, final_params={odd: np.ones(())}
    )
    assert main(["show", str(run.path)]) == 0
    printed = capsys.readouterr().out
    assert f"{odd} = 1" in printed and "\x1b" not in printed
    assert (tmp_path / "run_report.png").read_bytes().startswith(b"\x89PNG")
    assert "&lt;b&gt;&amp;σ" in run._repr_html_() and "<b>" not in run._repr_html_()

    plot.axes.legend(ax, ax.plot([0, 1]), [odd])
    ax.figure.savefig(io.BytesIO(), dpi=20)
    assert ax.get_legend().texts[0].get_text() == odd


def test_a_plot_says_what_a_run_lacks(run, ax):
    with pytest.raises(ValueError, match="oriented_pair"):
        plot.pattern(run, ax)
    with pytest.raises(TypeError, match=r"bf\.load"):
        plot.loss("run.h5", ax)
