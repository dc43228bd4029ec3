from dataclasses import dataclass, replace
from types import SimpleNamespace

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import bptt_fit as bf
from bptt_fit.runs.loop.monitoring import MAX_REJECTED
from bptt_fit.runs.saving import recorder
from bptt_fit.store.files import sole_writer


def init(key, params):
    return {"x": jax.random.uniform(key), "key": key, "age": 0, "alive": True}


def relax(params, state):
    # The key's bits serve as noise: a real generator is slow to compile.
    noise = (jax.random.key_data(state["key"])[0] + state["age"]) % 7 - 3.0
    x = 0.5 * (state["x"] + params["centre"]) + 0.002 * noise
    return state | {"x": x, "age": state["age"] + 1}


def trap(dynamics=None, **fields):
    """An experiment that moves a trap's centre to `target`."""

    def experiment(target=2.0, lr=0.3):
        simulation = bf.truncated_bptt(
            bf.Dynamics(init, relax, **(dynamics or {})),
            lambda params, state: (state["x"] - target) ** 2,
            windows=2,
            steps_per_window=10,
        )
        optimizer = optax.sgd(lr, momentum=0.2)
        step = bf.fit_bptt(simulation, optimizer.update)
        base = bf.Experiment(step, {"centre": 0.0}, optimizer.init, init, replicas=3, iterations=4)
        return replace(base, **fields)

    return experiment


def by_hand(simulation=None, params=1.0, **fields):
    """An experiment around a hand-written simulation; by default, every gradient is 1."""

    def ones(params, state, aux):
        return SimpleNamespace(grad=jax.tree.map(lambda p: jnp.ones((1, 1, *p.shape)), params)), aux

    def experiment():
        optimizer = optax.sgd(0.5)
        step = bf.fit_bptt(simulation or ones, optimizer.update, clipping=None)
        return bf.Experiment(step, params, optimizer.init, lambda *_: 0.0, replicas=1, **fields)

    return experiment


def assert_same(first, second):
    assert list(first) == list(second)
    for path in first:
        np.testing.assert_array_equal(first[path], second[path], path, strict=True)


def fail_at(monkeypatch, index, error):
    """Raise `error` just before iteration `index` is recorded."""
    append = recorder.Recorder.append

    def failing(self, *arguments):
        if self.iterations == index:
            raise error
        append(self, *arguments)

    monkeypatch.setattr(recorder.Recorder, "append", failing)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run.h5"


def test_a_fit_converges_and_is_recorded(out, capsys):
    experiment = trap(
        evaluate=lambda params, key: {"centre": float(params["centre"]), "list": [1, 2]},
        summary=lambda run: f"reached {run['evaluation/centre']:.1f}",
    )
    run = bf.train(experiment, 20, out, seed=3, settings={"target": 1})
    assert run.params["centre"] == pytest.approx(1, abs=0.02)
    assert (run.settings, run.seed, run.status) == ({"target": 1.0, "lr": 0.3}, 3, "finished")
    assert run.provenance[0]["versions"]["jax"] == jax.__version__
    with h5py.File(out) as file:
        assert file["loss"].shape == file["sample_norm"].shape == (20, 3, 2)
        assert file["evaluation/list"][:].tolist() == [1, 2]
        assert file["grad_norm"].shape == file["clipped_share"].shape == (20,)
        # Row i holds the parameters that gave loss i.
        expected = (file["params/centre"][:] - 1) ** 2
        np.testing.assert_allclose(file["mean_loss"], expected, atol=0.03)
    printed = capsys.readouterr()
    assert printed.out == "reached 1.0\n"
    assert printed.err.startswith("Compiling")
    assert "20/20" in printed.err
    assert "loss" in printed.err
    assert list(out.parent.iterdir()) == [out]


