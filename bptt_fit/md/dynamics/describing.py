"""What a finished run stores of its particles, under `model/`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.md import (
    curves,
    ellipsoids,
    interactions,
    tables,
)
from bptt_fit.md.dynamics.model import Model
from bptt_fit.types import Params


def describe(model: Model, params: Params) -> dict[str, Any]:
    at_start = model.schedule(params, jnp.zeros(()))
    terms = interactions.terms_of(model.interaction)
    found = tables.describe(terms, at_start, model.n, model.cell.dimension)
    found |= ellipsoids.describe(at_start, model.cell.dimension)
    for term in terms:
        found |= term.describe(at_start, model.cell.dimension)
    start = lambda: np.asarray(model.positions(jax.random.key(0)))
    conditions = curves.Conditions(model.cell, float(model.bath(params)), start)
    found |= tables.of_curves(terms, at_start, conditions)
    constants = {
        "box": model.cell.box,
        **({} if all(model.cell.periodic) else {"periodic": model.cell.periodic}),
        "kT": model.bath(params),
        "mass": model.mass,
        "dt": model.numbers.dt,
    }
    if model.barostat:
        constants["pressure"] = model.barostat.pressure_at(params, jnp.zeros(()))
    return found | {name: np.asarray(value) for name, value in constants.items()}
