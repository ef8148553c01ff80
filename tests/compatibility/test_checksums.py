"""Stores whose shards list a checksum per window, in fp16, int8 and trimmed. They are never written again."""

import base64
import itertools
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file

from hachimi_ray import Store
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.shard import ShardReader

HERE = Path(__file__).parent / "checksums-v1"
PROMPTS = {"sdxl": ["a red fox", "two boats", "a lake"], "z-image": ["a red fox", "two boats on a lake"]}


@pytest.mark.parametrize("name", PROMPTS)
def test_it_opens_whole_without_reading_a_shard_in_full(name, monkeypatch):
    monkeypatch.delattr(ShardReader, "scan")
    store, expected = Store(HERE / name), load_file(HERE / "expected.safetensors")
    assert [item["prompt"] for item in store] == PROMPTS[name]
    for item in [*store, store.by_prompt("")]:
        for output in item.keys() - {"id", "prompt"}:
            assert torch.equal(item[output], expected[f"{name}/{item['prompt']}/{output}"])


@pytest.mark.parametrize("name", PROMPTS)
def test_the_checksums_are_those_that_the_manual_describes(name):
    manifest = read_manifest(Location(HERE / name))
    for shard in pq.read_table(HERE / name / manifest.shards.path).to_pylist():
        file = HERE / name / "shards" / manifest.encoder.identity / f"{shard['checksum']}.safetensors"
        data = file.read_bytes()
        assert xxhash.xxh3_64_hexdigest(data[: 8 + int.from_bytes(data[:8], "little")]) == shard["header"]
        with safe_open(file, "np") as opened:
            tensors = {key: opened.get_tensor(key) for key in set(opened.keys()) - {"keys"}}
            listed = np.frombuffer(base64.b64decode(opened.metadata()["checksums"]), "<u4")
        starts = tensors.pop("text_embeds_starts", range(shard["windows"] + 1))
        assert listed.tolist() == [
            sum(xxhash.xxh3_64_intdigest(tensor[start:stop].tobytes()) for tensor in tensors.values()) % 2**32
            for start, stop in itertools.pairwise(starts)
        ]
