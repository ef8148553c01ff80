"""A family that shares nothing with SDXL works everywhere once it is in the table of families.

It has its own file format, one encoder, windows of 8 bytes with no start or end token, a width of 5 and no pooled
vector, and it can output its last layer. Its values are small whole numbers, so fp16 holds them exactly.
"""

import json
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from typer.testing import CliRunner

from hachimi_ray import Client, Encoder, HachimiError, Store
from hachimi_ray.actor import EncoderActor
from hachimi_ray.checkpoint.checkpoint import Checkpoint, ModelSize
from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.cli import build_app
from hachimi_ray.exports.export import export
from hachimi_ray.families.family import Family, Layout
from hachimi_ray.families.registry import FAMILIES
from hachimi_ray.text.windows import Windower, Windows
from tests.serve.conftest import api_over, load_actor
from tests.stores import build_store

LENGTH, WIDTH = 8, 5


@dataclass(frozen=True, kw_only=True)
class ToyCheckpoint(Checkpoint):
    table: list[list[int]]  # a vector for each byte
    layer: int


def open_toy(model, options, snapshots):
    table = json.loads(model.path.read_text())
    return ToyCheckpoint(
        source=model.path,
        identity_parts={"weights": digest(table), "layer": options.layer},
        tokenizer_fingerprint="ascii",
        size=ModelSize(parameters=128 * WIDTH, window_flops=LENGTH * WIDTH),
        table=table,
        layer=options.layer,
    )


