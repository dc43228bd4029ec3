"""Run in a process of its own, since JAX fixes the number of devices when it starts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

from bptt_fit.optim import Objective, kfac, lbfgs
from tests.optim.problems import plain_step, rosenbrock


def shard(tree):
    mesh = Mesh(np.array(jax.devices()), "devices")
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec("devices")))


def kfac_samples():
    rng, rule = np.random.default_rng(0), kfac(0.1)
    samples = {"w": rng.normal(size=(8, 5, 6, 4)), "b": rng.normal(size=(8, 5, 3))}

    @jax.jit
    def update(samples):
        grad = jax.tree.map(lambda x: x.mean((0, 1)), samples)
        return rule.update(grad, rule.init(grad), grad, value_fn=Objective(None, samples=samples))

    assert "all-reduce" in update.lower(shard(samples)).compile().as_text()
    one, four = update(samples)[0], update(shard(samples))[0]
    for name in samples:
        assert_allclose(four[name], one[name], rtol=1e-10)


def lbfgs_vectors():
    rule, ends = lbfgs(), []
    step = plain_step(rule, Objective(rosenbrock, project=lambda x: x.clip(max=0.6), exact=True))
    for x in (jnp.linspace(-1, 0.5, 16), shard(jnp.linspace(-1, 0.5, 16))):
        state = rule.init(x)
        for _ in range(12):
            x, state = step(x, state)
        ends.append(x)
    for pairs in state.inner.history:
        assert [part.data.shape for part in pairs.addressable_shards] == [(10, 4)] * 4
    assert rosenbrock(x) < 20
    assert_allclose(*ends, atol=1e-10)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    assert jax.device_count() == 4
    kfac_samples()
    lbfgs_vectors()
