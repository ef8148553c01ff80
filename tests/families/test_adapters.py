"""LoRAs and textual inversions in the families other than SDXL, against the libraries that train them."""

import copy
import functools
import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file

from hachimi_ray import Client
from hachimi_ray.checkpoint.adapters import lora_file
from hachimi_ray.encoder.adaptation import Adaptations
from hachimi_ray.errors import CheckpointError, InputError
from tests.families.models import FAMILIES, assert_close, load, opened, real_rows, reference, saved, tensors_of
from tests.serve.conftest import api_for
from tests.stores import build_store
from tests.tools import tool

pytestmark = pytest.mark.slow

PROMPTS = ["a lighthouse", "", "two children flying a kite on a windy beach"]
COMFYUI_NAMES = {
    "t5": "t5xxl",
    "umt5": "umt5xxl",
    "qwen3": "qwen3_4b",
    "qwen3_vl": "qwen3vl_4b",
    "qwen2_5_vl": "qwen25_7b",
}
RANK, ALPHA = 3, 2


def short(family):
    return {} if family == "sd15" else {"max_length": 72}


@pytest.fixture(scope="module")
def pipeline_of(family_model):
    """Gives a family's encoders in diffusers, as a copy that a test may change."""
    loaded = functools.cache(lambda family: reference(family_model(family), **short(family)))
    return lambda family: copy.deepcopy(loaded(family))


def peft_config(**settings):
    torch.manual_seed(0)
    return LoraConfig(r=RANK, lora_alpha=ALPHA, init_lora_weights=False, target_modules="all-linear", **settings)


def trained_with_peft(pipeline, checkpoint):
    """Give every linear layer of every encoder a LoRA. Returns their tensors by the encoder's slot."""
    tensors = {}
    for stored, encoder in zip(checkpoint.encoders, pipeline.encoders, strict=True):
        encoder.add_adapter(peft_config())
        tensors[stored.slot] = get_peft_model_state_dict(encoder, save_embedding_layers=False)
    return tensors


def in_layout(layout, by_slot):
    tensors = {}
    for slot, state in by_slot.items():
        for key, value in state.items():
            path, role = key.removesuffix(".weight").rsplit(".", 1)
            path = "text_model." * (slot.is_clip and path.startswith("encoder")) + path
            if layout == "comfyui":
                path = "model." * path.startswith("layers") + path.replace("language_model.", "")
                name = f"text_encoders.{COMFYUI_NAMES.get(slot.kind, slot.kind)}.transformer.{path}"
            else:
                number = 3 if (layout, slot.kind) == ("kohya", "t5") else slot.number
                name = f"lora_te{number if len(by_slot) > 1 else ''}_{path.replace('.', '_')}"
            tensors[f"{name}.lora_{'down' if role == 'lora_A' else 'up'}.weight"] = value
            tensors[f"{name}.alpha"] = torch.tensor(float(ALPHA))
    return tensors


def assert_equals(pipeline, model, family, prompts=PROMPTS, **options):
    assert_close(real_rows(load(model, **short(family), **options).encode(prompts)), pipeline.encode(prompts))


