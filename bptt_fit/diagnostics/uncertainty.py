"""How well a finished fit has determined each parameter, from its history alone.

Near an optimum θ*, the gradient is H (θ − θ*) plus noise. The fit has visited many θ, so a
regression gives H, θ* and the error of θ* at no further simulation.

Up to 64 parameters are regressed together, given three iterations for each. Otherwise each error
assumes that the others are right, and is too small for strongly coupled ones.
"""

import numpy as np
from scipy import special

_LEAST_ITERATIONS = 8
# Shares of the run, tried in turn since a later start is more nearly linear, and the standard
# errors by which the stiffness must stand out. A mere random walk shows 3 in one run of thirty.
_TAILS = {0.5: 6.0, 0.75: 6.0, 0.9: 6.0, 1.0: 4.0}
_FALSE_ALARM = 1e-3
_MOST_COUPLED = 64
_ARRIVED = 0.005  # of the largest gradient
_DEGENERATE = 1e-9  # of the gradients' variance, and above float32's rounding


def uncertainty(path: np.ndarray, grads: np.ndarray, final: np.ndarray, hooks: bool) -> np.ndarray:
    """The RMS distance from each `final` entry to where its gradient vanishes.

    It is infinite where the run cannot tell, as for an entry that is still on its way.

    Args:
        path: `[iteration, entry]`.
        grads: the gradients there.
        final: `[entry]`.
        hooks: whether hooks tie the entries together, so that a direction without any gradient is
            no sign of a flat loss.
    """
    errors = np.full(len(final), np.inf)
    if len(path) < _LEAST_ITERATIONS:
        return errors
    moving = np.flatnonzero(np.ptp(path, axis=0) > 0)
    for share, significant in _TAILS.items():
        count = max(_LEAST_ITERATIONS, round(share * len(path)))
        x, g = path[-count:, moving] - final[moving], grads[-count:, moving]
        # One block of all the entries, or a block for each.
        blocks = (x[None], g[None]) if _coupled(x, g) else (x.T[..., None], g.T[..., None])
        found = _distances(*blocks, significant).ravel()
        usable = np.isinf(errors[moving]) & _arrived(g)
        errors[moving] = np.where(usable, found, errors[moving])
    if not hooks and 2 <= len(moving) <= min(_MOST_COUPLED, len(path) // 2):
        errors[moving[_degenerate(grads[:, moving])]] = np.inf
    return errors


def _arrived(g: np.ndarray) -> np.ndarray:
    """Whether each gradient has all but vanished. If not, its root would be an extrapolation.

    A straight line through a curved gradient puts that many times too near.
    """
    late = g[-max(len(g) // 3, _LEAST_ITERATIONS // 2) :]
    error = np.diff(late, axis=0).std(0) / np.sqrt(2 * len(late))
    left = np.minimum(abs(late.mean(0)) - 2 * error, abs(late[-3:]).max(0))
    return np.asarray(left <= _ARRIVED * abs(g).max(0))


def _distances(x: np.ndarray, g: np.ndarray, significant: float) -> np.ndarray:
    """From 0 to the root of g(x), for `[block, iteration, entry]`."""
    count, size = x.shape[1:]
    x_mean, g_mean = x.mean(1, keepdims=True), g.mean(1, keepdims=True)
    x_unit, g_unit = (_spread(y) for y in (x, g))
    x, g = (x - x_mean) / x_unit, (g - g_mean) / g_unit
    inverse = np.linalg.pinv(x)
    stiffness = inverse @ g
    residuals = g - x @ stiffness
    # Persistent replicas and reused frames carry their noise from one iteration to the next.
    products = (residuals[:, 1:] * residuals[:, :-1]).sum((1, 2))
    memory = np.clip(products / ((residuals**2).sum((1, 2)) + 1e-300), 0, 0.9)[:, None, None]
    noise = residuals.mT @ residuals / (count - size - 1) * (1 + memory) / (1 - memory)

    compliance = np.linalg.pinv(stiffness)
    offset = -(g_mean / g_unit) @ compliance
    leverage = 1 / count + ((offset @ inverse) ** 2).sum(-1)
    scatter = compliance.mT @ noise @ compliance
    variance = np.maximum(np.diagonal(scatter, 0, 1, 2), 0) * leverage
    distance = np.hypot((x_mean + offset * x_unit)[:, 0], np.sqrt(variance) * x_unit[:, 0])

    # The relative error of the stiffness must be small in every direction, and its sign right.
    doubt = np.linalg.eigvals(scatter @ inverse @ inverse.mT).real.max(-1)
    stable = np.linalg.eigvals(stiffness * g_unit / x_unit.mT).real.min(-1) > 0
    # A stiffness one error lower would put the root that much further.
    distance /= 1 - np.sqrt(np.clip(doubt, 0, significant**-2))[:, None]
    return np.where((stable & (doubt < significant**-2))[:, None], distance, np.inf)


def _coupled(x: np.ndarray, g: np.ndarray) -> bool:
    """Whether some gradient clearly depends on other entries than its own, by an F test."""
    count, size = x.shape
    if not 2 <= size <= min(_MOST_COUPLED, count // 3):
        return False
    x, g = ((y - y.mean(0)) / _spread(y[None])[0] for y in (x, g))
    alone = ((g - x * (x * g).mean(0)) ** 2).sum(0)
    together = ((g - x @ np.linalg.lstsq(x, g, rcond=1e-5)[0]) ** 2).sum(0) + count * _DEGENERATE
    freedoms = size - 1, count - size - 1
    ratio = np.max(alone / together - 1) * freedoms[1] / freedoms[0]
    return bool(ratio > special.fdtri(*freedoms, 1 - _FALSE_ALARM / size))


def _degenerate(grads: np.ndarray) -> np.ndarray:
    """The entries that take part in a direction along which not even noise ever had a gradient."""
    grads = grads / _spread(grads[None])[0]
    variances, directions = np.linalg.eigh(grads.T @ grads / len(grads))
    return np.asarray((directions[:, variances < _DEGENERATE] ** 2).sum(1) > 0.01)


def _spread(y: np.ndarray) -> np.ndarray:
    spread = y.std(1, keepdims=True)
    return np.where(spread > 0, spread, 1)
