"""Where a fit's loss and parameters are heading, from its iterations so far."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from scipy import special

_RECENT, _SETTLED, _KEPT = 10, 20, 40  # iterations
_BY_CHANCE = special.ndtri(0.99)
_NOTICEABLE = 0.01  # of the loss, or of a parameter
_STRAIGHT = 2.7  # of ten steps; equal ones give √10, and a random walk about 1
_RISEN = 4.0  # times the loss's noise,
_LOST = 0.05  # and this share of its fall


class Iterate(NamedTuple):
    """One iteration, with its parameters and gradient as vectors. A loss may be NaN."""

    iteration: int
    params: np.ndarray
    grad: np.ndarray
    loss: float


class Trend:
    """Follows the iterations that were not rejected.

    Attributes:
        recent: the last forty of them.
        losses: those of all.
        best: the one with the lowest loss. It is the median of three, so luck cannot make it.
        travel: for each entry, the furthest that it has been from its start.
        felt: for each entry, whether it has ever had a gradient.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Start afresh."""
        self.recent: deque[Iterate] = deque(maxlen=_KEPT)
        self.losses: list[float] = []
        self._descent = 0.0

    def add(self, now: Iterate, felt: np.ndarray) -> None:
        """Take in the next iteration."""
        if not self.recent:
            self.first = self.best = now
            self.travel, self.felt = np.zeros(len(felt)), felt
        else:
            last = self.recent[-1]
            self._descent -= np.sum((last.grad + now.grad) * (now.params - last.params)) / 2
        self.recent.append(now)
        self.losses.append(now.loss)
        self.travel = np.maximum(self.travel, abs(now.params - self.first.params))
        self.felt = self.felt | felt
        if len(self.recent) >= 3:
            middle = sorted(list(self.recent)[-3:], key=lambda each: each.loss)[1]
            self.best = middle if middle.loss < self.best.loss else self.best

    def forget_best(self) -> None:
        """Count from the present, once it is known that the earlier iterates were no better."""
        self.best = self.recent[-1]._replace(loss=self.level)

    @property
    def loss_is_known(self) -> bool:
        """Whether there are losses to go by."""
        return math.isfinite(self.first.loss)

    @property
    def level(self) -> float:
        """The loss at present."""
        last = self.losses[-1 if self._is_smooth else -5 :]
        return sorted(last)[(len(last) - 1) // 2]

    @property
    def noise(self) -> float:
        """The standard deviation of one iteration's loss."""
        changes = np.diff(self.losses[-2 if self._is_smooth else -_RECENT :])
        return math.hypot(*changes) / math.sqrt(2 * max(len(changes), 1))

    @property
    def lasting_noise(self) -> float:
        """The same over more iterations, if that is larger: ten may miss a misfit's long tail."""
        return max(self.noise, float(np.median(abs(np.diff(self.losses[-_KEPT:])))))

    @property
    def fall(self) -> float:
        """How far the loss has come down at best. Without its values, the gradient's integral."""
        return self.first.loss - self.best.loss if self.loss_is_known else abs(self._descent)

    @property
    def has_fallen(self) -> bool:
        """Whether the loss is clearly below where it began."""
        return self.first.loss - self.level > _RISEN * self.noise

    @property
    def falling(self) -> bool:
        """Whether the last losses lie below those before them, over a short span or a long one."""
        spans = {5, _RECENT, min(len(self.losses) // 3, 100)}
        return any(self._fell(n) for n in spans if 5 <= n <= len(self.losses) // 2)

    @property
    def risen(self) -> bool:
        """Whether the loss has for some time been clearly above its best."""
        if self.recent[-1].iteration < self.best.iteration + 5:
            return False
        least = max(_RISEN * self.lasting_noise, _LOST * self.fall)
        return min(self.losses[-5:]) - self.best.loss > least

    @property
    def drifting(self) -> bool:
        """Whether some entry has moved steadily one way, and by enough to matter."""
        path = np.stack([each.params for each in list(self.recent)[-_RECENT - 1 :]])
        net, walk = abs(path[-1] - path[0]), np.linalg.norm(np.diff(path, axis=0), axis=0)
        far = net > _NOTICEABLE * np.maximum(abs(path[-1]), self.travel)
        return bool(np.any(far & (net > _STRAIGHT * walk)))

    def scatter(self, count: int = _SETTLED) -> np.ndarray:
        """Each entry's standard deviation in the last `count`, as a share of its size or travel."""
        path = np.stack([each.params for each in list(self.recent)[-count:]])
        size = np.maximum(abs(path[-1]), self.travel)
        return np.asarray(path.std(0) / np.where(size > 0, size, 1))

    @property
    def stagnant(self) -> bool:
        """Whether the fit has gone on for long without a gain. One that drifts gets longer."""
        count = len(self.losses)
        if count < _SETTLED or self.falling:
            return False
        return count >= _KEPT or self.risen or not self.drifting

    @property
    def _is_smooth(self) -> bool:
        """Whether the loss has fallen too many times in a row for its changes to be noise."""
        return len(self.losses) > 6 and bool(np.all(np.diff(self.losses[-7:]) < 0))

    def _fell(self, span: int) -> bool:
        """By Mann and Whitney's test, which the huge losses of a start do not blunt."""
        before, after = np.reshape(self.losses[-2 * span :], (2, span))
        lower = np.sum(after[:, None] < before) - span**2 / 2
        clear = lower > _BY_CHANCE * span * math.sqrt((2 * span + 1) / 12)
        return bool(clear and before.mean() - after.mean() > _NOTICEABLE * abs(after.mean()))
