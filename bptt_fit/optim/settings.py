"""Checks on the update rules' arguments."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax

from bptt_fit import trees
from bptt_fit.checks import MAX_STEPS, check_count, check_number
from bptt_fit.types import Params

Scheduled: TypeAlias = float | jax.Array | Callable[[jax.Array], Any]
# MultiSteps has `init` and `update`, but is a class of its own.
Rule: TypeAlias = optax.GradientTransformation | optax.MultiSteps


def value_at(setting: Scheduled, count: jax.Array) -> Any:
    """A number, or a schedule's value after `count` updates."""
    return setting(count) if callable(setting) else setting


def check_scheduled(name: str, value: Any, below: float = math.inf) -> None:
    """Refuse all but a schedule, or a number from 0 up to `below`."""
    if not callable(value):
        check_number(name, value, least=0, below=below)


def check_period(name: str, value: Any) -> None:
    """Refuse what is not a count of steps. `optax.inject_hyperparams` passes it as an array."""
    if not trees.is_traced(value):
        check_count(name, value.item() if isinstance(value, jax.Array) else value, 1, MAX_STEPS)


def check_size(name: str, value: Any) -> None:
    """Refuse what cannot set an array's shape."""
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{name} sets the state's shape, so it must be a Python integer. Under "
            f"optax.inject_hyperparams, pass static_args='{name}'."
        )
    check_count(name, value, 1, MAX_STEPS)


def check_rule(name: str, rule: Any) -> None:
    """Refuse what is not an optax transformation."""
    if not isinstance(rule, Rule):
        raise TypeError(
            f"{name} must be an optax transformation, such as optax.adam(1e-3); got {rule!r}."
        )


def require_state(rule: str, state: Any, kind: type) -> None:
    """Refuse the state of another update rule."""
    if not isinstance(state, kind):
        raise TypeError(
            f"{rule} was given another rule's state, a {type(state).__name__}. Use its own init."
        )


def require_params(rule: str, params: Params) -> None:
    """Refuse an update without the parameters, which optax lets a caller leave out."""
    if params is None:
        raise TypeError(f"{rule} needs the parameters. Call update(grad, state, params, ...).")
