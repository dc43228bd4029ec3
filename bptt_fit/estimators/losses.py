"""Losses of an average. To an estimator, any loss is a vector to observe, and a function of it."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import trees
from bptt_fit.checks import tracing
from bptt_fit.parts import Call, Composed, Shapes, of_observation, real
from bptt_fit.types import Params, PyTree, State

Tolerances: TypeAlias = dict[str, jax.Array] | None


class LossOfMean(Composed):
    """A loss that observes each replica, and judges the mean."""

    time_resolved: bool

    @property
    def measures_noise(self) -> bool:
        """Whether it has tolerances to keep from one iteration to the next."""
        return False

    @abstractmethod
    def observe(self, params: Params, *states: State) -> PyTree:
        """The arrays to average, of one replica."""

    @abstractmethod
    def value(self, params: Params, mean: PyTree, tolerances: Tolerances) -> jax.Array:
        """The loss."""

    def compared(
        self, mean: PyTree, error: PyTree, tolerances: Tolerances
    ) -> tuple[Tolerances, dict[str, PyTree]]:
        """The tolerances to use, and metrics to record, given the mean's standard error."""
        return None, {}


@dataclass(frozen=True, eq=False)
class EnsembleLoss(LossOfMean):
    """What `ensemble_loss` returns."""

    observable: Callable[..., PyTree]
    loss: Callable[[Params, PyTree], jax.Array]
    time_resolved: bool

    def observe(self, params: Params, *states: State) -> PyTree:
        """The user's observable."""
        return self.observable(params, *states)

    def value(self, params: Params, mean: PyTree, tolerances: Tolerances) -> jax.Array:
        """The user's loss."""
        with tracing("ensemble_loss calls its loss as loss(params, mean)"):
            return self.loss(params, mean)

    def parts(self) -> dict[str, Any]:
        """Its arguments."""

        def observed(shapes: Shapes) -> tuple[Any, ...]:
            return of_observation(shapes._replace(origin=shapes.origin or self.time_resolved))

        def averaged(shapes: Shapes) -> tuple[Any, ...]:
            seen = jax.eval_shape(self.observable, *observed(shapes))
            windows = [shapes.windows] if self.time_resolved else []
            return shapes.params, jax.tree.map(lambda x: real(*windows, *x.shape), seen)

        return {
            "observable": Call(self.observable, observed),
            "loss": Call(self.loss, averaged),
            "time_resolved": self.time_resolved,
        }


def ensemble_loss(
    observable: Callable[..., PyTree],
    loss: Callable[[Params, PyTree], jax.Array],
    *,
    time_resolved: bool = False,
) -> EnsembleLoss:
    """The loss of an average, such as g(r) or a pressure. Every estimator takes it as its loss.

    With c = ∂loss/∂mean, a sample's gradient is that of c · observable, plus the loss's own
    derivative in the parameters. Samples with a fault are left out of the mean.

    The mean ignores the step's time weights, so use a burn-in to leave out a transient. Under
    backpropagation, up to nine observed numbers take a reverse pass each. More, or a loss that is
    resolved in time, take three runs of the windows; `reweighting` has no such cost.

    For a loss that is resolved in time, take `equilibrium_bptt`. `full_bptt` is right only if the
    start does not depend on the parameters, and `truncated_bptt` sees only each row's last window.

    Args:
        observable: `(params, state) -> arrays` for one replica: an array, or any tree of them.
            Under `equilibrium_bptt` it is `(params, state, origin)`.
        loss: `(params, mean) -> scalar`, where `mean` is over the replicas and windows.
        time_resolved: average over the replicas alone, so that each array of `mean` leads with
            an axis of windows. The observable is then `(params, state, origin)`, where `origin`
            is the replica's state before its first window.
    """
    if not (callable(observable) and callable(loss)):
        raise TypeError(
            "ensemble_loss takes two functions, observable(params, state) and loss(params, mean); "
            f"got a {type(observable).__name__} and a {type(loss).__name__}."
        )
    return EnsembleLoss(observable, loss, time_resolved)


def is_time_resolved(loss: Any) -> bool:
    """Whether `loss` tells the windows apart."""
    return isinstance(loss, LossOfMean) and loss.time_resolved


