import functools
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.cli import build_app
from hachimi_ray.encoder.check import comparison
from hachimi_ray.encoder.check.reference import reference_bytes
from hachimi_ray.models import clip
from hachimi_ray.options import ModelOptions
from testbed.cublas import LikeCublas
from tests.checkpoint.checks import opened
from tests.checkpoint.conftest import folder  # noqa: F401
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.checkpoint.test_loose_files import loose_copy
from tests.families.models import reference, tensors_of

pytestmark = pytest.mark.slow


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
    assert len(set(re.findall(r"(?:batch size|batches of) (\d+)", done.stdout))) == 1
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


def test_loose_files_are_compared_with_a_changed_token_table_and_a_token_per_vector(check, tiny_model, tmp_path):
    torch.manual_seed(0)
    difference = torch.randn(opened(tiny_model).towers[0].extended_config.vocab, 64) / 8
    save_file({"lora_te1_text_model_embeddings_token_embedding.diff": difference}, tmp_path / "extracted")
    save_file({"text_encoders_0": torch.randn(2, 64), "text_encoders_1": torch.randn(2, 128)}, tmp_path / "e.pti")
    options = ["--tokenizer", tiny_model, "--lora", tmp_path / "extracted", "--embedding", tmp_path / "e.pti"]
    done = check(loose_copy(tiny_model, tmp_path / "loose"), "--precision", "fp32", *options)
    assert_passes(done)
    assert "34 prompts" in done.stdout


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_wrong_encoder_fails_and_the_part_is_named(check, tiny_model, monkeypatch, precision):
    monkeypatch.setitem(clip.ACTIVATIONS, "quick_gelu", torch.relu)
    done = check(tiny_model, "--precision", precision)
    assert done.exit_code == 1
    assert re.search(r"too large in: (start row, )?CLIP-L\.", done.stderr)


