"""The notebooks run as they are printed, and reach their targets."""

from pathlib import Path

import nbclient
import nbformat
import pytest

import bptt_fit as bf

ROOT = Path(__file__).parents[1]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "stem", "reached"),
    [
        ("first_fit", "trap", lambda run: abs(run.params["k"] / 4 - 1) < 0.02),
        ("inspecting_a_run", "patches", lambda run: run["mean_loss"][-1] < run["mean_loss"][0] / 3),
        ("diagnosing_a_gradient", "auto_window", lambda run: run["mean_loss"][-1] < 0.05),
        pytest.param(
            "coarse_graining", "beads", lambda run: run["evaluation/passed"], marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.optimised
def test_each_notebook(tmp_path, monkeypatch, name, stem, reached):
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    assert reached(bf.load(tmp_path / f"runs/{stem}.h5"))
