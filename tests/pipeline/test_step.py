from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bptt_fit.optim import Objective
from bptt_fit.pipeline import bounds_params, fit_bptt, guard, normalize_param
from bptt_fit.pipeline.screening import NON_FINITE_SAMPLE
from bptt_fit.types import Results

PARAMS = {"a": np.float32(1), "b": np.array([3, 4], np.float32)}
SGD = optax.sgd(0.1)


def gradient(a, b=(0.0, 0.0)):
    a = jnp.asarray(a, float)
    return {"a": a, "b": jnp.broadcast_to(jnp.asarray(b, float), (*a.shape, 2))}


def replay(params, md_state, aux):
    """A simulation whose results are handed to it."""
    return md_state, aux


def take_step(grad, params=PARAMS, optimizer=SGD, clipping=None, results=None, **options):
    step = fit_bptt(replay, optimizer.update, clipping, **options)
    results = SimpleNamespace(grad=grad, **results or {})
    new, opt_state, results, _, clipped = step(params, optimizer.init(params), results, None)
    return SimpleNamespace(params=new, opt_state=opt_state, info=results.info, clipped=clipped)


def reasons(info):
    return {sentence for sentence, flag in info.reasons.items() if flag}


def assert_rejected(out, optimizer, reason):
    assert out.info.rejected
    assert reason in reasons(out.info)
    jax.tree.map(assert_array_equal, (out.params, out.opt_state), (PARAMS, optimizer.init(PARAMS)))


def test_stages_run_in_order():
    rng = np.random.default_rng(0)
    b, loss = rng.normal(0, 0.5, (4, 3, 2)), rng.normal(size=(4, 3))
    out = take_step(
        gradient(np.zeros((4, 3)), b),
        clipping=0.1,
        results={"loss": loss},
        grad_time_weights="linear",
        param_rescalings=[partial(normalize_param, param_name="b")],
        upper_bounds={"a": None, "b": 0.7},
    )
    norms = np.linalg.norm(b, axis=-1)
    clipped = b * np.minimum(1, 0.5 / norms)[..., None]
    replicas = np.average(clipped, axis=1, weights=[0, 1, 2])
    moved = PARAMS["b"] - 0.1 * replicas.mean(0)
    close = partial(assert_allclose, rtol=1e-5)
    close(out.params["b"], np.minimum(moved / np.linalg.norm(moved), 0.7))
    close(out.clipped["b"], clipped)
    close(out.info.grad["b"], replicas.mean(0))
    close(out.info.grad_error["b"], replicas.std(0, ddof=1) / 2)
    close(out.info.grad_norm, np.linalg.norm(replicas.mean(0)))
    close(out.info.sample_norm, norms)
    close(out.info.clipped_share, np.mean(norms > 0.5))
    close(out.info.loss, np.average(loss, axis=1, weights=[0, 1, 2]).mean())
    assert not out.info.rejected
    assert not reasons(out.info)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(("window", "mean"), [(0, 3.0), (1, 4.0)])
def test_non_finite_sample_is_dropped_even_at_weight_zero(bad, window, mean):
    b = np.zeros((2, 2, 2))
    b[0, window, 1] = bad
    out = take_step(gradient([[1, 2], [3, 4]], b), grad_time_weights="linear")
    assert_allclose(out.params["a"], 1 - 0.1 * mean, rtol=1e-6)
    assert (out.info.dropped, out.info.dropped_share, out.info.rejected) == (1, 0.25, False)
    assert reasons(out.info) == {NON_FINITE_SAMPLE}


def test_faults_and_non_finite_losses_drop_samples():
    results = {
        "loss": jnp.array([[1.0], [jnp.nan], [5.0], [3.0]]),
        "faults": {"Broken.": jnp.array([0, 0, 1, 0], bool), "Fine.": jnp.zeros((4, 1), bool)},
    }
    info = take_step(gradient([[1], [20], [30], [3]]), results=results).info
    assert (info.dropped, info.loss, info.grad["a"]) == (2, 2, 2)
    assert_allclose(info.grad_error["a"], 1, rtol=1e-6)
    assert reasons(info) == {"Broken.", NON_FINITE_SAMPLE}


