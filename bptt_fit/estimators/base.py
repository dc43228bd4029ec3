"""What the estimators have in common."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import jax

from bptt_fit import memory, parts, trees
from bptt_fit.checks import MAX_STEPS, check_count
from bptt_fit.compiling import full_precision
from bptt_fit.estimators import rollout
from bptt_fit.estimators.ensemble import Ensemble
from bptt_fit.estimators.losses import LossOfMean, is_time_resolved
from bptt_fit.estimators.stored import Stored
from bptt_fit.types import Dynamics, Params, Results, State


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Estimator:
    """A simulation for `fit_bptt`, with its arguments as attributes.

    A subclass gives `estimate`. This class checks the arguments, compiles that method, and adds
    the system's cautions to its results.
    """

    dynamics: Dynamics
    loss: Any
    windows: int
    burn_in: int
    gives_origin: ClassVar[bool] = False
    """Whether every loss and observable also gets the state at which its window began."""

    def __post_init__(self) -> None:
        if not isinstance(self.dynamics, Dynamics):
            raise TypeError(
                "An estimator takes a Dynamics first, such as md.langevin(...) or "
                f"bf.Dynamics(init, step); got a {type(self.dynamics).__name__}."
            )
        check_count("windows", self.windows, 1, MAX_STEPS)
        check_count("burn_in", self.burn_in, 0, MAX_STEPS)
        self._check_loss()

    @property
    def time_resolved(self) -> bool:
        """Whether the loss tells the windows apart."""
        return is_time_resolved(self.loss)

    def replace(self, **changes: Any) -> Self:
        """The same simulation with some arguments changed."""
        return dataclasses.replace(self, **changes)

    def __call__(self, params: Params, md_state: State, aux: Any) -> tuple[Results, Any]:
        """Run the replicas. `aux` is returned as it came, or inside what the estimator keeps."""
        if not self._keeps_something:
            return self._run(params, md_state, Stored())[0], aux
        aux = self.start(params, md_state, aux)
        results, stored = self._run(params, md_state, dataclasses.replace(aux, inner=None))
        return results, dataclasses.replace(stored, inner=aux.inner)

    def start(self, params: Params, md_state: State, aux: Any) -> Any:
        """`aux` with the shapes that a call returns, so that a loop compiles once."""
        if not self._keeps_something or isinstance(aux, Stored):
            return aux
        _, shapes = jax.eval_shape(self._run, params, md_state, Stored())
        return dataclasses.replace(memory.zeros(shapes), inner=aux)

    @property
    def _keeps_something(self) -> bool:
        return isinstance(self.loss, LossOfMean) and self.loss.measures_noise

    def _arguments(self, constructor: Callable[..., Any]) -> dict[str, Any]:
        """The parts of an estimator that `constructor` makes, whose arguments are attributes."""
        values = {name: getattr(self, name) for name in inspect.signature(constructor).parameters}
        return parts.given(constructor, **values) | {
            "estimator": constructor.__name__,
            "dynamics": parts.of_dynamics(self.dynamics),
            "loss": parts.Within(
                lambda shapes: shapes._replace(windows=self.windows, origin=self.gives_origin),
                parts.called(self.loss, parts.of_observation),
            ),
        }

    def estimate(self, params: Params, md_state: State) -> Results:
        """The gradient and the loss of each window of the replicas in `md_state`."""
        raise NotImplementedError

    def _estimate_with(
        self, params: Params, md_state: State, stored: Stored
    ) -> tuple[Results, Stored]:
        """In place of `estimate`, for one that keeps something from one iteration to the next."""
        return self._with_cautions(params, self.estimate(params, md_state)), stored

    def _check_loss(self) -> None:
        if not (callable(self.loss) or isinstance(self.loss, LossOfMean)):
            raise TypeError(
                "loss must be a function (params, state) -> number or an ensemble_loss, or for "
                f"reweighting alone a relative_entropy; got a {type(self.loss).__name__}."
            )

    def _run(self, params: Params, md_state: State, stored: Stored) -> Any:
        trees.check_params(params)
        if not trees.batch_size(md_state):
            raise ValueError(
                "md_state must hold 1 or more replicas on the leading axis of every leaf, but has "
                f"shapes {trees.shapes(md_state)}. Build it with "
                "jax.vmap(dynamics.init, (0, None))(keys, params)."
            )
        with full_precision():
            return self._compiled(params, md_state, stored)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return jax.jit(self._estimate_with)

    def burn(self, params: Params, state: State) -> State:
        """One replica after the undifferentiated steps."""
        if not self.burn_in:
            return state
        params, state = jax.lax.stop_gradient((params, state))
        state = rollout.refresh(self.dynamics, params, state)
        return rollout.advance(self.dynamics, params, state, self.burn_in)

    def _results(self, ensemble: Ensemble, state: State, stored: Stored) -> tuple[Results, Stored]:
        """The estimate from what was observed, and the tolerances that it used."""
        ensemble, metrics = ensemble.compared(stored.tolerances)
        results = self._with_cautions(ensemble.params, ensemble.results(state))
        return dataclasses.replace(results, metrics=metrics), Stored(tolerances=ensemble.tolerances)

    def _with_cautions(self, params: Params, results: Results) -> Results:
        cautions = self.dynamics.cautions
        return dataclasses.replace(results, cautions={} if cautions is None else cautions(params))


def check_division(steps: int, windows: int) -> None:
    """Refuse `steps` that do not make equal windows."""
    check_count("steps", steps, 1, MAX_STEPS)
    if steps % windows:
        raise ValueError(f"steps must be a multiple of windows; got {steps} and {windows}.")
