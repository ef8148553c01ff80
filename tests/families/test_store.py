"""Stores, datasets and servers of every family give what `Encoder` does."""

import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_tensors
from safetensors.torch import save_file
from typer.testing import CliRunner

from hachimi_ray import Client, HachimiError, Store
from hachimi_ray.actor import EncoderActor
from hachimi_ray.cli import build_app
from hachimi_ray.exports.export import export
from hachimi_ray.location import Location
from hachimi_ray.models.language import LanguageModel
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.read.rows import RowReader
from tests.exports.test_families import read_files, read_webdataset
from tests.families.models import FAMILIES, PROMPTS, TRIMMED, assert_close, load
from tests.serve.conftest import api_over, load_actor
from tests.stores import build_store

pytestmark = pytest.mark.slow


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def extract(family_model, out):
    def extract(family, prompts=PROMPTS, **options):
        return build_store(prompts, **{"out": out, "model": family_model(family), "precision": "fp32"} | options)

    return extract


def short(family):
    return {} if family == "sd15" else {"max_length": 96}


def assert_same_arguments(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert_close(got[name], wanted[name], limit=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_store_and_a_server_give_the_encoders_pipeline_arguments(extract, family_model, out, family):
    forecast, summary = extract(family, dry_run=True, **short(family)), extract(family, **short(family))
    assert (summary.encoded, summary.truncated) == (len(PROMPTS), 1)
    assert 0 < summary.bytes - forecast.bytes < 1000  # the shards' headers
    encoder, store, negatives = load(family_model(family), **short(family)), Store(out), PROMPTS[1:3]
    wanted = encoder.encode(PROMPTS[::3], negative_prompts=negatives).pipeline_kwargs()
    assert_same_arguments(store.pipeline_kwargs(PROMPTS[::3], negatives), wanted)
    default = None if family in ("flux1", "qwen-image") else ""
    assert_same_arguments(store.pipeline_kwargs(0), encoder.encode(PROMPTS[0], None, default).pipeline_kwargs())
    with api_over(load_actor(family_model(family), **short(family))) as http, Client(str(http.base_url)) as client:
        assert_same_arguments(client.encode(PROMPTS[::3], None, negatives).pipeline_kwargs(), wanted)
        for got, alone in zip(client.encode_each(PROMPTS), encoder.encode_each(PROMPTS), strict=True):
            assert_same_arguments(got.pipeline_kwargs(), alone.pipeline_kwargs())
        if family not in ("sd15", "sd3"):
            with pytest.raises(HachimiError, match="layer does not apply"):
                client.encode("a fox", layer=-3)


@pytest.mark.parametrize("family", TRIMMED)
def test_only_real_rows_are_computed_and_stored(extract, out, family, monkeypatch):
    computed, embed = [], LanguageModel.embed
    monkeypatch.setattr(LanguageModel, "embed", lambda self, ids: computed.append(len(ids)) or embed(self, ids))
    extract(family)
    store = Store(out)
    lengths = [len(item["text_embeds"]) for item in store]
    assert lengths[3] == 512 and 512 - 34 <= sum(computed) < 2 * 512
    assert sum(len(load_file(file)["text_embeds_rows"]) for file in out.glob("shards/*/*")) == sum(lengths)
    batch = store.collate([store[0], store[2]])
    assert batch["text_lengths"].tolist() == lengths[:3:2] and batch["text_embeds"].shape[1] == lengths[2]
    assert not batch["text_embeds"][0, lengths[0] :].any()
    assert store.collate([store[0]], windows=1)["text_embeds"].shape[1] == 512
    dropped = Store(out, dropout=1, dropout_to="zeros")[0]["text_embeds"]
    assert len(dropped) == lengths[1] and not dropped.any()


@pytest.mark.parametrize("family", ["z-image", "flux2-klein"])
def test_values_beyond_fp16_survive_in_a_store(extract, family_model, tmp_path, out, family):
    model = shutil.copytree(family_model(family), tmp_path / "model")
    tensors = load_tensors(file := min(model.glob("text_encoder/*.safetensors")))
    tensors["model.layers.0.mlp.down_proj.weight"][0] *= 1e6
    save_file(tensors, file)
    extract(family, model=model, max_length=64)
    store, wanted = Store(out), load(model, max_length=64).encode(PROMPTS[2]).text_embeds[0]
    assert wanted.abs().max() > 1e5
    torch.testing.assert_close(store[2]["text_embeds"], wanted, rtol=1e-3, atol=1e-3)
    assert store.pipeline_kwargs(2, dtype=torch.bfloat16)["prompt_embeds"][0].dtype == torch.bfloat16
    with pytest.raises(HachimiError, match=r"too large for torch\.float16"):
        store.pipeline_kwargs(2, dtype=torch.float16)


@pytest.mark.parametrize("family", ["flux1", "wan"])
def test_another_max_length_is_never_served_from_the_old_embeddings(extract, out, family):
    extract(family, max_length=32)
    with pytest.raises(HachimiError, match="made with --max-length 32, and --append"):
        extract(family, ["a fox"], append=True)
    assert extract(family, max_length=48).reused == 0
    assert [len(Store(out, version)[3]["text_embeds"]) for version in (1, 2)] == [32, 48]
    assert extract(family, max_length=32).encoded == 0 and len(Store(out)[3]["text_embeds"]) == 32


def test_an_interrupted_run_reports_its_progress_and_resumes(extract, out, monkeypatch):
    encode, calls = EncoderActor.encode_shards, iter([True])
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(EncoderActor, "encode_shards", lambda *arguments: next(calls) and encode(*arguments))
        extract("wan", shard_windows=4)
    with pytest.raises(HachimiError, match="stored 4 of 5 windows"):
        Store(out)
    assert extract("wan").encoded == 1


def test_a_run_of_long_prompts_is_split_into_shards_of_the_usual_size(extract, out, monkeypatch):
    monkeypatch.setattr("hachimi_ray.actor.SHARD_BYTES", 20_000)
    extract("wan", [f"{n} " + "kite " * 600 for n in range(4)])
    assert sorted(len(load_file(file)["keys"]) for file in out.glob("shards/*/*")) == [1] * 5


def test_a_shard_whose_rows_do_not_add_up_is_damaged(extract, out):
    extract("wan")
    (shard,) = out.glob("shards/*/*")
    starts = load_file(shard)["text_embeds_starts"]
    shard.write_bytes(shard.read_bytes().replace(starts.tobytes(), np.roll(starts, 1).tobytes()))
    with pytest.raises(HachimiError, match="damaged"):
        Store(out)[0]


def test_inspect_names_the_family_and_the_option_that_keeps_long_prompts(extract, out, tmp_path):
    assert extract("wan", max_length=32).length_flag == "--max-length"
    result = CliRunner().invoke(build_app(), ["inspect", str(out), "--html", str(tmp_path / "page.html")])
    assert "truncated at 31 tokens" in result.stdout and "[32, 32] at most, without padding" in result.stdout
    assert "--max-length 1201<" in (page := (tmp_path / "page.html").read_text()) and "--max-windows" not in page
    assert extract("wan", max_length=1201).truncated == 0 and extract("wan", max_length=1200).truncated == 1


def test_the_report_names_a_length_that_also_keeps_animas_t5_ids(extract, out, tmp_path):
    prompts = ["lighthouse," * 5]  # more tokens for T5 than for Qwen
    assert extract("anima", prompts, max_length=32).truncated == 1 and len(Store(out)[0]["text_embeds"]) < 32
    result = CliRunner().invoke(build_app(), ["inspect", str(out), "--html", str(tmp_path / "page.html")])
    assert "token_ids [32]" in result.stdout and "meaningless to Anima" in result.stdout
    length = int(re.search(r"--max-length (\d+)<", (tmp_path / "page.html").read_text())[1])
    assert [extract("anima", prompts, max_length=n).truncated for n in (length - 1, length)] == [1, 0]


def test_a_damaged_token_id_is_noticed_and_a_dropped_caption_keeps_the_empty_prompts(extract, out):
    extract("anima", max_length=32)
    ids, dropped = Store(out)[2]["token_ids"].numpy(), Store(out, dropout=1, dropout_to="zeros")[2]
    assert dropped["token_ids"].tolist() == [1] + [-1] * 31
    assert Store(out).collate([dropped])["text_embeds"].tolist() == [[[0] * 48]]
    (shard,) = out.glob("shards/*/*")
    shard.write_bytes(shard.read_bytes().replace(ids.tobytes(), np.roll(ids, 1).tobytes()))
    with pytest.raises(HachimiError, match="checksum"):
        Store(out)[2]


def test_a_column_named_token_ids_is_kept_unless_the_family_has_that_output(extract, out, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "a fox", "token_ids": 7}))
    with pytest.raises(HachimiError, match="Anima has an output that is named token_ids"):
        extract("anima", file, keep_column=["token_ids"])
    extract("wan", file, keep_column=["token_ids"])
    assert Store(out)[0]["token_ids"] == 7


