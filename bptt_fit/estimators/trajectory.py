"""Backpropagate through one replica's trajectory, keeping apart what each stretch contributes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.estimators import rollout
from bptt_fit.types import Dynamics, Flags, Params, PyTree, State

# Over fewer steps than this, a checkpoint saves too little to be worth a call of the fast path.
_SHORTEST_SEGMENT = 128


@dataclass(frozen=True)
class Trajectory:
    """`steps` steps in `parts`, each of which has its own copy of the parameters.

    Steps that do not divide go to the first part.

    Attributes:
        observe: `(params, state) -> [k]`.
        running: average the observations over the steps, instead of taking the last.
        each_part: observe each part, instead of the whole.
        checkpoints: keep about 2 √steps states instead of all, for one more forward pass.
    """

    dynamics: Dynamics
    observe: Callable[[Params, State], jax.Array]
    steps: int
    parts: int
    running: bool
    each_part: bool = False
    checkpoints: bool = False

    def backpropagate(
        self, params: Params, state: State, cotangents: jax.Array
    ) -> tuple[State, jax.Array, Params, Flags]:
        """The final state, the values `[time, k]`, the shares and whether each fault was raised.

        For `cotangents` `[pass, time, k]`, the shares have leaves `[pass, part, *shape]`, and sum
        over the parts to the gradient of the sum of cotangent × values.
        """
        copies = jax.tree.map(lambda p: jnp.broadcast_to(p, (self.parts, *jnp.shape(p))), params)
        if len(cotangents) == 0:
            values, (state, flags) = self._forward(copies, state)
            return state, values, None, flags
        values, pull, (state, flags) = jax.vjp(
            partial(self._forward, state=state), copies, has_aux=True
        )
        (shares,) = jax.lax.map(pull, cotangents.astype(values.dtype))
        return state, values, jax.tree.map(trees.widen, shares), flags

    def _forward(self, copies: Params, state: State) -> tuple[jax.Array, tuple[State, Flags]]:
        length, rest = divmod(self.steps, self.parts)
        first, last = (jax.tree.map(lambda p, k=k: p[k], copies) for k in (0, -1))
        # A cached force belongs to the first step, and so does its derivative.
        state = rollout.refresh(self.dynamics, first, state) if rest else state
        state, head = self._stretch(first, state, rest) if rest else (state, 0)

        def part(state: State, params: Params) -> tuple[State, tuple[Any, Flags]]:
            state, seen = self._part(params, rollout.refresh(self.dynamics, params, state), length)
            if self.each_part and not self.running:
                seen = self.observe(params, state)
            return state, (seen, rollout.faults(self.dynamics, params, state))

        state, (seen, flags) = _scan_in_blocks(part, state, copies, self._segment // length)
        if self.each_part:
            values = seen / length if self.running else seen
        elif self.running:
            values = (head + seen.sum(0, keepdims=True)) / self.steps
        else:
            values = self.observe(last, state)[None]
        return values, (state, jax.tree.map(jnp.any, flags))

    def _part(self, params: Params, state: State, steps: int) -> tuple[State, Any]:
        if not self._segment or steps < self._segment // 2:
            return self._stretch(params, state, steps)
        # A length that divides the part spares compiling a second one for what is left.
        lengths = range(self._segment, self._segment // 2 - 1, -1)
        length = next((n for n in lengths if steps % n == 0), min(steps, self._segment))
        segment = jax.checkpoint(partial(self._stretch, steps=length), prevent_cse=False)
        state, seen = jax.lax.scan(lambda s, _: segment(params, s), state, length=steps // length)
        state, tail = self._stretch(params, state, steps % length) if steps % length else (state, 0)
        return state, seen.sum(0) + tail

    def _stretch(self, params: Params, state: State, steps: int) -> tuple[State, jax.Array]:
        if self.running:
            return rollout.advance_summing(self.dynamics, self.observe, params, state, steps)
        return rollout.advance(self.dynamics, params, state, steps), jnp.zeros(())

    @property
    def _segment(self) -> int:
        """The most steps from one checkpoint to the next, or 0 for none."""
        if not self.checkpoints or self.steps <= 2 * _SHORTEST_SEGMENT:
            return 0
        return max(_SHORTEST_SEGMENT, math.isqrt(self.steps))


def tails(shares: Params, counts: list[int]) -> Params:
    """Sums over the last `counts` parts: from `[pass, part, ...]` to `[pass, count, ...]`."""
    return jax.tree.map(lambda g: jnp.stack([g[:, -n:].sum(1) for n in counts], 1), shares)


def _scan_in_blocks(body: Any, state: State, xs: PyTree, size: int) -> tuple[State, PyTree]:
    """`lax.scan`, with a checkpoint every `size` or fewer items if `size` is two or more."""
    if size < 2:
        return jax.lax.scan(body, state, xs)
    length = len(jax.tree.leaves(xs)[0])
    size = next((n for n in range(size, size // 2, -1) if length % n == 0), min(size, length))
    whole = length - length % size
    blocks = jax.tree.map(lambda x: x[:whole].reshape(-1, size, *x.shape[1:]), xs)
    block = jax.checkpoint(partial(jax.lax.scan, body), prevent_cse=False)
    state, ys = jax.lax.scan(block, state, blocks)
    ys = jax.tree.map(lambda y: y.reshape(whole, *y.shape[2:]), ys)
    if whole == length:
        return state, ys
    state, last = jax.lax.scan(body, state, jax.tree.map(lambda x: x[whole:], xs))
    return state, jax.tree.map(lambda *pieces: jnp.concatenate(pieces), ys, last)