@pytest.mark.parametrize(
    ("a", "reason"),
    [
        ([[np.nan, np.inf]], guard.NO_SAMPLES),
        ([[1, np.nan]], guard.NO_SAMPLES),
        ([[1e30, 1e30]], guard.BAD_UPDATE),
    ],
)
def test_bad_step_changes_nothing(a, reason):
    adam = optax.adamw(0.1)
    assert_rejected(
        take_step(gradient(a), optimizer=adam, grad_time_weights="linear"), adam, reason
    )


def test_normalising_a_zero_vector_rejects_the_step():
    hooks = [partial(normalize_param, param_name="b")]
    sgd = optax.sgd(1.0, momentum=0.9)
    out = take_step(gradient([[1]], [3, 4]), optimizer=sgd, param_rescalings=hooks)
    assert_rejected(out, sgd, guard.BAD_PROJECTION)


def test_bounds_do_not_hide_an_infinite_update():
    sgd = optax.sgd(1e30)
    assert_rejected(
        take_step(gradient([[1e30]]), PARAMS, sgd, lower_bounds=0), sgd, guard.BAD_UPDATE
    )


def test_huge_gradient_is_clipped_not_zeroed():
    out = take_step(gradient([[0]], [1e20, 1]), clipping=0.1)
    assert_allclose(out.clipped["b"], [[[0.5, 5e-21]]], rtol=1e-6)


@pytest.mark.parametrize(("options", "move"), [({}, 1e-5), ({"eps": 0.5}, 5e-3)])
def test_eps_sets_how_far_a_zero_parameter_moves(options, move):
    assert_allclose(take_step(jnp.ones((1, 1)), 0.0, clipping=0.1, **options).params, -move, 1e-6)


@pytest.mark.parametrize(("kind", "mean"), [(None, 4), ("exact", 334), ("equilibrium", 334)])
def test_auto_clipping_spares_exact_and_equilibrium_gradients(kind, mean):
    simulation = partial(replay)
    if kind:
        setattr(simulation, kind, True)
    results = SimpleNamespace(grad=jnp.array([[1.0, 1.0, 1000.0]]))
    info = fit_bptt(simulation, SGD.update)(0.0, SGD.init(0.0), results, None)[2].info
    assert_allclose(info.grad, mean, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clipping": 0}, "clipping"),
        ({"clipping": -1.0}, "clipping"),
        ({"clipping": np.nan}, "clipping"),
        ({"clipping": "automatic"}, "clipping"),
        ({"eps": 0.0}, "eps"),
        ({"grad_time_weights": "lineer"}, "grad_time_weights.*constant, linear, .*step_100"),
        ({"param_rescalings": normalize_param}, "param_rescalings"),
        ({"lower_bounds": {"a": 2.0}, "upper_bounds": {"a": 1.0}}, "lower bound of 'a'"),
    ],
)
def test_bad_options_are_refused_when_the_step_is_built(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_bptt(replay, SGD.update, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad": gradient(np.ones((2, 0)))}, "windows"),
        ({"grad": {"a": np.ones((2, 3))}}, "tree like the parameters"),
        ({"grad_time_weights": jnp.zeros_like}, "grad_time_weights.*not all zero"),
        ({"grad_time_weights": lambda t: t - 0.1}, "grad_time_weights.*none negative"),
        ({"time_axis": 2}, r"time_axis=2.*\(2, 3\).*\(2, 3, 2\)"),
        ({"time_axis": -3}, "time_axis=-3"),
        ({"params": {**PARAMS, "a": 1}}, "'a' has type int"),
        ({"params": {**PARAMS, "b": np.array([3, 4])}}, "'b' has type int"),
        ({"lower_bounds": {"a": np.zeros(2), "b": None}}, r"'a' has shape \(\)"),
        ({"lower_bounds": {"a": 0.0, "c": None}}, "lower_bounds must be a tree like"),
        ({"param_rescalings": [lambda params: None]}, "param_rescalings"),
        ({"results": {"loss": np.ones(5)}}, r"results.loss.*\(2, 3\).*\(5,\)"),
    ],
)
def test_bad_shapes_and_types_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        take_step(**{"grad": gradient(np.ones((2, 3))), **options})


