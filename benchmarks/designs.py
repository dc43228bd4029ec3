"""`design` beside CMA-ES on the same sharp goal, at equal CPU time.

CMA-ES gets as much time as the design took, start-up included, and runs the same compiled
simulation. Each result is the goal on fresh seeds.
"""

import time
import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import cmaes
import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import bptt_fit as bf
from benchmarks.problems import goals, literature
from bptt_fit.designing.checking import Sampler
from bptt_fit.designing.reporting import Reporter
from bptt_fit.experiments import anneal, cluster, rings

PROBLEMS = {
    "squares": rings.experiment,
    "pentagons": partial(rings.experiment, m=5),
    "octahedron": cluster.experiment,
    "cooling": anneal.experiment,
    "shell": goals.icosahedra,
    "lattice": goals.square_lattice,
    "curvature": goals.caps,
    "shell of 32": goals.large_shell,
    "kagome": literature.kagome,
    "cubes": literature.cubes,
    "foldamer": literature.foldamer,
}
CASES, CORES = tuple(PROBLEMS), 1
HEADER = "problem", "parameters", "`design`", "in a fifth of its time", "CMA-ES"
FRESH = {"cooling": 512}  # runs; 128 for the others
POPULATION, SIGMA = 32, 0.15  # of CMA-ES; its width is a share of each range


@dataclass(frozen=True, kw_only=True)
class Timed(Reporter):
    """Notes the CPU time at which each iteration is judged."""

    times: dict = field(default_factory=dict)

    def verdict(self, row):
        self.times.setdefault(int(sum(row["metrics"]["iterations"].values())), time.process_time())
        return super().verdict(row)


def designed(built, path, seed):
    """The run, and the CPU time that it had taken after each iteration."""
    reporter, began = Timed(**vars(built.step.reporter)), time.process_time()
    step = replace(built.step, reporter=reporter)
    bare = replace(built, step=step, evaluate=None, summary=None, figure=None)
    path.unlink(missing_ok=True)
    run = bf.train(lambda: bare, out=path, seed=seed, quiet=True)
    return run, np.array(list(reporter.times.values())) - began


def unit_box(built):
    """The start as a point in the unit box, and the function from such a point to parameters."""
    problem, (start, unflatten) = built.step.problem, ravel_pytree(built.params)
    low, high = (ravel_pytree(x)[0] for x in (built.step.lower_bounds, built.step.upper_bounds))
    mirrored = lambda is_table, x: np.minimum(x, x.swapaxes(0, 1)) if is_table else x
    numbers = unflatten(np.arange(start.size, dtype=start.dtype))
    source = ravel_pytree(jax.tree.map(mirrored, problem.symmetric, numbers))[0].astype(int)
    free = np.unique(source[low < high])

    @jax.jit
    def params(point):
        flat = start.at[free].set(low[free] + point * (high - low)[free])
        return problem.constraints.project(unflatten(flat[source]))

    return np.asarray((start - low) / (high - low), float)[free], params


def goals_at(sample, points, key):
    runs = sample(points, key)
    return np.where(runs["lost"], 0, runs["goal"])


def searched(built, sample, seconds, seed):
    """The mean of CMA-ES after so many CPU seconds."""
    (start, params), end = unit_box(built), time.process_time() + seconds
    box = np.tile([0.0, 1.0], (len(start), 1))
    search = cmaes.CMA(start, SIGMA, bounds=box, seed=seed, population_size=POPULATION)
    while time.process_time() < end:
        points = [search.ask() for _ in range(POPULATION)]
        key = jax.random.fold_in(jax.random.key(seed), search.generation)
        found = goals_at(sample, list(map(params, points)), key)
        search.tell(list(zip(points, -found, strict=True)))
    return params(np.clip(search.mean, 0, 1))


def outcome(case, built, sample, seed):
    """The goal that the design reached, that it had after a fifth of its time, and CMA-ES's."""
    run, times = designed(built, Path(f"{seed}.h5"), seed)
    early = np.searchsorted(times, times[0] + times[-1] / 5) - 1
    points = run.params, run.read("metrics/best/params", int(early))
    key, count = jax.random.key(10**6 + seed), FRESH.get(case, 128)
    points += (searched(built, sample, times[-1], seed),)
    return [goals_at(sample, [params] * count, key).mean() for params in points]


def rows(case, seeds):
    warnings.simplefilter("ignore")
    built = PROBLEMS[case]()
    sample = Sampler(built.step.problem, with_frames=False)
    found = np.array([outcome(case, built, sample, seed) for seed in seeds])
    yield case, len(unit_box(built)[0]), *(f"{x.min():.2f} to {x.max():.2f}" for x in found.T)
