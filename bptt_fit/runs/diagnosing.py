"""`diagnose`: measure an experiment's gradient before spending a fit on it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
import optax

from bptt_fit import trees
from bptt_fit.cache import compiled_code_kept
from bptt_fit.checks import check_count
from bptt_fit.diagnostics import scan
from bptt_fit.diagnostics.advice import replicas_needed
from bptt_fit.diagnostics.diagnosis import Diagnosis, Slope
from bptt_fit.diagnostics.vectors import flatten, unflatten
from bptt_fit.errors import FitError, InputError
from bptt_fit.estimators.boltzmann import check_equilibrium
from bptt_fit.estimators.reweighting import reweighting
from bptt_fit.estimators.stored import without_frames
from bptt_fit.execution import Program
from bptt_fit.pipeline import Info, Step, map_into_bounds
from bptt_fit.pipeline.clipping import MEDIANS
from bptt_fit.pipeline.simulation import Simulation
from bptt_fit.runs.definition import scripts
from bptt_fit.runs.definition.experiment import Experiment, simulation_of, with_simulation
from bptt_fit.runs.definition.settings import resolve
from bptt_fit.runs.definition.setup import layout_of, setup_of
from bptt_fit.runs.loop.iteration import Stream, replica_shapes, start, stream_key, supplier
from bptt_fit.runs.loop.monitoring import raised
from bptt_fit.runs.loop.windows import NO_PLATEAU, Scanner, with_window
from bptt_fit.runs.processes.devices import Devices
from bptt_fit.runs.saving.plain import from_plain, to_plain
from bptt_fit.types import Params, State

Reference = Literal["finite_differences", "reweighting"]

_BATCHES, _SCAN_BATCHES = 8, 4
_FRAMES = 64  # of each replica, for the reference by reweighting
_LEAST_STEP, _MOST_STEP = 0.01, 0.1  # of a leaf's largest entry

_BLIND = (
    "The gradient of {} is exactly zero, and this check does not move it. If the loss depends on "
    "it, use evolution."
)


@compiled_code_kept()
def diagnose(
    experiment: Callable[..., Experiment],
    *,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    params: Params = None,
    against: Reference = "finite_differences",
) -> Diagnosis:
    """Scan the window, check the gradient, and recommend a window, a clipping level and replicas.

    It costs about 30 iterations, and stores nothing.

    A slope is the loss's derivative along the mean gradient. The gradient agrees with the check
    only if that was precise enough to show a bias of half the slope.

    Args:
        experiment: as for `train`.
        seed: the source of every random key.
        settings: as for `train`.
        params: where to measure, such as `run.params`; by default, at the experiment's start.
        against: the check. Finite differences suit any system. Reweighting needs an equilibrium.
    """
    if against not in get_args(Reference):
        raise InputError(f"against must be one of {get_args(Reference)}; got {against!r}")
    built = scripts.build(experiment, resolve(scripts.checked(experiment), settings or {}))
    if not isinstance(built.step, Step):
        raise InputError(
            "diagnose needs the experiment's step to be one that fit_bptt returned. For a design, "
            "use bf.landscape"
        )
    if built.replicas < 2:
        built = replace(built, replicas=2)  # for an error bar
    carry = start(built, check_count("seed", seed))
    if params is not None:
        carry = carry._replace(params=_like(params, carry.params))
    simulation = simulation_of(built)
    if against == "reweighting":
        _check_reweighting(simulation, carry.params)
    devices = Devices()
    supply, key = supplier(built, devices), stream_key(seed, Stream.SCAN)
    draw = lambda params, index: supply(carry._replace(params=params), key, index)

    found = None
    # A target that is resolved in time fixes the window.
    if simulation.truncates and not simulation.time_resolved:
        draws = [partial(draw, carry.params, _BATCHES + index) for index in range(_SCAN_BATCHES)]
        found = Scanner(built, devices)(carry.params, draws)
    probe = _Probe(with_window(built, found.window) if found else built, draw, carry.params)
    here = probe.measure(carry.params)
    ends = _ends(probe.step, carry.params, here)
    change = flatten(ends[0]) - flatten(ends[1])
    direction = change / (np.linalg.norm(change) or 1)

    reference = None
    if against == "reweighting":
        grads = (
            _Probe(_by_reweighting(built, found), draw, carry.params).measure(carry.params).grads
        )
        reference = _mean(grads @ direction)
    elif change.any() and simulation.loss_is_known and np.isfinite(here.losses).all():
        above, below = (probe.measure(end).losses for end in ends)
        reference = _mean((above - below) / np.linalg.norm(change))

    replicas, or_more = replicas_needed(here.grads, here.noise, built.replicas)
    slope, curves = _along_itself(here.grads, direction), _curves(found, direction)
    layout, setup = layout_of(built, carry.params), setup_of(built, carry.params)
    (idle,) = np.nonzero(~here.felt & ~layout.frozen & here.felt.any() & setup.differentiates)
    blind = [_BLIND.format(layout.names(idle))] if len(idle) and not setup.equilibrium else []
    return Diagnosis(
        steps_per_window=found.window if found else None,
        clipping=here.clipping,
        replicas=replicas,
        slope=slope,
        reference=reference,
        against=against,
        notes=(*here.reasons, *_doubts(found, curves, slope, here, or_more), *blind),
        cure=setup.against_bias if setup.other_estimator or not setup.differentiates else "",
        **curves,
    )


class _Measured(NamedTuple):
    """Independent batches at one value of the parameters."""

    grads: np.ndarray
    felt: np.ndarray
    losses: np.ndarray
    noise: float
    clipping: float | None
    reasons: list[str]


class _Probe:
    """The experiment's step with no update, and with only outliers clipped."""

    def __init__(
        self, experiment: Experiment, draw: Callable[[Params, int], State], start: Params
    ) -> None:
        step: Any = experiment.step
        self.step = replace(step, optimizer_update=optax.identity().update, clipping="auto")
        self._draw, self._experiment = draw, experiment

        def batch(params: Params, replicas: State, aux: Any) -> tuple[Info, Params, Any]:
            _, _, results, aux, clipped = self.step(params, (), replicas, aux)
            keep = results.info.sample_norm.ndim
            return results.info, jax.tree.map(lambda g: trees.norm(g, keep).ravel(), clipped), aux

        self._batch, aux = Program(batch), experiment.aux
        shapes, make_room = replica_shapes(experiment, start), simulation_of(experiment).start
        self._aux = make_room(start, shapes, aux) if make_room else aux
        self._batch.compiled(start, shapes, self._aux)  # refuse it first
        if self._aux is not aux:  # every batch must weight a match alike
            self._aux = without_frames(self._batch(start, draw(start, 0), self._aux)[2])

    def measure(self, params: Params) -> _Measured:
        batches = jax.device_get(
            [
                self._batch(params, self._draw(params, index), self._aux)[:2]
                for index in range(_BATCHES)
            ]
        )
        info, norms = jax.tree.map(lambda *leaves: np.stack(leaves), *batches)
        reasons = raised(info.reasons)
        if (info.dropped_share == 1).any():
            raise FitError(f"every sample was dropped. {' '.join(reasons)}")
        grads = flatten(info.free_grad, 1)
        levels = [
            MEDIANS * np.median(norm[norm > 0]) / max(np.linalg.norm(flatten(leaf)), self.step.eps)
            for norm, leaf in zip(*map(jax.tree.leaves, (norms, params)), strict=True)
            if norm.any()
        ]
        clips = simulation_of(self._experiment).clips_outliers
        clipping = float(f"{max(levels):.2g}") if levels and clips else None
        noise = float(np.linalg.norm(grads.std(0, ddof=1)))
        return _Measured(
            grads,
            np.asarray(flatten(info.grad, 1).any(0)),
            np.asarray(info.loss, float),
            noise,
            clipping,
            reasons,
        )


