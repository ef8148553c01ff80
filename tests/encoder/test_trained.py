"""On trained weights, every half-precision path has at most 1.1 times the error of transformers."""

import functools
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file

from hachimi_ray.encoder.backends.adapted import adapt
from hachimi_ray.encoder.backends.load import DTYPES
from hachimi_ray.encoder.check.comparison import half_precision_error, relative_error
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.quantize.samples import BUILT_IN
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.models.encoders import Encoders
from testbed.cublas import LikeCublas
from tests.checkpoint.test_lora import LINEARS
from tests.encoder.test_adaptation import adaptations_of
from tests.encoder.test_engine import engine_of, spec_of
from tests.encoder.test_kernels import run
from tests.encoder.towers import cpu_towers, fused_backend, half_towers
from tests.encoder.trained import Encoded, fused_encode, transformers_encode, variant_of, windows

pytestmark = pytest.mark.download

ACTIVATIONS = ["gelu", "quick_gelu"]
NO_TRITON = (7, 0)
ON_CPU, INTERPRETED = 8, 2  # prompts


@pytest.fixture(scope="module")
def model(tmp_path_factory, request, gpt2_model):
    """Builds a model for an activation. Four layers keep CPU tests short, and already reveal an inexact GELU."""
    standin, few = gpt2_model(pad="!"), request.config.getoption("--trained-layers")

    @functools.cache
    def model(activation, layers=few):
        return variant_of(standin, tmp_path_factory.mktemp(activation), activation, layers)

    return model


@functools.cache
def transformers(model, precision, count, device="cpu"):
    return transformers_encode(model, windows(model)[:count], DTYPES[precision], device)


def ratios(ours, model, precision, device="cpu"):
    """The ratio of our error to transformers', for the hidden state and for the pooled vector at every row."""
    count = len(ours.hidden)
    theirs, exact = references(model, precision, count, device)
    found = [
        relative_error(ours[part], exact[part][:count]) / relative_error(theirs[part][:count], exact[part][:count])
        for part in (0, 2)
        if ours[part] is not None
    ]
    print("error ratios:", *(f"{ratio:.3f}" for ratio in found))
    return found


def references(model, precision, count, device):
    return transformers(model, precision, max(count, ON_CPU), device), transformers(model, "fp32", max(count, ON_CPU))


def assert_as_accurate(ours, model, precision, device="cpu"):
    assert all(0 < ratio <= 1.1 for ratio in ratios(ours, model, precision, device))


def assert_engine_as_accurate(engine, model, count):
    """An engine gives one pooled vector per prompt, so that is judged as `hachimi check` judges it."""
    text, pooled = engine.encode_windows(windows(model)[:count].numpy())
    assert_as_accurate(Encoded(text[:, 1:], pooled), model, engine.precision, engine.device.type)
    theirs, exact = references(model, engine.precision, count, engine.device.type)
    assert not half_precision_error("pooled", pooled, theirs.pooled, exact.pooled).too_large


def fused(model, towers):
    return fused_encode(fused_backend(towers, NO_TRITON), windows(model)[:ON_CPU])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_fused_layers_with_torchs_kernels(model, precision, activation):
    folder = model(activation)
    assert_as_accurate(fused(folder, half_towers(folder, DTYPES[precision])), folder, precision)


def test_the_tanh_form_of_gelu_would_fail(model):
    towers = half_towers(model("gelu"), torch.float16)
    for block in towers[0].layers():
        block.activation = "gelu_new"  # which cuBLAS fuses
    assert min(ratios(fused(model("gelu"), towers), model("gelu"), "fp16")) > 1.2


@torch.no_grad()
def test_a_lora_that_is_added_to_a_loaded_model_is_about_as_accurate_as_a_merged_one(model, tmp_path):
    folder, lora, tensors = model("gelu"), tmp_path / "lora", {}
    torch.manual_seed(0)
    for name in (f"text_encoder_2.text_model.encoder.layers.{n}.{linear}" for n in range(4) for linear in LINEARS):
        tensors[f"{name}.lora_A.weight"] = 0.05 * torch.randn(8, 3072 if "fc2" in name else 768)
        tensors[f"{name}.lora_B.weight"] = 0.05 * torch.randn(3072 if "fc1" in name else 768, 8)
    save_file(tensors, lora)
    ids, checkpoint = windows(folder)[:4], adaptations_of(spec_of(folder)).resolve([(lora, 1)]).checkpoint
    exact = Encoders(cpu_towers(folder, torch.float32, lora=lora))(ids)[0]
    base, merged = (fused_backend(half_towers(folder, torch.float16, lora=each), NO_TRITON) for each in ((), lora))
    with LikeCublas():
        ours, theirs = adapt(base, checkpoint).backend(ids)[0], merged(ids)[0]
    assert relative_error(ours[:, 1:], exact[:, 1:]) <= 1.25 * relative_error(theirs[:, 1:], exact[:, 1:])
    assert relative_error(ours[:, :1], exact[:, :1]) < 1e-3


@torch.no_grad()
@pytest.mark.parametrize("path", ["fused fp16", "bf16", "int8"])
def test_sharing_a_prefix_adds_no_error(model, path):
    folder, tags = model("gelu"), "score_9, score_8_up, score_7_up, score_6_up, score_5_up, score_4_up, "
    ids = windows(folder, [tags + prompt for prompt in BUILT_IN[:4]])
    exact = transformers_encode(folder, ids, torch.float32)
    if path == "fused fp16":
        backend = fused_backend(half_towers(folder, torch.float16), NO_TRITON)
        with LikeCublas():
            shared, whole = backend(ids, 3 * 76), backend(ids)
    else:
        options = (
            {"precision": "bf16"} if path == "bf16" else {"quantize": "int8", "backend": "torch", "max_error": 100}
        )
        engine = engine_of(folder, batch_size=2, **options)
        shared, (tower,) = engine.encode_windows(ids.numpy()), engine._runner.backend.towers
        assert tower.kept._kept.currsize > 30
        tower.kept = None
        whole = engine.encode_windows(ids.numpy())
    ours, before = (
        torch.tensor([relative_error(text[:, 1:], exact.hidden), relative_error(pooled, exact.pooled)])
        for text, pooled in (shared, whole)
    )
    print(f"{path}, text and pooled: {ours.tolist()} shared, {before.tolist()} whole")
    # Where another shape rounds differently, the error is drawn anew. Four pooled vectors are a small sample.
    assert (ours <= torch.tensor([1.02, 1.2]) * before).all()


@pytest.fixture(scope="module")
def interpreted(model, tmp_path_factory):
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    folder, models = tmp_path_factory.mktemp("interpreted"), {name: str(model(name)) for name in ACTIVATIONS}
    torch.save({"models": models, "ids": windows(model("gelu"))[:INTERPRETED]}, folder / "job.pt")
    run("trained", folder, TRITON_INTERPRET="1")
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_fused_layers_with_tritons_kernels(model, interpreted, precision, activation):
    assert_as_accurate(Encoded(*interpreted[activation, DTYPES[precision]]), model(activation), precision)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_cpus_engine_in_bf16(model, activation):
    folder = model(activation)
    engine = Engine(spec_of(folder, precision="bf16"), detect_hardware_profile(gpu_share=0))
    assert_engine_as_accurate(engine, folder, ON_CPU)