def requested(encoder, loras=(), layer=None, prompts=PROMPTS):
    """The identity and the outputs that a server gives for a request with these."""
    engine = encoder._engine
    adaptation = Adaptations(engine.spec, opened(**vars(engine.spec.options))).resolve(loras, layer)
    outputs = engine.encode(engine.windower(prompts).ids, "float32", adaptation=adaptation)
    joined = (np.concatenate(each) if isinstance(each, list) else each for each in outputs.values())
    return adaptation.identity, [*map(torch.tensor, joined)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_lora_on_every_encoder_equals_peft_at_load_and_in_a_request(family_model, pipeline_of, tmp_path, family):
    model, pipeline = family_model(family), pipeline_of(family)
    plain = pipeline.encode(PROMPTS)
    by_slot = trained_with_peft(pipeline, opened(model))
    wanted = pipeline.encode(PROMPTS)
    pairs = zip(wanted, plain, strict=True)
    assert all((one - other).norm() > 0.05 * other.norm() for one, other in pairs if one.is_floating_point())
    first, *others = (
        saved(in_layout(layout, by_slot), tmp_path / f"{layout}.safetensors")
        for layout in ("kohya", "onetrainer", "comfyui")
    )
    merged, base = load(model, lora=first, **short(family)), load(model, **short(family))
    assert_close(real_rows(merged.encode(PROMPTS)), wanted)
    assert_close(reference(model, lora=first, **short(family)).encode(PROMPTS), wanted)  # as in `hachimi check`
    assert all(opened(model, lora=path).identity_parts == merged._engine.spec.parts for path in others)

    assert_close(requested(base)[1], plain)
    identity, outputs = requested(base, [(first, 1.0)])
    assert_close(outputs, wanted)
    assert identity == merged.identity != base.identity
    assert_close(requested(base)[1], plain)
    assert_close(requested(merged, [(others[0], -1.0)])[1], plain)


def test_a_server_gives_each_request_its_own_lora_and_template_rows(family_model, pipeline_of, tmp_path):
    model, pipeline = family_model("z-image"), pipeline_of("z-image")
    plain = pipeline.encode(PROMPTS)
    saved(in_layout("comfyui", trained_with_peft(pipeline, opened(model))), tmp_path / "ink.safetensors")
    options, cases = {"precision": "fp32", **short("z-image")}, [({}, plain), ({"ink": 1}, pipeline.encode(PROMPTS))]
    with api_for(options, checkpoint=f"z={model}", lora_dir=tmp_path) as http, Client(str(http.base_url)) as client:
        for loras, wanted in (*cases[::-1], *cases):
            assert_close(real_rows(client.encode(PROMPTS, loras=loras)), wanted)


@pytest.mark.parametrize("family", ["sd15", "sd3", "flux1"])
def test_a_lora_that_diffusers_saved_takes_its_alpha_from_the_metadata(family_model, pipeline_of, tmp_path, family):
    model, pipeline, arguments = family_model(family), pipeline_of(family), {}
    for tower, encoder in zip(opened(model).towers, pipeline.encoders, strict=False):
        config = peft_config(alpha_pattern={"v_proj": 7})
        encoder.add_adapter(config)
        arguments[f"{tower.slot.folder()}_lora_layers"] = get_peft_model_state_dict(encoder)
        arguments[f"{tower.slot.folder()}_lora_adapter_metadata"] = config.to_dict()
    pipeline.pipeline.save_lora_weights(tmp_path, **arguments)
    assert_equals(pipeline, model, family, lora=tmp_path / "pytorch_lora_weights.safetensors")


@pytest.mark.parametrize("family", ["flux1", "qwen-image"])
def test_a_dora_that_peft_saved_from_a_language_model_finds_that_model(family_model, pipeline_of, tmp_path, family):
    pipeline, path = pipeline_of(family), tmp_path / "adapter_model.safetensors"
    adapted = get_peft_model(pipeline.encoders[-1], peft_config(use_dora=True))
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_equals(pipeline, family_model(family), family, lora=path)
    assert_close(requested(load(family_model(family), **short(family)), [(path, 1.0)])[1], pipeline.encode(PROMPTS))


@pytest.mark.parametrize(("family", "algorithm"), [("wan", "loha"), ("z-image", "lokr")])
@torch.no_grad()
def test_what_lycoris_trained_on_a_language_model_equals_it(family_model, pipeline_of, tmp_path, family, algorithm):
    from lycoris import create_lycoris

    pipeline, path = pipeline_of(family), tmp_path / "adapter.safetensors"
    plain = pipeline.encode(PROMPTS)[0]
    torch.manual_seed(0)
    network = create_lycoris(pipeline.encoders[-1], 1.0, RANK, ALPHA, algo=algorithm)
    network.apply_to()
    for parameter in network.parameters():
        parameter.normal_(std=0.25)
    network.eval().save_weights(str(path), torch.float32, {})
    assert (pipeline.encode(PROMPTS)[0] - plain).norm() > 0.05 * plain.norm()
    assert_equals(pipeline, family_model(family), family, lora=path)
    assert_close(requested(load(family_model(family), **short(family)), [(path, 1.0)])[1], pipeline.encode(PROMPTS))


@pytest.mark.parametrize(
    ("family", "label"), [("wan", "umt5xxl.transformer."), ("qwen-image", "qwen25_7b.transformer.")]
)
@torch.no_grad()
def test_a_difference_of_every_tensor_restores_the_tuned_model(family_model, pipeline_of, tmp_path, family, label):
    pipeline, tensors = pipeline_of(family), {}
    torch.manual_seed(0)
    for name, parameter in pipeline.encoders[-1].named_parameters():
        path, _, kind = name.replace("language_model.", "").rpartition(".")
        change = tensors[f"text_encoders.{label}{path}.diff{'_b' * (kind == 'bias')}"] = 0.03 * torch.randn_like(
            parameter
        )
        parameter.add_(change, alpha=0.5)
    path = saved(tensors, tmp_path / "difference.safetensors")
    assert_equals(pipeline, family_model(family), family, lora=f"{path}:0.5")
    assert_close(requested(load(family_model(family), **short(family)), [(path, 0.5)])[1], pipeline.encode(PROMPTS))


def test_a_request_is_refused_if_merging_its_lora_would_exhaust_the_memory(family_model, tmp_path, monkeypatch):
    encoder, name = load(family_model("wan"), max_length=16), f"lora_te_{T5_Q}"
    monkeypatch.setattr("hachimi_ray.encoder.backends.adapted.available_memory", lambda: 1 << 20)
    assert requested(encoder, [(saved(layer(name, 32, 32), tmp_path / "plain.safetensors"), 0.01)])[0]
    with pytest.raises(InputError, match=r"too little memory.* as --lora"):
        requested(encoder, [(saved({f"{name}.diff": torch.ones(32, 32)}, tmp_path / "whole.safetensors"), 0.01)])


KOHYAS_FLUX_LORA = """
import json, sys, torch, transformers
from networks.lora_flux import create_network
from safetensors.torch import save_file

model, out, ids = sys.argv[1], sys.argv[2], [torch.tensor(each) for each in json.load(sys.stdin)]
clip = transformers.CLIPTextModel.from_pretrained(model + "/text_encoder").eval()
t5 = transformers.T5EncoderModel.from_pretrained(model + "/text_encoder_2").eval()
network = create_network(1.0, 3, 2, None, [clip, t5], torch.nn.Module(), train_t5xxl="True")
network.apply_to([clip, t5], None, apply_text_encoder=True, apply_unet=False)
torch.manual_seed(0)
with torch.no_grad():
    for parameter in network.parameters():
        parameter.normal_(std=0.1)
    save_file({"text": t5(ids[1])[0], "pooled": clip(ids[0]).pooler_output}, out + "/expected.safetensors")
network.save_weights(out + "/lora.safetensors", torch.float32, {})
"""


def test_a_flux_lora_equals_what_kohya_itself_computes_in_training(family_model, tmp_path):
    kohya, model = tool("kohya"), family_model("flux1")
    ids = opened(model, max_length=77).windower()(PROMPTS).ids.swapaxes(0, 1)
    kohya.run("-c", KOHYAS_FLUX_LORA, model, tmp_path, input=json.dumps(ids.tolist()))
    expected = load_file(tmp_path / "expected.safetensors")
    ours = load(model, lora=tmp_path / "lora.safetensors", max_length=77).encode(PROMPTS)
    assert_close(real_rows(ours), (expected["text"], expected["pooled"]))
    assert (load(model, max_length=77).encode(PROMPTS).text_embeds - ours.text_embeds).norm() > 1


def layer(name, rows=64, columns=64):
    return {f"{name}.lora_up.weight": torch.ones(rows, 2), f"{name}.lora_down.weight": torch.ones(2, columns)}


CLIP_Q, T5_Q = "text_model_encoder_layers_0_self_attn_q_proj", "encoder_block_0_layer_0_SelfAttention_q"
CLIP_L = layer(f"lora_te1_{CLIP_Q}")


@pytest.mark.parametrize(
    ("family", "tensors", "message"),
    [
        ("sd15", CLIP_L | layer(f"lora_te2_{CLIP_Q}", 128, 128), f"lora_te2_{CLIP_Q}.* fits no layer"),
        ("sd15", CLIP_L | layer("lora_unet_input_blocks_4_1_transformer_blocks_1_attn1_to_q"), "for SDXL, not"),
        ("sd15", CLIP_L | layer("lora_unet_double_blocks_0_img_attn_qkv"), "for FLUX.1.*, not"),
        ("sdxl", layer(f"lora_te_{CLIP_Q}"), "such as Stable Diffusion 1.5, not for SDXL"),
        ("sdxl", CLIP_L | layer("transformer.transformer_blocks.0.attn.to_q"), "for Stable Diffusion 3 or"),
        ("sdxl", CLIP_L | layer(f"lora_te3_{T5_Q}", 32, 192), "fits no layer"),
        ("flux1", CLIP_L | layer("unet.down_blocks.0.attentions.0.proj_in"), "for Stable Diffusion 1.5, not"),
        ("flux1", CLIP_L | layer("lora_unet_joint_blocks_0_x_block_attn_qkv"), "for Stable Diffusion 3, not"),
        ("flux1", CLIP_L | layer(f"lora_te2_{CLIP_Q}", 128, 128), "fits no layer"),
        ("flux1", CLIP_L | layer("lora_te3_encoder_block_9_layer_0_SelfAttention_q", 32, 192), "block_9.* fits no"),
        ("flux1", CLIP_L | layer("t5xxl.encoder.block.0.layer.0.SelfAttention.q", 32, 192), "not supported"),
        ("flux1", layer(f"lora_te2_{T5_Q}", 32, 192) | layer(f"lora_te3_{T5_Q}", 32, 192), "two LoRAs for one"),
        ("sd3", CLIP_L | layer("transformer.single_transformer_blocks.0.attn.to_q"), "for FLUX.1.*, not"),
        ("wan", layer(f"lora_te3_{T5_Q}", 32, 32), "fits no layer"),
        ("wan", layer("text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q", 32, 32), "fits no"),
        ("z-image", layer("lora_te_layers_0_self_attn_q_proj", 64, 32), "fits no layer"),
        ("z-image", layer("lora_te_layers_0_mlp_up_proj", 96, 48) | layer("diffusion_model.double_blocks.0.x"), "FLUX"),
    ],
)
def test_a_lora_of_another_family_is_refused_whole(family_model, tiny_model, tmp_path, family, tensors, message):
    model, path = tiny_model if family == "sdxl" else family_model(family), saved(tensors, tmp_path / "a.safetensors")
    with pytest.raises(CheckpointError, match=message):
        opened(model, lora=path)
    with pytest.raises(CheckpointError, match=message):
        opened(model).adapted([(path, 1.0)], None)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("wan", "lora_unet_blocks_0_self_attn_q"),
        ("wan", "diffusion_model.blocks.0.ffn.0"),
        ("wan", "base_model.model.blocks.0.self_attn.q"),
        ("z-image", "base_model.model.layers.0.attention.to_q"),
        ("qwen-image", "transformer.transformer_blocks.0.attn.add_k_proj"),
        ("flux1", "lycoris_transformer_blocks_0_attn_to_q"),
    ],
)
def test_a_lora_of_the_diffusion_model_alone_says_so(family_model, tmp_path, caplog, family, name):
    model, path = family_model(family), saved(layer(name), tmp_path / "a.safetensors")
    assert opened(model, lora=path).identity_parts == opened(model).identity_parts
    assert "no text-encoder weights" in caplog.text


