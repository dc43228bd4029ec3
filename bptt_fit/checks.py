"""Checks on arguments that every layer needs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from bptt_fit.errors import InputError

# Keys are derived from 32-bit integers, so larger seeds and iterations would repeat smaller ones.
MAX_COUNT = 2**32 - 1
MAX_STEPS = 2**31 - 1


def check_count(name: str, value: Any, least: int = 0, most: int = MAX_COUNT) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise InputError(f"{name} must be an integer from {least} to {most:,}; got {value!r}.")


def check_numbers(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    least: float = -math.inf,
    below: float = math.inf,
    what: str = "finite numbers",
) -> None:
    """Refuse all but an array of finite numbers in a range. A traced one cannot be checked."""
    try:
        numbers = np.asarray(value)
    except TypeError:  # what JAX raises for a tracer; this module must load without it
        return
    if numbers.dtype.kind not in "biuf" or not np.all(
        (numbers > above) & (numbers >= least) & (numbers < below)
    ):
        limits = {" above {:g}": above, " of {:g} or more": least, " below {:g}": below}
        wanted = " and".join(words.format(x) for words, x in limits.items() if math.isfinite(x))
        raise InputError(f"{name} must be {what}{wanted}; got {value!r}.")


def check_number(name: str, value: Any, **limits: float) -> None:
    """The same for a single number."""
    check_numbers(name, value, what="a finite number", **limits)
    if np.ndim(value):
        raise InputError(f"{name} must be one number; got shape {np.shape(value)}.")


@contextmanager
def tracing(how: str) -> Iterator[None]:
    """Around a call of a user's function: if it trips on its arguments, say `how` it is called."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        error.add_note(
            f"{how}, on JAX arrays. Use jnp for np, also for tables, and jnp.where for `if`."
        )
        raise
