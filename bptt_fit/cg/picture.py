"""Each curve of a coarse-grained model beside its target, above its potential."""

import math

import bptt_fit as bf
from bptt_fit.figure import Figure
from bptt_fit.plot import beads

_COLUMNS = 5


def page(run: bf.Run) -> Figure:
    names = beads.curves(run)
    columns = min(len(names), _COLUMNS)
    rows = 2 * math.ceil(len(names) / columns)
    figure = Figure((3.2 * columns, 2.6 * rows), dpi=100, layout="constrained")
    for place, name in enumerate(names):
        index = place + place // columns * columns + 1
        beads.distribution(run, figure.add_subplot(rows, columns, index), name=name)
        beads.potential(run, figure.add_subplot(rows, columns, index + columns), name=name)
    return figure
