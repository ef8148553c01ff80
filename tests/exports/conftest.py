import json

import pytest

from hachimi_ray.exports.export import FORMATS
from tests.stores import build_store

SDXL_FORMATS = [name for name in FORMATS if name != "musubi"]


@pytest.fixture
def extracted(tiny_model, tmp_path):
    """Extracts into the test's one store, and returns its folder. Its exports are left for the test to run."""

    def extract(*inputs, **options):
        defaults = {"model": tiny_model, "precision": "fp32", "no_exports": True}
        build_store(*inputs, out=tmp_path / "store", **defaults | options)
        return tmp_path / "store"

    return extract


@pytest.fixture
def with_ids(extracted, tmp_path):
    """A store of (id, prompt) pairs."""

    def extract(pairs, **options):
        file = tmp_path / "rows.jsonl"
        file.write_text("".join(json.dumps({"name": id, "prompt": prompt}) + "\n" for id, prompt in pairs))
        return extracted(file, id_column="name", **options)

    return extract


@pytest.fixture
def images(tmp_path):
    """Adds images with captions to the test's one folder, and returns it."""

    def add(captions):
        for name, caption in captions.items():
            image = tmp_path / "images" / name
            image.parent.mkdir(parents=True, exist_ok=True)
            if not image.exists():
                image.write_bytes(b"pixels")
            image.with_suffix(".txt").write_bytes(caption.encode())
        return tmp_path / "images"

    return add