def test_what_does_not_apply_is_refused(extract, family_model, tmp_path):
    with pytest.raises(HachimiError, match="--storage int8 does not apply"):
        extract("wan", storage="int8")
    with pytest.raises(HachimiError, match="takes no second prompt"):
        load(family_model("wan")).encode("a fox", "a hen")
    with api_over(load_actor(family_model("wan"))) as http, Client(str(http.base_url)) as client:
        ((ids,),) = client.tokenize("a lighthouse")[0]["ids"].values()
        assert len(ids) == 3 and client.info()["limits"]["max_length"] == 512
        assert torch.equal(client.encode_ids([[[ids]]]).text_embeds, client.encode("a lighthouse").text_embeds)


@pytest.mark.parametrize(("family", "dialect"), [("flux1", "kohya"), ("wan", "plain")])
def test_kohyas_dataset_config_is_read_in_its_dialect_if_the_family_has_it(extract, out, tmp_path, family, dialect):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "a.png").touch()
    (tmp_path / "images" / "a.caption").write_text("a lighthouse")
    (tmp_path / "set.toml").write_text(
        f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = {json.dumps(str(tmp_path / 'images'))}"
    )
    extract(family, tmp_path / "set.toml", max_length=32)
    assert Store(out)[0]["prompt"] == "a lighthouse" and read_manifest(Location(out)).dialect == dialect