def noisy_vectors(count, seed, scale=1.0):
    """Exact vectors, and two sides' versions of them. As on trained weights, two channels hold most of the error."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    spread = torch.tensor([20.0, 10.0] + [1.0] * 62) * (0.4 * draw(count, 1)).exp() * 1e-4
    exact = draw(count, 64)
    return exact + scale * spread * draw(count, 64), exact + spread * draw(count, 64), exact


def test_an_equally_good_pooled_vector_passes_where_a_plain_factor_would_often_fail():
    errors = [comparison.half_precision_error("pooled", *noisy_vectors(32, seed)) for seed in range(300)]
    assert sum(error.ours > 1.1 * error.theirs for error in errors) > 50
    assert not any(error.too_large and not error.in_doubt for error in errors)
    for seed in (seed for seed, error in enumerate(errors) if error.in_doubt):
        assert not comparison.half_precision_error("pooled", *noisy_vectors(256, seed)).too_large


def test_more_prompts_show_a_pooled_error_that_is_half_as_large_again():
    errors = [comparison.half_precision_error("pooled", *noisy_vectors(256, seed, 1.5)) for seed in range(50)]
    assert sum(error.too_large for error in errors) >= 48


def test_one_wrong_pooled_vector_cannot_hide_behind_the_spread_that_it_causes():
    for seed in range(50):
        ours, theirs, exact = noisy_vectors(32, seed)
        ours[seed % 32] *= 1.1
        error = comparison.half_precision_error("pooled", ours, theirs, exact)
        assert error.too_large and not error.in_doubt


@pytest.mark.parametrize("part", ["pooled", "CLIP-L"])
def test_an_overflow_in_diffusers_does_not_let_every_error_pass(part):
    ours, theirs, exact = noisy_vectors(32, 0)
    theirs[3, 5] = torch.nan
    assert not comparison.half_precision_error(part, ours, theirs, exact).too_large
    assert comparison.half_precision_error(part, 1.1 * ours, theirs, exact).too_large


def test_a_doubtful_pooled_error_is_settled_on_more_prompts(check, tiny_model, monkeypatch):
    plain, counts = comparison.half_precision_error, []

    def judge(part, ours, theirs, exact):
        if part != "pooled":
            return plain(part, ours, theirs, exact)
        counts.append(len(ours))
        _, theirs, exact = noisy_vectors(len(ours), 0)
        return plain(part, exact + 1.5 * (theirs - exact).roll(1, 0), theirs, exact)

    monkeypatch.setattr(comparison, "half_precision_error", judge)
    monkeypatch.setenv("HACHIMIMT_THREADS", "1")
    with LikeCublas():  # many times faster than a CPU that emulates bf16
        done = check(tiny_model, "--precision", "bf16", "--batch-size", 32)
    assert counts == [32, 256]
    assert done.exit_code == 1
    assert "256 prompts" in done.stdout and "too large in: pooled." in done.stderr


def test_pooling_one_prompt_at_the_wrong_row_fails_in_half_precision(check, tiny_model, monkeypatch):
    end_rows = clip.Tower.end_rows
    monkeypatch.setattr(clip.Tower, "end_rows", lambda *given: end_rows(*given).clamp(min=1))  # wrong for "" alone
    done = check(tiny_model, "--precision", "bf16")
    assert done.exit_code == 1
    assert "too large in: pooled." in done.stderr


def test_a_quantized_encoder_is_measured_but_has_no_limit_of_its_own(check, tiny_model):
    done = check(tiny_model, "--quantize", "int8", "--backend", "torch")
    assert done.exit_code == 0, (done.output, done.exception)
    assert 1e-3 < float(re.search(r"pooled +(\S+) +\S+ +none", done.stdout)[1]) < 0.1


@pytest.mark.parametrize(
    ("family", "loose"), [("qwen-image", False), ("qwen-image", True), ("z-image", False), ("sd3", False)]
)
def test_the_memory_that_is_asked_for_is_what_the_reference_takes(
    check, family_model, tmp_path, monkeypatch, family, loose
):
    model = tokenizer = family_model(family)
    if loose:
        save_file(tensors_of(model / "text_encoder"), model := tmp_path / "encoder.safetensors")
    parts = reference(model, tokenizer=tokenizer).pipeline.components.values()
    taken = sum(weight.nbytes for part in parts if isinstance(part, torch.nn.Module) for weight in part.parameters())

    def engine(*_):
        raise NotImplementedError

    monkeypatch.setattr(comparison, "Engine", engine)
    monkeypatch.setattr(comparison, "available_memory", lambda: taken - 1)
    assert "Use a larger machine" in check(model, "--tokenizer", tokenizer).stderr
    monkeypatch.setattr(comparison, "available_memory", lambda: taken)
    with pytest.raises(NotImplementedError):
        comparison.compare(ModelOptions(model=model, tokenizer=tokenizer))


def test_the_real_qwen_images_reference_is_counted_with_its_vision_model_and_output_layer(
    family_model, family_configs, tmp_path
):
    model = shutil.copytree(family_model("qwen-image"), tmp_path / "model")
    checkpoint = opened(model)
    shutil.copyfile(family_configs / "qwen-image/text_encoder/config.json", model / "text_encoder/config.json")
    assert reference_bytes(checkpoint) == pytest.approx(33.2e9, rel=0.002)


def test_the_chat_template_comes_with_a_model_from_the_hub(check, hub, family_model):  # noqa: F811
    shutil.rmtree(hub.folder)
    shutil.copytree(family_model("z-image"), hub.folder)
    done = check("studio/model", "--precision", "fp32", "--max-length", 32)
    assert_passes(done)
    assert "Model: studio/model (random weights)\nFamily: z-image\n" in done.stdout
    assert "tokenizer/chat_template.jinja" in hub.fetched


def test_a_tokenizer_without_the_chat_template_that_diffusers_needs_is_bad_input(check, family_model, tmp_path):
    model = shutil.copytree(family_model("z-image"), tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    done = check(model, "--max-length", 32)
    assert done.exit_code == 2
    assert "chat_template.jinja" in done.stderr and "Running hachimi" not in done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("family", ["flux1", "z-image", "qwen-image"])
def test_the_other_families_pass_on_a_gpu(check, family_model, family):
    assert_passes(check(family_model(family), "--max-length", 48))


def test_a_missing_model_is_bad_input(check, tmp_path):
    done = check(tmp_path / "absent.safetensors")
    assert done.exit_code == 2
    assert "does not exist" in done.stderr


def test_diffusers_does_not_let_bitsandbytes_ask_the_hub_for_a_kernel(tiny_model):
    script = """
import sys, torch
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.check.reference import Reference
from hachimi_ray.options import ModelOptions

def report(event, arguments):
    if event == "import" and arguments[0] == "bitsandbytes.backends.cpu.ops":
        print("kernels hidden:", sys.modules.get("kernels", "absent") is None)

sys.addaudithook(report)
Reference(open_checkpoint(ModelOptions(model=sys.argv[1])), torch.float32, "cpu")
"""
    assert subprocess.check_output([sys.executable, "-c", script, tiny_model], text=True) == "kernels hidden: True\n"
