"""The verdicts in words, with cures that suit the loss and the system at hand."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

_WANTED_SNR = 3.0
_FEW = 12  # entries; the noise of evolution grows with their number
_MANY_MORE = 8  # times the replicas


class Verdict(NamedTuple):
    """What an iteration's gradient is worth.

    Attributes:
        name: a word or two, the same for every verdict of its kind.
        brief: for the progress line.
        advice: what was seen, and what to change.
        alarm: whether the fit is being wasted.
    """

    name: str
    brief: str
    advice: str
    alarm: bool = False


SOUND = Verdict("sound", "gradient is sound", "The gradient is sound. Change nothing.")
IMPROVING = Verdict(
    "sound",
    "the loss is falling",
    "The gradient is noisy, but the loss is falling. Change nothing.",
)
SETTLING = Verdict(
    "unclear", "settling", "The fit has nearly settled. Go on, so that it can be audited."
)
SHAKY = Verdict(
    "unclear",
    "settling",
    "Runs at nearby parameters did no better, but the loss is noisy and the steps are still long. "
    "Go on, so that they shrink.",
)
CONVERGED = Verdict(
    "converged",
    "converged",
    "The fit has converged: it has settled, and runs at nearby parameters did no better. Stop "
    "here, or for more digits use more replicas.",
)
UNCLEAR = Verdict(
    "unclear",
    "too close to call",
    "The gradient is neither clearly signal nor clearly noise. Use more iterations or replicas.",
)
WANDERING = Verdict(
    "unclear",
    "the parameters wander",
    "The gradient is zero within its noise, but the parameters still move far, so the loss hardly "
    "holds them. Use more replicas, or a lower learning rate (for optim.auto, first_step).",
)
ALONE = Verdict(
    "unclear",
    "no error bar from 1 replica",
    "One replica gives no error bar. If the system has noise, use 8 or more.",
)
REJECTED = Verdict(
    "rejected", "step rejected", "The step was rejected. Mend the cause that its warning names."
)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What decides which cures can work. The defaults are those of a hand-written simulation.

    Attributes:
        entries: how many parameters are not frozen.
        by_values: whether `evolution` would take the loss, and is not in use.
        by_frames: the same of `reweighting`, which also needs a system with an equilibrium.
        by_origins: the same of `equilibrium_bptt`, over no longer a lag than the present window.
        steady: whether the replicas persist, and so are surely in a steady state.
        unbiased: whether the gradient is that of the loss, if the replicas have settled.
        differentiates: false if it comes from values alone.
        equilibrium: whether it assumes an equilibrium.
        fixed_window: whether the loss fixes the window's length.
        loss_is_known: whether a lower recorded loss means a better fit.
        fits_averages: whether the aim is to match data, so that the parameters' digits matter.
    """

    entries: int = 1
    by_values: bool = False
    by_frames: bool = False
    by_origins: bool = False
    steady: bool = False
    unbiased: bool = True
    differentiates: bool = True
    equilibrium: bool = False
    fixed_window: bool = False
    loss_is_known: bool = True
    fits_averages: bool = False

    @property
    def has_true_zero(self) -> bool:
        """Whether the gradient vanishes at the optimum. A match's does, with its misses."""
        return (self.unbiased and self.differentiates) or self.fits_averages

    @property
    def other_estimator(self) -> str:
        """A sentence on the estimator to take in place of this one; empty if there is none."""
        if self.by_origins:
            return "Use equilibrium_bptt, which adds the term for each window's start."
        if self.by_frames and self.steady:
            return "Use reweighting, which has no bias in equilibrium."
        if self.by_frames and self.entries > _FEW:
            return "Use reweighting if the loss is taken in equilibrium, and else evolution."
        gain = (
            "whose noise does not grow with chaos" if self.unbiased else "which sees the whole run"
        )
        return f"Use evolution, {gain}." if self.by_values else ""

    @property
    def against_bias(self) -> str:
        """The cure for a gradient that does not lead downhill."""
        if not self.differentiates:
            return 'Use a narrower sigma, or "auto", or start from other parameters.'
        if self.equilibrium:
            kinetic = " If the goal is kinetic, use evolution." if self.by_values else ""
            return f"The replicas may not be in equilibrium, so lengthen burn_in.{kinetic}"
        return self.other_estimator or "Check it with bptt-fit diagnose."

    @property
    def against_noise(self) -> str:
        """The estimator that would have less noise, if backpropagation is in use."""
        return "" if self.equilibrium and not self.fixed_window else self.other_estimator


