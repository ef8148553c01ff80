"""Measurements. Run each from the repository root: `python -m benchmarks.speed --help`."""
