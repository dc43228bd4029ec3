"""K-FAC: steps in the metric of a Kronecker-factored curvature."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bptt_fit import trees
from bptt_fit.checks import check_number
from bptt_fit.optim import sources
from bptt_fit.optim.blocks import Blocks
from bptt_fit.optim.curvature import Average, Metric
from bptt_fit.optim.nesting import nestable
from bptt_fit.optim.settings import (
    Scheduled,
    check_period,
    check_scheduled,
    check_size,
    require_params,
    require_state,
    value_at,
)
from bptt_fit.optim.signature import Signature, listing, require_same, signature
from bptt_fit.optim.step_control import StepControl, is_aligned, room
from bptt_fit.pipeline import Objective
from bptt_fit.pipeline.constraints import only
from bptt_fit.types import Params

_ADAPTATION, _MOST_ADAPTATION = 2.0, 1e6


class _Automatic(float):
    """The default `max_step`. It is a number so that `optax.inject_hyperparams` can set it."""

    def __repr__(self) -> str:
        return "automatic"


_AUTOMATIC = _Automatic(2.0)


def kfac(
    learning_rate: Scheduled | None = None,
    *,
    curvature: str = "auto",
    damping: Scheduled | None = None,
    adapt_damping: bool = False,
    decay: float | None = None,
    update_every: int = 1,
    invert_every: int = 1,
    max_step: float | None = _AUTOMATIC,
    kl_clip: float | None = None,
    momentum: Scheduled = 0.0,
    l2: float = 0.0,
    max_dense: int = 512,
) -> optax.GradientTransformationExtraArgs:
    """Step by −learning_rate × M⁻¹g, where M is the damped curvature.

    Small leaves share one dense block of M, and a large matrix has a block of two Kronecker factors
    (Martens and Grosse 2015, arXiv:1503.05671). The solve leaves out what is frozen or held at a
    bound, and the directions that a hook would undo. `update` needs an `Objective` as `value_fn`.

    The curvature has four sources. The default rate suits the first, and the second under a
    `relative_entropy`. Give a rate for any other.

    - `"gauss_newton"` is JᵀHJ, for the Jacobian J of the mean of a `match` or an `ensemble_loss`,
      and the loss's Hessian H in that mean. It includes the Hessian of a penalty on up to 2,048
      parameters. Its damping is 0.005, and its decay 0.
    - `"fisher"` is the covariance of ∂(U/kT)/∂θ, from `reweighting`; 0.001 and 0.5.
    - `"outputs"` is the mean JᵀJ of an `Objective`'s `outputs`, in a loop of your own; 0.001 and
      0.9.
    - `"samples"` is the samples' covariance; 0.01 and 0.7. Its rate is in the parameters' units.

    With no `damping` or `max_step`, the steps are the same in any units. A leaf of up to eight
    entries may mix quantities; a longer one counts as a table of one quantity. Give `max_step` if a
    quarter of a parameter is far too much. Blocks ignore one another, so with several take a rate
    well below 1; `describe` lists them. Lower the rate too if a hook holds the fit far from its
    free optimum.

    Args:
        learning_rate: a number or a schedule. With Gauss-Newton, 1 is the full step. The default
            suits that source: 0.8 while the steps keep their direction, and then ever less.
        curvature: `"gauss_newton"`, `"fisher"`, `"outputs"` or `"samples"`; by default the first
            of these that is on offer. The samples' covariance is in the loss's units squared, so
            it is divided by the root of its mean eigenvalue, much as in Adam.
        damping: what to add to the curvature, as a share of its mean eigenvalue; a number or a
            schedule. By default it is a share of each parameter's own curvature, so that units do
            not matter (Marquardt 1963), and it falls while the steps keep their direction.
        adapt_damping: halve the damping after a step that gained over 3/4 of the loss that it
            predicted, and double it after one that gained under 1/4.
        decay: of the curvature's moving average. The default depends on the source.
        update_every: the steps from one estimate of the curvature to the next.
        invert_every: the steps from one factorisation to the next.
        max_step: a step is shortened until no entry moves further than this, before momentum.
            By default it starts at a quarter of each parameter's size, and adapts.
        kl_clip: and until stepᵀ M step is at most this, which under the Fisher is twice the
            Kullback-Leibler divergence.
        momentum: the share of the last step to add; a number or a schedule.
        l2: adds l2 × |params|² / 2 to the loss, and so to its gradient and curvature.
        max_dense: the longest side of a dense matrix. Beyond it only the diagonal is kept, with
            a warning.

    Examples:
        >>> loss = lambda x: jnp.sum((jnp.array([1.0, 10.0]) * x - 1) ** 2) / 4
        >>> objective = bf.optim.Objective(loss, outputs=lambda x: jnp.array([1.0, 10.0]) * x)
        >>> rule, x = bf.optim.kfac(0.5), jnp.ones(2)
        >>> update = jax.jit(functools.partial(rule.update, value_fn=objective))
        >>> state = rule.init(x)
        >>> for _ in range(40):
        ...     change, state = update(jax.grad(loss)(x), state, x)
        ...     x = optax.apply_updates(x, change)
        >>> [round(value, 2) for value in x.tolist()]
        [1.0, 0.1]
    """
    sources.check_name(curvature)
    if learning_rate is not None:
        check_scheduled("learning_rate", learning_rate)
    check_scheduled("momentum", momentum, below=1)
    check_number("l2", l2, least=0)
    if damping is not None:
        check_scheduled("damping", damping)
    if decay is not None:
        check_number("decay", decay, least=0, below=1)
    for name, limit in (("max_step", max_step), ("kl_clip", kl_clip)):
        if limit is not None:
            check_number(name, limit, above=0)
    check_period("update_every", update_every)
    check_period("invert_every", invert_every)
    check_size("max_dense", max_dense)
    rule = _KFAC(
        learning_rate=learning_rate,
        curvature=curvature,
        damping=damping,
        adapt_damping=adapt_damping,
        decay=decay,
        update_every=update_every,
        invert_every=invert_every,
        max_step=max_step,
        kl_clip=kl_clip,
        momentum=momentum,
        l2=l2,
        max_dense=max_dense,
    )
    return nestable(rule.init, rule.update)


class Forecast(NamedTuple):
    """What adaptive damping remembers.

    Attributes:
        loss: before the last step.
        change: in the loss, as that step predicted it.
        boost: the factor on the damping.
    """

    loss: jax.Array
    change: jax.Array
    boost: jax.Array

    def judged(self, loss: jax.Array, due: jax.Array) -> jax.Array:
        """The next `boost`, by Levenberg and Marquardt's rule."""
        held = (loss - self.loss) / self.change
        factor = jnp.where(held > 3 / 4, 1 / _ADAPTATION, jnp.where(held > 1 / 4, 1, _ADAPTATION))
        # A step that predicted a rise, by momentum for one, says nothing of the damping.
        boost = self.boost * jnp.where(due & (self.change < 0), factor, 1)
        return jnp.clip(boost, 1 / _MOST_ADAPTATION, _MOST_ADAPTATION).astype(self.boost.dtype)

    def eased(self, creeping: jax.Array) -> "Forecast":
        """Less damping if whole steps keep one direction, and else back towards the default."""
        boost = self.boost * jnp.where(creeping, 1 / _ADAPTATION**2, _ADAPTATION)
        return self._replace(
            boost=jnp.clip(boost, 1 / _MOST_ADAPTATION, 1).astype(self.boost.dtype)
        )


