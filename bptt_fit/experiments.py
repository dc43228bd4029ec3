"""Makes a checkout's top-level `experiments/` importable as `bptt_fit.experiments`.

A wheel holds that folder as a real subpackage, which takes precedence over this module.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "experiments")]
