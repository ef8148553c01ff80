import shlex

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

from hachimi_ray.errors import CheckpointError
from testbed.pipelines import tiny_pipeline
from tests.checkpoint.checks import errors_against, identity, opened
from tests.reference import reference_pipeline

pytestmark = pytest.mark.slow

LINEARS = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj", "mlp.fc1", "mlp.fc2"]
FIRST = "lora_te1_text_model_encoder_layers_0_mlp_fc1"


def lora(dialect, seed=0, alpha=2.0):
    """A rank-4 LoRA on every linear layer of the tiny model; each key format gets the same values."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for number, component, width, layers in ((1, "text_encoder", 64, 3), (2, "text_encoder_2", 128, 4)):
        for path in (f"text_model.encoder.layers.{n}.{linear}" for n in range(layers) for linear in LINEARS):
            down = 0.1 * torch.randn(4, width * (4 if "fc2" in path else 1), generator=generator).half()
            up = 0.2 * torch.randn(width * (4 if "fc1" in path else 1), 4, generator=generator).half()
            name = f"{component}.{path}"
            if dialect == "kohya":
                name = f"lora_te{number}_{path.replace('.', '_')}"
                keys = f"{name}.lora_down.weight", f"{name}.lora_up.weight"
                tensors[f"{name}.alpha"] = torch.tensor(alpha)
            elif dialect == "peft":
                keys = f"{name}.lora_A.weight", f"{name}.lora_B.weight"
            else:
                keys = f"{name}.lora_linear_layer.down.weight", f"{name}.lora_linear_layer.up.weight"
            tensors |= dict(zip(keys, (down, up), strict=True))
    return tensors


def random_peft_config(**settings):
    torch.manual_seed(0)
    return LoraConfig(
        r=4, lora_alpha=6, init_lora_weights=False, target_modules=["q_proj", "v_proj", "fc2"], **settings
    )


@pytest.mark.parametrize("dialect", ["kohya", "peft", "diffusers"])
def test_a_lora_equals_diffusers(tiny_model, save, dialect):
    path = save(lora(dialect))
    pipeline = tiny_pipeline(tiny_model)
    pipeline.load_lora_weights(path.parent, weight_name=path.name)
    assert max(errors_against(pipeline, tiny_model, lora=path)) < 2e-3
    assert min(errors_against(pipeline, tiny_model)) > 0.05


def test_two_scaled_loras_on_a_single_file_equal_diffusers(tiny_model, single, save):
    paths = [save(lora("kohya", 1), "ink.safetensors"), save(lora("peft", 2), "oil:v2.safetensors")]
    pipeline = tiny_pipeline(tiny_model)
    for name, path in zip("ab", paths, strict=True):
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name=name)
    pipeline.set_adapters(["a", "b"], [0.7, -0.5])
    specs = [f"{paths[0]}:0.7", f"{paths[1]}:-0.5"]
    assert max(errors_against(pipeline, single, tokenizer=tiny_model, lora=specs)) < 2e-3


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True, "alpha_pattern": {"v_proj": 1, "1.mlp.fc2": 9}}])
def test_alpha_is_taken_from_the_metadata_that_diffusers_saves(tiny_model, tmp_path, settings):
    pipeline = reference_pipeline(tiny_model)
    saved = {}
    for name in ("text_encoder", "text_encoder_2"):
        config = random_peft_config(**settings)
        getattr(pipeline, name).add_adapter(config)
        saved[f"{name}_lora_layers"] = get_peft_model_state_dict(getattr(pipeline, name))
        saved[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(tmp_path, **saved)
    assert max(errors_against(pipeline, tiny_model, lora=tmp_path / "pytorch_lora_weights.safetensors")) < 2e-3


@pytest.mark.parametrize("name", ["text_encoder", "text_encoder_2"])
def test_an_adapter_that_peft_saved_from_one_encoder_finds_that_encoder(tiny_model, tmp_path, name):
    pipeline = reference_pipeline(tiny_model)
    config = random_peft_config()
    config.target_modules.add("text_projection")
    get_peft_model(getattr(pipeline, name), config).save_pretrained(tmp_path, save_embedding_layers=False)
    assert max(errors_against(pipeline, tiny_model, lora=tmp_path / "adapter_model.safetensors")) < 2e-3


def test_the_identity_follows_values_and_scale_but_not_names_dialect_or_order(tiny_model, save):
    kohya, peft = save(lora("kohya", alpha=4.0), "a.safetensors"), save(lora("peft"), "b.safetensors")
    other = save(lora("kohya", seed=1, alpha=4.0), "c.safetensors")
    assert identity(tiny_model, lora=[kohya, other]) == identity(tiny_model, lora=[other, f"{peft}:1"])
    assert identity(tiny_model, lora=f"{kohya}:0") == identity(tiny_model)
    specs = [[], [kohya], [f"{kohya}:0.5"], [kohya, kohya], [other], [save(lora("kohya", alpha=1.0))]]
    assert len({str(identity(tiny_model, lora=spec)) for spec in specs}) == len(specs)


def test_a_lora_without_text_encoder_weights_says_so_and_changes_nothing(tiny_model, save, caplog):
    path = save({"lora_unet_mid_block_attentions_0_proj_in.lora_down.weight": torch.ones(4, 8)})
    assert identity(tiny_model, lora=path) == identity(tiny_model)
    assert "no text-encoder weights" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({FIRST + ".oft_blocks": torch.ones(2)}, "an OFT adapter"),
        ({FIRST + ".hada_w1_a": torch.ones(2)}, "two LoRAs for one layer"),
        ({FIRST + ".dora_scale": torch.ones(64, 1)}, "trained for another model"),
        ({FIRST + ".dora_scale": torch.full((256, 1), torch.nan)}, "NaN or infinite"),
        ({FIRST + ".diff_b": torch.ones(1)}, "trained for another model"),
        ({FIRST + ".lora_mid.weight": torch.ones(4, 4)}, "not supported"),
        ({"clip_l.encoder.layers.0.mlp.fc1.lora_down.weight": torch.ones(4, 64)}, "not supported"),
        ({"conditioner.embedders.1.model.transformer.resblocks.0.mlp.c_fc.alpha": torch.ones(1)}, "not supported"),
        ({"lora_unet_double_blocks_0_img_attn_qkv.alpha": torch.ones(1)}, "for FLUX.1"),
        ({FIRST + ".lora_up.weight": None}, "has no up weight"),
        ({FIRST + ".lora_down.weight": torch.ones(4, 768)}, "trained for another model"),
        ({FIRST + ".lora_down.weight": torch.full((4, 64), torch.inf)}, "NaN or infinite"),
        ({FIRST + ".alpha": torch.tensor(torch.nan)}, "alpha"),
    ],
)
def test_a_lora_that_cannot_be_merged_exactly_is_refused(tiny_model, save, changes, message):
    tensors = {key: tensor for key, tensor in (lora("kohya") | changes).items() if tensor is not None}
    with pytest.raises(CheckpointError, match=message):
        identity(tiny_model, lora=save(tensors))


def test_a_wrong_lora_argument_is_named(tiny_model, single):
    cases = {
        single: "is not a LoRA",
        tiny_model: "is a folder",
        "absent.safetensors:0.5": "absent.safetensors does not exist",
        "ink.safetensors:0,5": "a number such as 0.8",
        "ink.safetensors:nan": "a number such as 0.8",
    }
    for spec, message in cases.items():
        with pytest.raises(CheckpointError, match=message):
            identity(tiny_model, lora=spec)


def test_inversions_bundled_in_a_lora_must_be_loaded_with_it(tiny_model, save):
    bundle = {"bundle_emb.zorp.clip_l": torch.ones(1, 64), "bundle_emb.zorp.clip_g": torch.ones(1, 128)}
    bundled, plain = save(lora("kohya") | bundle, "zorp's ink.safetensors"), save(lora("kohya"))
    with pytest.raises(CheckpointError, match=r"textual inversions \(zorp\)") as refusal:
        opened(tiny_model, lora=bundled)
    *_, flag, file = shlex.split(str(refusal.value).rpartition("too:")[2])
    whole = opened(tiny_model, lora=bundled, **{flag.removeprefix("--"): file})
    assert list(whole.triggers) == ["zorp"] and whole.identity_parts["lora"] == identity(tiny_model, lora=plain)["lora"]
