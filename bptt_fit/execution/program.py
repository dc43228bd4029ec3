"""A jitted function that is measured before it runs, and compiled no more than it must be."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from bptt_fit import compiling, memory
from bptt_fit.execution import constants, footprint, waiting
from bptt_fit.kernels import loading
from bptt_fit.kernels.graph import UnsupportedError

_SMALL_ARRAY = 2**18  # entries


@dataclass
class _Lowered:
    stage: Any
    numbers: Any
    options: dict[str, Any]
    routines: loading.Pending

    @cached_property
    def compiled(self) -> Any:
        return self.stage.compile(self.options)


class Program:
    """`jax.jit(function)`, for the host to call with arrays and wait for.

    A program that needs more memory than there is raises `ValueError` before it runs. Ctrl-C, or
    any exception from a signal's handler, ends the wait.

    Args:
        devices: those that it is split over, if it is.
        brief: whether it runs too little to repay all of XLA's optimiser.
    """

    def __init__(
        self, function: Callable[..., Any], devices: Sequence[Any] = (), *, brief: bool = False
    ) -> None:
        def program(numbers: Any, *args: Any) -> Any:
            return function(*args)

        program.__name__ = getattr(getattr(function, "func", function), "__name__", "program")
        self._plain, self._jitted = jax.jit(function), jax.jit(program, keep_unused=True)
        self._devices, self._brief = devices, brief
        self._building: Callable[[], Any] = loading.in_background
        self._lowerings: dict[int, _Lowered] = {}
        self._executables: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        if jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]:
            return self._plain(*args)  # a compiled program ignores JAX's debugging modes
        return waiting.result_of(partial(self.compiled(*args), *args))

    def trace(self, *args: Any) -> Any:
        """Of a jitted function whose first argument is the program's own. `args` may be shapes."""
        with _uncollected(), compiling.full_precision():
            traced = self._jitted.trace(self._room(), *args)
        memory.require(footprint.least(traced) // max(1, len(self._devices)), self._devices)
        return traced

    def text(self, *args: Any) -> str:
        """Its StableHLO. Only on a mesh does that hold all of its constants."""
        return str(self._lowered(*args).stage.as_text())

    def compiled(self, *args: Any) -> Callable[..., Any]:
        """The executable for such arguments, which may be shapes."""
        leaves, structure = jax.tree.flatten(args)
        key = structure, *((jax.typeof(x), getattr(x, "sharding", None)) for x in leaves)
        while key not in self._executables:
            lowered = self._lowered(*args)
            memory.require(footprint.planned(lowered.compiled), self._devices)
            try:
                loading.wait_for(lowered.routines)
                self._executables[key] = partial(lowered.compiled, lowered.numbers)
            except UnsupportedError:
                self._building = lambda: nullcontext({})  # so that lowering can fall back
                jax.clear_caches()
        return self._executables[key]

    @property
    def _platform(self) -> str:
        return str(self._devices[0].platform if self._devices else jax.default_backend())

    def _room(self) -> np.ndarray | None:
        """For its constants. On a GPU they stay in the code, so that XLA can fold them."""
        if self._devices or self._platform != "cpu":
            return None
        return np.zeros(constants.ROOM, jax.dtypes.canonicalize_dtype(float))

    def _lowered(self, *args: Any) -> _Lowered:
        traced = self.trace(*args)
        with _uncollected(), self._building() as routines:
            stage = traced.lower()
        # JAX keeps its modules, and one must not lose its constants twice.
        if id(module := stage.compiler_ir()) not in self._lowerings:
            numbers: Any = self._room()
            if numbers is not None:
                numbers = constants.move_to_argument(module, numbers.dtype)
            options = self._options(traced, is_fused=bool(routines))
            self._lowerings[id(module)] = _Lowered(stage, numbers, options, routines)
        return self._lowerings[id(module)]

    def _options(self, traced: Any, *, is_fused: bool) -> dict[str, Any]:
        if self._platform != "cpu":
            return compiling.REPEATABLE if self._platform == "gpu" else {}
        # With the fused kernel, XLA's own code is a small share of the time.
        if (self._brief or is_fused) and memory.largest_array(traced.jaxpr.jaxpr) <= _SMALL_ARRAY:
            return compiling.light_build()
        return compiling.QUICK_BUILD if self._brief else {}


@contextmanager
def _uncollected() -> Iterator[None]:
    """Tracing makes many objects that last. Searching them for garbage takes a third of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
