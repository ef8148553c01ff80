"""Every family beside diffusers' own `encode_prompt`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray.encoder.check import comparison
from hachimi_ray.options import ModelOptions
from testbed.prompts import read_prompts
from tests.families.models import FAMILIES, PROMPTS, assert_close, load, opened, real_rows, reference, saved

pytestmark = pytest.mark.slow

SETS = ["coco.tsv", "parti.tsv", "dense.jsonl", "non_english.jsonl", "tags_synthetic.jsonl"]
AWKWARD = [
    "  ",
    "\n\nfox",
    "a </s> <pad> <extra_id_0> <|im_end|> <|endoftext|> b",
    "\x00\u200b\U0001f98a\ue000",
    "{} {0}",
    "猞猁 🥹",
]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_row_of_real_prompts_matches_with_the_real_tokenizers(family_model, shared_data, family, request):
    prompts, is_all = PROMPTS + AWKWARD, request.config.getoption("--all-prompts")
    for name in SETS:
        found = read_prompts(shared_data / "prompts" / name)
        prompts += found[:: 1 if is_all else len(found) // 5]
    model = family_model(family, real_tokenizers=True)
    by_length = {None: prompts}
    if family in ("flux2-klein", "krea2"):  # even a tiny model is slow at 512 rows if it has dozens of layers
        by_length = at_lengths_that_hold(model, prompts) if is_all else {96: prompts}
    for length, chosen in by_length.items():
        ours, theirs, worst = load(model, max_length=length), reference(model, max_length=length), 0
        if family == "qwen-image":  # diffusers computes logits that it does not use, which would take most of the time
            theirs.pipeline.text_encoder.lm_head = torch.nn.Identity()
        chosen = sorted(chosen, key=len) if is_all else chosen
        for start in range(0, len(chosen), 16):
            some = chosen[start : start + 16]
            worst = max(worst, assert_close(real_rows(ours.encode(some)), theirs.encode(some)))
        print(f"{family}, {len(chosen)} prompts at {length or 'the default number of'} rows: worst row {worst:.1e}")


def at_lengths_that_hold(model, prompts):
    """Each prompt under a --max-length that leaves it some padding. Every 32nd is under the default one."""
    by_length = {40: [], 96: [], 160: [], 256: [], None: []}
    for n, rows in enumerate((opened(model).windower()(prompts).tokens + 20).tolist()):
        by_length[next(each for each in by_length if not each or (n % 32 and rows <= each))].append(prompts[n])
    return by_length


def test_kleins_padding_rows_see_the_prompt_but_not_each_other(family_model):
    model = family_model("flux2-klein")
    theirs, (ids,) = reference(model, max_length=64), opened(model, max_length=64).windower()(PROMPTS[:1]).ids[:, 0]
    padding, (wanted,) = torch.tensor(ids < 0), theirs.encode(PROMPTS[:1])
    got = load(model, max_length=64).encode(PROMPTS[:1]).text_embeds
    assert 20 < padding.sum() < 60
    assert_close([got[0, padding]], [wanted[0, padding]], limit=1e-5)
    with torch.inference_mode():
        padded = torch.tensor(ids).where(~padding, theirs.pipeline.tokenizer.pad_token_id)
        states = theirs.pipeline.text_encoder(padded[None], output_hidden_states=True).hidden_states
    causal = torch.cat([states[layer][0] for layer in (9, 18, 27)], dim=-1)
    assert_close([got[0, ~padding]], [causal[~padding]])
    assert comparison.relative_error(got[0, padding], causal[padding]) > 0.1


@pytest.mark.parametrize(("family", "blocks"), [("flux2-klein", 27), ("krea2", 35)])
def test_layers_after_the_last_that_is_taken_are_not_even_read(family_model, tmp_path, family, blocks):
    model = shutil.copytree(family_model(family), tmp_path / "model")
    (file,) = model.glob(f"text_encoder/model-{blocks + 1:05}-*")
    saved({key: value * torch.nan for key, value in load_file(file).items()}, file)
    got, wanted = (load(each, max_length=32).encode(PROMPTS[0]) for each in (model, family_model(family)))
    assert got.identity == wanted.identity and torch.equal(got.text_embeds, wanted.text_embeds)


@pytest.mark.parametrize("tokens", [29, 30, 31, 32])
def test_chroma_keeps_one_padding_row_only_where_there_is_room(family_model, tokens):
    got = load(family_model("chroma"), max_length=32).encode("a " * tokens)
    assert got.text_lengths.tolist() == [min(tokens + 2, 32)] and got.truncated.tolist() == [tokens > 31]
    assert_close(real_rows(got), reference(family_model("chroma"), max_length=32).encode(["a " * tokens]))


def test_animas_empty_prompt_alone_is_one_masked_row_of_zeros(family_model):
    model = family_model("anima")
    got, wanted = load(model).encode("", None, "").pipeline_kwargs(), reference(model).encode_prompt("")
    assert got.keys() == wanted.keys() and got["qwen_attention_mask"].tolist() == [[0]]
    assert all(torch.equal(got[name], wanted[name]) for name in wanted)


def test_wans_unknown_characters_get_the_id_that_its_tokenizer_json_gives(family_model):
    from tokenizers import Tokenizer

    model, prompt = family_model("wan", real_tokenizers=True), "a 猞猁 and 🥹"
    own = Tokenizer.from_file(str(model / "tokenizer" / "tokenizer.json"))
    (ids,) = opened(model).language.tokenizer.encode([prompt])
    assert ids == own.encode(prompt, add_special_tokens=False).ids and own.token_to_id("<unk>") in ids


def encode_prompt(family, pipeline, prompts, negatives, length):
    """The arguments that the pipeline would make for itself, with guidance."""
    cpu, length = torch.device("cpu"), {"max_sequence_length": length}
    if family == "anima":
        return pipeline.blocks.sub_blocks["text_encoder"].encode_prompt(pipeline, prompts, negatives, **length)
    others = {"flux1": ["pooled_prompt_embeds"], "qwen-image": ["prompt_embeds_mask"], "flux2-klein": []}
    if family in others:
        sides = {"": prompts, "negative_": negatives}
        outputs = {side: pipeline.encode_prompt(texts, device=cpu, **length) for side, texts in sides.items()}
        return {
            side + key: value
            for side in sides
            for key, value in zip(("prompt_embeds", *others[family]), outputs[side], strict=False)
        }
    arguments = {"sd15": {"num_images_per_prompt": 1}, "sd3": {"prompt_2": None, "prompt_3": None} | length}.get(
        family, length
    )
    outputs = pipeline.encode_prompt(
        list(prompts), device=cpu, do_classifier_free_guidance=True, negative_prompt=list(negatives), **arguments
    )
    names = ["prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds"]
    return dict(zip(names, outputs, strict=False))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("krea2", "chroma")])  # we pad those less
@torch.inference_mode()
def test_pipeline_arguments_are_diffusers_own_with_padding_masks_and_negatives(family_model, family):
    options, negatives = {} if family == "sd15" else {"max_length": 96}, ["blurry", "", "low quality", "", "a"]
    got = (
        load(family_model(family), **options)
        .encode(PROMPTS, negative_prompts=[n or None for n in negatives])
        .pipeline_kwargs()
    )
    wanted = encode_prompt(family, reference(family_model(family)).pipeline, PROMPTS, negatives, 96)
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        if name.endswith("mask"):
            assert torch.equal(got[name], value)
        else:
            assert type(got[name]) is type(value)
            assert_close(got[name], value)


@pytest.mark.parametrize("family", ["sd3", "flux1"])
@torch.inference_mode()
def test_a_second_prompt_goes_to_the_encoder_that_diffusers_gives_it_to(family_model, family):
    pipeline, seconds = reference(family_model(family)).pipeline, PROMPTS[2::-2]
    arguments = {"prompt_3": None, "do_classifier_free_guidance": False} if family == "sd3" else {}
    wanted = pipeline.encode_prompt(PROMPTS[:3:2], seconds, device="cpu", max_sequence_length=32, **arguments)
    got = load(family_model(family), max_length=32).encode(PROMPTS[:3:2], seconds)
    assert_close(real_rows(got), wanted[::2] if family == "sd3" else wanted[:2])


def test_sd15_takes_an_earlier_layer_as_clip_skip_does(family_model):
    model = family_model("sd15")
    got = load(model, layer=-2).encode(PROMPTS)
    assert_close(real_rows(got), reference(model, layer=-2).encode(PROMPTS))
    assert not torch.allclose(got.text_embeds, load(model).encode(PROMPTS).text_embeds, atol=0.1)


def test_sd3_without_t5_has_zeros_in_its_place(family_model, tmp_path, caplog):
    model = shutil.copytree(family_model("sd3"), tmp_path / "model", ignore=shutil.ignore_patterns("*_3"))
    (model / "model_index.json").write_text(json.dumps({"_class_name": "StableDiffusion3Pipeline"}))
    got = load(model).encode(PROMPTS)
    assert got.text_embeds.shape == (len(PROMPTS), 77 + 256, 4096) and "has no T5 encoder" in caplog.text
    assert_close(real_rows(got), reference(model).encode(PROMPTS))


@pytest.mark.parametrize(
    ("family", "precision", "parts"),
    [
        ("sd3", "fp32", "start row,CLIP-L,bigG,T5,padding,pooled"),
        ("wan", "bf16", "umT5"),
        ("z-image", "bf16", "start row,Qwen3"),
        ("flux2-klein", "fp32", "start row,Qwen3,padding"),
        ("anima", "fp32", "Qwen3"),
        ("chroma", "fp32", "T5,padding"),
    ],
)
def test_check_measures_each_part_and_fails_a_wrong_encoder(family_model, family, precision, parts, monkeypatch):
    from hachimi_ray.models.language import LanguageModel

    monkeypatch.setattr(comparison, "_TIMING_SECONDS", 0)
    options = ModelOptions(model=family_model(family), precision=precision, max_length=48, batch_size=4)
    errors = comparison.compare(options).errors
    assert [error.part for error in errors] == parts.split(",") and not any(error.too_large for error in errors)
    embed = LanguageModel.embed
    monkeypatch.setattr(LanguageModel, "embed", lambda self, ids: embed(self, ids) + 0.05)
    assert any(error.too_large for error in comparison.compare(options).errors)