@pytest.mark.ray
@pytest.mark.parametrize("pad", [True, False])
@pytest.mark.parametrize("family", ["flux1", "z-image", "flux2-klein", "krea2", "anima", "chroma"])
def test_datasets_have_the_stores_rows(extract, family_model, out, family, pad):
    from tests.batch.test_datasets import blocks, tensors, worker

    extract(family, PROMPTS[:3], max_length=96)
    wanted = [item["text_embeds"] for item in Store(out)]
    encoded = worker(family_model(family), pad=pad, precision="fp32", max_length=96)(pa.table({"prompt": PROMPTS[:3]}))
    for table, padded in ((encoded, 96), (blocks(out, pad=pad)[0], max(map(len, wanted)))):
        texts = [torch.nn.functional.pad(text, (0, 0, 0, pad * (padded - len(text)))) for text in wanted]
        assert_close(tensors(table, "text_embeds"), texts)
        assert family not in TRIMMED or table["text_lengths"].to_pylist() == [*map(len, wanted)]
        if family == "anima":
            assert_close(tensors(table, "token_ids"), [item["token_ids"] for item in Store(out)])


@pytest.mark.parametrize("family", ["anima", "flux2-klein"])
def test_the_generic_exports_hold_every_output(extract, out, tmp_path, family):
    extract(family, PROMPTS[:2], max_length=48)
    for format in ("files", "parquet", "webdataset"):
        export(out, format, tmp_path / format)
    table = pq.read_table(tmp_path / "parquet").to_pylist()
    copies = zip(
        Store(out), read_files(tmp_path / "files"), read_webdataset(tmp_path / "webdataset"), table, strict=True
    )
    columns = {"text_embeds": "prompt_embeds"} | ({"token_ids": "t5_input_ids"} if family == "anima" else {})
    for item, file, sample, row in copies:
        for name, column in columns.items():
            assert item[name].tolist() == file[name].tolist() == sample[name].tolist() == row[column]


@pytest.mark.parametrize(("family", "is_reordered"), [("z-image", True), ("flux1", False)])
def test_windows_are_ordered_by_prefix_only_if_the_largest_encoder_gains(extract, out, family, is_reordered):
    extract(family, [f"{style * 20} {n}" for n in "ab" for style in ("kite, ", "beach, ")], max_length=96)
    places = [row.places[0][0] for row in RowReader(Location(out), read_manifest(Location(out)))]
    assert (places != sorted(places)) == is_reordered
