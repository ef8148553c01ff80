"""The layouts in which trainers save textual inversions, and their trigger words."""

import re

import numpy as np
import pytest
import torch

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster.shared_paths import model_paths, with_absolute_paths
from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.registry import SDXL
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip_windows import ClipWindower
from tests.checkpoint.checks import errors_against, identity, opened
from tests.checkpoint.test_inversion import inversion
from tests.checkpoint.test_lora import lora
from tests.reference import reference_pipeline

VECTORS = inversion(2)
PIVOTAL = {"text_encoders_0": VECTORS["clip_l"], "text_encoders_1": VECTORS["clip_g"]}


def bundle(**inversions):
    return {f"bundle_emb.{name}.{key}": value for name, each in inversions.items() for key, value in each.items()}


def save_pair(save, end=".safetensors", token="<cat-toy>"):
    halves = {"": "clip_l", "_2": "clip_g"}
    return [save({token: VECTORS[tower]}, f"learned_embeds{mark}{end}") for mark, tower in halves.items()]


def encoded_as(model, embedding, prompt):
    """Everything that decides the prompt's embedding."""
    checkpoint = opened(model, embedding=embedding)
    tables = [checkpoint.towers[i].read("token_embedding.weight").tolist() for i in (0, 1)]
    return checkpoint.identity_parts, ClipWindower(checkpoint.tokenizers)([prompt]).ids.tolist(), tables


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["pti", "named", "pair"])
def test_what_diffusers_trainers_write_equals_diffusers(tiny_model, save, layout):
    pipeline, prompts = reference_pipeline(tiny_model), ["a <s0><s1> car", "<s1>, and <s0> <s1>", "a <cat-toy>!"]
    pair = save_pair(save)
    for tower, suffix, half in zip(VECTORS, ("", "_2"), pair, strict=True):
        parts = {name: getattr(pipeline, name + suffix) for name in ("text_encoder", "tokenizer")}
        source = (str(half),) if layout == "pair" else (VECTORS[tower], ["<s0>", "<s1>"])
        pipeline.load_textual_inversion(*source, **parts)
    pipeline.text_encoder_2.text_model.eos_token_id = pipeline.tokenizer_2.eos_token_id
    given = {"pti": save(PIVOTAL, "embeddings.pti"), "named": f"{save(VECTORS)}:<s0><s1>", "pair": pair[0]}[layout]
    assert max(errors_against(pipeline, tiny_model, prompts, embedding=given)) < 2e-3
    assert min(errors_against(pipeline, tiny_model, prompts, embedding=save(VECTORS))) > 0.05


def test_every_layout_and_token_gives_the_same_encoder(tiny_model, save):
    plain, pti, (first, second) = save(VECTORS, "zorp.safetensors"), save(PIVOTAL, "e.pti"), save_pair(save)
    cases = [
        ([save(lora("kohya") | bundle(**{"my.style": VECTORS}))], "my.style"),
        ([f"{save(bundle(one=inversion(1), two=VECTORS), 'several.safetensors')}:two"], "two"),
        ([f"{plain}:ohwx:v/2"], "ohwx:v/2"),
        ([f"{save(VECTORS, 'no suffix')}:ohwx"], "ohwx"),
        ([save(VECTORS, "a.pt:b.safetensors")], "a.pt:b"),
        ([f"{plain}:<s2>,<s3>"], "<s2><s3>"),
        ([f"{pti}:TOK"], "TOK"),
        ([second], "<cat-toy>"),
        ([first, second], "<cat-toy>"),
        ([f"{first}:ohwx", second], "ohwx"),
        (save_pair(save, "-steps-500.safetensors", "<flora>")[:1], "<flora>"),
    ]
    expected = encoded_as(tiny_model, plain, "a zorp, b")
    for specs, token in cases:
        assert encoded_as(tiny_model, specs, f"a {token}, b") == expected, specs


