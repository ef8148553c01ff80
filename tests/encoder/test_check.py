import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.cli import build_app
from hachimi_ray.encoder import comparison, tower


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(comparison, "_TIMING_SECONDS", 0)
    return lambda model, *flags: CliRunner().invoke(build_app(), ["check", "--model", *map(str, (model, *flags))])


def assert_passes(done):
    assert done.exit_code == 0, (done.output, done.exception)
    assert "within the limit" in done.stdout


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_sound_encoder_passes_and_both_speeds_are_shown(check, tiny_model, precision):
    done = check(tiny_model, "--precision", precision, "--layer", -3)
    assert_passes(done)
    assert "(random weights)" in done.stdout
    assert re.search(r"hachimi +[\d,.]+ +\([\d.]+ times\)\n +diffusers +[\d,.]+", done.stdout)


@pytest.mark.parametrize(("layout", "refiner"), [("single", False), ("single", True), ("folder", True)])
def test_single_files_and_refiners_are_compared(check, tmp_path, layout, refiner):
    model = generate_checkpoint(tmp_path, layout=layout, refiner=refiner)
    assert_passes(check(model, "--tokenizer", tmp_path, "--precision", "fp32"))


def test_adapters_reach_both_sides(check, tiny_model, tmp_path):
    torch.manual_seed(0)
    module = "lora_te2_text_model_encoder_layers_0_self_attn_v_proj"
    lora = {f"{module}.lora_down.weight": torch.randn(4, 128) / 8, f"{module}.lora_up.weight": torch.randn(128, 4)}
    save_file(lora, tmp_path / "style.safetensors")
    save_file({"clip_l": torch.randn(2, 64), "clip_g": torch.randn(2, 128)}, tmp_path / "Zork.safetensors")
    adapters = ["--lora", f"{tmp_path}/style.safetensors:0.5", "--embedding", tmp_path / "Zork.safetensors"]
    done = check(tiny_model, "--precision", "fp32", *adapters)
    assert_passes(done)
    assert "33 prompts" in done.stdout


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_wrong_encoder_fails_and_the_part_is_named(check, tiny_model, monkeypatch, precision):
    monkeypatch.setitem(tower.ACTIVATIONS, "quick_gelu", torch.relu)
    done = check(tiny_model, "--precision", precision)
    assert done.exit_code == 1
    assert re.search(r"too large in: (start row, )?CLIP-L\.", done.stderr)


def test_a_quantized_encoder_is_measured_but_has_no_limit_of_its_own(check, tiny_model):
    done = check(tiny_model, "--quantize", "int8", "--backend", "torch")
    assert done.exit_code == 0, (done.output, done.exception)
    assert 1e-3 < float(re.search(r"pooled +(\S+) +\S+ +none", done.stdout)[1]) < 0.1


def test_a_missing_model_is_bad_input(check, tmp_path):
    done = check(tmp_path / "absent.safetensors")
    assert done.exit_code == 2
    assert "does not exist" in done.stderr


def test_diffusers_does_not_let_bitsandbytes_ask_the_hub_for_a_kernel(tiny_model):
    script = """
import sys, torch
from hachimi_ray.encoder.reference import Reference
from hachimi_ray.options import ModelOptions

def report(event, arguments):
    if event == "import" and arguments[0] == "bitsandbytes.backends.cpu.ops":
        print("kernels hidden:", sys.modules.get("kernels", "absent") is None)

sys.addaudithook(report)
Reference(ModelOptions(model=sys.argv[1]), torch.float32, "cpu")
"""
    assert subprocess.check_output([sys.executable, "-c", script, tiny_model], text=True) == "kernels hidden: True\n"
