"""H5MD 1.1 files, in the form that MDAnalysis reads: in 3D, with a box a frame, and no units."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

import bptt_fit
from bptt_fit.errors import InputError
from bptt_fit.exchange.frames import Frames, check_size, from_file, in_3d, quaternions
from bptt_fit.store.files import Draft


def write(path: Path, frames: Frames) -> None:
    """A 2D system gets z = 0, in a box of height 1 that is not periodic."""
    elements = {
        "box/edges": in_3d(frames.box, 1)[..., None] * np.eye(3),
        "position": in_3d(frames.position),
        "orientation": quaternions(frames),
    }
    with Draft(path, "w+") as draft:
        with h5py.File(draft, "w") as file:
            file.create_group("h5md").attrs["version"] = [1, 1]
            file.create_group("h5md/author").attrs["name"] = np.bytes_("unknown")
            creator = file.create_group("h5md/creator").attrs
            creator.update(name=np.bytes_("bptt_fit"), version=np.bytes_(bptt_fit.__version__))
            group = file.create_group("particles/all")
            boundary = ["periodic", "periodic", "periodic" if frames.dimension == 3 else "none"]
            group.create_group("box").attrs.update(dimension=3, boundary=np.array(boundary, "S"))
            group["species"] = frames.kind
            clocks = {"step": frames.step, "time": frames.time.astype(float)}
            for name, value in elements.items():
                if value is not None:
                    group[f"{name}/value"] = value
                    for clock, ticks in clocks.items():  # shared by hard links, as the format asks
                        group[f"{name}/{clock}"] = ticks
                        clocks[clock] = group[f"{name}/{clock}"]
        draft.check()


def read(path: Path, index: slice) -> Frames:
    with h5py.File(path, "r") as file:
        groups = [group for group in file.get("particles", {}).values() if "position" in group]
        if len(groups) != 1:
            names = [group.name for group in groups]
            raise InputError(f"it must have one group of particles with positions, but has {names}")
        (group,) = groups
        moving = isinstance(group["position"], h5py.Group)
        count, n, size = group["position/value"].shape if moving else (1, *group["position"].shape)
        numbers = np.arange(count)[index]
        check_size(len(numbers), n)

        def element(name: str) -> Any:
            """A value for each chosen frame, whether or not it changes with time."""
            if name not in group:
                return None
            if isinstance(group[name], h5py.Dataset):
                return np.broadcast_to(group[name][()], (len(numbers), *group[name].shape))
            if len(group[name]["value"]) != count:
                raise InputError(f"its {name} is not stored at the same steps as its positions")
            return np.array([group[name]["value"][number] for number in numbers])

        def clock(name: str, default: np.ndarray) -> np.ndarray:
            if not moving or (ticks := group["position"].get(name)) is None:
                return default
            return np.asarray(
                ticks[()][index]
                if ticks.ndim
                else ticks.attrs.get("offset", 0) + ticks[()] * numbers
            )

        position, edges, images, species = map(
            element, ("position", "box/edges", "image", "species")
        )
        edges = np.zeros((len(numbers), size)) if edges is None else edges
        cell = edges[..., None] * np.eye(size) if edges.ndim == 2 else edges
        open_top = np.array(group["box"].attrs["boundary"], "S")[-1] == b"none"
        flat = size == 2 or (open_top and not position[..., 2:].any())
        step = clock("step", numbers)
        return from_file(
            position if images is None else position + images @ cell,
            cell,
            element("orientation"),
            np.zeros(n) if species is None or not len(species) else species[0],
            step,
            clock("time", step),
            2 if flat else 3,
        )
