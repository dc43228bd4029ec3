"""Which edits make an experiment another one."""

import linecache
import sys

import pytest

from bptt_fit.runs import scripts, source

SCRIPT = '''"""A script."""
import helper
from package.inner import *

RATE = 0.1
TABLE = {"a": 1}
TABLE["b"] = 2
TABLE.update(c=33)
UNUSED = 5


def energy(r):
    return helper.well(r) * TABLE["b"]  # a comment


def experiment():
    """A docstring."""
    loss = energy(RATE + SHIFT)
    return loss


loss = "a plot's label"

if __name__ == "__main__":
    SHIFT = 44
    bf.train(experiment, 100)
    helper.plot(66)
'''
HELPER = "def well(r):\n    return r**2\nif __name__ == '__main__':\n    print(88)\n"


@pytest.fixture
def essence(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def essence(old="", new=""):
        (tmp_path / "script.py").write_text(SCRIPT.replace(old, new))
        (tmp_path / "helper.py").write_text(HELPER.replace(old, new))
        (tmp_path / "package").mkdir(exist_ok=True)
        (tmp_path / "package/inner.py").write_text("from . import deep")
        (tmp_path / "package/deep.py").write_text("DEPTH = 99".replace(old, new))
        return source.essence(scripts.find(str(tmp_path / "script.py")))

    yield essence
    for name in ("helper", "package", "package.inner", "package.deep"):
        del sys.modules[name]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.1", "0.2"),
        ("] = 2", "] = 3"),
        ("(r) *", "(r) +"),
        ("r**2", "r**4"),
        ("33", "7"),
        ("44", "7"),
        ("99", "7"),
    ],
)
def test_what_the_function_uses_counts(essence, old, new):
    assert essence() != essence(old, new)


@pytest.mark.parametrize(
    "old", ["A script", "A docstring", "a comment", "5", "100", "66", "88", "a plot"]
)
def test_what_it_does_not_use_is_free_to_change(essence, old):
    assert essence() == essence(old, "7")


def test_in_a_notebook_the_functions_and_numbers_that_it_names_count(monkeypatch):
    def cell(text):
        monkeypatch.setitem(linecache.cache, "<cell>", (0, None, text.splitlines(True), "<cell>"))
        exec(compile(text, "<cell>", "exec"), names := {})
        return source.essence(names["experiment"])

    text = "kT = {'a': (1.0,)}\nx = 1\ndef loss():\n    return kT + 2\n"
    text += "def experiment():\n    return loss\n"
    assert cell(text) == cell(text.replace("x = 1", "x = 3"))
    assert cell(text.replace("1.0", "1.5")) != cell(text) != cell(text.replace("+ 2", "+ 3"))