def test_stopping_and_going_on_changes_no_bit(tmp_path, out, monkeypatch):
    evaluate = lambda params, key: {"key": jax.random.key_data(key)}
    experiment = trap(evaluate=evaluate, persistent=True, warm_up=5)
    whole = bf.train(experiment, 6, tmp_path / "whole.h5")
    bf.train(experiment, 2, out)
    with monkeypatch.context() as patch:
        fail_at(patch, 4, KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            bf.train(experiment, 6, out)
    stopped = bf.load(out)
    assert (stopped.status, len(stopped["loss"])) == ("interrupted", 4)
    assert "evaluation" not in stopped and "earlier/evaluation/key" in stopped
    resumed = bf.train(experiment, 6, out)
    assert_same(resumed, whole)
    assert [entry["first_iteration"] for entry in resumed.provenance] == [0, 2, 4]


def test_the_iteration_compiles_once_and_aux_is_carried(out, caplog):
    traces = []

    def simulation(params, state, aux):
        traces.append(1)
        results = SimpleNamespace(grad=jnp.ones((1, 1)), metrics={"calls/all": aux["calls"]})
        return results, {"calls": aux["calls"] + jnp.int32(1)}

    experiment = by_hand(simulation, aux={"calls": 0})
    with jax.log_compiles():
        bf.train(experiment, 3, out)
    assert len(traces) == 2  # for the run's fingerprint, and for the loop
    assert sum("Compiling jit(iterate)" in message for message in caplog.messages) == 1
    run = bf.train(experiment, 5, out)
    assert run["metrics"]["calls/all"].tolist() == [0, 1, 2, 3, 4]
    assert run["params"].tolist() == [1, 0.5, 0, -0.5, -1]
    assert run.params == -1.5
    assert "loss" not in run


def test_the_seed_sets_the_start_and_each_iteration_has_its_own_noise(tmp_path):
    experiment = trap(params=lambda key: {"centre": jax.random.uniform(key)})
    a, b = (bf.train(experiment, 2, tmp_path / f"{s}", seed=s, settings={"lr": 0}) for s in (0, 1))
    assert a.params != b.params
    assert not np.array_equal(a["loss"][0], a["loss"][1])


@jax.tree_util.register_dataclass
@dataclass
class Network:
    layers: list
    unused: None = None

    def __call__(self, x):
        raise AssertionError("parameters that can be called are still a value")


def test_any_parameter_tree_is_stored_by_name_and_resumes(out):
    experiment = by_hand(params=Network([{"a/w": jnp.ones(2, jnp.bfloat16), "b": 3.0}]))
    bf.train(experiment, 1, out)
    run = bf.train(experiment, 2, out)
    assert run["params/layers/0/b"].tolist() == [3, 2.5]
    assert run["params/layers/0/a%2Fw"].shape == (2, 2)
    assert run.params["layers"][0]["a/w"].dtype == jnp.bfloat16
    assert run.params["unused"] is None


def test_float64_is_kept_and_not_resumed_in_float32(out, x64):
    assert bf.train(by_hand(params=0.1), 1, out).params == 0.1 - 0.5
    before = out.read_bytes()
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"float64.* there and float32"):
        bf.train(by_hand(params=0.1), 2, out)
    assert out.read_bytes() == before


def test_no_iterations_checks_the_start(out):
    run = bf.train(trap(evaluate=lambda params, key: params), 0, out)
    assert run["loss"].shape == (0, 3, 2)
    assert run["evaluation/centre"] == 0


def test_a_finished_run_is_left_alone_and_another_is_refused(out, capsys):
    experiment = trap(summary=lambda run: "done")
    bf.train(experiment, out=out)
    before = out.stat().st_mtime_ns, out.read_bytes()
    assert bf.train(experiment, out=out, settings={"target": 2}).iterations == 4
    assert bf.train(experiment, 2, out).iterations == 4
    assert capsys.readouterr().out == "done\n" * 3
    with pytest.raises(ValueError, match=r"seed is 0 there and 1 here; lr is 0\.3 there and 0\.1"):
        bf.train(experiment, out=out, seed=1, settings={"lr": 0.1})
    with pytest.raises(ValueError, match="the experiment is"):
        bf.train(lambda target=2.0, lr=0.3: experiment(), out=out)
    with sole_writer(out), pytest.raises(OSError, match="another process"):
        bf.train(experiment, 9, out)
    assert (out.stat().st_mtime_ns, out.read_bytes()) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"record": ["gradient"]}, "record takes any of"),
        ({"record": ["gradients"]}, "cannot be added to past iterations"),
        ({"trajectory": 5}, r"needs a simulation with a `\.dynamics`"),
    ],
)
def test_what_cannot_be_recorded_is_refused_and_the_run_left_alone(out, arguments, cause):
    bf.train(by_hand(), 1, out)
    before = out.read_bytes()
    with pytest.raises(ValueError, match=cause):
        bf.train(by_hand(), 2, out, **arguments)
    assert out.read_bytes() == before


def test_another_file_is_not_overwritten(out):
    out.write_text("thesis")
    with pytest.raises(OSError, match="not a readable bptt_fit run"):
        bf.train(trap(), 1, out)
    assert out.read_text() == "thesis"


@pytest.mark.parametrize("name", ["evaluate", "summary", "figure"])
def test_a_failure_after_the_fit_loses_nothing(out, name):
    with pytest.raises(ZeroDivisionError):
        bf.train(by_hand(**{name: lambda *_: 1 / 0}), 3, out)
    assert bf.load(out).iterations == 3
    run = bf.train(by_hand(), 3, out)
    assert (run.status, run.params) == ("finished", -0.5)


