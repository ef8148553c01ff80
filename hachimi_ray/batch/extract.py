"""`extract`, the batch job as a Python call."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from hachimi_ray.batch.run import run_extract
from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions, fill

if TYPE_CHECKING:
    from hachimi_ray.store.read.dataset import Store


def extract(*inputs: Any, out: str | os.PathLike[str], **options: Any) -> Store:
    """Encode the prompts that the store at `out` lacks, commit, and open that version.

    An input is a path, glob or URI, a list of prompts, or a Ray Dataset. The options are those of
    `hachimi extract`, spelled as keywords: `model=...`, `max_windows=3`, `append=True`.
    If this process is connected to Ray already, the job runs on that cluster.
    """
    model, reading, run = fill(options, ModelOptions, InputOptions, RunOptions)
    if run.dry_run:
        raise InputError("A dry run makes no store to return. Use `hachimi extract --dry-run`.")
    summary = run_extract(inputs, out, model, reading, run)
    from hachimi_ray.store.read.dataset import Store

    return Store(out, version=summary.version)