def test_a_quantized_language_model_leaves_requests_free_to_change_clip(family_model, tmp_path):
    model, options = family_model("flux1"), {"quantize": "int8", "max_length": 24}
    torch.manual_seed(0)
    clip = saved({key: 0.3 * torch.randn_like(each) for key, each in CLIP_L.items()}, tmp_path / "clip.safetensors")
    base, merged = load(model, **options), load(model, lora=clip, **options)
    identity, outputs = requested(base, [(clip, 1.0)])
    assert identity == merged.identity != base.identity
    assert_close(outputs, real_rows(merged.encode(PROMPTS)))
    with pytest.raises(InputError, match="quantized to int8, so a request can't choose loras"):
        requested(base, [(saved(layer(f"lora_te3_{T5_Q}", 32, 192), tmp_path / "t5.safetensors"), 1.0)])


@pytest.mark.parametrize(("family", "layer"), [("sd15", -2), ("sd3", -3)])
def test_another_layer_equals_clip_skip_at_load_and_in_a_request(family_model, family, layer):
    model, options = family_model(family), short(family)
    wanted = reference(model, layer=layer, **options).encode(PROMPTS)
    skipping, base = load(model, layer=layer, **options), load(model, **options)
    assert_close(real_rows(skipping.encode(PROMPTS)), wanted)
    identity, outputs = requested(base, layer=layer)
    assert identity == skipping.identity != base.identity
    assert_close(outputs, wanted)
    assert requested(skipping, layer=layer + 1)[0] == base.identity


