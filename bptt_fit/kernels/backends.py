"""Pick the back end that suits the platform."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

from bptt_fit.kernels import compiler, loading, reference
from bptt_fit.kernels.binding import Rules
from bptt_fit.kernels.graph import UnsupportedError
from bptt_fit.kernels.lists import Chunking
from bptt_fit.kernels.plan import Backend

_LOSS: dict[str | None, str] = {
    "cpu": "is about twenty times slower than the fused kernel",
    "accelerator": "launches several times as many kernels as the dense one",
}
_reported: set[str] = set()


def prepare(backend: Backend, dtype: Any) -> None:
    """Start on what the fused back end will need, while JAX is busy tracing."""
    if backend != "xla" and compiler.can_compile() and jax.default_backend() == "cpu":
        loading.start_runtime(dtype)


class Implementations(NamedTuple):
    """How an operation can be done: by routines on a CPU or an accelerator, or by plain JAX."""

    fused: Rules
    plain: Callable[[Chunking], Rules]
    dense: Rules | None = None


def choose(backend: Backend, options: Implementations, platform: str | None) -> Rules:
    """Routines where they can run, and else plain JAX. Off the CPU, no back end is an error."""
    plain = options.plain(reference.ACCELERATOR if platform == "accelerator" else reference.CPU)
    generated = {"cpu": options.fused, "accelerator": options.dense, None: None}[platform]
    if generated is None or backend == "xla":
        return plain

    def attempt(first: Callable[..., Any], second: Callable[..., Any], *args: Any) -> Any:
        try:
            return first(*args)
        except UnsupportedError as error:
            if backend == "fused" and platform == "cpu":
                raise ValueError(
                    f'backend="fused" cannot run this interaction: {error}. '
                    'backend="xla" runs it, more slowly.'
                ) from None
            if str(error) not in _reported:
                _reported.add(str(error))
                warnings.warn(
                    f"An interaction runs on the XLA back end, which {_LOSS[platform]}, because "
                    f'{error}. A script that means this can say backend="xla".',
                    stacklevel=1,
                )
        return second(*args)

    # All of them write the same tape, so either pass can fall back alone.
    return Rules(
        partial(attempt, generated.forward, plain.forward),
        partial(attempt, generated.backward, plain.backward),
    )
