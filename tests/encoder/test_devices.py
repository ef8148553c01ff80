"""What is chosen for a GPU: the attention kernel, the CLIP encoders' precision, and fp8 on cards without its units."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import _cur_sdpa_kernel_backends

from hachimi_ray import Encoder
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder import calibrate
from hachimi_ray.encoder.backends import cuda_sharing
from hachimi_ray.encoder.backends.cuda import FusedTower
from hachimi_ray.encoder.backends.cuda_sharing import Sharing
from hachimi_ray.encoder.backends.load import DTYPES, load_backend
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.encoder.sizing import precision_of
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from testbed.cublas import LikeCublas
from tests.encoder.fake_gpu import GPU, FakeGpu, run_streams_at_once
from tests.quantization.conftest import relative

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

CPU = torch.device("cpu")
PROMPTS = ["a lighthouse", "", "two children flying a kite on a windy beach"]


def described(model, **options):
    options = ModelOptions(model=model, **options)
    checkpoint = open_checkpoint(options)
    return resolve_spec(options, checkpoint), checkpoint


def backend_on(device, spec, checkpoint):
    return load_backend(spec, checkpoint, device, DTYPES[precision_of(spec, device)], 1)


def ids_of(spec, checkpoint):
    return torch.from_numpy(checkpoint.windower(None, None)(PROMPTS).ids)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd3", "wan", "z-image", "qwen-image"])
@torch.no_grad()
def test_no_attention_is_left_to_cudnn_and_no_setting_of_the_process_is_touched(family_model, family, monkeypatch):
    spec, checkpoint = described(family_model(family), precision="fp32", max_length=61)
    ids = ids_of(spec, checkpoint)
    wanted = backend_on(CPU, spec, checkpoint)(ids)
    for name in ("cudnn", "flash", "mem_efficient", "math"):
        monkeypatch.delattr(torch._C, f"_set_sdp_use_{name}")
    with FakeGpu(monkeypatch) as gpu:
        got = backend_on(GPU, spec, checkpoint)(ids)
    assert gpu.efficient_calls and not gpu.planned
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sd15", {}),
        ("sd3 without T5", {"max_length": 80, "apply_lg_attn_mask": True}),
        ("flux1", {"max_length": 80, "apply_t5_attn_mask": True}),
        *((name, {"max_length": 48}) for name in ("flux2-klein", "krea2", "anima", "chroma")),
    ],
)
def test_a_gpus_engine_passes_its_self_test_and_gives_what_a_cpus_does(
    family_model, tmp_path, family, options, monkeypatch
):
    model = family_model(family.split()[0])
    if "without" in family:  # its windows are longer than CLIP's, and yet it runs in graphs
        model = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*_3"))
        (model / "model_index.json").write_text(json.dumps({"_class_name": "StableDiffusion3Pipeline"}))
    spec, checkpoint = described(model, precision="fp32", batch_size=8, **options)
    profile, tags = detect_hardware_profile(cpus=1, gpu_share=0), "masterpiece, best quality, highly detailed, "
    ids = checkpoint.windower()([*PROMPTS, *(f"{tags}{n} kites" for n in range(12))]).ids
    wanted, asked, rows = Engine(spec, profile).encode(ids, "float32"), [], Sharing.rows
    monkeypatch.setattr(cuda_sharing, "_seconds", lambda run, ids, rows: 1 if rows else 2)
    run_streams_at_once(monkeypatch)
    with FakeGpu(monkeypatch):
        engine = Engine(spec, replace(profile, has_cuda=True))
        monkeypatch.setattr(Sharing, "rows", lambda *arguments: asked.append(rows(*arguments)) or asked[-1])
        got = engine.encode(ids, "float32")
    assert any(asked) == bool(checkpoint.towers) and bool(engine._runner._graphs) == (not checkpoint.language)
    for name in wanted:
        torch.testing.assert_close(list(got[name]), list(wanted[name]), rtol=1e-4, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("family", ["sd3", "wan", "z-image", "qwen-image"])
def test_changing_shapes_from_several_threads_never_reach_cudnn_on_a_gpu(family_model, family):
    before, prompts = _cur_sdpa_kernel_backends(), [["a kite " * n] * n for n in range(1, 13)]
    encoder, exact = Encoder.load(family_model(family)), Encoder.load(family_model(family), precision="fp32")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        encoder.encode(PROMPTS)  # the profiler sees only this thread
    kernels = [event.key for event in profile.key_averages() if "attention" in event.key]
    assert kernels and not any("cudnn" in name for name in kernels)
    with ThreadPoolExecutor(4) as pool:
        for some, got in zip(prompts, pool.map(encoder.encode, prompts), strict=True):
            assert relative(got.text_embeds, exact.encode(some).text_embeds) < 0.03
    assert _cur_sdpa_kernel_backends() == before


@pytest.mark.slow
@pytest.mark.parametrize("family", ["flux1", "sd3"])
@torch.no_grad()
def test_clip_beside_t5_has_the_error_of_fp16_on_a_gpu_unless_bf16_is_asked_for(family_model, family, monkeypatch):
    pooled, identities = {}, set()
    for precision in ("fp32", "fp16", "bf16", "auto"):
        spec, checkpoint = described(family_model(family), precision=precision, max_length=16)
        ids = ids_of(spec, checkpoint)
        with FakeGpu(monkeypatch), LikeCublas():
            text, pooled[precision] = backend_on(GPU, spec, checkpoint)(ids)
        if precision == "bf16":
            t5_rows = text[:, -16:]
        identities.add(spec.identity)
    assert torch.equal(pooled["auto"], pooled["fp16"]) and torch.equal(text[:, -16:], t5_rows)
    assert relative(pooled["auto"], pooled["fp32"]) < relative(pooled["bf16"], pooled["fp32"]) / 4
    assert len(identities) == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd15", "flux1", "sd3"])
def test_every_familys_clip_runs_fused_on_a_gpu(family_model, family, monkeypatch):
    exact, checkpoint = described(family_model(family), precision="fp32", max_length=None if family == "sd15" else 16)
    ids = ids_of(exact, checkpoint)
    wanted = backend_on(CPU, exact, checkpoint)(ids)
    with FakeGpu(monkeypatch, (7, 0)), LikeCublas():  # too old for Triton, whose kernels have tests of their own
        backend = backend_on(GPU, replace(exact, options=replace(exact.options, precision="fp16")), checkpoint)
        got = backend(ids)
    assert backend.towers and all(isinstance(tower, FusedTower) for tower in backend.towers)
    assert all(relative(*pair) < 5e-3 for pair in zip(got, wanted, strict=True))


@needs_gpu
@pytest.mark.parametrize("family", ["flux1", "sd3"])
def test_clip_beside_t5_errs_far_less_than_in_bf16_on_a_gpu(family_model, family):
    exact, bf16, auto = (
        Encoder.load(family_model(family), precision=precision).encode(PROMPTS).pooled_text_embeds
        for precision in ("fp32", "bf16", "auto")
    )
    assert relative(auto, exact) < relative(bf16, exact) / 4


@pytest.mark.slow
@torch.no_grad()
def test_fp8_has_one_identity_and_the_same_values_on_cards_with_and_without_its_units(tiny_model, monkeypatch):
    monkeypatch.setattr(calibrate, "_this_machine", lambda: (GPU, 1))
    a10g, l4 = (8, 6), (8, 9)
    specs, outputs = [], []
    for capability in (a10g, l4):
        # The stand-in's tensors are on the CPU, which has torch's fp8 matmul too.
        monkeypatch.setattr("hachimi_ray.quantization.fp8.has_fp8_units", lambda _, own=capability: own == l4)
        with FakeGpu(monkeypatch, capability) as gpu:
            spec, checkpoint = described(tiny_model, quantize="fp8", precision="fp32")
            specs.append(spec)
            outputs.append(backend_on(GPU, specs[0], checkpoint)(ids_of(spec, checkpoint)))
        assert bool(gpu.half_products) == (capability == a10g)
    assert [(spec.method, spec.identity) for spec in specs] == [("fp8", specs[1].identity)] * 2
    assert all(relative(*pair) < 1e-3 for pair in zip(*outputs, strict=True))


@needs_gpu
def test_fp8_without_its_units_gives_the_sums_of_the_cpu_on_a_gpu(monkeypatch):
    from hachimi_ray.quantization.fp8 import Fp8Linear

    torch.manual_seed(0)
    layer = Fp8Linear.from_float(torch.randn(43, 1280), torch.randn(43))
    x = (torch.randn(200, 1280) * 100).clamp_(-448, 448).to(torch.float8_e4m3fn).float()
    x[:, 0] = 448  # so that no device rounds the inputs again
    wanted, native = layer(x), layer.cuda()(x.cuda()).cpu()
    monkeypatch.setattr("hachimi_ray.quantization.fp8.has_fp8_units", lambda device: False)
    assert relative(layer(x.cuda()).cpu(), wanted) < 1e-5
    assert relative(native, wanted) < 1e-3  # fp8 units add with fewer bits