@pytest.mark.parametrize("time_axis", [0, -2])
def test_time_axis_is_counted_among_the_extra_axes(time_axis):
    grad = gradient([[9, 9], [1, 3]], np.arange(8.0).reshape(2, 2, 2))
    info = take_step(grad, grad_time_weights="linear", time_axis=time_axis).info
    assert_allclose(info.grad["b"], [5, 6])
    assert_allclose(info.grad_error["a"], 1, rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (3,), (1, 2), (2, 3, 4)])
def test_any_number_of_extra_axes(shape):
    a = np.random.default_rng(0).uniform(size=shape)
    info = take_step(gradient(a)).info
    assert_allclose(info.grad["a"], a.mean(), rtol=1e-6)
    assert np.isnan(info.grad_error["a"]) == (shape[:1] in [(), (1,)])


@pytest.mark.parametrize("sequence", [list, tuple])
def test_hooks_run_in_order_and_stay_the_callers(sequence):
    hooks = sequence([lambda p: p + 1, lambda p: 2 * p])
    for _ in range(2):
        assert take_step(jnp.zeros((1, 1)), 1.0, param_rescalings=hooks, lower_bounds=0).params == 4
    assert len(hooks) == 2


@pytest.mark.parametrize("frozen_gradient", [100.0, np.nan])
def test_frozen_gradient_never_reaches_the_update_rule(frozen_gradient):
    lower, upper = bounds_params(PARAMS, a=None)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.add_decayed_weights(1), SGD)
    grad = gradient([[1]], [frozen_gradient] * 2)
    out = take_step(grad, optimizer=optimizer, lower_bounds=lower, upper_bounds=upper)
    assert_allclose(out.params["a"], 0.8, rtol=1e-6)
    assert_array_equal(out.params["b"], [3, 4])


def bowl(params, targets, aux):
    """Each sample pulls every entry toward its own target."""
    loss = lambda p, target: sum(((x - target) ** 2).sum() for x in jax.tree.leaves(p))
    per_sample = jax.vmap(jax.vmap(jax.value_and_grad(loss), (None, 0)), (None, 0))
    losses, grad = per_sample(params, targets)
    return Results(grad, losses, targets), aux


TARGETS = np.array([[1.0, 2.0], [2.0, 3.0]], np.float32)
RULES = {
    "adamw": optax.adamw(0.1, weight_decay=0.1),
    "scale_by_adam": optax.chain(optax.scale_by_adam(), optax.scale(-0.1)),
    "bare": optax.scale_by_rms(),
    "apply_if_finite": optax.apply_if_finite(optax.adam(0.1), 3),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(learning_rate=0.1),
    "polyak_sgd": optax.polyak_sgd(),
    "lbfgs": optax.lbfgs(),
}


@pytest.mark.parametrize("name", RULES)
def test_update_rules_move_as_in_a_plain_optax_loop(name):
    optimizer = RULES[name]
    step = fit_bptt(bowl, optimizer.update, None)
    loss = lambda params: bowl(params, TARGETS, None)[0].loss.mean()

    @jax.jit
    def plain(params, state):
        value, grad = jax.value_and_grad(loss)(params)
        update = optax.with_extra_args_support(optimizer).update
        updates, state = update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    ours = theirs = PARAMS, optimizer.init(PARAMS)
    for _ in range(2):
        ours, theirs = step(*ours, TARGETS, None)[:2], plain(*theirs)
    jax.tree.map(partial(assert_allclose, rtol=1e-5), ours[0], theirs[0])


def test_update_function_need_not_take_the_parameters():
    step = fit_bptt(bowl, lambda grad, count: (-0.5 * grad, count + 1))
    assert step(0.0, 0, TARGETS, None)[:2] == (2, 1)


