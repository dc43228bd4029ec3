import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from bptt_fit.optim import gradient_kfac

G = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)


def test_the_factors_of_a_known_gradient():
    rule = gradient_kfac(0.1, decay=0.0)
    _, state = jax.jit(rule.update)({"w": G}, rule.init({"w": G}))
    assert_allclose(state.factors["w"], [[[2.5, 5.5], [5.5, 12.5]], [[5, 7], [7, 10]]])


def test_the_defaults_follow_the_formulas(x64):
    rng, rule = np.random.default_rng(0), gradient_kfac(0.01)
    draw = lambda size: {"w": size * rng.normal(size=(3, 2)), "b": rng.normal(size=(2, 2, 2))}
    update, state = jax.jit(rule.update), rule.init(draw(0))
    left, right, velocity, clipped = np.eye(3), np.eye(2), {"w": 0, "b": 0}, set()
    for t in range(23):
        grad = draw(1 + t % 3)
        step, state = update(grad, state)
        g = grad["w"]
        if t % 10 == 0:
            left, right = 0.95 * left + 0.05 * g @ g.T / 2, 0.95 * right + 0.05 * g.T @ g / 3
        d = np.linalg.solve(left + 0.003 * np.eye(3), g) @ np.linalg.inv(right + 0.003 * np.eye(2))
        shrink = min(1, np.sqrt(0.001 / (0.01**2 * np.sum(d * g))))
        clipped.add(shrink < 1)
        velocity = {"w": 0.9 * velocity["w"] + shrink * d, "b": 0.9 * velocity["b"] + grad["b"]}
        for name in grad:
            assert_allclose(step[name], -0.01 * velocity[name], rtol=1e-9)
    assert clipped == {True, False}


def test_the_clip_bounds_the_step_at_any_size_of_gradient():
    rule = gradient_kfac(1.0, decay=0.0)
    update = jax.jit(lambda g: rule.update(g, rule.init(g))[0])
    for g in (0.01 * G, G, 100 * G):
        step = np.asarray(update(g), float)
        left, right = (x.astype(float) / 2 + 0.003 * np.eye(2) for x in (g @ g.T, g.T @ g))
        assert 0 < np.sum(step * (left @ step @ right)) < 0.001 * 1.001
    assert not update(0 * G).any()


def test_a_huge_gradient_of_rank_one_gives_a_finite_descent():
    rule, g = gradient_kfac(1.0, decay=0.0, kl_clip=None), jnp.full((2, 2), 1000.0)
    step, state = jax.jit(rule.update)(g, rule.init(g))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((step, state)))
    assert np.sum(step * g) == pytest.approx(-4e6 / 2e6**2, rel=0.01)


def test_without_preconditioning_it_is_descent_with_momentum():
    steps = []
    for rule in (gradient_kfac(0.1, precondition=False), optax.sgd(0.1, 0.9)):
        steps.append(rule.update(G.T, rule.update(G, rule.init(G))[1])[0])
    assert_allclose(*steps, rtol=1e-6)


@pytest.mark.parametrize(
    "bad", [{"damping": -1}, {"decay": 2}, {"update_every": 0}, {"kl_clip": 0}]
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        gradient_kfac(0.1, **bad)
