"""The training loop."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from bptt_fit.compiling import full_precision
from bptt_fit.diagnostics.advice import Verdict
from bptt_fit.errors import StorageError
from bptt_fit.execution import Program
from bptt_fit.runs.definition.experiment import Experiment, simulation_of
from bptt_fit.runs.loop.closing import best, bounds, closing
from bptt_fit.runs.loop.iteration import start
from bptt_fit.runs.loop.monitoring import Monitor, raised
from bptt_fit.runs.loop.request import Request
from bptt_fit.runs.loop.stepping import REPLAYED, Stepper
from bptt_fit.runs.loop.trajectories import trajectory_program
from bptt_fit.runs.processes.devices import Devices
from bptt_fit.runs.processes.signals import Signals
from bptt_fit.runs.saving.plain import fingerprint
from bptt_fit.runs.saving.recorder import Recorder, stored_rows
from bptt_fit.store import Run, load
from bptt_fit.store.header import Header
from bptt_fit.types import Dynamics, Params


def fit(
    experiment: Experiment, header: Header, stored: Run | None, request: Request, devices: Devices
) -> None:
    """Take a run to its stop and finish it. Whatever happens, commit what was done.

    The last of `header.provenance` is this process's.
    """
    team, carry, simulation = (
        devices.team,
        start(experiment, header.seed),
        simulation_of(experiment),
    )
    stepper = Stepper(experiment, carry, header.seed, request.record, devices, header.audits)
    cautions = _cautions_of(simulation.dynamics)
    if stored:
        stepper.replay(stored_rows(stored, REPLAYED))
        if cautions:  # the stored sentences may have been reworded, or joined by others
            header = replace(header, cautions=cautions(carry.params))
    shapes = stepper.shapes(carry)
    if request.stride:  # refuse now what could not be recorded at the end
        key, stride, params = jax.random.key(0), request.stride, carry.params
        trajectory_program(experiment, params, key, stride, stepper.window).trace(params)
    header.provenance[-1]["backend"] = stepper.backend(carry)
    constants = {"bounds": bounds(experiment, carry.params)}
    recorder = Recorder(header, stored, carry, shapes, constants, team.leads, experiment.step)
    monitor = Monitor(stored)
    if not stored:
        monitor.bounds(jax.device_get(carry.params), **constants["bounds"])
        if simulation.differentiates:  # else an entry may be left alone on purpose
            monitor.expect_gradients(**constants["bounds"])
    team.agree({"the starting parameters and state": fingerprint(recorder.carry)})

    with team.signals as signals:
        # With nothing new there is nothing to keep, and a finished run stays finished.
        untouched = lambda: stored and recorder.iterations == stored.iterations
        try:
            if not stored:
                recorder.commit("running")
                team.see_alike(header.path)
            _iterate(stepper, recorder, monitor, signals, request)
            params = jax.tree.map(jnp.asarray, recorder.final_params())
            if cautions and request.stop:  # no step has seen the last update
                monitor.cautions(recorder.iterations, cautions(params), recorder.header.cautions)
            if not team.leads:
                return
            if not untouched():
                recorder.commit("running")  # the check may be long, and may be killed
            run = load(header.path)
            with full_precision():
                last = closing(experiment, run, params, request.stride, stepper.window)
            last["best"] = best(run, stepper.trend)
        except StorageError:
            raise
        except BaseException as error:
            signals.hold()
            if not untouched():
                if isinstance(error, Exception):
                    recorder.commit("failed", f"{type(error).__name__}: {error}")
                else:
                    recorder.commit("interrupted")
                error.add_note(f"{recorder.iterations} iterations are saved in {header.path}")
            raise
        recorder.finish(last)


def _cautions_of(dynamics: Dynamics | None) -> Callable[[Params], list[str]] | None:
    if dynamics is None or dynamics.cautions is None:
        return None
    flags = Program(dynamics.cautions, brief=True)
    return lambda params: raised(flags(params))


def _iterate(
    stepper: Stepper, recorder: Recorder, monitor: Monitor, signals: Signals, request: Request
) -> None:
    done = recorder.iterations
    with _progress_bar(recorder.header.experiment, done, request) as bar:
        for index in range(done, request.stop):
            if request.until_converged and monitor.is_over:
                break
            carry, (row, verdict, reasons, cautions) = stepper.advance(recorder.carry, index)
            if index == 0:
                recorder.header = replace(recorder.header, cautions=cautions)
            monitor.cautions(index, cautions, recorder.header.cautions)
            with signals.held():
                recorder.header.advice[verdict.name] = verdict.advice
                recorder.header.audits[:] = stepper.audits
                recorder.append(carry, row)
            monitor.step(index, row["rejected"], reasons)
            monitor.gradient(index, row["grad"])
            monitor.verdict(index, verdict)
            if index == done:
                bar.unpause()  # compiling says nothing about the time left
            bar.set_postfix_str(_status(row, verdict), refresh=False)
            bar.update()
    monitor.require_progress()
    if request.until_converged:
        monitor.expect_convergence(recorder.iterations)


def _status(row: Mapping[str, Any], verdict: Verdict) -> str:
    parts = [f"loss {row['mean_loss']:.4g}"] if "loss" in row else []
    parts += [f"window {row['steps_per_window']}"] if "scanned" in row else []
    return ", ".join([*parts, verdict.brief])


def _progress_bar(name: str, done: int, request: Request) -> tqdm:
    return tqdm(
        desc=name,
        initial=done,
        total=None if request.until_converged else request.stop,
        disable=request.quiet or done >= request.stop,
        mininterval=0.1 if sys.stderr.isatty() else 2.0,  # a log keeps every update
        dynamic_ncols=True,
    )