class KFACState(NamedTuple):
    """The state of `kfac`. `blocks` names each block's leaves, and `velocity` is the last step."""

    iteration: jax.Array
    blocks: tuple[Signature, ...]
    average: Average
    metric: Metric
    velocity: Params
    forecast: Forecast
    control: StepControl

    def describe(self) -> list[str]:
        """A line for each block."""
        side = lambda x: f"dense {len(x)}×{len(x)}" if x.ndim == 2 else f"diagonal {len(x)}"
        return [
            f"{' ⊗ '.join(map(side, factors))}: {listing(leaves)}"
            for leaves, factors in zip(self.blocks, self.average.factors, strict=True)
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class _KFAC:
    learning_rate: Scheduled | None
    curvature: str
    damping: Scheduled | None
    adapt_damping: bool
    decay: float | None
    update_every: int
    invert_every: int
    max_step: float | None
    kl_clip: float | None
    momentum: Scheduled
    l2: float
    max_dense: int

    def init(self, params: Params) -> KFACState:
        trees.check_params(params)
        blocks, dtype = Blocks.of(params, self.max_dense), _precision(params)
        named = list(signature(params).items())
        average = Average.empty(blocks, [name for name, _ in named], self.max_dense, dtype)
        number = lambda value: jnp.full((), value, dtype)
        free = tuple(jnp.ones(shape, bool) for shape in blocks.shapes)
        return KFACState(
            iteration=jnp.zeros((), jnp.int32),
            blocks=tuple(dict(named[i] for i in members) for members in blocks.members),
            average=average,
            metric=Metric(optax.tree.zeros_like(average.factors), number(0), free),
            velocity=optax.tree.zeros_like(params, dtype),
            forecast=Forecast(number(0), number(0), number(1)),
            control=StepControl.start(params, dtype),
        )

    def update(
        self,
        updates: Params,
        state: KFACState,
        params: Params = None,
        *,
        value: jax.Array | None = None,
        grad: Params = None,
        value_fn: Any = None,
        **_: Any,
    ) -> tuple[Params, KFACState]:
        require_params("kfac", params)
        name = sources.choose(self.curvature, value_fn, params)
        require_state("kfac", state, KFACState)
        stored = {path: leaf for block in state.blocks for path, leaf in block.items()}
        require_same(stored, signature(params), "kfac's state is for other parameters")
        source, count = sources.SOURCES[name], state.iteration
        blocks, dtype = Blocks.of(params, self.max_dense), _precision(params)
        widen = lambda tree: jax.tree.map(lambda x: jnp.asarray(x, dtype), tree)
        point, objective = widen(params), value_fn
        slope = widen(optax.tree.add_scale(widen(updates), self.l2, point))
        free = _free(objective, params, updates if grad is None else grad, slope)

        def estimate() -> Average:
            rows = blocks.split(sources.rows(name, objective, params, count), leading=1)
            return state.average.including(rows, source.decay if self.decay is None else self.decay)

        wanted = (count % self.update_every == 0) | (state.average.mass == 0)
        average = jax.lax.cond(wanted, estimate, lambda: state.average)
        stiffness = average.stiffness(blocks, free)

        forecast, due = state.forecast, count % self.invert_every == 0
        if self.adapt_damping:
            loss = objective(params) if value is None else value
            loss = widen(loss + self.l2 * optax.tree.norm(point, squared=True) / 2)
            forecast = forecast._replace(loss=loss, boost=forecast.judged(loss, due))
        damping = source.damping if self.damping is None else value_at(self.damping, count)
        masks = tuple(blocks.split(free))
        changed = jnp.stack(list(map(jnp.any, map(jnp.not_equal, masks, state.metric.free)))).any()
        damping = forecast.boost * damping
        each = jax.tree.map(lambda s, p: jnp.broadcast_to(s, p.shape), stiffness, point)
        own = blocks.split(each) if self.damping is None else None
        factorise = lambda: Metric.of(average, masks, damping, own, self.l2, source.is_squared)
        metric = jax.lax.cond(due | changed, factorise, lambda: state.metric)

        # Direction and length are kept apart, so that no scale of the loss overflows the solve.
        steepness = trees.tree_norm(pull := only(free, slope))
        unit = jax.tree.map(lambda g: -g / jnp.where(steepness > 0, steepness, 1), pull)
        direction = metric.solve(blocks, unit, *objective.constraints.tangent(point, free))
        full, extent = steepness / metric.scale, metric.norm(blocks, direction)
        carried, control = only(free, state.velocity), state.control
        aligned = is_aligned(direction, carried, stiffness)
        control = control.counted(aligned)
        rate = control.rate if self.learning_rate is None else value_at(self.learning_rate, count)

        radii = control.radii(
            point, stiffness, direction, carried, full * extent * metric.scale**0.5
        )
        rooms = room(self._limits(radii, rate, source.is_squared), direction)
        length = jnp.fmin(rate * full, optax.tree.min(rooms))
        if self.kl_clip is not None:
            length = jnp.minimum(length, jnp.sqrt(self.kl_clip / metric.scale) / extent)
        step = optax.tree.scale(jnp.where((extent == 0) | (rate == 0), 0, length), direction)
        reached = jax.tree.map(lambda x: 2 * length > x, rooms)
        control = control._replace(radius=radii, reached=reached, stiffness=stiffness)
        if self.damping is None and not self.adapt_damping:
            forecast = forecast.eased(aligned & (length == rate * full))
        velocity = widen(optax.tree.add_scale(step, value_at(self.momentum, count), carried))

        if self.adapt_damping:
            move = optax.tree.sub(widen(objective.project(optax.tree.add(point, velocity))), point)
            change = optax.tree.vdot(slope, move)
            if source.is_hessian:
                change += metric.scale * metric.norm(blocks, move) ** 2 / 2
            forecast = forecast._replace(change=change)
        state = KFACState(
            optax.safe_increment(count), state.blocks, average, metric, velocity, forecast, control
        )
        return jax.tree.map(lambda v, p: v.astype(jnp.result_type(p)), velocity, params), state

    def _limits(self, radii: Params, rate: Any, from_samples: bool) -> Params:
        """How far each parameter may move."""
        if self.max_step is _AUTOMATIC and not from_samples:
            return radii
        # For samples the rate has the parameters' units. They may have next to no spread, and
        # then the limit alone would set the step.
        limit: Any = jnp.inf if self.max_step is None else self.max_step
        limit *= jnp.minimum(rate, 1) if from_samples else 1
        return jax.tree.map(lambda x: jnp.full_like(x, limit), radii)


def _precision(params: Params) -> Any:
    return jnp.result_type(*map(trees.widen, jax.tree.leaves(params)))


def _free(objective: Objective, params: Params, grad: Params, slope: Params) -> Params:
    """The entries that may move down `slope`, which L2 or an earlier rule may have turned.

    `objective.free` was judged by the loss's own `grad`.
    """
    point = jax.tree.map(trees.widen, params)
    before, now = (objective.constraints.pressed(point, g) for g in (grad, slope))
    given = jax.tree.map(lambda _: True, params) if objective.free is None else objective.free
    return jax.tree.map(lambda free, was, held: (free | was) & ~held, given, before, now)
