"""Judging gradients: verdicts, the scan over windows, and how well a fit ends. All in NumPy."""
