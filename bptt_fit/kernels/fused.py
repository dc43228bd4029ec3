"""The fused back end: whole runs of generated code, called through `jax.ffi`."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.kernels import emit, loading, moving
from bptt_fit.kernels.binding import Arrays, Rules, Varied
from bptt_fit.kernels.groups import Group, Listed, Pairs, Triplets
from bptt_fit.kernels.plan import Integration, Plan
from bptt_fit.kernels.routines import Task, row_width
from bptt_fit.kernels.run_routines import RunRoutines

# Lists grow as they need to, up to this mean number of neighbours or the group's own, if larger.
_MOST_NEIGHBORS = 2048
_MOST_NEIGHBORS_IN_TRIPLETS = 256


class _List(NamedTuple):
    """A group, as `cpp/lists.h` takes it."""

    kind: int
    most_pairs: int = 0
    listed: Any = np.zeros((0, 2), np.int32)
    excluded_starts: Any = np.zeros(0, np.int32)
    excluded_partners: Any = np.zeros(0, np.int32)

    @classmethod
    def of(cls, group: Group, n: int) -> Self:
        match group:
            case Listed():
                return cls(0, listed=group.indices)
            case Pairs():
                found = cls(1, n * max(group.max_neighbors, _MOST_NEIGHBORS) // 2)
                if group.excluded is None:
                    return found
                starts, partners = group.excluded.starts, group.excluded.partners
                return found._replace(excluded_starts=starts, excluded_partners=partners)
            case Triplets():
                return cls(2, n * max(group.max_neighbors, _MOST_NEIGHBORS_IN_TRIPLETS))


_Buffers = dict[str, list[Any]]
"""By name, as `cpp/runtime.h` looks them up: one array, or one for each list or routine."""


def _execute(
    run: Integration, routines: RunRoutines, given: _Buffers, wanted: _Buffers, *, backward: bool
) -> _Buffers:
    """The runtime's outputs: the rows, an overflow, the energy, and those `wanted`, by shape."""
    plan, dtype = run.plan, run.momenta.dtype
    searched = {k for k, group in enumerate(plan.groups) if isinstance(group, Pairs)}
    codes = [emit.code(x, over_strips=x.group in searched) for x in routines.all]
    target, names = loading.load([code.source for code in codes], dtype)
    lists = [_List.of(group, len(plan.coordinates)) for group in plan.groups]
    inputs = given | {
        "box": [plan.cell.vectors],
        "kicks": [run.kicks],
        "cutoffs": [np.array([group.cutoff or 0 for group in plan.groups], dtype)],
        "numbers": [np.array(code.numbers, dtype) for code in codes],
        "counters": [jnp.hstack([run.key, run.clock, run.length.astype(jnp.uint32)])],
        "listed": [x.listed for x in lists],
        "excluded_starts": [x.excluded_starts for x in lists],
        "excluded_partners": [x.excluded_partners for x in lists],
    }
    rows = [run.momenta.shape]
    outputs = {"coordinates": rows, "momenta": rows, "overflow": [()], **wanted}
    outputs["energy"] = [(plan.weights.size,)]
    labels = lambda buffers: [name for name, arrays in buffers.items() for _ in arrays]
    flat = lambda buffers: [x for arrays in buffers.values() for x in arrays]
    bits = lambda arrays: sum(1 << array for array in arrays)
    whole = lambda numbers: np.array(list(numbers), np.int64)
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in flat(outputs)]
    results = jax.ffi.ffi_call(target, shapes, vmap_method="broadcast_all")(
        *flat(inputs),
        inputs=" ".join(labels(inputs)),
        outputs=" ".join(labels(outputs)),
        backward=whole([backward]),
        steps=whole([run.steps]),
        width=whole([row_width(plan)]),
        periodic=whole(plan.cell.periodic),
        devices=whole([_devices_at_work()]),
        routines=whole(names),
        phases=whole(routines.phases),
        groups=whole(-1 if x.group is None else x.group for x in routines.all),
        reads=whole(bits(x.reads) for x in routines.all),
        writes=whole(bits(x.writes) for x in routines.all),
        kinds=whole(x.kind for x in lists),
        most_pairs=whole(min(x.most_pairs, 2**31) for x in lists),
    )
    found: _Buffers = defaultdict(list)
    for name, result in zip(labels(outputs), results, strict=True):
        found[name].append(result)
    return found


