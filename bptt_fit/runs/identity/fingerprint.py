"""What a fit computes: the arguments given to the library, and the user's functions as programs."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from bptt_fit import parts, trees
from bptt_fit.parts import Call, Composed, Default, Shapes, Within
from bptt_fit.pipeline import Objective, Step, fit_bptt
from bptt_fit.pipeline.time_weights import TIME_WEIGHT_FN
from bptt_fit.pipeline.updating import call_update
from bptt_fit.runs.definition.experiment import Experiment, is_recipe
from bptt_fit.runs.identity import bytecode, programs, tracing, values
from bptt_fit.runs.identity.programs import Change, Circumstances, Listing
from bptt_fit.runs.loop.iteration import starting_values

Fingerprint: TypeAlias = dict[str, dict[str, Any]]
"""By each part's name, its `value` and whether that is the `default`; or its `program`.

A traced function of the user's also has its `instructions`, which no upgrade of a package changes.
"""

CHECK = "evaluate"


def take(experiment: Experiment, script: Mapping[str, str]) -> Fingerprint:
    """The fingerprint of a fit, for any seed. `script` holds the script's text, by its file."""
    found = dict(_Walk(script).entries("", _parts(experiment), _shapes(experiment)))
    if experiment.evaluate is not None:
        found[CHECK] = {"program": vars(bytecode.read(experiment.evaluate, script))}
    return found


def changes(there: Fingerprint, here: Fingerprint, since: Circumstances) -> Iterator[Change]:
    """Each difference, with the name of its part."""
    absent = {"value": {"shown": "absent", "form": "", "numbers": [], "sizes": []}, "default": True}
    for name in there | here:
        old, new = there.get(name, absent), here.get(name, absent)
        if "program" in old and "program" in new:
            found = _of_function(old, new, since)
            yield from (Change(f"{name}: {text}", certain) for text, certain in found)
        elif not (old.get("default") and new.get("default")):
            before, now = (side.get("value", "a function") for side in (old, new))
            if not values.same(before, now):
                excused = since.excuse(before, now)
                yield Change(f"{name}: {programs.contrast(before, now)}", certain=not excused)


def _of_function(old: dict[str, Any], new: dict[str, Any], since: Circumstances) -> list[Change]:
    there, here = Listing.of(old["program"]), Listing.of(new["program"])
    found = programs.changes(there, here, since)
    is_open = since.moved and not any(change.certain for change in found)
    if (
        is_open
        and "instructions" in old.keys() & new.keys()
        and not programs.are_equal(there, here)
    ):
        found += programs.changes(
            Listing.of(old["instructions"]), Listing.of(new["instructions"]), since
        )
    return found


def lines(fingerprint: Fingerprint) -> list[str]:
    """The user's lines of code that take part in the fit or its check."""
    found = (x["program"]["lines"] for x in fingerprint.values() if "program" in x)
    return list(dict.fromkeys(line for some in found for line in some if line))


def _shapes(experiment: Experiment) -> Shapes:
    params, opt_state = starting_values(experiment, 0)
    state = jax.eval_shape(lambda: experiment.init(jax.random.key(0), params))
    stacked = lambda x: jax.ShapeDtypeStruct((experiment.replicas, *x.shape), x.dtype)
    rest = jax.eval_shape(lambda: (params, opt_state, experiment.aux))
    return Shapes(rest[0], state, jax.tree.map(stacked, state), *rest[1:])


def _parts(experiment: Experiment) -> dict[str, Any]:
    step, params, opt_state = experiment.step, experiment.params, experiment.opt_state
    usual_bits = jax.config.values.get("jax_threefry_partitionable", True)
    whole_step = lambda x: (x.params, x.opt_state, x.replicas, x.aux)
    counts = {k: getattr(experiment, k) for k in ("replicas", "persistent", "warm_up", "aux")}
    return {
        **(
            _step_parts(step)
            if isinstance(step, Step)
            else {"step": parts.called(step, whole_step)}
        ),
        "params": Call(params, lambda _: (parts.key(),)) if is_recipe(params) else params,
        "opt_state": parts.called(opt_state, parts.of_params)
        if is_recipe(opt_state)
        else opt_state,
        "init": parts.called(experiment.init, parts.of_key),
        **parts.given(Experiment, **counts),
        "jax_threefry_partitionable": Default(True) if usual_bits else False,
    }


def _step_parts(step: Step) -> dict[str, Any]:
    named: dict[Any, str] = {x: name for name, x in TIME_WEIGHT_FN.items() if name != "constant"}
    weights = None if step.schedule is TIME_WEIGHT_FN["constant"] else step.schedule
    return {
        "simulation": parts.called(step.simulation, lambda x: (x.params, x.replicas, x.aux)),
        "optimizer_update": Call(
            partial(_update, step.optimizer_update),
            lambda x: (x.params, x.opt_state, x.params, parts.real()),
        ),
        "param_rescalings": {str(k): Call(x, parts.of_params) for k, x in enumerate(step.hooks)},
        **parts.given(
            fit_bptt,
            grad_time_weights=named.get(weights)
            or parts.called(weights, lambda _: (parts.real(2),)),
            **{
                name: getattr(step, name)
                for name in ("clipping", "eps", "time_axis", "lower_bounds", "upper_bounds")
            },
        ),
    }


def _update(update: Any, grad: Any, opt_state: Any, params: Any, value: jax.Array) -> Any:
    """The rule, with a stand-in for all that a step could offer it."""
    rows = jax.tree.map(lambda g: jnp.stack([g, g]), grad)
    total = lambda point: jnp.asarray(sum(x.sum() for x in jax.tree.leaves(point)), value.dtype)
    objective = Objective(
        lambda point: value * total(point),
        samples=rows,
        exact=True,
        curvature=dict.fromkeys(("gauss_newton", "fisher"), lambda: rows),
        params=params,
    )
    return call_update(update, grad, opt_state, params, grad=grad, value=value, value_fn=objective)


class _Walk:
    """Lists the parts. An object that comes twice, such as a system, is listed the first time."""

    def __init__(self, script: Mapping[str, str]) -> None:
        self._script = script
        self._seen: list[Composed] = []

    def entries(self, name: str, part: Any, shapes: Shapes) -> Iterator[tuple[str, Any]]:
        match part:
            case Within():
                yield from self.entries(name, part.part, part.narrow(shapes))
            case Composed():
                if not any(part is other for other in self._seen):
                    self._seen.append(part)
                    yield from self.entries(name, part.parts(), shapes)
            case dict():
                for key, inner in part.items():
                    yield from self.entries(f"{name}/{key}".strip("/"), inner, shapes)
            case Call():
                yield name, self._function(part, shapes)
            case Default():
                yield name, {"value": values.record(part.value), "default": True}
            case _ if values.is_data(part):
                yield name, {"value": values.record(part)}
            case _ if jax.tree_util.all_leaves([part]):
                yield name, {"program": vars(bytecode.read(part, self._script))}
            case _:
                children = jax.tree.leaves_with_path(part, is_leaf=lambda node: node is not part)
                yield from self.entries(name, {trees.path_name(k): x for k, x in children}, shapes)

    def _function(self, call: Call, shapes: Shapes) -> dict[str, Any]:
        instructions = lambda: vars(bytecode.read(call.function, self._script))
        try:
            program = vars(tracing.traced(call.function, call.arguments(shapes), self._script))
        except Exception:
            # It needs concrete values, or it is wrong, and the fit has better words for that.
            return {"program": instructions()}
        if not bytecode.is_users(call.function):
            return {"program": program}
        return {"program": program, "instructions": instructions()}
