"""Benchmarks. Run each one from the repository root, as in `python -m benchmarks.speed --help`."""
