"""What `train` is asked for, besides the run's identity."""

from collections.abc import Collection
from typing import NamedTuple, Self

from bptt_fit.checks import MAX_STEPS, check_count
from bptt_fit.errors import InputError
from bptt_fit.runs.loop.iteration import EXTRAS
from bptt_fit.runs.loop.monitoring import MOST_ITERATIONS


class Request(NamedTuple):
    """Where to stop, and what to record. `until_converged` may stop sooner."""

    stop: int
    record: frozenset[str]
    stride: int | None
    quiet: bool
    until_converged: bool = False

    @classmethod
    def checked(
        cls, iterations: int | None, record: Collection[str], trajectory: int | None, quiet: bool
    ) -> Self:
        """From those arguments of `train`."""
        stop = MOST_ITERATIONS if iterations is None else check_count("iterations", iterations)
        names = frozenset([record] if isinstance(record, str) else record)
        if not names <= EXTRAS.keys():
            raise InputError(f"record takes any of {list(EXTRAS)}; got {record!r}")
        stride = None if trajectory is None else check_count("trajectory", trajectory, 1, MAX_STEPS)
        return cls(stop, names, stride, quiet, until_converged=iterations is None)
