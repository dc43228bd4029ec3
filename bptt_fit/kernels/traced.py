"""Functions as data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax

from bptt_fit.compiling import full_precision


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function whose closure has been made explicit, so that it can cross a primitive."""

    operands: tuple[Any, ...]
    jaxpr: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> Self:
        with full_precision():
            closed = jax.make_jaxpr(function)(*examples)
        lifted = [k for k, const in enumerate(closed.consts) if isinstance(const, jax.core.Tracer)]

        def explicit(operands: tuple[Any, ...], *args: Any) -> Any:
            given = dict(zip(lifted, operands, strict=True))
            consts = [given.get(k, const) for k, const in enumerate(closed.consts)]
            return jax.core.eval_jaxpr(closed.jaxpr, consts, *jax.tree.leaves(args))

        operands = tuple(closed.consts[k] for k in lifted)
        return cls(operands, jax.make_jaxpr(explicit)(operands, *examples))

    def __call__(self, *args: Any) -> list[jax.Array]:
        """The leaves of its result."""
        leaves = jax.tree.leaves((self.operands, args))
        return list(jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *leaves))