@pytest.mark.parametrize(("weights", "exact"), [(None, True), ("linear", False)])
def test_objective_carries_what_richer_rules_need(weights, exact):
    def update(grad, state, params, *, value_fn):
        assert isinstance(value_fn, Objective)
        assert value_fn.exact == exact
        mean = (value_fn.weights * value_fn.samples).mean()
        return 0.0, jnp.stack(
            [mean - grad, *jax.value_and_grad(value_fn)(5.0), value_fn.project(9.0)]
        )

    simulation = partial(bowl)
    simulation.exact = True
    step = fit_bptt(simulation, update, grad_time_weights=weights, upper_bounds=7.0)
    seen = step(0.0, jnp.zeros(4), TARGETS, None)[1]
    assert_allclose(seen, [0, 9.5, 6, 7] if exact else [0, 6.5, 5, 7], atol=1e-6)


def test_objective_is_infinite_where_a_trial_loses_samples():
    def simulation(params, targets, aux):
        results, aux = bowl(params, targets, aux)
        return replace(results, faults={"Too far.": params > targets}), aux

    update = lambda grad, state, *, value_fn: (
        0.0,
        jnp.isposinf(jnp.stack([value_fn(0.5), value_fn(2.5)])),
    )
    assert fit_bptt(simulation, update)(0.0, np.zeros(2, bool), TARGETS, None)[1].tolist() == [0, 1]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
@pytest.mark.parametrize("dtype", [float, jnp.float32, jnp.bfloat16])
def test_compiles_once_and_keeps_types(wrap, dtype):
    traces = []

    def simulation(*args):
        traces.append(args)
        return bowl(*args)

    optimizer, params = optax.adam(0.1), {"a": dtype(1), "b": dtype(3)}
    step = wrap(fit_bptt(simulation, optimizer.update, lower_bounds=0.0))
    carry = start = params, optimizer.init(params)
    for _ in range(3):
        carry = step(*carry, TARGETS, None)[:2]
    assert len(traces) == 1
    assert jax.tree.map(jax.typeof, carry) == jax.tree.map(jax.typeof, start)
    assert_allclose(float(carry[0]["a"]), 1.3, atol=0.01)


def test_float64_stays_float64(x64):
    out = take_step(jnp.full((2, 3), 1e-11), 1.0, clipping=0.1, grad_time_weights="exponential")
    assert_allclose(1 - out.params, 1e-12, rtol=1e-3)


def test_vmapped_fits_are_independent_and_have_no_callback():
    step = jax.jit(jax.vmap(fit_bptt(bowl, SGD.update), (0, None, 0, None)))
    args = jnp.array([0.0, 1.0]), SGD.init(0.0), jnp.stack([TARGETS, np.nan * TARGETS]), None
    params, _, results, _, _ = step(*args)
    assert_allclose(params, [0.4, 1], rtol=1e-6)
    assert results.info.rejected.tolist() == [False, True]
    assert "callback" not in step.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


class Tuple(NamedTuple):
    grad: Any
    notes: Any


@dataclass(frozen=True, slots=True)
class Slotted:
    grad: Any
    notes: Any


class Plain:
    def __init__(self, grad, notes):
        self._grad, self.notes = grad, notes

    @property
    def grad(self):
        return self._grad


@pytest.mark.parametrize("kind", [Tuple, Slotted, Plain, SimpleNamespace])
def test_any_results_object_passes_through_jit(kind):
    def simulation(params, md_state, aux):
        notes = SimpleNamespace(label="trial", twice=2 * params)
        return kind(grad=jnp.full((2, 2), params), notes=notes), aux

    params, _, results, _, _ = jax.jit(fit_bptt(simulation, SGD.update))(
        3.0, SGD.init(3.0), 0, None
    )
    assert_allclose(params, 2.7, rtol=1e-6)
    assert (results.notes.label, results.notes.twice, results.grad[0, 0]) == ("trial", 6, 3)
    assert np.isnan(results.info.loss)


def test_aux_is_reset_before_the_simulation():
    @dataclass
    class Tally:
        count: int

        def reset_empty(self):
            return Tally(0)

    def simulation(params, targets, aux):
        return bowl(params, targets, Tally(aux.count + 1))

    assert fit_bptt(simulation, SGD.update)(0.0, SGD.init(0.0), TARGETS, Tally(7))[3] == Tally(1)
