"""Prompt weights in `Encoder`, against each tool's formula applied to transformers' hidden states."""

import numpy as np
import pytest
import torch

from hachimi_ray import Encoder, Store
from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.errors import WeightError
from tests.exports.expected import states
from tests.families.models import reference
from tests.reference import worst_row_error
from tests.stores import build_store

LONG = "fox " * 75


@pytest.fixture(scope="module")
def encoders(tiny_model):
    return {name: Encoder.load(tiny_model, precision="fp32", dialect=name) for name in ("comfyui", "a1111")}


@pytest.mark.parametrize("dialect", ["comfyui", "a1111"])
def test_weights_are_applied_by_the_tools_formula(encoders, tiny_model, dialect):
    *hidden, pooled = states(tiny_model, f"a red {LONG} dog", windows=2)
    weights = np.ones((2, 77, 1))
    weights[0, 2], weights[1, 3] = 1.4, -0.5
    expected = []
    for plain, empty in zip(hidden, states(tiny_model, ""), strict=False):
        plain = plain.astype(np.float64)
        ratio = plain.mean((1, 2), keepdims=True) / (plain * weights).mean((1, 2), keepdims=True)
        expected.append(empty + weights * (plain - empty) if dialect == "comfyui" else plain * weights * ratio)
    out = encoders[dialect].encode(f"a (red:1.4) {LONG} (dog:-0.5)")
    assert worst_row_error(out.text_embeds, torch.tensor(np.concatenate(expected, -1)).view(1, 154, -1)) < 1e-4
    assert worst_row_error(out.pooled_text_embeds[0], torch.tensor(pooled)) < 1e-5
    assert out.windows.tolist() == [2] and not out.truncated.any()


@pytest.mark.parametrize("dialect", ["comfyui", "a1111"])
def test_a_result_does_not_depend_on_its_batch_or_its_side(encoders, dialect):
    encoder, prompts = encoders[dialect], ["a (red:1.4) fox", "a (red:0.6) fox", "a red fox", LONG + "(dog)"]
    together = encoder.encode(prompts, negative_prompts=prompts[0])
    alone = [encoder.encode(prompt).text_embeds[0] for prompt in prompts]
    for text, expected in zip(
        [*together.text_embeds, *together.negative_text_embeds], alone + alone[:1] * 4, strict=True
    ):
        assert worst_row_error(text[: len(expected)], expected) < 1e-4
    assert worst_row_error(together.text_embeds[0, 77:], encoder.encode("").text_embeds[0]) < 1e-5
    assert worst_row_error(alone[0], alone[1]) > 0.1


def test_prompts_that_differ_only_in_weights_are_encoded_once(encoders, monkeypatch):
    engine, counts = encoders["comfyui"]._engine, []
    encode = engine.encode_windows
    monkeypatch.setattr(engine, "encode_windows", lambda ids, **rest: counts.append(len(ids)) or encode(ids, **rest))
    encoders["comfyui"].encode([f"a (red:{n / 10}) fox" for n in range(20)])
    assert counts == [2]  # and the empty prompt


def test_an_empty_negative_is_encoded_in_comfyui_and_zeros_in_a1111(encoders):
    comfyui, a1111 = (encoder.encode(["", ""], negative_prompts=["", None]) for encoder in encoders.values())
    assert torch.equal(comfyui.negative_text_embeds, comfyui.text_embeds)
    assert not a1111.negative_text_embeds.any() and not a1111.negative_pooled_text_embeds.any()


def test_a_result_that_overflows_is_refused(tiny_model):
    with pytest.raises(WeightError, match=r"weight of 1e\+09 .* not finite in float16"):
        Encoder.load(tiny_model, dialect="comfyui").encode("a (red:1e9) fox")


def test_the_dialect_is_no_part_of_the_identity(encoders, tiny_model):
    assert {encoder.identity for encoder in encoders.values()} == {Encoder.load(tiny_model).identity}


def test_the_refiner_takes_weights(tmp_path):
    encoder = Encoder.load(generate_checkpoint(tmp_path, refiner=True), precision="fp32", dialect="comfyui")
    weighted, plain, empty = encoder.encode(["(fox:0) dog", "fox dog", ""]).text_embeds
    torch.testing.assert_close(weighted, torch.cat([plain[:1], empty[1:2], plain[2:]]))


@pytest.mark.parametrize("dialect", ["comfyui", "a1111", "a1111-no-norm"])
def test_sd15_applies_weights_after_its_final_norm_and_encodes_a_missing_negative(family_model, tmp_path, dialect):
    model, prompt = family_model("sd15"), "a (red:1.05) fox"
    plain, empty = reference(model).encode(["a red fox", ""])[0].double()
    weights = torch.ones(77, 1).index_fill(0, torch.tensor(2), 1.05)
    expected = {
        "comfyui": empty + weights * (plain - empty),
        "a1111": plain * weights * plain.mean() / (plain * weights).mean(),
        "a1111-no-norm": plain * weights,
    }[dialect]
    out = Encoder.load(model, precision="fp32", dialect=dialect).encode(prompt, negative_prompts=[None])
    assert worst_row_error(out.text_embeds[0], expected) < 1e-4 < worst_row_error(plain, expected) / 100
    assert worst_row_error(out.negative_text_embeds[0], empty) < 1e-4
    build_store([prompt], out=tmp_path / "store", model=model, precision="fp32", dialect=dialect)
    stored = Store(tmp_path / "store").pipeline_kwargs(0, "")
    assert worst_row_error(stored["negative_prompt_embeds"][0], empty) < 2e-3


def weight_for(model, factor):
    """The weight of "red" in "a red fox" for which A1111 multiplies CLIP-L's channels by this factor."""
    hidden = states(model, "a red fox")[0][0].astype(np.float64)
    return 1 + hidden.sum() * (1 / factor - 1) / hidden[2].sum()


@pytest.mark.parametrize("factor", [-1, 0.2, 5])
def test_a1111s_emphasis_is_refused_where_it_would_rescale_or_flip_the_prompt(encoders, tiny_model, factor):
    weight = weight_for(tiny_model, factor)
    with pytest.raises(WeightError, match=f"by {factor}, because") as refusal:
        encoders["a1111"].encode(f"a (red:{weight:f}) fox")
    unscaled = Encoder.load(tiny_model, precision="fp32", dialect=str(refusal.value).rpartition("--dialect ")[2])
    weighted, plain = unscaled.encode([f"a (red:{weight:f}) fox", "a red fox"]).text_embeds
    plain[2] *= weight
    assert worst_row_error(weighted, plain) < 1e-4