def test_a_loras_file_is_given_twice_to_use_its_weights_and_its_tokens(tiny_model, save, caplog):
    inversions = {"zorp": VECTORS, "blip": inversion(1, seed=1)}
    bundled = save(lora("kohya") | bundle(**inversions), "both.safetensors")
    apart = [save(tensors, f"{name}.safetensors") for name, tensors in inversions.items()]
    ours = opened(tiny_model, lora=bundled, embedding=bundled)
    separate = opened(tiny_model, lora=save(lora("kohya")), embedding=apart)
    assert (ours.identity_parts, ours.tokenizers) == (separate.identity_parts, separate.tokenizers)
    assert not caplog.text
    assert identity(tiny_model, embedding=bundled)["lora"] == []


def test_a_token_that_cannot_work_is_refused(tiny_model, save):
    plain, several = save(VECTORS), save(bundle(one=inversion(1), two=VECTORS), "several.safetensors")
    first, second = save_pair(save)
    save({"<dog>": VECTORS["clip_g"]}, second.name)
    cases = {
        f"{plain}:": "is blank",
        f"{plain}:0.8": "and no scale",
        f"{plain}:<s0>": "names 1 of the vectors",
        f"{plain}:<s0><s1><s2>": "names 3 of the vectors",
        f"{plain}:<a><a>": "has already",
        f"{several}:three": "(one, two), and none is called 'three'",
        first: "are not a pair",
        "absent.pti:<s0><s1>": "absent.pti does not exist",
    }
    for spec, message in cases.items():
        with pytest.raises(CheckpointError, match=re.escape(message)):
            opened(tiny_model, embedding=spec)


def test_workers_get_an_absolute_path_and_the_token_as_it_was_written(save, monkeypatch):
    path = save(VECTORS)
    monkeypatch.chdir(path.parent)
    options = with_absolute_paths(ModelOptions(embedding=f"{path.name}:a//b/"))
    assert options.embedding == (f"{path}:a//b/",)
    assert [name for _, name in model_paths(options)] == [str(path)]


def test_a_lora_that_a_request_adds_needs_its_bundled_inversions_loaded(tiny_model, save):
    module = "lora_te1_text_model_encoder_layers_0_mlp_fc1"
    weights = {f"{module}.lora_down.weight": torch.ones(2, 64), f"{module}.lora_up.weight": torch.ones(256, 2)}
    ink = save(weights | bundle(zorp=inversion(2)), "ink.safetensors")
    with pytest.raises(CheckpointError, match=r"also holds textual inversions \(zorp\).*--embedding ink"):
        opened(tiny_model).adapted([(ink, 1.0)], None)
    adapted = opened(tiny_model, embedding=ink).adapted([(ink, 1.0)], None)
    assert adapted.identity_parts == opened(tiny_model, embedding=ink, lora=ink).identity_parts


def test_adapters_keep_the_identities_that_the_first_release_gave_them(tiny_model, save):
    def counted(*shape):
        return torch.arange(np.prod(shape)).reshape(shape) % 7 / 8

    module = "lora_te2_text_model_encoder_layers_1_self_attn_k_proj"
    weights = {f"{module}.lora_down.weight": counted(2, 128), f"{module}.lora_up.weight": counted(128, 2)}
    vectors = {"clip_l": counted(2, 64), "clip_g": counted(2, 128)}
    ink = save(weights | {f"{module}.alpha": torch.tensor(1.0)} | bundle(zorp=vectors), "ink.safetensors")
    loras = [f"{ink}:0.5", save(weights, "oil.safetensors")]
    options = ModelOptions(model=tiny_model, lora=loras, embedding=save(vectors, "<s0><s1>.safetensors"))
    checkpoint = open_checkpoint(options, family=SDXL)  # as for a store that was made without the bundled inversion
    assert checkpoint.identity_parts["lora"] == [
        "20f1ae157ff53c7735b08d282d51c66c:0.5",
        "b12edb982286c5583b78575e9e91088b:1.0",
    ]
    assert checkpoint.identity_parts["embedding"] == ["5dfca2f26b8646b5fe4084765d6b0b78"]
    assert list(checkpoint.triggers) == ["<s0><s1>"]  # still one token