def test_a_store_that_was_made_with_another_familys_lora_can_still_be_updated(tiny_model, tmp_path, monkeypatch):
    options = {"model": tiny_model, "lora": saved(layer(f"lora_te_{CLIP_Q}"), tmp_path / "old.safetensors")}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(lora_file, "other_family", lambda *_: None)
        build_store(["a fox"], out=tmp_path / "store", **options)
    assert build_store(["a fox", "a dog"], out=tmp_path / "store", **options).encoded == 1
    with pytest.raises(CheckpointError, match="not for SDXL"):
        build_store(["a fox"], out=tmp_path / "new", **options)


VECTORS = {
    kind: 0.2 * torch.randn(2, width, generator=torch.Generator().manual_seed(0))
    for kind, width in (("clip_l", 64), ("clip_g", 128))
}
WITH_TRIGGER = ["a zorp red car", "zorp, and a zorp!", "a cat"]


def with_inversion(pipeline, sources):
    from diffusers.loaders import TextualInversionLoaderMixin

    for suffix, source in zip(("", "_2"), sources, strict=False):
        encoder, tokenizer = (getattr(pipeline.pipeline, name + suffix) for name in ("text_encoder", "tokenizer"))
        loader = TextualInversionLoaderMixin()
        loader.components, loader.hf_device_map = {}, None
        loader.load_textual_inversion(source, "zorp", tokenizer, encoder)
        getattr(encoder, "text_model", encoder).eos_token_id = tokenizer.eos_token_id
    if len(sources) == 2:  # SD3's pipeline does not spell out a token's later vectors itself
        return [loader.maybe_convert_prompt(prompt, tokenizer) for prompt in WITH_TRIGGER]
    return WITH_TRIGGER


