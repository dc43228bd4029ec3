"""What the ready goals have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.cell import each_frame
from bptt_fit.goals.bonding import Bonding, Frame, Graph
from bptt_fit.md.arguments import fits_box
from bptt_fit.parts import Composed
from bptt_fit.types import Params, State


class Classes(NamedTuple):
    """What each particle is part of.

    Attributes:
        structure: `[n]`: the finished structure that it is part of, as a number; else -1.
        by_products: by name, `[n]` booleans. Every other particle is in exactly one.
    """

    structure: jax.Array
    by_products: dict[str, jax.Array]


@dataclass(frozen=True, eq=False)
class Goal(Composed):
    """`goal(params, state)` is the share of one replica's particles in finished structures."""

    bonding: Bonding

    def __call__(self, params: Params, state: State) -> jax.Array:
        """The share. It is NaN if a particle has more neighbours than there is room for."""
        graph = self.bonding.graph(params, state)
        return graph.sound * jnp.mean(self._classify(graph).structure >= 0)

    def in_frames(self, frames: Mapping[str, Any], params: Params = None) -> np.ndarray:
        """The share in each of the frames of `md.sample`, or of a run's `evaluation`.

        Only bonds between patches need `params`.
        """
        if self.bonding.patches and params is None:
            raise TypeError("Bonds between patches need the parameters: in_frames(frames, params).")

        def share(own: tuple[Any, Any, Any]) -> jax.Array:
            return self(params, Frame(*own, frames.get("periodic", True)))

        position = np.asarray(frames["position"])
        boxes = each_frame(frames["box"], len(position), position.shape[-1])
        fits_box("The bonds' range", self.bonding.reach, boxes[0], frames.get("periodic", True))
        each = position, boxes, frames.get("orientation")
        return np.asarray(jax.lax.map(share, each))

    def by_products(self, params: Params, state: State) -> dict[str, jax.Array]:
        """The shares of the particles that are in anything else. With the goal's, they sum to 1."""
        graph = self.bonding.graph(params, state)
        return {k: graph.sound * x.mean() for k, x in self._classify(graph).by_products.items()}

    def structures(self, params: Params, state: State) -> dict[str, jax.Array]:
        """For pictures: each particle's `structure` `[n]` and `bonds` `[n, slot]`; -1 for none."""
        graph = self.bonding.graph(params, state)
        bonds = -jnp.sort(-jnp.where(graph.bonded, graph.neighbor, -1))
        return {"structure": self._classify(graph).structure, "bonds": bonds}

    @abstractmethod
    def guide(self, params: Params, state: State) -> jax.Array:
        """A smooth loss, which is lower the more each particle's surroundings are as wanted."""

    def reference(self, state: State) -> np.ndarray | None:
        """Positions `[frame, n, d]` at which a system like `state` meets the goal, if known."""
        return None

    @abstractmethod
    def _classify(self, graph: Graph) -> Classes: ...
