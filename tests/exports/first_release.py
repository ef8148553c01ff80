"""Stores and exports as the first release wrote them."""

import json
import os

import pytest
import xxhash

from hachimi_ray.batch.steps import read
from hachimi_ray.exports import writer
from hachimi_ray.exports.export import export
from hachimi_ray.store.read.windows import WindowReader
from hachimi_ray.store.shard import ShardReader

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


def export_as_then(store, format, out=None):
    """It checked no shard, and its stamps named a store by a hash of its path."""
    name = xxhash.xxh3_64_hexdigest(os.path.realpath(store).encode())

    def write(write, stored, item):
        output, _ = item
        with output.file.writing() as stream:
            write(stored, output.content, stream, f"hachimi-ray:{name}:{output.digest}")
        return 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_write", write)
        patch.setattr(WindowReader, "verify", lambda self, places: None, raising=False)
        patch.setattr(ShardReader, "_matches", lambda *_: True)
        return export(store, format, out)