class ByteWindower(Windower):
    def __init__(self, checkpoint, max_windows):
        super().__init__(np.zeros((1, LENGTH), np.int32))
        self.limit = max_windows * LENGTH

    def cut(self, prompts, seconds):
        tokens = np.array([len(prompt) for prompt in prompts], np.int32)
        counts = np.maximum(1, -(-np.minimum(tokens, self.limit) // LENGTH))
        padded = [text[: self.limit].ljust(n * LENGTH, "\0") for text, n in zip(prompts, counts, strict=True)]
        ids = np.array(list("".join(padded).encode("ascii")), np.int32).reshape(-1, 1, LENGTH)
        return Windows(ids, counts, tokens, np.where(tokens > self.limit, self.limit, -1).astype(np.int32))


class ToyModel(torch.nn.Module):
    """The first layer looks up each byte, and the last one adds up the rows so far."""

    def __init__(self, checkpoint, dtype, device):
        super().__init__()
        self.table, self.layer = torch.tensor(checkpoint.table, dtype=dtype, device=device), checkpoint.layer

    def forward(self, ids):
        vectors = self.table[ids[:, 0]]
        return ([vectors, vectors.cumsum(1)][self.layer],)


def is_toy(model):
    return model.path.suffix == ".toy"


def toy_layout(checkpoint):
    return Layout(ids=(1, LENGTH), tokens=LENGTH, widths=(WIDTH,), outputs={"text_embeds": (LENGTH, WIDTH)})


def toy_kwargs(prompts, negatives, max_length):
    return {"context": prompts["text_embeds"], "negative_context": negatives and negatives["text_embeds"]}


TOY = Family(
    name="toy",
    encoders=("bytes",),
    recognizes=is_toy,
    open=open_toy,
    layout=toy_layout,
    windower=ByteWindower,
    load=ToyModel,
    pipeline_kwargs=toy_kwargs,
    options=("layer", "max_windows"),
)

TABLE = np.random.default_rng(0).integers(-9, 10, (128, WIDTH)).tolist()
PROMPTS = ["a fox", "a red fox", "", "a fox", "far more than sixteen bytes"]
OPTIONS = {"max_windows": 2, "layer": -1}


def expected(prompt, windows=None):
    """The embedding, worked out one row at a time."""
    text, rows = prompt[: 2 * LENGTH], []
    for position in range(LENGTH * windows if windows else max(LENGTH, len(text) + -len(text) % LENGTH)):
        vector = np.array(TABLE[ord(text[position]) if position < len(text) else 0])
        rows.append(vector + rows[-1] if position % LENGTH else vector)
    return np.array(rows).tolist()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, TOY.name, TOY)
    (tmp_path / "model.toy").write_text(json.dumps(TABLE))
    return tmp_path / "model.toy"


@pytest.fixture
def extract(model, tmp_path):
    def extract(prompts=PROMPTS, **options):
        return build_store(
            prompts, **{"out": tmp_path / "store", "model": model, "precision": "fp32"} | OPTIONS | options
        )

    return extract


def test_a_store_holds_each_prompts_embedding_and_no_pooled_vector(extract, tmp_path):
    summary = extract()
    assert (summary.encoded, summary.duplicate, summary.truncated, summary.max_tokens) == (6, 1, 1, 16)
    store = Store(tmp_path / "store")
    assert [item["text_embeds"].tolist() for item in store] == [expected(prompt) for prompt in PROMPTS]
    assert store[0].keys() == {"id", "prompt", "text_embeds"}
    assert [load_file(file).keys() for file in tmp_path.glob("store/shards/*/*")] == [{"keys", "text_embeds"}]
    assert extract([*PROMPTS, "a hen"]).encoded == 1


def test_a_store_pads_batches_and_gives_the_familys_own_pipeline_arguments(extract, tmp_path):
    extract()
    store = Store(tmp_path / "store")
    batch = store.collate([store[0], store[1]])
    assert batch["text_embeds"].tolist() == [expected("a fox", 2), expected("a red fox")]
    assert batch["windows"].tolist() == [1, 2]
    kwargs = {name: tensor.tolist() for name, tensor in store.pipeline_kwargs("a red fox").items()}
    assert kwargs == {"context": [expected("a red fox")], "negative_context": [expected("", 2)]}
    dropped = Store(tmp_path / "store", dropout=1, dropout_to="zeros")[0]
    assert store.collate([dropped, store[1]])["text_embeds"][0].tolist() == [[0] * WIDTH] * 2 * LENGTH


def test_int8_storage_is_within_half_a_step(extract, tmp_path):
    extract(storage="int8")
    for item in Store(tmp_path / "store"):
        exact = torch.tensor(expected(item["prompt"]))
        assert (item["text_embeds"] - exact).abs().max() <= exact.abs().max() * (0.5 / 127 + 2**-10)


def test_the_manifest_names_the_family_as_an_addition_and_sdxls_does_not(extract, tmp_path, tiny_model):
    extract()
    with pytest.raises(HachimiError, match=r"What differs: the model family\."):
        extract(model=tiny_model, layer=-2)
    extract(model=tiny_model, layer=-2, overwrite=True)
    toy, sdxl = (json.loads(file.read_text()) for file in sorted(tmp_path.glob("store/manifests/*")))
    assert (toy["format_version"], toy["reader_features"]) == (2, ["family"])
    outputs = [{"name": "text_embeds", "shape": [8, 5]}]
    assert toy["encoder"]["family"] == {"name": "toy", "ids": [1, 8], "tokens": 8, "outputs": outputs}
    assert not sdxl["reader_features"] and "family" not in {*sdxl["encoder"], *sdxl["encoder"]["parts"]}


def test_a_release_without_the_family_reads_the_store_but_cannot_feed_a_pipeline(extract, tmp_path, monkeypatch):
    extract()
    monkeypatch.delitem(FAMILIES, TOY.name)
    store = Store(tmp_path / "store")
    assert store[1]["text_embeds"].tolist() == expected("a red fox")
    with pytest.raises(HachimiError, match=r"family 'toy'\. Upgrade"):
        store.pipeline_kwargs(0)


def test_a_worker_gets_the_family_from_the_spec(model, monkeypatch):
    sent = pickle.dumps(load_actor(model, **OPTIONS).spec)
    monkeypatch.delitem(FAMILIES, TOY.name)
    actor = EncoderActor(pickle.loads(sent), gpu_share=0)
    assert actor.encode(actor.engine.windower(["a fox"]).ids)["text_embeds"].tolist() == [expected("a fox")]


def test_the_encoder_and_the_server_give_the_same_values(model):
    with api_over(load_actor(model, **OPTIONS)) as http, Client(str(http.base_url)) as client:
        for encoder in (Encoder.load(model, precision="fp32", **OPTIONS), client):
            out = encoder.encode(PROMPTS[:2], negative_prompts=["blurry", None])
            assert out.text_embeds.tolist() == [expected("a fox", 2), expected("a red fox")]
            assert out.pooled_text_embeds is None and out.windows.tolist() == [1, 2]
            negatives = out.pipeline_kwargs()["negative_context"].tolist()
            assert negatives == [expected("blurry", 2), [[0] * WIDTH] * 2 * LENGTH]
        assert client.tokenize("hi")[0]["ids"] == {"bytes": [[104, 105, 0, 0, 0, 0, 0, 0]]}
        info = client.info()
        assert (info["encoder"]["family"], info["encoder"]["width"], info["limits"]["max_tokens"]) == ("toy", 5, 16)
        with pytest.raises(HachimiError, match="no pooled vector"):
            client.pooled("a fox")
        assert http.post("/v1/embeddings", json={"input": "a fox"}).status_code == 422


def test_inspect_reports_the_familys_shapes_and_limit(extract, tmp_path):
    extract()
    result = CliRunner().invoke(
        build_app(), ["inspect", str(tmp_path / "store"), "--html", str(tmp_path / "page.html")]
    )
    assert "truncated at 16 tokens" in result.stdout and "text_embeds [8, 5] per window\n" in result.stdout
    page = (tmp_path / "page.html").read_text()
    assert "--max-windows 4" in page and "SDXL" not in page


def test_what_only_sdxl_has_is_refused_by_name(extract, tmp_path):
    for option, value in (("quantize", "int8"), ("lora", "style.safetensors"), ("backend", "ctranslate2")):
        with pytest.raises(HachimiError, match=f"--{option} does not apply"):
            extract(**{option: value})
    extract()
    with pytest.raises(HachimiError, match="--format kohya is for sdxl"):
        export(tmp_path / "store", "kohya")
    with pytest.raises(HachimiError, match="no refiner"):
        Store(tmp_path / "store").pipeline_kwargs(0, refiner=True)


def test_a_shard_whose_header_has_another_shape_than_the_familys_is_damaged(extract, tmp_path):
    extract()
    (shard,) = tmp_path.glob("store/shards/*/*")
    shard.write_bytes(shard.read_bytes().replace(b",8,5]", b",5,8]", 1))
    with pytest.raises(HachimiError, match="damaged header"):
        Store(tmp_path / "store")[0]
