"""The routines of a run, in the order in which each stage calls them."""

from dataclasses import dataclass
from typing import Self

import jax

from bptt_fit.kernels import moving
from bptt_fit.kernels.plan import Integration
from bptt_fit.kernels.routines import Routine, Task, move_routine, phases


@dataclass(frozen=True)
class RunRoutines:
    """Those of each phase in turn and then, if there are steps, the move."""

    all: list[Routine]
    phases: list[int]

    @classmethod
    def of(cls, run: Integration, wanted: Integration, task: Task) -> Self:
        found = phases(run.plan, wanted.plan, task)
        if run.steps:
            found.append([move_routine(run, wanted, adjoint=task is Task.FORCE_ADJOINT)])
        numbers = [number for number, phase in enumerate(found) for _ in phase]
        return cls([routine for phase in found for routine in phase], numbers)

    @property
    def passes_by_phase(self) -> list[list[int]]:
        """The routines' places, without the move's."""
        passes = [k for k, routine in enumerate(self.all) if routine.group is not None]
        numbers = sorted({self.phases[k] for k in passes})
        return [[k for k in passes if self.phases[k] == number] for number in numbers]

    def inputs(self, run: Integration) -> dict[str, list[jax.Array]]:
        """All that has a cotangent: the rows, and each routine's fixed and varying numbers."""
        stages = moving.stages(run)
        of_move = jax.tree.leaves(run.move), moving.of_move(run, stages)
        of_plan = jax.tree.leaves(run.plan), moving.of_passes(run, stages)
        both = [
            x.uniforms.vectors(x.tables, *(of_move if x.group is None else of_plan))
            for x in self.all
        ]
        return {
            "coordinates": [run.plan.coordinates],
            "momenta": [run.momenta],
            "attributes": [run.plan.attributes],
            "fixed": [x for x, _ in both],
            "varying": [x for _, x in both],
        }
