"""In a trap at kT = 1, ⟨x⟩ is the centre, ⟨(x − centre)²⟩ is 1/k, and its variance is 2/k²."""

import jax.numpy as jnp
import numpy as np
import pytest

import bptt_fit as bf
from tests.systems import replicas, trap

START = {"k": 2.0, "centre": 0.0}
mean = lambda params, state: state.x
square = lambda params, state: state.x**2


def sampled(loss, **options):
    return bf.reweighting(trap(dt=5.0), loss, windows=16, steps_per_window=1, **options)


def test_the_loss_is_the_misses_over_their_noise_which_stays_fixed():
    both = lambda params, state: jnp.stack([state.x, 2 * state.x])
    loss = bf.match(mean=(both, [1.0, 2.0], [0.5, 2.0]), square=(square, 1.5))
    simulation = sampled(loss, reuse=0.99)
    results, aux = simulation(START, replicas(trap(), START, 256), None)
    found, noise = results.metrics["match"]["square"], (2 / 4 / 4096) ** 0.5
    assert found["noise"] == found["tolerance"] == pytest.approx(noise, rel=0.15)
    assert found["miss"] == pytest.approx(1, abs=4 * noise)
    rest = results.loss[0, 0] - (found["miss"] / found["tolerance"]) ** 2
    assert rest == pytest.approx((4 + 1) / 2, rel=0.1)

    stiffer = START | {"k": 8.0}
    later = simulation(stiffer, replicas(trap(), stiffer, 256), aux)[0].metrics["match"]["square"]
    assert later["tolerance"] == found["tolerance"] > 3 * later["noise"]


@pytest.mark.extended
def test_a_fit_is_the_same_in_any_units_and_reports_each_miss(tmp_path, capsys):
    def fit(unit):
        scaled = lambda params, state: unit * state.x**2
        rule, loss = bf.optim.kfac(), bf.match(mean=(mean, 1.0), square=(scaled, unit * 1.25))
        step = bf.fit_bptt(sampled(loss).replace(windows=256), rule.update)
        experiment = lambda: bf.Experiment(step, START, rule.init, trap().init, replicas=16)
        return bf.train(experiment, 15, tmp_path / f"{unit}.h5")

    plain, other = fit(1.0), fit(2.0**20)
    assert plain.params == pytest.approx({"k": 4, "centre": 1}, rel=0.05)
    np.testing.assert_allclose(other["params/k"], plain["params/k"], rtol=1e-3)
    miss, noise = (plain.read(f"metrics/match/square/{name}", -1) for name in ("miss", "noise"))
    line = f"square is off by {miss:.2g}, with a noise of {noise:.2g}"
    assert line in capsys.readouterr().err and line in str(plain)


def test_an_observable_without_noise_is_held_to_a_hundredth_of_its_target():
    still = bf.Dynamics(None, lambda a, x: x)
    simulation = bf.full_bptt(still, bf.match(a=(lambda a, x: a, 50.0)), steps=1)
    results, _ = simulation(49.0, np.zeros(1), None)
    assert results.loss == pytest.approx(4) and results.grad == pytest.approx(-8)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (mean, "must be .observable, target"),
        ((1.0, mean), "with a function first"),
        ((mean, np.nan), "target of 'a' must be finite"),
        ((mean, "1"), "target of 'a' must be finite"),
        ((mean, 1.0, 0.0), "tolerance of 'a' must be finite numbers above 0"),
        ((mean, [1.0, 2.0]), r"has the shape \(\), but its target has \(2,\)"),
    ],
)
def test_a_bad_measurement_is_named(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sampled(bf.match(a=given))(START, replicas(trap(), START, 2), None)