def _devices_at_work() -> int:
    """How many of this process's devices make a call at once, and so share its cores."""
    mesh = jax.sharding.get_abstract_mesh()
    return min(math.prod(mesh.axis_sizes), jax.local_device_count(backend="cpu"))


def _forward(run: Integration, task: Task, record: bool = False) -> _Buffers:
    routines = RunRoutines.of(run, jax.tree.map(lambda _: False, run), task)
    wanted = {"tape": [run.tape_shape] * record, "path": [run.result_shape] * 2 * run.every_step}
    return _execute(run, routines, routines.inputs(run), wanted, backward=False)


def _backward(varied: Varied, task: Task, tape: jax.Array, cotangents: Arrays) -> Arrays:
    """The rows go in as their cotangents, and each input's cotangent comes out under its name."""
    routines = RunRoutines.of(varied.inputs, varied.wanted, task)
    inputs_of = lambda values: routines.inputs(varied.rebuild(values))
    inputs, pull = jax.vjp(inputs_of, varied.values)
    (q_bar, p_bar), _ = moving.result_bars(varied.inputs, cotangents)
    given = inputs | {"coordinates": [q_bar], "momenta": [p_bar], "tape": [tape]}
    given["path"] = list(cotangents) if varied.inputs.every_step else []
    shapes = {name: [x.shape for x in arrays] for name, arrays in inputs.items()}
    found = _execute(varied.inputs, routines, given, shapes, backward=True)
    overflowed = found["overflow"][0] > 0
    return [jnp.where(overflowed, jnp.nan, x) for x in pull({k: found[k] for k in inputs})[0]]


def _standing(plan: Plan) -> Integration:
    """To the runtime, an energy or a force is a run of no steps, with one kick of size 1."""
    zeros, counter = jnp.zeros_like(plan.coordinates), np.zeros(2, np.uint32)
    rest: dict[str, Any] = {"kicks": np.ones(3, zeros.dtype), "key": counter, "clock": counter[0]}
    rest["length"] = np.zeros((), np.int32)
    return Integration(plan=plan, momenta=zeros, move=None, steps=0, noise_size=0, **rest)


def _standing_adjoint(varied: Varied, task: Task, momenta_bar: jax.Array) -> Arrays:
    run = _standing(varied.inputs)
    wanted = replace(jax.tree.map(lambda _: False, run), plan=varied.wanted)
    state = jnp.stack([run.plan.coordinates, run.momenta])[None]
    return _backward(Varied(run, jax.tree.leaves(wanted)), task, state, [run.momenta, momenta_bar])


def _energy(plan: Plan, record: bool) -> tuple[Arrays, Arrays]:
    found = _forward(_standing(plan), Task.ENERGY)
    return [found["energy"][0].reshape(plan.weights.shape), *found["overflow"]], []


def _energy_adjoint(varied: Varied, tape: Arrays, cotangents: Arrays) -> Arrays:
    weighted = replace(varied, inputs=replace(varied.inputs, weights=cotangents[0]))
    zeros = jnp.zeros_like(varied.inputs.coordinates)
    return _standing_adjoint(weighted, Task.ENERGY_ADJOINT, zeros)


def _forces(plan: Plan, record: bool) -> tuple[Arrays, Arrays]:
    found = _forward(_standing(plan), Task.FORCE)
    return [*found["momenta"], *found["overflow"]], []


def _forces_adjoint(varied: Varied, tape: Arrays, cotangents: Arrays) -> Arrays:
    return _standing_adjoint(varied, Task.FORCE_ADJOINT, cotangents[0])


def _run(run: Integration, record: bool) -> tuple[Arrays, Arrays]:
    found = _forward(run, Task.FORCE, record)
    rows = found["path"] or [*found["coordinates"], *found["momenta"]]
    return [*rows, *found["overflow"]], found["tape"]


def _run_adjoint(varied: Varied, tape: Arrays, cotangents: Arrays) -> Arrays:
    return _backward(varied, Task.FORCE_ADJOINT, tape[0], cotangents[:2])


ENERGY = Rules(_energy, _energy_adjoint)
FORCES = Rules(_forces, _forces_adjoint)
RUN = Rules(_run, _run_adjoint)
