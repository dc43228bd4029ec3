import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import bptt_fit as bf
from bptt_fit import experiments
from bptt_fit.cli import main

SCRIPT = '''
import warnings
from types import SimpleNamespace

import jax, jax.numpy as jnp, optax
import bptt_fit as bf


def experiment(target=2.0, tag="plain"):
    """Walk to the target."""
    if target < 0:
        raise ValueError("the target lies behind")
    if tag == "bug":
        first, second = [1, 2, 3]
    if tag == "warn":
        warnings.warn("mind\\nthe gap")

    def simulation(params, noise, aux):
        error = (params["x"] - target + noise)[:, None]
        return SimpleNamespace(grad={"x": 2 * error}, loss=error**2), aux

    optimizer = optax.adam(0.1)
    return bf.Experiment(
        bf.fit_bptt(simulation, optimizer.update), {"x": 0.0}, optimizer.init,
        lambda key, params: jax.random.uniform(key), replicas=2, iterations=3,
        summary=lambda run: f"tag {run.settings['tag']}",
    )


if __name__ == "__main__":
    raise SystemExit("the command does not run this block")
'''


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    """Work in a folder that holds walk.py, and undo what the command does to the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("walk.py").write_text(SCRIPT)
    jax.config.update("jax_compilation_cache_dir", "")  # set by the user, to no cache
    yield
    assert jax.config.jax_compilation_cache_dir == ""


def launch(*arguments, **environment):
    # A shell's background job inherits an ignored SIGINT, so the handler is set here.
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from bptt_fit.cli import main; sys.exit(main())"
    )
    package = str(Path(bf.__file__).parents[1])
    return subprocess.Popen(
        [sys.executable, "-c", code, "run", "walk.py", *arguments],
        env=os.environ | {"PYTHONPATH": package} | environment,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_each_choice_of_settings_gets_its_own_default_file(capsys):
    for options in ([], ["--set", "target=2"], ["--set", "target=3", "--seed", "1"]):
        assert main(["run", "walk.py", *options]) == 0
    names = sorted(path.name for path in Path("runs").iterdir())
    assert names == ["walk_seed=0.h5", "walk_target=3.0_seed=1.h5"]
    printed = capsys.readouterr()
    assert printed.out == "tag plain\n" * 3
    assert printed.err.count("already finished") == 1


def test_text_stays_text():
    tag = "=../a b/'$x' σ"
    assert main(["run", "walk.py", "--set", f"tag={tag}", "--iterations", "1"]) == 0
    (path,) = Path("runs").iterdir()
    assert bf.load(path).settings == {"target": 2.0, "tag": tag}


def test_a_shipped_experiment_runs_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(experiments, "__path__", [str(tmp_path)])
    assert main(["run", "walk", "--out", "a.h5"]) == 0
    assert bf.load("a.h5").experiment == "walk"


def test_help_lists_the_settings(capsys):
    assert main(["run", "walk.py", "--help"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("--seed", "target=2.0", 'tag="plain"', "Walk to the"))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["walk.py", "--set", "targt=1"], "'targt': did you mean 'target'"),
        (["walk.py", "--set", "target=far"], "'target' must be a number"),
        (["walk.py", "--set", "target=-1"], "target=-1.0: the target lies behind"),
        (["walk.py", "--set", "target"], "NAME=VALUE"),
        (["walk.py", "--seed", "-1"], "seed must be"),
        (["walk.py", "--out", "walk.py"], "not a readable bptt_fit run"),
        (["walk.py", "--out", "walk.py/run.h5"], "cannot write"),
        (["walk.py", "--out", "x" * 300], "cannot write"),
        (["wlak.py"], "neither a script nor a shipped experiment"),
        (["empty.py"], "no function `experiment`"),
        ([], "name a script"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, named):
    Path("empty.py").touch()
    assert main(["run", *arguments]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
    assert sorted(path.name for path in Path().iterdir()) == ["empty.py", "walk.py"]


def test_a_missing_data_file_is_wrong_input(capsys):
    Path("walk.py").write_text(
        SCRIPT.replace('"""Walk to the target."""', 'bf.read_curve("g.csv")')
    )
    assert main(["run", "walk.py"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'g.csv'" in line and f"starts from {Path.cwd()}" in line
    with pytest.raises(FileNotFoundError):
        bf.train(lambda: bf.read_curve("g.csv"))


def test_a_bug_in_the_script_keeps_its_traceback():
    with pytest.raises(ValueError, match="too many values"):
        main(["run", "walk.py", "--set", "tag=bug"])


@pytest.mark.filterwarnings("default")
def test_warnings_are_one_line_and_an_edit_is_refused_unless_allowed(capsys):
    command = ["run", "walk.py", "--set", "tag=warn", "--iterations", "1"]
    assert main(command) == 0
    assert "bptt-fit: warning: mind the gap" in capsys.readouterr().err.splitlines()
    Path("walk.py").write_text(SCRIPT.replace("0.1", "0.2"))
    assert main(command) == 2
    assert capsys.readouterr().err.splitlines()[-2:] == [
        "    - optimizer = optax.adam(0.1)",
        "    + optimizer = optax.adam(0.2)",
    ]
    assert main([*command, "--iterations", "2", "--allow-edits"]) == 0
    assert main(command) == 0
    first, second = bf.load(next(Path("runs").iterdir())).provenance
    assert first["script"] == SCRIPT != second["script"] and second["backend"] == "xla"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kill", "status", "cache"),
    [
        (signal.SIGINT, "interrupted", "cache"),
        (signal.SIGTERM, "interrupted", "cache"),
        (signal.SIGKILL, "running", "walk.py/unwritable"),
    ],
)
@pytest.mark.filterwarnings("ignore::bptt_fit.GradientWarning")
def test_a_stopped_command_goes_on_exactly(kill, status, cache):
    with launch("--iterations", "100000000", "--out", "a.h5", BPTT_FIT_CACHE=cache) as process:
        try:
            while process.poll() is None and not (
                Path("a.h5").exists() and bf.load("a.h5").iterations > 40
            ):
                time.sleep(0.01)
        finally:
            process.send_signal(kill)
        said = process.stderr.read()
    assert process.returncode == (-9 if kill == signal.SIGKILL else 128 + kill), said
    assert "Traceback" not in said
    # So noisy a fit may get a verdict that warns. Nothing else should.
    assert "warning" not in said.replace("warning: At iteration", "")
    assert kill == signal.SIGKILL or "iterations are saved in" in said
    assert Path(cache, "xla").is_dir() == (cache == "cache")
    stopped = bf.load("a.h5")
    assert stopped.status == status
    for out in ("a.h5", "b.h5"):
        assert main(["run", "walk.py", f"--iterations={stopped.iterations + 2}", "--out", out]) == 0
    np.testing.assert_array_equal(bf.load("a.h5")["params/x"], bf.load("b.h5")["params/x"])
