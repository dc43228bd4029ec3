"""A design in words: how it stands, which method did what, and why it stopped."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bptt_fit.diagnostics.advice import REJECTED, Verdict

TRIALS = "trials"
RUNS = 16  # in an iteration

_COVERED = 4  # entries, whose ranges some hundreds of runs can cover
_THOROUGH = 400  # runs
_HELPFUL = 0.25  # of a guide, the least fall that shows that it could be followed
_MET = "The goal was 1 in every run. If that is its best value, the start already meets it."
_LOOK = "bf.landscape shows the goal over one or two parameters."


@dataclass(frozen=True, kw_only=True)
class Reporter:
    """What the words rest on, besides an iteration's row.

    Attributes:
        obstacles: by a method's name, why it does not apply.
        entries: how many parameters are not frozen.
    """

    obstacles: Mapping[str, str]
    entries: int
    has_guide: bool
    budget: int

    def verdict(self, row: Mapping[str, Any]) -> Verdict:
        """On an iteration of a design."""
        if row["rejected"]:
            return REJECTED
        facts = row["metrics"]
        done, faint = int(sum(facts["iterations"].values())), bool(facts["faint"])
        brief = f"best goal {facts['best']['goal']:.3g} ± {facts['best']['goal_error']:.2g}"
        has_failed = faint and not facts["lowest"] == facts["highest"] == 1
        if facts["settled"]:
            name = "not reached" if has_failed else "settled"
            why = f"The design has {'stopped' if has_failed else 'settled'}, since no method could "
            why += "improve on its best point."
        elif done == self.budget:
            name = "out of budget"
            why = f"The design has stopped at its budget of {done} iterations. More may do better."
        else:
            name = "designing"
            why = f"The design has not settled in {done} iterations. More may do better."
        if faint:
            why += f" {self._silence(facts, done * RUNS) if has_failed else _MET}"
        return Verdict(name, brief, f"{why} {self._who(facts)}", has_failed and name != "designing")

    def _who(self, facts: Mapping[str, Any]) -> str:
        counts, gains = facts["iterations"], facts["gain"]
        worked = sorted((name for name in gains if counts[name]), key=lambda name: -gains[name])
        lines = [f"{name} {gains[name]:+.2g} in {counts[name]}" for name in worked]
        sentences = [
            f"What each method added to the goal, in so many iterations: {'; '.join(lines)}."
        ]
        sentences = sentences if lines else []
        sentences.append(f"Trials on fresh seeds took {counts[TRIALS]}.")
        sentences += [f"There was no turn for {name}." for name in gains if not counts[name]]
        sentences += [f"It cannot use {name}: {why}." for name, why in self.obstacles.items()]
        return " ".join(sentences)

    def _silence(self, facts: Mapping[str, Any], runs: int) -> str:
        """What was seen of a goal that gave no signal, and what is most likely to blame."""
        low, high = facts["lowest"], facts["highest"]
        seen = f"was {low:.3g} in all {runs:,} runs"
        if high > low:
            seen = f"stayed near its lowest value, {low:.3g}, though one run gave {high:.3g}"
        return (
            f"The goal was not reached: it gave no signal, and {seen}. {self._suspect(facts, runs)}"
        )

    def _suspect(self, facts: Mapping[str, Any], runs: int) -> str:
        if not facts["settled"] and runs < _THOROUGH:
            return "The suspect is the budget, which is too small to tell. Raise iterations."
        if facts["highest"] > facts["lowest"]:
            cure = "Start nearer, narrow the bounds or raise steps."
            return f"The suspect is the fit, since the model can do it, though rarely. {cure}"
        model = "Check that the goal counts what you mean, raise steps, or widen the bounds."
        if self.entries <= _COVERED:
            return f"The suspect is the model, since the search covered the bounds. {model} {_LOOK}"
        if not self.has_guide:
            return (
                f"The suspect is the fit: {self.entries} parameters are too many to search "
                "blindly. Give a guide, start nearer, or freeze some."
            )
        first, last = facts["start"]["guide"], facts["best"]["guide"]
        guide = f"the guide went from {first:.3g} to {last:.3g}"
        if not facts["settled"]:
            return f"The suspect is the budget, since {guide} so far. Raise iterations."
        if first - last < _HELPFUL * abs(first):
            cure = "Give another guide, or start elsewhere: at a symmetric start it has no slope."
            return f"The suspect is the fit, since {guide} and no lower. {cure}"
        return f"The suspect is the model, since {guide} in vain. {model} {_LOOK}"