def _by_reweighting(experiment: Experiment, found: scan.Scan | None) -> Experiment:
    """`experiment` with its gradient from frames that are a window apart."""
    simulation = simulation_of(experiment)
    assert simulation.dynamics is not None
    spacing = found.window if found else int(simulation.steps_per_window or 10)
    other = reweighting(
        simulation.dynamics,
        simulation.loss,
        windows=_FRAMES,
        steps_per_window=spacing,
        burn_in=simulation.burn_in,
    )
    return with_simulation(experiment, other)


def _doubts(
    found: scan.Scan | None,
    curves: dict[str, np.ndarray],
    slope: Slope,
    here: _Measured,
    or_more: bool,
) -> list[str]:
    """Why the recommendation may be wrong."""
    doubts: dict[str, Any] = {
        "The scan runs for longer than an iteration and finds another slope, so the system has not "
        "settled when the windows begin. Unless that is meant, lengthen burn_in.": (
            found and _drifts(curves, found.window, slope)
        ),
        NO_PLATEAU.format(scan.LONG): found and found.too_short,
        "No signal stands out from the noise, so the replicas are a lower bound. The parameters "
        "may be at an optimum.": or_more,
        "The gradient is zero: the loss gives no signal here, or bounds hold every parameter.": (
            not here.grads.any()
        ),
    }
    return raised(doubts)


