"""The curvature experiment's check and picture. It shares no code with the loss."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.optimize import least_squares

import bptt_fit as bf
from bptt_fit.store import Run
from bptt_fit.types import Params

GASES, STEPS = 64, 15_000
BONDED, WHOLE = 1.35, 20
TOLERANCE, WHOLE_SHARE = 0.12, 0.75


def assemble(dynamics: bf.Dynamics, params: Params, key: jax.Array) -> dict[str, Any]:
    """Let fresh gases assemble, and fit a sphere to the largest cluster of each."""

    def assembled(key: jax.Array) -> Any:
        assert dynamics.advance is not None
        return dynamics.advance(params, dynamics.init(key, params), STEPS)

    states = jax.device_get(jax.jit(jax.vmap(assembled))(jax.random.split(key, GASES)))
    box = states.box[0]
    position = states.position % box
    clusters = [largest_cluster(gas, box) for gas in position]
    return {
        "position": position,
        "orientation": states.orientation,
        "box": box,
        "cluster_size": np.array([len(cluster) for cluster in clusters]),
        "radius": np.array([fit_sphere(cluster)[1] for cluster in clusters]),
    }


def largest_cluster(position: NDArray[Any], box: NDArray[Any]) -> NDArray[Any]:
    """Its positions, unwrapped across the box by following the bonds."""
    gaps = position - position[:, None]
    gaps -= box * np.round(gaps / box)
    bonded = np.linalg.norm(gaps, axis=-1) < BONDED
    clusters, free = [], set(range(len(position)))
    while free:
        seed = free.pop()
        members, places = [seed], [position[seed]]
        for member, place in zip(members, places, strict=False):  # both grow as they are read
            for other in sorted(free.intersection(np.flatnonzero(bonded[member]))):
                free.remove(other)
                members.append(other)
                places.append(place + gaps[member, other])
        clusters.append(np.array(places, float))
    return max(clusters, key=len)


def fit_sphere(points: NDArray[Any]) -> tuple[NDArray[Any], float]:
    """The centre and radius of the sphere nearest to the points; infinite for fewer than five."""
    middle = points.mean(0)
    if len(points) < 5:
        return middle, np.inf

    def misses(centre: NDArray[Any]) -> NDArray[Any]:
        distances = np.linalg.norm(points - centre, axis=1)
        return np.asarray(distances - distances.mean())

    normal = np.linalg.svd(points - middle)[2][-1]
    fits = [least_squares(misses, middle + side * normal) for side in (3, -3)]
    centre = min(fits, key=lambda fit: fit.cost).x
    return centre, float(np.linalg.norm(points - centre, axis=1).mean())


def summary(run: Run) -> str:
    target, sizes = run.settings["radius"], run["evaluation/cluster_size"]
    reached = np.median(run["evaluation/radius"])
    miss, whole = reached / target - 1, np.sum(sizes >= WHOLE)
    passed = abs(miss) <= TOLERANCE and whole >= WHOLE_SHARE * len(sizes)
    return (
        f"Median radius {reached:.2f}, for a target of {target:g} ({miss:+.1%}). "
        f"{whole} of {len(sizes)} fresh gases have {WHOLE} or more particles in one cluster.\n"
        f"The design {'passes' if passed else 'FAILS'} its check: a radius within {TOLERANCE:.0%}, "
        f"and such a cluster in {WHOLE_SHARE:.0%} of the gases."
    )


def figure(run: Run, stickiness: Callable[[Params, jax.Array], jax.Array]) -> Figure:
    picture = Figure(figsize=(12, 3.9), dpi=110, layout="constrained")
    _draw_loss(picture.add_subplot(131), run["loss"])
    _draw_pattern(picture.add_subplot(132), lambda direction: stickiness(run.params, direction))
    _draw_sheet(picture.add_subplot(133, projection="3d", computed_zorder=False), run)
    return picture


def _draw_loss(ax: Any, loss: NDArray[Any]) -> None:
    ax.set(title="Loss: median and quartiles", xlabel="iteration", yscale="log")
    if len(loss):
        low, median, high = np.nanquantile(loss, [0.25, 0.5, 0.75], axis=(1, 2))
        ax.fill_between(range(len(loss)), low, high, alpha=0.25, linewidth=0)
        ax.plot(median)


def _draw_pattern(ax: Any, stickiness: Callable[[Any], Any]) -> None:
    east, north = np.meshgrid(np.linspace(-180, 180, 181), np.linspace(-90, 90, 181))
    phi, theta = np.radians(east), np.radians(north)
    direction = np.stack([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), np.sin(theta)])
    values = jax.jit(stickiness)(np.moveaxis(direction, 0, -1))
    image = ax.pcolormesh(east, north, values, vmin=0, vmax=1, cmap="magma", shading="gouraud")
    ax.axhline(0, color="white", linestyle="--", linewidth=1)
    ax.set(title="Learned pattern (dashed: the flat sheet's belt)", xlabel="longitude")
    ax.set(ylabel="latitude", xticks=range(-180, 181, 90), yticks=range(-90, 91, 45))
    ax.figure.colorbar(image, ax=ax, label="stickiness")


def _draw_sheet(ax: Any, run: Run) -> None:
    """The gas of median radius, dome upwards."""
    radii = run["evaluation/radius"]
    typical = np.argsort(radii)[len(radii) // 2]
    points = largest_cluster(run["evaluation/position"][typical], run["evaluation/box"])
    centre, radius = fit_sphere(points)
    points, outward = points - points.mean(0), points.mean(0) - centre
    axes = np.linalg.svd(points)[2]
    points = points @ axes.T * [1, 1, 1 if axes[2] @ outward >= 0 else -1]
    ax.view_init(elev=18, azim=-90)
    phi, theta = np.meshgrid(np.linspace(0, 2 * np.pi, 33), np.linspace(0, np.pi, 17))
    ball = np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)]) / 2
    for point in sorted(points, key=lambda point: 0.31 * point[2] - 0.95 * point[1]):  # far first
        ax.plot_surface(*(ball + point[:, None, None]), color="#f59e4c", antialiased=False)
    ax.set(
        xlim=(-3, 3), ylim=(-3, 3), zlim=(-3, 3), title=f"An assembled sheet: radius {radius:.2f}"
    )
    ax.set_box_aspect((1, 1, 1), zoom=1.4)
    ax.set_axis_off()
