"""Prompt weights in a store: kept in its index, and applied by everything that reads it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hachimi_ray import Encoder, Store
from hachimi_ray.batch.steps import commit
from hachimi_ray.errors import InputError, StoreError
from hachimi_ray.exports.export import export
from hachimi_ray.location import Location
from hachimi_ray.report.summary import as_text, summarize
from hachimi_ray.store import manifest, tables
from tests.batch.fakes import captioned, write_lines
from tests.encoder.test_weights import weight_for
from tests.lifecycle import exported
from tests.reference import worst_row_error
from tests.report.test_page import Page, page_of
from tests.stores import build_store

CAPTIONS = {"a": "a (red:1.4) fox", "b": "a red fox", "c": "fox " * 80 + "(dog:0.5)", "d": "<b>lake</b> (16:9)"}


@pytest.fixture
def extract(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "INDEX_ROW_GROUP", 3)
    defaults = {"out": tmp_path / "store", "model": tiny_model, "precision": "fp32", "dialect": "comfyui"}
    return lambda *inputs, **options: build_store(*inputs, **defaults | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "storage", "error"), [("comfyui", "fp16", 2e-3), ("a1111", "fp16", 5e-3), ("comfyui", "int8", 0.03)]
)
def test_a_store_gives_what_the_encoder_gives(extract, tiny_model, tmp_path, dialect, storage, error):
    prompts = [CAPTIONS["a"], CAPTIONS["b"], CAPTIONS["c"], "(a fox) BREAK [dog]"]
    extract([*prompts, prompts[:2]], dialect=dialect, storage=storage)
    store, encoder = Store(tmp_path / "store"), Encoder.load(tiny_model, precision="fp32", dialect=dialect)
    items = [*store, *store.stream(), *map(store.by_prompt, prompts)]
    assert len(items) == 14
    for item in items:
        assert worst_row_error(item["text_embeds"], encoder.encode(item["prompt"]).text_embeds[0]) < error
    for negative in (None, ""):
        expected = encoder.encode(prompts[0], negative_prompts=[negative]).pipeline_kwargs()
        for name, tensor in store.pipeline_kwargs(0, negative).items():
            assert (tensor - expected[name]).norm() <= error * expected[name].norm()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["files", "parquet", "webdataset", "simpletuner", "kohya"])
def test_a_changed_weight_encodes_nothing_and_refreshes_an_export(extract, tmp_path, format):
    store = tmp_path / "store"
    out = tmp_path / ("images" if format == "kohya" else "export")
    texts = []
    for weight in ("1.4", "0.7", "1"):
        summary = extract(captioned(tmp_path / "images", {"a": f"a (red:{weight}) fox", "b": "a dog"}), no_exports=True)
        assert summary.committed and summary.encoded == (0 if texts else 2)
        result, _ = export(store, format, out, as_stored=not texts)
        assert not texts or result.written == 1
        texts.append(Store(store)[0]["text_embeds"].numpy())
        assert any(np.array_equal(text, texts[-1]) for _, text in getattr(exported, format)(out))
    assert not np.array_equal(texts[0], texts[1]) and not np.array_equal(texts[1], texts[2])


def test_another_dialect_reuses_the_windows_and_refreshes_an_export(extract, tmp_path):
    extract([CAPTIONS["a"], "a dog"])
    export(tmp_path / "store", "files", tmp_path / "export")
    assert extract([CAPTIONS["a"], "a dog"], dialect="a1111", no_exports=True).encoded == 0
    assert export(tmp_path / "store", "files", tmp_path / "export")[0].written == 1
    with pytest.raises(StoreError, match="made with --dialect a1111 --max-windows 1024, and --append"):
        extract(["a cat"], dialect=None, append=True)


def test_a_release_without_dialects_refuses_weights_and_does_not_write_to_a_dialects_store(
    extract, tmp_path, monkeypatch
):
    extract(["a fox"])
    extract(["a fox"], dialect="kohya", out=tmp_path / "kohya")
    monkeypatch.setattr(manifest, "FEATURES", manifest.FEATURES - {"dialect", "weights"})
    with pytest.raises(StoreError, match="uses weights"):
        Store(tmp_path / "store")
    assert len(Store(tmp_path / "kohya")) == 1
    with pytest.raises(StoreError, match="uses dialect"):
        extract(["a dog"], dialect=None, out=tmp_path / "kohya", append=True)


def test_a_weight_that_overflows_is_refused_before_it_is_committed(extract, tmp_path):
    extract(["a dog"])
    with pytest.raises(InputError, match=r"row '4': .*weight of 1e\+09"):
        extract(["a dog"] * 3 + ["(fox:100)", ["a fox", "(fox:1e9)"]])
    assert len(Store(tmp_path / "store")) == 1
    assert extract(["(fox:100)", "a (fox:2)"]).encoded == 0


def test_a1111s_emphasis_is_judged_for_new_rows_and_a_store_that_has_one_still_reads(
    extract, tiny_model, tmp_path, monkeypatch
):
    flipping, other = (f"a (red:{weight_for(tiny_model, factor):f}) fox" for factor in (-1, 0.2))
    with pytest.raises(InputError, match=r"row '1': .* by -(1|0\.99).*--dialect a1111-no-norm$"):
        extract(["a red fox", flipping], dialect="a1111")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(commit, "_check_weights", lambda *_: None)
        extract(["a red fox", flipping], dialect="a1111")
    plain, flipped = (item["text_embeds"][3:, :64] for item in Store(tmp_path / "store"))
    assert worst_row_error(flipped, -plain) < 0.05
    assert extract(["a dog", flipping], dialect="a1111").rows == 2
    with pytest.raises(InputError, match=r"row '2': .* by 0\.2"):
        extract(["a dog", flipping, other], dialect="a1111")
    assert extract(["a dog", flipping, other], dialect="a1111-no-norm").encoded == 0


def test_a_refused_prompt_is_a_bad_record(extract, tmp_path, caplog):
    layer = "lora_te1_text_model_encoder_layers_0_mlp_fc1"
    lora = {f"{layer}.lora_down.weight": torch.full((1, 64), 0.01), f"{layer}.lora_up.weight": torch.ones(256, 1)}
    save_file(lora, tmp_path / "ink.safetensors")
    options = {"dialect": "a1111", "lora": f"{tmp_path}/ink.safetensors:0.8"}
    file = write_lines(tmp_path / "p.txt", ["a fox", "fox AND dog", "a dog <lora:ink:0.8>", "<lora:oil:1>", "(cat)"])
    with pytest.raises(InputError, match=r"p\.txt, line 2: The prompt 'fox AND dog' has AND.*--on-error skip"):
        extract(file, **options)
    summary = extract(file, on_error="skip", **options)
    assert (summary.rows, summary.skipped) == (3, 2)
    assert export(tmp_path / "store", "files", tmp_path / "export")[0].written == 3
    assert "not in the store" not in caplog.text
    assert extract(file, ["a hen"], on_error="skip", append=True, **options).rows == 4


def test_the_report_shows_the_dialect_and_the_strongest_weights(extract, tmp_path):
    extract(captioned(tmp_path / "images", CAPTIONS))
    root = Location(tmp_path / "store")
    summary = json.loads(json.dumps(summarize(root, manifest.read_manifest(root), verify=True)))
    assert (summary["dialect"], summary["weighted"], summary["truncated"]) == ("comfyui", 3, 0)
    assert "comfyui, with prompt weights in 3 row(s)" in as_text(root, manifest.read_manifest(root), summary)
    assert Page(page_of(tmp_path / "store")).texts("weights", "td") == [
        *("d.png", "1", "9", CAPTIONS["d"]),
        *("c.png", "0.5", "1", CAPTIONS["c"]),
        *("a.png", "1", "1.4", CAPTIONS["a"]),
    ]
    extract(["a fox"])
    assert "None" in Page(page_of(tmp_path / "store")).texts("weights", "p")[0]
