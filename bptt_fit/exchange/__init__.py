"""Files of other tools: curves and frames in, and trajectories, potentials and histories out."""

from bptt_fit.exchange.columns import read_curve
from bptt_fit.exchange.formats import export, read_frames

__all__ = ["export", "read_curve", "read_frames"]
