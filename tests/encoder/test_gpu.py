import gc
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hachimi_ray import Encoder
from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.encoder.backends import cuda_gelu, cuda_sharing
from hachimi_ray.encoder.backends.cuda import Kernels
from hachimi_ray.encoder.backends.runners import CudaRunner
from hachimi_ray.encoder.quantize.samples import BUILT_IN
from tests.encoder.test_trained import ACTIVATIONS, assert_engine_as_accurate, model  # noqa: F401
from tests.encoder.towers import PROMPTS, error
from tests.reference import reference_encode, reference_pipeline, worst_row_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def memory_limit():
    def limit(size):
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info()[1]))

    torch.cuda.empty_cache()
    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def numbered_windows(engine, count):
    return engine.windower([f"{n} foxes" for n in range(count)]).ids


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_gpu_errs_at_most_a_tenth_more_than_diffusers_on_it(tiny_model, precision, dtype):
    exact = reference_encode(reference_pipeline(tiny_model), PROMPTS)
    theirs = reference_encode(reference_pipeline(tiny_model, dtype=dtype).to("cuda"), PROMPTS)
    out = Encoder.load(tiny_model, precision=precision).encode(PROMPTS)
    assert error(out.text_embeds, exact[0]) <= 1.1 * error(theirs[0], exact[0])
    assert error(out.pooled_text_embeds, exact[1]) <= 1.1 * error(theirs[1], exact[1])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("gelu_by", ["cuBLAS", "Triton"])
def test_so_it_does_on_trained_weights(model, monkeypatch, gelu_by, precision, activation):  # noqa: F811
    if (gelu_by, activation) == ("Triton", "quick_gelu"):
        pytest.skip("quick_gelu has one kernel")
    monkeypatch.setattr(cuda_gelu, "_MARGIN", math.inf if gelu_by == "Triton" else 0)
    folder = model(activation, 12)
    engine = Encoder.load(folder, precision=precision, batch_size=len(BUILT_IN))._engine
    assert_engine_as_accurate(engine, folder, len(BUILT_IN))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [76, 7296])
def test_the_triton_matmuls_agree_with_torch_at_big_gs_size(dtype, rows):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU is older than Ampere")
    from hachimi_ray.encoder.backends import cuda_kernels

    linear = torch.nn.Linear(1280, 5120, device="cuda", dtype=dtype).requires_grad_(False)
    x = torch.randn(rows, 1280, device="cuda", dtype=dtype)
    exact = F.gelu(F.linear(x.double(), linear.weight.double(), linear.bias.double()))
    for tile in cuda_kernels.TILES:
        ours = cuda_kernels.linear_gelu(x, linear, tile).double()
        torch.testing.assert_close(ours, exact, rtol=torch.finfo(dtype).eps, atol=5e-5)


def test_int8_storage_is_the_same_from_the_gpu_as_from_the_host(tiny_model):
    engine = Encoder.load(tiny_model, batch_size=16)._engine
    ids = numbered_windows(engine, 40)
    out = engine.encode_int8(ids)
    assert all(map(torch.equal, out[:4], out.staged(*engine.encode_windows(ids))))


@pytest.mark.parametrize(("options", "limit"), [({}, 1e-2), ({"precision": "bf16"}, 5e-2), ({"quantize": "fp8"}, 0.15)])
def test_shared_prefixes_pass_the_self_test_and_change_no_result(tiny_model, monkeypatch, options, limit):
    monkeypatch.setattr(
        cuda_sharing, "_seconds", lambda run, ids, rows: 0.5 if rows else 1
    )  # a tiny model gains nothing
    engine = Encoder.load(tiny_model, batch_size=32, **options)._engine
    ids = engine.windower([f"{n % 3} masterpiece, best quality, absurdres, {n} foxes" for n in range(90)]).ids
    assert engine._runner._sharing.rows(torch.from_numpy(ids[::3].copy()), 32)
    shared = engine.encode_windows(ids)
    engine._runner._sharing = None
    assert max(map(worst_row_error, shared, engine.encode_windows(ids))) < limit


def test_tritons_kernels_are_in_use_from_ampere_on(tiny_model):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU is older than Ampere")
    for tower in Encoder.load(tiny_model)._engine._runner.backend.towers:
        assert set(tower.blocks[0].kernels).isdisjoint(Kernels())


def test_threads_with_batches_of_every_size_get_their_own_results(tiny_model):
    engine = Encoder.load(tiny_model, batch_size=16)._engine
    ids = numbered_windows(engine, 820)
    expected = torch.cat([engine.encode_windows(ids[n : n + 1])[0] for n in range(len(ids))])
    with ThreadPoolExecutor(6) as pool:
        parts = list(pool.map(engine.encode_windows, np.split(ids, np.cumsum(range(1, 40)))))
    assert worst_row_error(torch.cat([text for text, _ in parts]), expected) < 1e-2


def test_a_model_keeps_its_graphs_while_many_others_are_loaded_and_dropped(tiny_model):
    kept = Encoder.load(tiny_model, batch_size=2)._engine
    ids = numbered_windows(kept, 2)
    expected = kept.encode_windows(ids)
    for _ in range(33):
        runner = CudaRunner(kept._runner.backend, kept.device, torch.tensor(ids[0]))
        runner.prepare(1)
        assert runner._capture not in (None, kept._runner._capture, kept._runner._compute, kept._runner._copy)
        del runner
    gc.collect()
    torch.cuda.empty_cache()
    assert all(map(torch.equal, kept.encode_windows(ids), expected))


def test_a_batch_too_large_for_the_gpu_is_halved(tiny_model, memory_limit):
    memory_limit(torch.cuda.memory_reserved() + (400 << 20))
    engine = Encoder.load(tiny_model, batch_size=8192)._engine
    ids = numbered_windows(engine, 9000)
    text, _ = engine.encode_windows(ids)
    assert engine.batch_size < 8192
    assert worst_row_error(text[-3:], engine.encode_windows(ids[-3:])[0]) < 1e-2


def test_the_full_size_model_fits_what_cuda_leaves_of_4_gb(tmp_path, memory_limit):
    memory_limit(torch.cuda.memory_reserved() + (3 << 30))
    engine = Encoder.load(generate_checkpoint(tmp_path, size="full"), batch_size=32)._engine
    assert engine.encode_windows(numbered_windows(engine, 200))[0].shape == (200, 77, 2048)
    assert engine.batch_size == 32
