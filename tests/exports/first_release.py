"""A store as the first release wrote it."""

import json

import pytest

from hachimi_ray.batch.steps import read

FIELDS = "version created encoder max_windows storage sources counts empty index keys shards skipped run"


def extract_as_then(extract, *inputs, **options):
    """It never took an image's path for an id."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(read, "with_image_ids", lambda batch: batch, raising=False)
        store = extract(*inputs, **options)
    for file in store.glob("manifests/*.json"):
        data = json.loads(file.read_text())
        file.write_text(json.dumps({"format_version": 1} | {name: data[name] for name in FIELDS.split()}))
    return store
