"""The batch job. Start with `run.py`, which lists its steps."""