def test_the_picture_replaces_only_its_own(out):
    def figure(run):
        return Figure(figsize=(run.iterations, 1))

    experiment, png = by_hand(figure=figure), out.with_suffix(".png")
    png.write_text("holiday")
    with pytest.warns(UserWarning, match="not a picture of this run"):
        bf.train(experiment, 1, out)
    assert png.read_text() == "holiday"
    png.unlink()
    bf.train(experiment, 1, out)
    first, made = png.read_bytes(), png.stat().st_mtime_ns
    assert first.startswith(b"\x89PNG")
    bf.train(experiment, 1, out)
    assert png.stat().st_mtime_ns == made
    bf.train(experiment, 2, out)
    assert png.read_bytes() != first


def test_flagged_replicas_are_redrawn_warmed_up_and_counted(out):
    faults = {"faults": lambda params, state: {"Too old.": state["age"] > 40}}
    with pytest.warns(UserWarning) as caught:
        run = bf.train(trap(faults, persistent=True, warm_up=7), 5, out)
    assert run["redrawn"].tolist() == [0, 3, 0, 3, 0]
    assert run["checkpoint/replicas/age"].tolist() == [27] * 3
    said = [str(warning.message) for warning in caught]
    assert sum("Too old" in text for text in said) == sum("redrawn" in text for text in said) == 1


def test_only_the_spoiled_replica_is_redrawn(out):
    def simulation(params, state, aux):
        state = (state + 1).at[0].set(jnp.nan)
        return SimpleNamespace(grad=jnp.ones((2, 1)), state=state), aux

    def experiment():
        return replace(by_hand(simulation, persistent=True)(), replicas=2)

    with pytest.warns(UserWarning, match="redrawn"):
        run = bf.train(experiment, 3, out)
    assert run["redrawn"].tolist() == [1, 1, 1]
    assert run["checkpoint/replicas"][1] == 3


def test_steps_rejected_in_a_row_stop_the_fit(out):
    experiment = trap({"faults": lambda params, state: {"It broke.": jnp.array(True)}})
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=r"in a row.*It broke"):
        bf.train(experiment, 50, out)
    run = bf.load(out)
    assert (run.status, run["rejected"].tolist()) == ("failed", [True] * MAX_REJECTED)
    assert "It broke" in run.message
    with pytest.raises(RuntimeError, match="in a row"):
        bf.train(experiment, MAX_REJECTED, out)


@pytest.mark.parametrize("iterations", [1, 9])
def test_a_caution_warns_from_the_start_and_stops_later(out, iterations):
    def cautions(params):
        return {"Always.": jnp.array(True), "Too far.": params["centre"] > 1}

    experiment, stops = trap({"cautions": cautions}), r"after 1 iterations\. Too far\.(\n|$)"
    with pytest.warns(UserWarning, match="Always"), pytest.raises(RuntimeError, match=stops):
        bf.train(experiment, iterations, out)
    with pytest.raises(RuntimeError, match=stops):
        bf.train(experiment, iterations, out)
    assert (bf.load(out).status, bf.load(out).iterations) == ("failed", 1)


@pytest.mark.parametrize(
    ("fields", "arguments", "name"),
    [
        ({"replicas": 0}, {}, "replicas"),
        ({"warm_up": 3}, {}, "persistent=True"),
        ({}, {"iterations": -1}, "iterations"),
        ({}, {"seed": 2**32}, "seed"),
        ({}, {"seed": 0.5}, "seed"),
    ],
)
def test_wrong_arguments_are_named_and_leave_nothing(out, fields, arguments, name):
    with pytest.raises(ValueError, match=name):
        bf.train(trap(**fields), out=out, **arguments)
    assert not list(out.parent.iterdir())


def test_with_no_count_a_fit_stops_when_it_has_converged(tmp_path, monkeypatch, capsys):
    check = lambda params, key: {"gap": params["centre"] - 2, "passed": False, "all": np.ones(3)}
    experiment = trap(iterations=None, evaluate=check)
    whole = bf.train(experiment, out=tmp_path / "whole.h5")
    assert list(whole["verdict"][-6:] == "converged") == [False] + [True] * 5
    assert whole.params["centre"] == pytest.approx(2, abs=0.01)
    assert capsys.readouterr().out.startswith("The design FAILS its check on fresh seeds\n  gap = ")

    out = tmp_path / "cut.h5"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, whole.iterations - 2, KeyboardInterrupt())
        bf.train(experiment, out=out)
    assert_same(bf.train(experiment, out=out), whole)
    bf.train(experiment, out=out)
    assert "already finished" in capsys.readouterr().err
    assert bf.train(experiment, whole.iterations + 2, out).iterations == whole.iterations + 2


def test_a_fit_that_never_converges_says_so(tmp_path):
    with pytest.warns(bf.GradientWarning, match="not converged in 200 iterations"):
        assert bf.train(by_hand(), out=tmp_path / "run.h5").iterations == 200
