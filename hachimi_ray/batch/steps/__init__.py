"""The steps of a batch run. `batch/run.py` calls them in order, and `inventory` serves the later ones."""
