"""Where a node keeps what it can compute or fetch again."""

import os
from pathlib import Path


def cache_dir() -> Path:
    folder = Path(os.environ.get("HACHIMIMT_CACHE") or Path.home() / ".cache" / "hachimi-ray")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
