"""A verdict in plain words on each iteration's gradient. docs/trust.md lists them."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bptt_fit.diagnostics import advice
from bptt_fit.diagnostics.advice import Setup, Verdict
from bptt_fit.diagnostics.trend import Iterate, Trend
from bptt_fit.diagnostics.vectors import flatten

_MEMORY = 10  # iterations
_FALSE_ALARM = 1e-3
_EXPLOSIVE = 8.0  # growth; a force moves a free particle by t², which gives 4
_TURNED = math.cos(math.radians(45))
_NOISE = 1.3  # a gradient whose signal equals its error shows a ratio of about √2
_WANTED_SNR = 3.0
_NO_RESPONSE = 1e-7  # of the loss, which is float32's rounding
_VANISHED = 1e-3  # of an entry's largest gradient
_STILL = 1 / 3  # of the parameters' furthest travel
_BY_HAND = Setup()


class _Seen(NamedTuple):
    params: np.ndarray
    grad: np.ndarray
    error: np.ndarray
    signal: float
    noise: float
    snr: float
    unclipped_snr: float
    cosine: float
    growth: float
    loss: float
    flat: bool


class Judge:
    """Follows a fit. A verdict depends on the rows so far alone, so a resumed run gets the same.

    Its `converged` is only a claim, which an audit must confirm.

    Args:
        replicas: how many an iteration has.
        loss_is_known: whether a lower recorded loss means a better fit.
        setup: for the advice.

    Attributes:
        trend: of the rows so far.
    """

    def __init__(self, replicas: int, loss_is_known: bool = True, setup: Setup = _BY_HAND) -> None:
        self._replicas, self._loss_is_known, self._setup = replicas, loss_is_known, setup
        self._iteration, self._tolerances = -1, list[float]()
        self.trend = Trend()
        self._begin()

    def _begin(self) -> None:
        self.trend.clear()
        self._recent: deque[_Seen] = deque(maxlen=_MEMORY)
        self._first: _Seen | None = None
        # The most that was seen while the gradient was surely no noise.
        self._peak = self._tolerated_growth = 0.0
        self._entry_peaks = np.zeros(())
        self._travel = 0.0

    def __call__(self, row: Mapping[str, Any]) -> Verdict:
        """The verdict on the next iteration, from its row of the history."""
        self._iteration += 1
        if row["rejected"]:
            return advice.REJECTED
        if (tolerances := _tolerances(row.get("metrics"))) != self._tolerances:
            self._tolerances = tolerances
            self._begin()  # the loss is now another one
        self._recent.append(now := _summary(row, self._loss_is_known))
        felt = (now.grad != 0) | (flatten(row.get("grad", row["free_grad"])) != 0)
        self.trend.add(Iterate(self._iteration, now.params, now.grad, now.loss), felt)
        self._first = first = self._first or now
        self._travel = max(self._travel, float(np.linalg.norm(now.params - first.params)))
        recent, units = list(self._recent), int(row["units"])
        growth, loss = (_median([getattr(s, x) for s in recent[-3:]]) for x in ("growth", "loss"))
        sure = [n for n in (1, 5, _MEMORY) if _significant([s.snr for s in recent[-n:]], units)]
        # With no error bar, only a falling loss vouches for the gradient.
        if sure or (units < 2 and loss < first.loss - abs(first.loss) / 10):
            self._tolerated_growth = max(self._tolerated_growth, 4 * growth)
        for n in sure:
            self._peak = max(self._peak, _median([s.signal - s.noise for s in recent[-n:]]))
        if sure or now is first:
            self._entry_peaks = np.maximum(self._entry_peaks, abs(now.grad))
        scatter = math.dist(*([s.loss for s in part] for part in (recent[1:], recent[:-1])))
        worse = loss > first.loss + scatter  # which is three or four times the loss's noise

        judged = units > 1 or len(recent) >= 5
        # A parameter that acts early makes the gradient grow too, but leaves it sound.
        if judged and not sure and growth > max(_EXPLOSIVE, self._tolerated_growth):
            return advice.too_long(growth, row.get("steps_per_window"), self._setup)
        if all(s.flat for s in recent[-3:]):
            was_clear = (self._peak if units > 1 else first.signal) > 0
            return advice.CONVERGED if was_clear and not worse else advice.no_signal(self._setup)
        cosine = _median([s.cosine for s in recent[-5:]])
        if cosine < _TURNED and _significant([s.unclipped_snr for s in recent[-5:]], units):
            return advice.turned(cosine)
        if (trend := self.trend).risen:
            return advice.rising(trend.level, trend.best.loss, trend.best.iteration, self._setup)
        held = not any(s.signal for s in recent[-3:])
        if held or (not worse and all(self._vanished(s.grad).all() for s in recent[-3:])):
            return advice.CONVERGED
        if units < 2:
            return advice.ALONE
        return self._against_noise(recent, sure, worse)

    def _against_noise(self, recent: list[_Seen], sure: list[int], worse: bool) -> Verdict:
        grads, noise = np.stack([s.grad for s in recent]), _rms([s.noise for s in recent])
        mean, root = grads.mean(0), math.sqrt(len(recent))
        # Entry by entry too, since one in other units is lost in the norm.
        errors = np.sqrt(np.mean([s.error**2 for s in recent], 0))
        doubt = -special.ndtri(_FALSE_ALARM / len(mean) / 2) * np.maximum(errors, grads.std(0))
        clear = (abs(mean) > doubt / root) & ~self._vanished(mean)

        if not worse and _rms([s.signal for s in recent]) < self._peak / 2:
            drifts = clear.any() or np.linalg.norm(mean) > 2 * noise / root or _MEMORY in sure
            drifts = drifts or self.trend.falling or self.trend.drifting
            spread = max(np.linalg.norm(s.params - recent[-1].params) for s in recent[-5:])
            wanders = spread > _STILL * self._travel
            return advice.SOUND if drifts else advice.WANDERING if wanders else advice.CONVERGED
        if sure:
            return advice.SOUND
        if len(recent) < 5:
            return advice.UNCLEAR
        if (clear & (abs(mean) > _WANTED_SNR * errors)).any():
            return advice.SOUND
        if self.trend.falling:
            return advice.IMPROVING
        if _median([s.snr for s in recent]) < _NOISE:
            # A fit on its way down to the noise has not failed.
            settling = not worse and _rms([s.signal for s in recent[-5:]]) < self._peak
            if settling:
                return advice.SOUND
            # A loss needs ten iterations to show that it falls, and one that has fallen far is
            # for the audit to judge.
            if self.trend.loss_is_known and (len(recent) < _MEMORY or self.trend.has_fallen):
                return advice.UNCLEAR
            return advice.noise(grads, noise, self._replicas, self._setup)
        return advice.UNCLEAR

    def _vanished(self, grad: np.ndarray) -> np.ndarray:
        """For each entry, whether it has fallen a thousandfold, or to the rounding of the rest."""
        floor = _NO_RESPONSE * self._entry_peaks.max(initial=0)
        return np.asarray(abs(grad) <= np.maximum(_VANISHED * self._entry_peaks, floor))


def _summary(row: Mapping[str, Any], loss_is_known: bool) -> _Seen:
    grad, snr, loss = flatten(row["free_grad"]), float(row["snr"]), float(row["mean_loss"])
    signal, norms = float(np.linalg.norm(grad)), row["sample_norm"]
    params = flatten(row["params"])
    # What the steepest sample says the loss would gain if the parameters doubled.
    size = max(float(np.linalg.norm(params)), 1.0)
    response = size * float(norms.max(initial=0, where=np.isfinite(norms)))
    return _Seen(
        params,
        grad,
        flatten(row["grad_error"]),
        signal,
        signal / snr if snr > 0 else 0.0,
        snr,
        float(row["unclipped_snr"]),
        float(row["clip_cosine"]),
        float(row["growth"]),
        loss if loss_is_known else math.nan,
        flat=response == 0 or response < _NO_RESPONSE * abs(loss),
    )


def _tolerances(metrics: Any) -> list[float]:
    """Those of any `match`, which change once if an observable has no noise at first."""
    if not isinstance(metrics, Mapping):
        return []
    if metrics.keys() == {"miss", "noise", "tolerance"}:
        return [float(metrics["tolerance"])]
    return sorted(x for inner in metrics.values() for x in _tolerances(inner))


def _significant(ratios: Sequence[float], units: int) -> bool:
    """Whether more than half of these signal-to-noise ratios are too high for chance."""
    return units > 1 and _median(ratios) > _threshold(len(ratios), units)


@cache
def _threshold(count: int, units: int) -> float:
    """For one parameter, where the ratio is Student's |t|. With more, it varies less."""
    majority = count // 2 + 1
    chance = special.betaincinv(majority, count - majority + 1, _FALSE_ALARM)
    return float(special.stdtrit(units - 1, 1 - chance / 2))


def _median(values: Sequence[float]) -> float:
    """The lower one, or NaN if any value is."""
    return math.nan if any(map(math.isnan, values)) else sorted(values)[(len(values) - 1) // 2]


def _rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
