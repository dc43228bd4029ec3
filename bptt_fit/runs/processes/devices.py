"""Where a fit's programs run: on JAX's default device, or with the replicas split over a mesh."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bptt_fit.errors import InputError
from bptt_fit.estimators.replicas import AXIS, HoldsReplicas
from bptt_fit.execution import Program, waiting
from bptt_fit.runs.processes.team import Team, digest
from bptt_fit.types import PyTree

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(AXIS)


class Devices:
    """The devices of one fit. Use it in a `with` block, which its processes leave together.

    Args:
        mesh: a mesh of any shape and axis types, of which only the devices count; or `None`.

    Attributes:
        count: how many there are.
        team: the processes that own them.
    """

    def __init__(self, mesh: Mesh | None = None) -> None:
        self._mesh = None if mesh is None else _flattened(mesh)
        self.count = 1 if mesh is None else mesh.size
        self.team = Team(self._mesh)
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        if self._mesh is not None:
            # Only the programs belong on the mesh, even if the user has made it the current one.
            self._exits.enter_context(jax.set_mesh(None))
        self._exits.enter_context(self.team)
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    def check_replicas(self, replicas: int) -> None:
        """Refuse a number that cannot be shared out evenly."""
        if spare := replicas % self.count:
            counts = " or ".join(
                str(n) for n in (replicas - spare, replicas - spare + self.count) if n
            )
            fewer = max(n for n in range(1, self.count) if replicas % n == 0)
            raise InputError(
                f"{replicas} replicas cannot be split evenly over {self.count} devices. Give the "
                f"experiment {counts} replicas, or use {fewer} of the devices"
            )

    def jit(
        self,
        function: Callable[..., Any],
        *,
        replicas_at: int | None = None,
        read: bool = True,
        brief: bool = False,
    ) -> Program:
        """`function`, to be compiled for these devices.

        Args:
            function: its arguments are arrays, and every process must call it at the same point.
            replicas_at: which argument holds replicas. Those in a `HoldsReplicas` are found anyway.
            read: whether the host reads the result, or only hands it to another program.
            brief: as for `Program`.
        """
        if self._mesh is None:
            return Program(function, brief=brief)
        return _OnMesh(function, self._mesh, self.team, replicas_at, read, brief)


class _OnMesh(Program):
    """A program that takes its arguments to the mesh."""

    def __init__(
        self,
        function: Callable[..., Any],
        mesh: Mesh,
        team: Team,
        replicas_at: int | None,
        read: bool,
        brief: bool,
    ) -> None:
        super().__init__(function, list(mesh.devices), brief=brief)
        self._mesh, self._team = mesh, team
        self._replicas_at, self._read = replicas_at, read
        self._names: dict[Any, str] = {}

    def __call__(self, *args: Any) -> Any:
        # Compiled ahead of the meeting, so that a process that cannot compile still comes to it.
        compiled = super().compiled(*(described := self._described(args)))
        if compiled not in self._names:
            self._names[compiled] = digest(self.text(*args).encode())
        with self._team.together({"the program, or the data in it": self._names[compiled]}):
            call = partial(compiled, *jax.tree.map(_placed, args, described))
            results = waiting.result_of(call, self._team.leave_if_overdue)
            return self._team.share(results) if self._read else results

    def trace(self, *args: Any) -> Any:
        with jax.set_mesh(self._mesh):
            return super().trace(*self._described(args))

    def compiled(self, *args: Any) -> Any:
        return super().compiled(*self._described(args))

    def _described(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            self._laid_out(arg, _SPLIT if index == self._replicas_at else _WHOLE)
            for index, arg in enumerate(args)
        )

    def _laid_out(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        """Shapes with shardings: whatever holds the replicas' states is split."""

        def describe(node: Any) -> Any:
            if not isinstance(node, HoldsReplicas):
                sharding = NamedSharding(self._mesh, spec)
                return jax.ShapeDtypeStruct(node.shape, node.dtype, sharding=sharding)

            def field(path: Any, value: PyTree) -> PyTree:
                return self._laid_out(value, _SPLIT if path[0].name == node.replica_field else spec)

            return jax.tree.map_with_path(field, node, is_leaf=lambda child: child is not node)

        return jax.tree.map(describe, tree, is_leaf=lambda node: isinstance(node, HoldsReplicas))


def _placed(array: Any, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    sharding: Any = wanted.sharding
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    # `device_put` would send the whole array to every process, to check that they have the same.
    return jax.make_array_from_callback(wanted.shape, sharding, lambda index: array[index])


def _flattened(mesh: Mesh) -> Mesh:
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise InputError(
            "mesh must be a jax.sharding.Mesh with devices, such as "
            f'jax.make_mesh((jax.device_count(),), ("replicas",)); got {mesh!r}'
        )
    if not mesh.local_devices:
        raise InputError(
            f"process {jax.process_index()} has no device in the mesh. Build the mesh from "
            "jax.devices(), or call train only in the processes that are part of it"
        )
    return Mesh(np.ravel(mesh.devices), (AXIS,), axis_types=(AxisType.Auto,))
