"""`hachimi quantize` and the other back end, for the families other than SDXL."""

import shutil

import pytest
import torch

from hachimi_ray import Store
from hachimi_ray.encoder import calibrate
from hachimi_ray.errors import CheckpointError, HachimiError
from tests.families.models import assert_close, load, real_rows, reference, saved, tensors_of
from tests.quantization.conftest import PROMPTS, relative
from tests.quantization.test_folder import quantize
from tests.stores import build_store

pytestmark = pytest.mark.slow


def assert_same(ours, wanted):
    assert ours.identity == wanted.identity and ours.max_length == wanted.max_length
    assert all(map(torch.equal, real_rows(ours), real_rows(wanted)))


@pytest.mark.parametrize(
    ("family", "method", "options"),
    [
        ("sd15", "int8", {"layer": -2}),
        ("sd3", "int8", {"layer": -3, "max_length": 16}),
        ("wan", "int4", {"max_length": 16}),
        ("qwen-image", "int8", {"max_length": 72}),
        ("anima", "fp8", {"max_length": 16}),
    ],
)
def test_a_folder_reloads_to_the_same_output_without_the_original_or_a_calibration(
    family_model, tmp_path, simulated_fp8, monkeypatch, family, method, options
):
    original = shutil.copytree(family_model(family), tmp_path / "original")
    direct = load(original, quantize=method, **options).encode(PROMPTS)
    exact = reference(original, **options).encode(PROMPTS)
    assert 0 < relative(real_rows(direct)[0], exact[0]) < {"int8": 0.03, "fp8": 0.15, "int4": 0.3}[method]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert quantize("--model", original, "--method", method, *flags, "--out", tmp_path / "out") == 0
    shutil.rmtree(original)
    monkeypatch.setenv("HACHIMIMT_CACHE", str(tmp_path / "another-machine"))
    monkeypatch.setattr(calibrate, "run_calibration", pytest.fail)
    assert_same(load(tmp_path / "out").encode(PROMPTS), direct)


@pytest.fixture(scope="module")
def flux(family_model, tmp_path_factory):
    """From loose files, with a LoRA on T5 and a textual inversion. Gives the folder and the options that made it."""
    model, folder, name = family_model("flux1"), tmp_path_factory.mktemp("flux"), "lora_te3_encoder_block_0_layer_0_"
    torch.manual_seed(0)
    lora = {f"{name}SelfAttention_v.lora_up.weight": torch.randn(32, 2)}
    lora[f"{name}SelfAttention_v.lora_down.weight"] = 0.1 * torch.randn(2, 192)
    options = {
        "model": saved(tensors_of(model / "text_encoder"), folder / "clip" / "clip_l.safetensors").parent,
        "encoder_file": saved(tensors_of(model / "text_encoder_2"), folder / "t5.safetensors"),
        "lora": saved(lora, folder / "ink.safetensors"),
        "embedding": saved({"emb_params": torch.randn(2, 64)}, folder / "fox.safetensors"),
        "family": "flux1",
        "tokenizer": model,
        "max_length": 16,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert quantize(*flags, "--out", folder / "int8") == 0
    return folder / "int8", options


def test_a_folder_keeps_its_adapters_and_a_store_continues_from_the_original(flux, tmp_path):
    folder, options = flux
    direct = load(quantize="int8", **options).encode(PROMPTS)
    assert_same(load(folder).encode(PROMPTS), direct)
    assert build_store(PROMPTS[:2], out=tmp_path / "store", model=folder, precision="fp32").encoded == 2
    assert build_store(PROMPTS, out=tmp_path / "store", quantize="int8", precision="fp32", **options).encoded == 0
    assert_close([torch.stack([item["text_embeds"] for item in Store(tmp_path / "store")])], [direct.text_embeds])


def test_a_folder_takes_another_length_a_mask_and_half_precision(flux):
    folder, options = flux
    chosen = {"max_length": 40, "apply_t5_attn_mask": True}
    masked, exact = load(folder, **chosen).encode(PROMPTS), load(**options | chosen).encode(PROMPTS)
    unmasked = load(folder, max_length=40).encode(PROMPTS)
    assert relative(masked.text_embeds, exact.text_embeds) < 0.03 < relative(unmasked.text_embeds, exact.text_embeds)
    assert masked.identity != unmasked.identity
    assert relative(load(folder, precision="bf16", **chosen).encode(PROMPTS).text_embeds, exact.text_embeds) < 0.05


def test_a_folder_keeps_its_error_and_notices_a_changed_block(flux, tmp_path):
    folder = shutil.copytree(flux[0], tmp_path / "copy")
    with pytest.raises(HachimiError, match="above --max-error"):
        load(folder, max_error=0.0001)
    shutil.copy(folder / "t5.0.safetensors", folder / "t5.1.safetensors")
    with pytest.raises(CheckpointError, match=r"t5\.1\.safetensors is cut short or changed"):
        load(folder)


def test_sd15_runs_on_ctranslate2(family_model):
    model = family_model("sd15")
    assert_close(real_rows(load(model, backend="ctranslate2").encode(PROMPTS)), reference(model).encode(PROMPTS))
