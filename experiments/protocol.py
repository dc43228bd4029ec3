"""Find the least-work way to drag a harmonic trap through a fluid in a fixed time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

import bptt_fit as bf
from bptt_fit import plot

STEPS, BEADS = 200, 256  # of a replica; the trap's stiffness, the friction and kT are 1


class Dragged(NamedTuple):
    x: jax.Array
    trap: jax.Array
    work: jax.Array
    step: jax.Array
    key: jax.Array


def experiment(distance: float = 5.0, duration: float = 1.0, knots: int = 11) -> bf.Experiment:
    """Learn the trap's place at `knots` times, from 0 to `distance`. It may jump at either end."""
    if duration <= 0 or distance == 0 or knots < 2:
        raise ValueError("duration must be above 0, distance other than 0, and knots at least 2.")
    times, decay = np.linspace(0, duration, knots), np.exp(-duration / STEPS)

    def moved(state: Dragged, trap: Any) -> Dragged:
        work = jnp.mean((state.x - trap) ** 2 - (state.x - state.trap) ** 2) / 2
        return state._replace(trap=trap, work=state.work + work)

    def init(key: jax.Array, params: Any) -> Dragged:
        key, draw = jax.random.split(key)
        zero = jnp.zeros(())
        return Dragged(jax.random.normal(draw, (BEADS,)), zero, zero, zero, key)

    def step(params: Any, state: Dragged) -> Dragged:
        time = (state.step + 0.5) * duration / STEPS
        state = moved(state, jnp.interp(time, times, params["path"]))
        key, draw = jax.random.split(state.key)
        noise = np.sqrt(1 - decay**2) * jax.random.normal(draw, (BEADS,))
        x = state.trap + decay * (state.x - state.trap) + noise
        return state._replace(x=x, step=state.step + 1, key=key)

    def evaluate(params: Any, key: jax.Array) -> dict[str, Any]:
        """By the first law, in NumPy: the work is the gain in energy, plus the heat given off."""
        random, dt = np.random.default_rng(np.asarray(jax.random.bits(key, (4,)))), duration / 500
        x = random.normal(size=100_000)
        work = -(x**2) / 2
        for trap in np.interp(np.arange(0.5, 500) * dt, times, params["path"]):
            dx = ((trap - x) * dt + np.sqrt(2 * dt) * random.normal(size=len(x))) / (1 + dt / 2)
            x, work = x + dx, work + (trap - x - dx / 2) * dx
        mean, least = np.mean(work + (x - distance) ** 2 / 2), distance**2 / (duration + 2)
        return {"work": mean, "least_work": least, "passed": abs(mean / least - 1) <= 0.01}

    def path(run: bf.Run, ax: Axes) -> None:
        best = distance * (times + 1) / (duration + 2)  # Schmiedl and Seifert, PRL 98, 108301
        ax.plot([0, *times, duration], [0, *best, distance], "k--", linewidth=1, label="exact")
        ax.plot(times, run.params["path"], "o", label="learned")
        ax.set(xlabel="time", ylabel="the trap's place")
        ax.legend()

    dynamics, rule = bf.Dynamics(init, step), bf.optim.lbfgs()
    total_work = lambda params, state: moved(state, distance).work
    return bf.Experiment(
        bf.fit_bptt(bf.full_bptt(dynamics, total_work, steps=STEPS), rule.update),
        {"path": distance * times / duration},
        rule.init,
        dynamics.init,
        replicas=16,
        evaluate=evaluate,
        figure=lambda run: plot.panels(run, plot.loss, path),
    )
