import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from hachimi_ray import Encoder, QuantizationConfig, Quantizer
from hachimi_ray.encoder.backends.fp8 import Fp8Tower
from hachimi_ray.quantization.fp8 import has_fp8_units
from tests.conftest import ROOT
from tests.quantization.conftest import PROMPTS, relative

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
LIMITS = [("int8", 0.03), ("int4", 0.2), ("fp8", 0.08)]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("check", ["interpret", "compile"])
def test_the_fp8_kernels_agree_with_torch_and_compile_for_ada_and_hopper(tiny_model, tmp_path, check):
    environment = os.environ | {"TRITON_INTERPRET": str(int(check == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.quantization.interpreted_fp8", check, str(tiny_model)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_gpu
@pytest.mark.parametrize(("method", "limit"), LIMITS)
@pytest.mark.parametrize("rows", [1, 17, 200])
def test_a_layer_of_awkward_shape_runs_on_the_gpu(method, limit, rows):
    layer, x = nn.Linear(37, 43).cuda().half(), torch.randn(rows, 37).cuda().half()
    exact = layer(x)
    assert relative(Quantizer(QuantizationConfig(method)).quantize(layer)(x), exact) < limit


@needs_gpu
@pytest.mark.parametrize(("method", "limit"), LIMITS)
def test_a_quantized_encoder_is_close_on_the_gpu(tiny_model, method, limit):
    exact, encoder = Encoder.load(tiny_model).encode(PROMPTS), Encoder.load(tiny_model, quantize=method)
    assert relative(encoder.encode(PROMPTS).text_embeds[:, 1:], exact.text_embeds[:, 1:]) < limit
    if method == "fp8" and has_fp8_units(torch.device("cuda")):
        assert all(isinstance(tower, Fp8Tower) for tower in encoder._engine._runner.backend.towers)
