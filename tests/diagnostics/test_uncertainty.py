import numpy as np
import pytest

from bptt_fit.diagnostics.uncertainty import uncertainty


def descend(hessian, seed, noise=0.1, iterations=150, rate=0.2, memory=0.0):
    """SGD towards 0, with noise that has the Hessian as its covariance."""
    random, (values, vectors) = np.random.default_rng(seed), np.linalg.eigh(hessian)
    root = vectors * np.sqrt(np.maximum(values, 0))
    x, kick, path, grads = np.linspace(1, -2, len(hessian)), 0, [], []
    for index in range(iterations):
        kick = memory * kick + noise * root @ random.normal(size=len(x))
        path.append(x)
        grads.append(hessian @ x + kick)
        x = x - rate * (1 - index / iterations) * grads[-1]
    return np.array(path), np.array(grads), x


@pytest.mark.parametrize(
    "hessian", [np.diag([1.0, 0.3, 3.0]), np.array([[2, 1.5], [1.5, 2]]), np.eye(100)]
)
def test_the_error_is_the_size_of_the_true_miss(hessian):
    fits = [descend(hessian, seed) for seed in range(40)]
    errors = np.array([uncertainty(*fit, hooks=False) for fit in fits])
    misses = np.array([fit[2] for fit in fits])
    known = np.isfinite(errors)
    assert known.mean() > 0.8
    assert np.mean(abs(misses) < 2 * errors) > 0.9
    assert np.median(errors[known]) < 3 * np.sqrt(np.mean(misses**2))


def test_a_fit_that_stopped_short_is_not_extrapolated():
    assert np.isinf(uncertainty(*descend(np.eye(1), 0, noise=0.001, rate=0.01), hooks=False))
    path, grads, final = descend(np.eye(1), 0, noise=0.0, rate=0.1)
    assert uncertainty(path, grads, final, hooks=False) == pytest.approx(abs(final), rel=0.05)


def test_parameters_that_only_act_together_are_not_determined():
    hessian = np.array([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]])
    assert np.isinf(uncertainty(*descend(hessian, 0), hooks=False)).tolist() == [True, True, False]


def test_a_random_walk_and_a_short_run_determine_nothing():
    grads = np.random.default_rng(0).normal(size=(100, 200))
    path = -np.cumsum(np.vstack([np.zeros(200), grads]), 0)
    assert np.isinf(uncertainty(path[:-1], grads, path[-1], hooks=False)).mean() > 0.9
    assert np.isinf(uncertainty(*descend(np.eye(2), 0, iterations=5), hooks=False)).all()
