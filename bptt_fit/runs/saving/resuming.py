"""Where a stored run stands: whether to keep it, whether it is complete, and how to go on."""

import os
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from bptt_fit.errors import InputError
from bptt_fit.runs.identity import provenance
from bptt_fit.runs.loop.iteration import EXTRAS
from bptt_fit.runs.loop.monitoring import Monitor
from bptt_fit.runs.loop.request import Request
from bptt_fit.runs.processes.devices import Devices
from bptt_fit.store import Run, load
from bptt_fit.store.header import Header


def is_worth_keeping(run: Run) -> bool:
    """A run that was stopped before its first iteration is not."""
    return bool(run.iterations) or run.status == "finished"


def stored_run(experiment: Callable[..., Any], asked: Header, request: Request) -> Run | None:
    """The run at `asked.path`, if it holds anything to keep. Other settings are refused."""
    if not os.path.exists(asked.path):  # noqa: PTH110 (Path.exists raises on a name too long)
        return None
    stored = load(asked.path)
    if not is_worth_keeping(stored):
        return None
    provenance.require_same(experiment, stored, asked)
    if lacking := sorted(request.record - _recorded(stored)):
        raise InputError(
            f"{stored.path} was made without its {' and '.join(lacking)}, and they cannot be added "
            "to past iterations. Leave them out, or choose another path (--out)"
        )
    return stored


def is_complete(run: Run, request: Request) -> bool:
    """Whether `run` already holds all that is asked."""
    reached = run.iterations >= request.stop or (request.until_converged and Monitor(run).is_over)
    return run.status == "finished" and reached and request.stride in (None, _stride(run))


def going_on(
    asked: Header, stored: Run | None, request: Request, devices: Devices
) -> tuple[Header, Request]:
    """What to fit with. This process joins the provenance, and a run records what it did before."""
    header = replace(asked, provenance=[])
    if stored:
        header = Header(**{field.name: getattr(stored, field.name) for field in fields(Header)})
        request = request._replace(
            record=_recorded(stored), stride=request.stride or _stride(stored)
        )
    entry = asked.provenance[0] | {
        "first_iteration": header.iterations,
        "trajectory": request.stride,
        "devices": devices.count,
        "processes": devices.team.size,
    }
    return replace(header, provenance=[*header.provenance, entry]), request


def _recorded(run: Run) -> frozenset[str]:
    return frozenset(extra for extra, name in EXTRAS.items() if name in run.history)


def _stride(run: Run) -> int | None:
    stride: int | None = run.provenance[-1]["trajectory"]
    return stride
