"""The benchmarks, which `python -m benchmarks` runs. `running.py` says what one is."""