@dataclass(frozen=True)
class Target:
    """A loss of either kind, on flat vectors. A plain loss observes itself."""

    source: Any
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    takes_origin: bool = False

    @classmethod
    def of(
        cls, loss: Any, params: Params, md_state: State, *, smooth: bool, origin: bool = False
    ) -> Self:
        """Trace `loss` for its shapes. If it must be `smooth`, refuse counts.

        With `origin`, it takes a third argument, as it does anyway if it is resolved in time.
        """
        origin = origin or is_time_resolved(loss)
        one = jax.tree.map(lambda leaf: leaf[0], md_state)
        states = (one, one) if origin else (one,)
        seen = jax.eval_shape(partial(_observe, loss), params, *states)
        leaves, structure = jax.tree.flatten(seen)
        plain = not isinstance(loss, LossOfMean)
        if plain and getattr(seen, "shape", None) != ():
            raise ValueError(
                f"loss(params, state{', origin' if origin else ''}) must return one float for one "
                "replica, but its result has the "
                f"shape {jax.tree.map(np.shape, seen)}. Reduce it, with a mean for instance, "
                "or use ensemble_loss."
            )
        if not any(leaf.size for leaf in leaves):
            raise ValueError(f"The observable must return arrays, but returned {seen!r}.")
        if smooth and (rough := [x.dtype for x in leaves if not trees.is_float(x)]):
            raise ValueError(
                f"The {'loss' if plain else 'observable'} has type {rough[0]}, so there is nothing "
                "to backpropagate. Make it smooth, or use evolution or reweighting."
            )
        return cls(loss, structure, tuple(leaf.shape for leaf in leaves), origin)

    @classmethod
    def plain(cls) -> Self:
        """For a loss whose values the estimator finds itself."""
        return cls(None, None, ((),))

    @property
    def is_plain(self) -> bool:
        return not isinstance(self.source, LossOfMean)

    @property
    def time_resolved(self) -> bool:
        return is_time_resolved(self.source)

    @property
    def sizes(self) -> list[int]:
        """How many numbers each of the observable's arrays holds."""
        return [math.prod(shape) for shape in self.shapes]

    def pieces(self, params: Params, state: State, origin: State = None) -> list[jax.Array]:
        """The observable's arrays, as vectors of floats."""
        states = (state, origin) if self.takes_origin else (state,)
        leaves = jax.tree.leaves(_observe(self.source, params, *states))
        floats = (x if trees.is_float(x) else jnp.asarray(x, float) for x in leaves)
        return [trees.widen(x).ravel() for x in floats]

    def observe(self, params: Params, state: State, origin: State = None) -> jax.Array:
        """`[k]`."""
        return jnp.concatenate(self.pieces(params, state, origin))

    def as_observed(self, flat: jax.Array) -> PyTree:
        """From `[..., k]` to the observable's tree."""
        pieces = zip(jnp.split(flat, np.cumsum(self.sizes)[:-1], -1), self.shapes, strict=True)
        arrays = [piece.reshape(flat.shape[:-1] + shape) for piece, shape in pieces]
        return jax.tree.unflatten(self.structure, arrays)

    def value(self, params: Params, mean: jax.Array, tolerances: Tolerances = None) -> jax.Array:
        """The loss of `mean`, which is `[k]`, or `[window, k]` if resolved in time."""
        if self.is_plain:
            return mean[0]
        value = self.source.value(params, self.as_observed(mean), tolerances)
        if not trees.is_float(value) or np.shape(value) != ():
            raise ValueError(
                "In ensemble_loss, loss(params, mean) must return one float, but returned "
                f"{jax.tree.map(jax.typeof, value)}. Reduce it, with a sum for instance."
            )
        return jnp.asarray(value)


def _observe(loss: Any, params: Params, *states: State) -> PyTree:
    form = "params, state" if len(states) == 1 else "params, state, origin"
    if not isinstance(loss, LossOfMean):
        with tracing(f"The loss is called as loss({form}), for one replica"):
            return loss(params, *states)
    with tracing(f"Here an observable is called as observable({form}), for one replica"):
        return loss.observe(params, *states)
