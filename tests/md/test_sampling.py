import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bptt_fit import md

TRAP = md.field(lambda k, x: k * jnp.sum(x**2) / 2, backend="xla")


def trapped(dt):
    return md.langevin(TRAP, n=16, box=(20.0, 20.0), kT=1.0, dt=dt, positions=np.zeros((16, 2)))


def test_frames_are_wrapped_and_in_equilibrium():
    sizes = {"replicas": 4, "frames": 50, "steps": 30, "burn_in": 100}
    frames = md.sample(trapped(0.1), 4.0, jax.random.key(0), **sizes)
    position = frames["position"]
    assert position.shape == (200, 16, 2) and list(frames["box"]) == [20, 20]
    assert 0 <= position.min() < position.max() <= 20
    assert np.var((position + 10) % 20) == pytest.approx(1 / 4, rel=0.06)


def test_a_replica_that_blows_up_is_an_error():
    with pytest.raises(RuntimeError, match="time step"):
        md.sample(trapped(5.0), 4.0, jax.random.key(0), replicas=2, steps=100)