def replicas_needed(grads: np.ndarray, noise: float, replicas: int) -> tuple[int, bool]:
    """How many give a signal of three times the noise, and whether that is only a lower bound.

    Args:
        grads: `[iteration, entry]`, independent mean gradients.
        noise: the norm of each one's error.
        replicas: how many gave each.
    """
    floor = noise**2 / len(grads)
    square = np.sum(grads.mean(0) ** 2) - floor
    factor = (_WANTED_SNR * noise) ** 2 / max(square, floor) if noise > 0 else 0
    return 2 ** math.ceil(math.log2(max(replicas * factor, 8))), bool(square < floor)


def noise(grads: np.ndarray, error: float, replicas: int, setup: Setup) -> Verdict:
    """For a fit that makes no way. The arguments are those of `replicas_needed`."""
    needed, or_more = replicas_needed(grads, error, replicas)
    count = f"{needed} or more replicas" if or_more else f"{needed} replicas"
    brief = f"gradient is noise: use {count}"
    cure = f"About {count} would do, or as many times more windows."
    if setup.against_noise and needed >= _MANY_MORE * replicas:
        brief, cure = (
            "gradient is noise",
            f"More replicas would cost too much. {setup.against_noise}",
        )
    return Verdict(
        "noise",
        brief,
        f"The gradient is noise: with {replicas} replicas, its error is as large as itself. If the "
        f"loss has no further to fall, the fit is at its optimum already. {cure}",
        alarm=True,
    )


def no_signal(setup: Setup) -> Verdict:
    """For a loss that is flat."""
    other = setup.other_estimator if setup.differentiates else "Or give a wider sigma."
    return Verdict(
        "no signal",
        "the loss gives no signal",
        "The loss gives no signal here: it does not answer the parameters. Make it smooth and of "
        f"longer range, or start nearer to the target. {other}".strip(),
        alarm=True,
    )


def too_long(growth: float, steps: int | None, setup: Setup) -> Verdict:
    """For a gradient that chaos has blown up. `steps` is the window, if it is truncated."""
    cure = f"Use fewer steps, if the loss allows it. {setup.other_estimator}".strip()
    if setup.fixed_window and setup.other_estimator:
        cure = f"The loss needs these steps. {setup.other_estimator}"
    elif steps is not None:
        # The growth is exponential in the window. This one would only double the norm.
        shorter = max(1, round(int(steps) / math.log2(min(growth, 1e30))))
        cure = f'Use steps_per_window={shorter}, or "auto".'
    return Verdict(
        "too long",
        "the window is too long",
        f"The window is too long: chaos makes the gradient {growth:.3g} times that of half the "
        f"window, and clipping cannot mend that. {cure}",
        alarm=True,
    )


def turned(cosine: float) -> Verdict:
    """For a gradient that clipping has turned."""
    return Verdict(
        "clipped",
        "clipping has turned the gradient",
        f"Clipping has turned the gradient by {math.degrees(math.acos(max(cosine, -1))):.0f}°, "
        "though it is sound without. Raise the clipping level, or use clipping=None.",
        alarm=True,
    )


def rising(level: float, best: float, iteration: int, setup: Setup) -> Verdict:
    """For a loss that has climbed from the `best`, at that `iteration`."""
    bias = "" if setup.unbiased else f" Otherwise the gradient is biased. {setup.against_bias}"
    return Verdict(
        "rising",
        "the loss is rising",
        f"The loss has risen to {level:.3g}, from {best:.3g} at iteration {iteration}. If it jumps "
        f"about, lower the learning rate (for optim.auto, first_step).{bias}",
        alarm=True,
    )


def biased(seen: str, setup: Setup) -> Verdict:
    """For an audit that found what the gradient misses."""
    return Verdict("biased", "the gradient is biased", f"{seen} {setup.against_bias}", alarm=True)


def blind(seen: str, setup: Setup) -> Verdict:
    """For an audit that found an entry that matters, and has no gradient."""
    return biased(seen, replace(setup, equilibrium=False))  # no burn-in would give it one


def stalled(seen: str, cure: str) -> Verdict:
    """For an audit that found the fit stuck, with no sign of bias."""
    return Verdict("stalled", "the fit has stalled", f"The fit has stalled. {seen} {cure}", True)


def slow(seen: str) -> Verdict:
    """For an audit that found the fit still on its way."""
    return Verdict("slow", "slowly on its way", f"{seen} The fit is heading there. Go on.")
