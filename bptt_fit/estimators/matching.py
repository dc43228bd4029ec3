"""A loss over several measurements in any units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import trees
from bptt_fit.checks import check_numbers
from bptt_fit.estimators.losses import LossOfMean, Tolerances
from bptt_fit.parts import Call, of_observation
from bptt_fit.types import Params, PyTree, State

_ROUNDING = 1e-5  # of a mean; less noise than this is none
_NOISELESS = 0.01  # of the target, as the tolerance until there is noise


class Measurement(NamedTuple):
    """One argument of `match`."""

    observable: Callable[..., Any]
    target: Any
    tolerance: Any = None


def match(**measurements: tuple[Any, ...]) -> "Match":
    """An ensemble loss: the sum over the names of mean(((⟨observable⟩ − target) / tolerance)²).

    A run records each name's RMS `miss`, `noise` and `tolerance` under `metrics/match/<name>/`.

    Args:
        measurements: `name=(observable, target)` or `name=(observable, target, tolerance)`. An
            observable is as in `ensemble_loss`, and returns one array. The default tolerance is
            one number, the RMS standard error of its mean in the first iteration, and is kept in
            `aux`. While there is no noise, it is 1% of the target.
    """
    if not measurements:
        raise TypeError("match needs a measurement, as in match(pressure=(observable, 1.0)).")
    return Match({name: _checked(name, given) for name, given in measurements.items()})


@dataclass(frozen=True, eq=False)
class Match(LossOfMean):
    """What `match` returns."""

    measurements: dict[str, Measurement]
    time_resolved = False

    @property
    def measures_noise(self) -> bool:
        """Whether some tolerance was left out."""
        return any(each.tolerance is None for each in self.measurements.values())

    def parts(self) -> dict[str, Any]:
        """Its arguments."""
        return {
            name: each._asdict() | {"observable": Call(each.observable, of_observation)}
            for name, each in self.measurements.items()
        }

    def observe(self, params: Params, *states: State) -> dict[str, jax.Array]:
        """Each observable, by name."""
        seen = {}
        for name, (observable, *numbers) in self.measurements.items():
            if isinstance(found := observable(params, *states), tuple | dict):
                raise ValueError(
                    f"In match, the observable '{name}' must return one array, but returned a "
                    f"{type(found).__name__}. Give each of its parts a name of its own."
                )
            seen[name] = value = jnp.asarray(found)
            for word, number in zip(("target", "tolerance"), numbers, strict=True):
                if np.shape(number) not in ((), value.shape):
                    raise ValueError(
                        f"In match, the observable '{name}' has the shape {value.shape}, but its "
                        f"{word} has {np.shape(number)}. Give it that shape, or one number."
                    )
        return seen

    def value(self, params: Params, mean: PyTree, tolerances: Tolerances) -> jax.Array:
        """The weighted misfit."""
        misses = (
            (mean[name] - each.target) / self._tolerance(name, tolerances)
            for name, each in self.measurements.items()
        )
        return jnp.stack([jnp.mean(miss**2) for miss in misses]).sum()

    def compared(
        self, mean: PyTree, error: PyTree, tolerances: Tolerances
    ) -> tuple[Tolerances, dict[str, PyTree]]:
        """A tolerance is zero until its observable has shown noise, and fixed from then on."""
        fixed, report = {}, {}
        for name, each in self.measurements.items():
            noise, old = _rms(error[name]), tolerances[name] if tolerances else 0
            real = jnp.isfinite(noise) & (noise > _ROUNDING * _rms(mean[name]))
            fixed[name] = jnp.where(old > 0, old, jnp.where(real, noise, 0))
            report[name] = {
                "miss": _rms(mean[name] - each.target),
                "noise": noise,
                "tolerance": _rms(self._tolerance(name, fixed)),
            }
        return fixed, {"match": report}

    def _tolerance(self, name: str, tolerances: Tolerances) -> Any:
        _, target, given = self.measurements[name]
        if given is not None:
            return given
        if tolerances is None:
            raise ValueError(f"This estimator measures no noise, so give '{name}' a tolerance.")
        measured, size = tolerances[name], _rms(target)
        return jnp.where(measured > 0, measured, _NOISELESS * jnp.where(size > 0, size, 1))


def _rms(x: Any) -> jax.Array:
    return trees.norm(x) / np.size(x) ** 0.5


def _checked(name: str, given: Any) -> Measurement:
    if not (isinstance(given, tuple | list) and len(given) in (2, 3) and callable(given[0])):
        raise TypeError(
            f"In match, '{name}' must be (observable, target) or (observable, target, tolerance), "
            f"with a function first; got {given!r}."
        )
    observable, target, tolerance = Measurement(*given)
    target = _numbers(f"In match, the target of '{name}'", target)
    if tolerance is not None:
        tolerance = _numbers(f"In match, the tolerance of '{name}'", tolerance, above=0)
    return Measurement(observable, target, tolerance)


def _numbers(name: str, given: Any, above: float = -np.inf) -> Any:
    check_numbers(name, given, above=above)
    return given if trees.is_traced(given) else np.asarray(given, float)
