"""Plots of the fitted interaction."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from bptt_fit.errors import InputError
from bptt_fit.exchange.frames import semi_axes
from bptt_fit.plot.axes import legend, or_new, require
from bptt_fit.store import Run

_PIXELS = 300
_LONGEST_LABEL = 16  # letters; two columns of longer ones are wider than the plot
_TILT = 20  # degrees above the equator


def potential(run: Run, ax: Axes | None = None) -> Axes:
    """The final pair potential, with a line for each pair of species."""
    require(run, "model/potential", "only a finished run of md.pair terms has one")
    ax, table = or_new(ax), run["model/potential"]
    energy = np.ma.masked_invalid(table["energy"])
    kinds = list(itertools.combinations_with_replacement(range(len(energy)), 2))
    lines = [ax.plot(table["r"], energy[pair])[0] for pair in kinds]
    if len(kinds) > 1:
        name, values = _labels(run, len(energy))
        legend(ax, lines, [f"{name} {values[i]} and {values[j]}" for i, j in kinds])
    # The core is off the scale; what lies beyond its first dip is not.
    rising = np.diff(energy, append=np.inf) >= 0
    beyond = np.ma.masked_array(
        energy, np.cumsum(rising.filled(False) & (energy < 100 * abs(run["model/kT"])), -1) == 0
    )
    lowest = min(float(energy.min()), 0)
    top = max(-1.5 * lowest, 3 * float(run["model/kT"]), 1.2 * float(beyond.filled(0).max())) or 1
    ax.axhline(0, color="0.6", linewidth=0.8)
    ax.set(xlabel="r", ylabel="pair energy", xlim=(0, table["r"][-1]))
    ax.set_ylim(lowest - 0.08 * (top - lowest), top)
    return ax


def curve(run: Run, ax: Axes | None = None, *, name: str | None = None) -> Axes:
    """A final energy of one coordinate, such as `"angles"`, with a line for each kind.

    `name` is one of those under `model/curves`; by default, the first.
    """
    require(run, "model/curves", "only a finished run with bonded or embedded terms has them")
    tables = run["model/curves"]
    name = next(iter(tables)) if name is None else name
    if name not in tables:
        raise InputError(f"name must be one of {list(tables)}; got {name!r}")
    ax, table, kT = or_new(ax), tables[name], float(run["model/kT"])
    x, value, coordinate = table["x"], np.ma.masked_invalid(table["value"]), table["coordinate"]
    is_angle = coordinate in ("theta", "phi")
    lines = ax.plot(np.degrees(x) if is_angle else x, value.T)
    if len(lines) > 1:
        legend(ax, lines, list(table["legend"]))
    is_density = name.startswith("density")
    ax.set_xlabel(f"{coordinate}, degrees" if is_angle else coordinate)
    ax.set_ylabel(name if is_density else f"energy of {name}")
    # A wall, or a density near r = 0, is off the scale.
    low, top = float(value.min()), np.inf
    if is_density:
        top = 2 * float(value[:, len(x) // 3 :].max())
    elif kT > 0 and not name.startswith("embedding"):
        top = float(value.min(1).max()) + 20 * kT
    if low < top < value.max():
        ax.set_ylim(low - 0.05 * (top - low), top)
    return ax


def pattern(run: Run, ax: Axes | None = None, *, kind: int = 0) -> Axes:
    """Where an oriented particle binds, on its sphere or ellipsoid, from the front and the back.

    The colour of a spot is the lowest energy of two such particles that turn it towards each other.
    The body's z axis points up, and the line is its equator.
    """
    require(run, "model/pattern", "only a finished run with an md.oriented_pair term has one")
    energies = run["model/pattern/energy"]
    if not 0 <= kind < len(energies):
        raise InputError(f"kind must be from 0 to {len(energies) - 1}; got {kind!r}")
    ax, energy, axes = or_new(ax), energies[kind], semi_axes(run)[kind]
    reach, scale = 1.05 * axes.max(), Normalize(np.nanmin(energy), max(np.nanmax(energy), 0))
    flat = len(energy) == 1
    # Each takes the body's frame to the picture's, where z is towards the viewer.
    views = [[0, 0]] if flat else [[-90, _TILT - 90], [90, -_TILT - 90]]
    for place, angles in enumerate(views):
        view, centre = (
            Rotation.from_euler("zx", angles, degrees=True).as_matrix(),
            2 * reach * place,
        )
        x, y, z = np.moveaxis(_surface(view, axes, reach), -1, 0)
        up, around = (
            np.arctan2(z, np.hypot(x, y)) / np.pi + 0.5,
            np.arctan2(y, x) / (2 * np.pi) + 0.5,
        )
        grid = np.nan_to_num([up * (len(energy) - 1), around * (energy.shape[1] - 1)])
        colours = np.where(
            np.isnan(z), np.nan, map_coordinates(energy, grid, order=1, mode="nearest")
        )
        extent = (centre - reach, centre + reach, -reach, reach)
        image = ax.imshow(colours, "magma_r", origin="lower", extent=extent, norm=scale)
        if not flat:
            ax.contour(z, [0], colors="0.6", linewidths=0.8, origin="lower", extent=extent)
    ax.set(xlim=(-reach, extent[1]), xticks=[], yticks=[], frame_on=False)
    ax.figure.colorbar(image, ax=ax, label="lowest pair energy", shrink=0.7)
    return ax


def _labels(run: Run, count: int) -> tuple[str, list[str]]:
    """The beads' types, or a `per_particle` array that tells the kinds apart; or else numbers."""
    if run.shapes.get("model/beads/types") == (count,):
        return "types", list(run["model/beads/types"])
    for entries in run["model/legend"].T if "model/legend" in run else ():
        values = [entry.rpartition("=")[2] for entry in entries]
        if len(set(values)) == count and max(map(len, entries)) <= _LONGEST_LABEL:
            return entries[0].rpartition("=")[0], values
    return "kinds", [str(kind) for kind in range(count)]


def _surface(view: np.ndarray, axes: np.ndarray, reach: float) -> np.ndarray:
    """`[pixel, pixel, 3]`: the point of the ellipsoid that each shows, in its frame, or NaN."""
    x, y = np.meshgrid(*[np.linspace(-reach, reach, _PIXELS)] * 2)
    origin, ray = np.stack([x, y, 0 * x], -1) @ view / axes, view[2] / axes
    middle = -origin @ ray / (ray @ ray)
    square = middle**2 - ((origin**2).sum(-1) - 1) / (ray @ ray)
    depth = middle + np.sqrt(np.where(square < 0, np.nan, square))
    return np.asarray((origin + depth[..., None] * ray) * axes)
