"""A user's function in a term: how it is called, and the mistakes that show in a call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from bptt_fit import parts
from bptt_fit.checks import tracing
from bptt_fit.md import potentials, probes
from bptt_fit.trees import is_traced
from bptt_fit.types import Params, PyTree

Shape: TypeAlias = tuple[int | str, ...]
"""With "d" for the dimension, "n" for the number of particles and "box" for the box's shape."""

NUMBER: Shape = ()
VECTOR: Shape = ("d",)
FRAME: Shape = ("d", "d")
BOX: Shape = ("box",)


@dataclass(frozen=True, eq=False)
class Function:
    """`fn(params, *geometry, *rows of data)`.

    Attributes:
        term: the name in `md` of the call that it was given to.
        geometry: the shapes of those arguments by their names: `()` for a number, `("d",)` for a
            vector.
        data: the tree of arrays whose rows it gets, or None.
        rows: the names of those arguments.
        name: its own, in that call.
    """

    fn: Callable[..., Any]
    term: str
    geometry: Mapping[str, Shape]
    data: PyTree = None
    rows: Sequence[str] = ()
    name: str = "fn"

    def __call__(self, params: Params, geometry: Sequence[Any], rows: Sequence[PyTree] = ()) -> Any:
        with tracing(f"md.{self.term} calls its function as {self.form}"):
            return self.fn(params, *geometry, *(() if self.data is None else rows))

    def number(self, params: Params, geometry: Sequence[Any], rows: Sequence[PyTree] = ()) -> Any:
        """Its result, which must be one number."""
        value = self(params, geometry, rows)
        if value is None or isinstance(value, tuple | list) or jnp.ndim(value):
            raise ValueError(
                f"The function given to md.{self.term} must return one number, but returned "
                f"{value!r}. Write it as {self.form} for one item, and sum its parts."
            )
        return jnp.asarray(value)

    @property
    def form(self) -> str:
        """How it is called, for messages."""
        names = ["params", *self.geometry, *(() if self.data is None else self.rows)]
        return f"{self.name}({', '.join(names)})"

    @property
    def part(self) -> parts.Call:
        def arguments(shapes: parts.Shapes) -> tuple[Any, ...]:
            n, dimension = shapes.state.position.shape
            geometry = (parts.real(*x) for x in self._shapes(n, dimension, shapes.state.box.shape))
            like_a_row = lambda x: jax.ShapeDtypeStruct(x.shape[1:], canonical(x))
            rows = [] if self.data is None else [jax.tree.map(like_a_row, self.data)]
            return shapes.params, *geometry, *rows * len(self.rows)

        return parts.Call(self.fn, arguments)

    def check_callable(self) -> None:
        wanted = f"md.{self.term} takes a function {self.form}"
        if not callable(self.fn):
            raise TypeError(f"{wanted}{' first' if self.name == 'fn' else ''}; got {self.fn!r}.")
        # With a single number for params, this mistake would run, and give nonsense.
        if getattr(self.fn, "__module__", None) == potentials.__name__:
            raise TypeError(
                f"{wanted}, and md.potentials holds only its parts. Wrap it, as in "
                'lambda p, r: md.potentials.morse(r, p["depth"]).'
            )

    def check_indices(self, params: Params, dimension: int, reach: float) -> None:
        """JAX clamps an index that is too large, so species 1 and 2 would share a last row."""
        leaves = jax.tree.leaves(self.data)
        if is_traced(*leaves) or not any(leaf.dtype.kind in "iu" for leaf in leaves):
            return

        def past_the_end(params: Params, row: Any) -> Any:
            geometry = [jnp.full(shape, reach / 2) for shape in self._shapes(1, dimension)]
            checked = checkify.checkify(self.__call__, checkify.index_checks)
            return checked(params, geometry, [row] * len(self.rows))[0]

        # The labels are to blame only if their smallest values pass.
        ends = [jax.tree.map(partial(end, axis=0), self.data) for end in (np.min, np.max)]
        both = probes.run_now(lambda params: [past_the_end(params, row) for row in ends], params)
        low, high = (error.get() for error in both)
        if high and not low:
            raise ValueError(
                f"The function given to md.{self.term} indexes past the end of an array, given the "
                f"label {ends[1]}. Number species from 0, and give each a row in every table."
            )

    def _shapes(self, n: int, dimension: int, box: tuple[int, ...] = ()) -> list[tuple[int, ...]]:
        sizes: dict[Any, Any] = {"n": (n,), "d": (dimension,), "box": box}
        return [sum((sizes.get(x, (x,)) for x in shape), ()) for shape in self.geometry.values()]


def canonical(array: Any) -> Any:
    """The type that JAX gives the array's numbers."""
    return jax.dtypes.canonicalize_dtype(array.dtype)