def a1111_file(path, vectors=None):
    content = {"string_to_token": {"*": 265}, "name": "zorp", "step": 900, "sd_checkpoint": None}
    torch.save(content | {"string_to_param": vectors or {"*": torch.nn.Parameter(VECTORS["clip_l"])}}, path)
    return path


@pytest.mark.parametrize("family", ["sd15", "flux1"])
def test_a1111s_textual_inversion_equals_diffusers(family_model, pipeline_of, tmp_path, family):
    pipeline, path = pipeline_of(family), a1111_file(tmp_path / "zorp.pt")
    with_inversion(pipeline, [str(path)])
    assert_equals(pipeline, family_model(family), family, WITH_TRIGGER, embedding=path)


def test_a_textual_inversion_reaches_both_of_sd3s_clip_encoders(family_model, pipeline_of, tmp_path):
    pipeline, path = pipeline_of("sd3"), saved(VECTORS, tmp_path / "zorp.safetensors")
    text, pooled = pipeline.encode(with_inversion(pipeline, list(VECTORS.values())))
    ours = load(family_model("sd3"), embedding=path, **short("sd3")).encode(WITH_TRIGGER)
    assert_close((ours.text_embeds[:, :77], ours.pooled_text_embeds), (text[:, :77], pooled))
    assert_close([ours.text_embeds[:, 77:]], [pipeline.encode(WITH_TRIGGER)[0][:, 77:]])
    assert_close(real_rows(ours), reference(family_model("sd3"), embedding=path, **short("sd3")).encode(WITH_TRIGGER))


