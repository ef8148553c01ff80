"""kohya's two masks, beside transformers' models given the tokenizers' own masks, as kohya gives them."""

import json
import shutil

import pytest
import torch

from hachimi_ray import HachimiError, Store
from hachimi_ray.encoder.check import comparison
from hachimi_ray.options import ModelOptions
from tests.families.models import PROMPTS, assert_close, load, opened, real_rows, reference
from tests.stores import build_store

pytestmark = pytest.mark.slow

T5, CLIP = "apply_t5_attn_mask", "apply_lg_attn_mask"
TEXTS = [*PROMPTS, "a fox <|endoftext|> ! <pad> in snow!"]


@torch.inference_mode()
def run(pipeline, suffix, length, masked):
    tokens = getattr(pipeline, f"tokenizer{suffix}")(
        TEXTS, max_length=length, padding="max_length", truncation=True, return_tensors="pt"
    )
    mask = tokens.attention_mask if masked else None
    return getattr(pipeline, f"text_encoder{suffix}")(tokens.input_ids, mask, output_hidden_states=True)


@pytest.mark.parametrize("masks", [[T5], [CLIP], [T5, CLIP]])
def test_each_mask_of_sd3_hides_the_padding_from_its_own_encoders(family_model, masks):
    pipeline = reference(family_model("sd3")).pipeline
    got = load(family_model("sd3"), max_length=32, **dict.fromkeys(masks, True)).encode(TEXTS)
    towers = [run(pipeline, suffix, 77, CLIP in masks) for suffix in ("", "_2")]
    clip = torch.cat([each.hidden_states[-2] for each in towers], dim=-1)
    wanted = torch.cat([clip, run(pipeline, "_3", 32, T5 in masks).last_hidden_state], dim=1)
    assert_close(real_rows(got), (wanted, torch.cat([each.text_embeds for each in towers], dim=-1)))


def test_a_mask_is_part_of_the_identity_only_when_it_is_on(family_model, tmp_path):
    options = {"out": tmp_path, "model": family_model("flux1"), "max_length": 32, "precision": "fp32"}
    assert opened(options["model"]).identity_parts.keys() == {"weights", "family"}
    build_store(TEXTS, **options, apply_t5_attn_mask=True)
    wanted = run(reference(options["model"]).pipeline, "_2", 32, masked=True).last_hidden_state
    assert_close([item["text_embeds"] for item in Store(tmp_path)], wanted)
    assert "masks" in json.loads(max(tmp_path.glob("manifests/*")).read_text())["reader_features"]
    with pytest.raises(HachimiError, match=r"What differs: --apply-t5-attn-mask\."):
        build_store(TEXTS, **options, apply_t5_attn_mask=False)


def test_chroma_is_masked_with_or_without_the_option_and_other_families_refuse_it(family_model):
    plain, masked = (opened(family_model("chroma"), apply_t5_attn_mask=is_on) for is_on in (False, True))
    assert (plain.identity, plain.layout) == (masked.identity, masked.layout)
    for family, name in (("wan", T5), ("flux1", CLIP)):
        with pytest.raises(HachimiError, match=f"--{name.replace('_', '-')} does not apply"):
            opened(family_model(family), **{name: True})


def test_another_padding_token_is_another_encoder_if_its_rows_are_masked(family_model, tmp_path):
    model = shutil.copytree(family_model("flux2-klein"), tmp_path / "model")
    file = model / "tokenizer" / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pad_token": "<|im_end|>"}))
    got, usual = (load(each, max_length=48).encode("a fox") for each in (model, family_model("flux2-klein")))
    assert got.identity != usual.identity
    assert_close(real_rows(got), reference(model, max_length=48).encode(["a fox"]))


def test_check_gives_diffusers_the_same_masks(family_model, monkeypatch):
    monkeypatch.setattr(comparison, "_TIMING_SECONDS", 0)
    options = ModelOptions(
        model=family_model("sd3"), precision="fp32", max_length=32, batch_size=4, **{T5: True, CLIP: True}
    )
    errors = comparison.compare(options).errors
    assert len(errors) == 6 and not any(error.too_large for error in errors)
