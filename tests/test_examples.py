"""The README's script and the notebook run as they are printed, and reach their targets."""

import json
import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]


def execute(code):
    names = {"__name__": "__main__"}
    exec(code, names)
    return names["run"]


def test_the_readme_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    run = execute(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    assert run["loss"][-5:].mean() < 0.05 * run["loss"][0].mean()


def test_the_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    cells = json.loads((ROOT / "notebooks/first_fit.ipynb").read_text(encoding="utf-8"))["cells"]
    run = execute("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"))
    assert run.params["k"] == pytest.approx(4, rel=0.02)
