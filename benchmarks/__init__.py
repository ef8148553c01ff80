"""Run them from the repository root: `python -m benchmarks --help`. README.md gives their methods."""
