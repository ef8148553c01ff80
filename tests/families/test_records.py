"""How stores and workers name a family, shown with SD 1.5, which is recorded and has no pooled vector."""

import json
import pickle

import pytest
from safetensors.numpy import load_file

from hachimi_ray import Client, HachimiError, Store
from hachimi_ray.actor import EncoderActor
from hachimi_ray.families.registry import FAMILIES
from tests.serve.conftest import api_over, load_actor
from tests.stores import build_store


def forget_sd15(monkeypatch):
    others = {name: family for name, family in FAMILIES.items() if name != "sd15"}
    monkeypatch.setattr("hachimi_ray.families.registry.FAMILIES", others)


@pytest.fixture
def extract(family_model, tmp_path):
    return lambda **options: build_store(["a fox"], **{"out": tmp_path, "model": family_model("sd15")} | options)


def test_the_manifest_names_the_family_as_an_addition_and_sdxls_does_not(extract, tmp_path, tiny_model):
    extract()
    assert {name for file in tmp_path.glob("shards/*/*") for name in load_file(file)} == {"keys", "text_embeds"}
    with pytest.raises(HachimiError, match=r"What differs: the model family\."):
        extract(model=tiny_model)
    extract(model=tiny_model, overwrite=True)
    sd15, sdxl = (json.loads(file.read_text()) for file in sorted(tmp_path.glob("manifests/*")))
    assert (sd15["format_version"], sd15["reader_features"]) == (2, ["family"])
    outputs = [{"name": "text_embeds", "shape": [77, 64]}]
    assert sd15["encoder"]["family"] == {"name": "sd15", "ids": [1, 77], "tokens": 75, "outputs": outputs}
    assert not sdxl["reader_features"] and "family" not in {*sdxl["encoder"], *sdxl["encoder"]["parts"]}


def test_a_release_without_the_family_reads_the_store_but_cannot_feed_a_pipeline(extract, tmp_path, monkeypatch):
    extract()
    with pytest.raises(HachimiError, match="no refiner"):
        Store(tmp_path).pipeline_kwargs(0, refiner=True)
    expected = Store(tmp_path)[0]["text_embeds"].tolist()
    forget_sd15(monkeypatch)
    assert Store(tmp_path)[0]["text_embeds"].tolist() == expected
    with pytest.raises(HachimiError, match=r"family 'sd15'\. Upgrade"):
        Store(tmp_path).pipeline_kwargs(0)


def test_a_shard_whose_header_has_another_shape_than_the_familys_is_damaged(extract, tmp_path):
    extract()
    for shard in tmp_path.glob("shards/*/*"):
        shard.write_bytes(shard.read_bytes().replace(b",77,64]", b",64,77]", 1))
    with pytest.raises(HachimiError, match="damaged header"):
        Store(tmp_path)[0]


def test_a_worker_gets_the_family_from_the_spec_and_a_server_refuses_a_pooled_vector(family_model, monkeypatch):
    first = load_actor(family_model("sd15"))
    with monkeypatch.context() as patch:
        forget_sd15(patch)
        worker = EncoderActor(pickle.loads(pickle.dumps(first.spec)), gpu_share=0)
    ids = worker.engine.windower(["a fox"]).ids
    assert worker.encode(ids)["text_embeds"].tolist() == first.encode(ids)["text_embeds"].tolist()
    with api_over(first) as http, Client(str(http.base_url)) as client:
        with pytest.raises(HachimiError, match="no pooled vector"):
            client.pooled("a fox")
        assert http.post("/v1/embeddings", json={"input": "a fox"}).status_code == 422


def test_a_family_equals_the_copy_that_a_worker_gets():
    assert pickle.loads(pickle.dumps(FAMILIES)) == FAMILIES
