"""Checks on arguments that every layer needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from bptt_fit.errors import InputError

# Keys are derived from 32-bit integers, so larger seeds and iterations would repeat smaller ones.
MAX_COUNT = 2**32 - 1
MAX_STEPS = 2**31 - 1


def check_count(name: str, value: Any, least: int = 0, most: int = MAX_COUNT) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise InputError(f"{name} must be an integer from {least} to {most:,}; got {value!r}.")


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