def _ends(step: Step, params: Params, here: _Measured) -> list[Params]:
    """Parameters a little uphill and downhill: far enough to show in the loss, if that is near."""
    grad = here.grads.mean(0)
    sizes = jax.tree.map(lambda p: np.full(np.shape(p), float(abs(p).max(initial=0)) or 1), params)
    whole = 1 / (np.max(abs(grad) / flatten(sizes)) or 1)
    wanted = np.nan_to_num(2 * here.losses.std() / (grad @ grad or 1))
    shift = unflatten(grad * np.clip(wanted, _LEAST_STEP * whole, _MOST_STEP * whole), params)

    def moved(sign: int) -> Params:
        end = jax.tree.map(lambda p, x: (p + sign * x).astype(p.dtype), params, shift)
        return map_into_bounds(end, step.lower_bounds, step.upper_bounds)

    return [moved(1), moved(-1)]


def _along_itself(grads: np.ndarray, direction: np.ndarray) -> Slope:
    """The slope along a direction that these gradients chose, so that their noise lies along it."""
    mean, error = _mean(grads @ direction)
    noise = grads.var(0, ddof=1).sum() / len(grads) - error**2
    size = float(np.linalg.norm(grads.mean(0)))
    return Slope(mean - noise / size if size else 0.0, error)


def _mean(values: np.ndarray) -> Slope:
    return Slope(float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values)))


def _curves(found: scan.Scan | None, direction: np.ndarray) -> dict[str, np.ndarray]:
    windows, slopes, norms = np.zeros(0, int), np.zeros((0, 2)), np.zeros((3, 0))
    if found and len(set(found.replicas)) > 1:
        windows, slopes = (
            found.steps,
            np.array([_mean(x) for x in _by_replica(found, direction)]),
        )
        norms = np.quantile(scan.norms(found.samples), [0.1, 0.5, 0.9], axis=1, method="nearest")
    return {"windows": windows, "slopes": slopes[:, 0], "errors": slopes[:, 1], "norms": norms}


def _by_replica(found: scan.Scan, direction: np.ndarray) -> list[np.ndarray]:
    """For each window, each replica's mean slope: its own samples are correlated."""
    _, owner, counts = np.unique(found.replicas, return_inverse=True, return_counts=True)
    return [np.bincount(owner, row) / counts for row in scan.clipped(found.samples) @ direction]


def _drifts(curves: dict[str, np.ndarray], window: int, slope: Slope) -> bool:
    """Whether the scan, which runs for longer than an iteration, finds another slope."""
    near = np.argsort(abs(curves["windows"] - window))[:2]
    slopes, error = curves["slopes"][near], math.hypot(*curves["errors"][near], slope.error)
    gap = max(slopes.min() - slope.mean, slope.mean - slopes.max()) if len(near) else 0
    return bool(gap > 3 * error + 0.3 * abs(slope.mean))


def _check_reweighting(simulation: Simulation, params: Params) -> None:
    if simulation.loss is None or simulation.dynamics is None:
        raise InputError("a check by reweighting needs one estimator: use finite differences")
    if simulation.gives_origin:
        raise InputError("reweighting sees frames and not their motion: use finite differences")
    try:
        check_equilibrium(simulation.dynamics, params)
    except ValueError as error:
        raise InputError(f"check against finite differences instead: {error}") from None


def _like(params: Params, start: Params) -> Params:
    """`params`, which may be a stored run's plain tree, with the types of `start`."""
    given, expected = trees.shapes(to_plain(params)), trees.shapes(to_plain(start))
    if given != expected:
        raise InputError(f"params must be like the experiment's, {expected}; got {given}")
    typed = jax.tree.map(lambda new, old: new.astype(old.dtype), to_plain(params), to_plain(start))
    return from_plain(typed, start)