def test_every_layout_of_an_inversion_for_clip_l_gives_the_same_encoder(family_model, tmp_path):
    model, vectors = family_model("sd15"), VECTORS["clip_l"]
    (tmp_path / "old").mkdir()
    paths = [
        a1111_file(tmp_path / "zorp.pt"),
        a1111_file(tmp_path / "old" / "zorp.pt", torch.nn.ParameterDict({"<old>": vectors})),
        saved({"emb_params": vectors}, tmp_path / "zorp.safetensors"),
        saved({"zorp": vectors}, tmp_path / "learned_embeds_2.safetensors"),
        saved({"bundle_emb.zorp.string_to_param.*": vectors}, tmp_path / "bundle.safetensors"),
    ]
    for checkpoint in (opened(model, embedding=path) for path in paths):
        assert list(checkpoint.triggers) == ["zorp"]
        assert checkpoint.towers[0].read("token_embedding.weight")[-2:].equal(vectors)


def test_no_code_in_a_pickled_inversion_runs(family_model, tmp_path):
    class Touching:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "touched"))

    torch.save({"string_to_param": {"*": VECTORS["clip_l"]}, "name": Touching()}, tmp_path / "zorp.pt")
    assert list(opened(family_model("sd15"), embedding=tmp_path / "zorp.pt").triggers) == ["zorp"]
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("family", "tensors", "message"),
    [
        ("sd15", VECTORS, "also has vectors for bigG"),
        ("flux1", {"clip_l": VECTORS["clip_l"], "t5": torch.ones(2, 192)}, "also has vectors for T5"),
        ("sd3", {"emb_params": VECTORS["clip_l"]}, "lacks the tensor clip_g"),
        ("wan", VECTORS, "--embedding does not apply"),
    ],
)
def test_an_inversion_that_would_apply_in_part_is_refused(family_model, tmp_path, family, tensors, message):
    with pytest.raises(InputError, match=message):
        opened(family_model(family), embedding=saved(tensors, tmp_path / "zorp.safetensors"))


def test_an_encoder_file_replaces_sdxls_clip_l(tiny_model, tmp_path):
    pipeline = reference(tiny_model)
    torch.manual_seed(0)
    tuned = {key: each + 0.02 * torch.randn_like(each) for key, each in tensors_of(tiny_model / "text_encoder").items()}
    plain = pipeline.encode(PROMPTS)[0]
    pipeline.encoders[0].load_state_dict({key.removeprefix("text_model."): each for key, each in tuned.items()})
    ours = load(tiny_model, encoder_file=saved(tuned, tmp_path / "tuned_clip_l.safetensors")).encode(PROMPTS)
    assert_close(real_rows(ours), pipeline.encode(PROMPTS))
    assert (ours.text_embeds - plain).norm() > 0.05 * plain.norm()
