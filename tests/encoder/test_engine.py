import dataclasses
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder import sizing
from hachimi_ray.encoder.backends.cuda import Kernels, choose_kernels
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.encoder.sizing import resolve_precision
from hachimi_ray.errors import CheckpointError, HachimiError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from tests.encoder.towers import half_towers, some_ids

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def spec_of(model, **options):
    options = ModelOptions(model=model, **{"precision": "fp32", **options})
    return resolve_spec(options, open_checkpoint(options))


def engine_of(model, **options):
    return Engine(spec_of(model, **options), detect_hardware_profile(cpus=1, gpu_share=0))


def edited(model, folder, encoder, key, value):
    shutil.copytree(model, folder / "model")
    file = folder / "model" / encoder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[key].fill_(value)
    save_file(tensors, file)
    return folder / "model"


@pytest.fixture(scope="module")
def ids(tiny_model):
    return some_ids(tiny_model).numpy()


def test_any_number_of_windows_runs_in_batches(tiny_model, ids):
    engine, sizes = engine_of(tiny_model, batch_size=3), []
    text, pooled = engine.encode_windows(ids, on_batch=sizes.append)
    assert sizes == [3, 3, 1]
    assert text.is_contiguous()
    assert (text.shape, pooled.shape, text.dtype) == ((7, 77, 192), (7, 128), torch.float16)
    assert engine.encode_windows(ids[:0])[0].shape == (0, 77, 192)
    backwards = np.broadcast_to(ids.astype(np.int64), ids.shape)[::-1]  # read-only, as Arrow's arrays are
    torch.testing.assert_close(engine.encode_windows(backwards)[0].flip(0), text, atol=1e-4, rtol=2e-3)


@pytest.mark.parametrize(
    ("encoder", "key", "value"),
    [
        ("text_encoder_2", "text_projection.weight", 60000),
        ("text_encoder", "text_model.encoder.layers.0.mlp.fc2.weight", 60000),
    ],
)
def test_an_output_that_overflows_fp16_is_an_error(tiny_model, tmp_path, ids, encoder, key, value):
    with pytest.raises(HachimiError, match="NaN or infinity"):
        engine_of(edited(tiny_model, tmp_path, encoder, key, value)).encode_windows(ids)


def test_one_nan_in_a_late_batch_is_an_error(tiny_model, ids):
    engine = engine_of(tiny_model, batch_size=3)
    backend = engine._runner.backend

    def spoiled(batch):
        text, pooled = backend(batch)
        if len(batch) == 1:
            text[0, 76, 5] = float("nan")
        return text, pooled

    engine._runner.backend = spoiled
    with pytest.raises(HachimiError, match="NaN or infinity"):
        engine.encode_windows(ids)
    assert engine.encode_windows(ids[:6])[0].isfinite().all()


def test_nan_in_clip_ls_unused_last_layer_does_no_harm(tiny_model, tmp_path, ids):
    model = edited(tiny_model, tmp_path, "text_encoder", "text_model.encoder.layers.2.mlp.fc2.bias", float("nan"))
    assert all(map(torch.equal, engine_of(model).encode_windows(ids), engine_of(tiny_model).encode_windows(ids)))


def limit_batches(engine, most, failure):
    backend = engine._runner.backend

    def limited(batch):
        if len(batch) > most:
            raise failure
        return backend(batch)

    engine._runner.backend = limited


@pytest.mark.slow
@pytest.mark.parametrize("failure", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_running_out_of_memory_halves_the_batch_and_loses_nothing(tiny_model, ids, failure, caplog):
    engine, sizes = engine_of(tiny_model, batch_size=6), []
    limit_batches(engine, 4, failure)
    result = engine.encode_windows(ids, on_batch=sizes.append)
    assert (sizes, engine.batch_size) == ([3, 3, 1], 3)
    assert "batches of 3" in caplog.text
    assert all(map(torch.equal, result, engine.encode_windows(ids)))
    torch.testing.assert_close(result, engine_of(tiny_model).encode_windows(ids), atol=1e-4, rtol=2e-3)


def test_no_room_for_one_window_is_an_error_with_advice(tiny_model, ids):
    engine = engine_of(tiny_model)
    limit_batches(engine, 0, torch.OutOfMemoryError())
    with pytest.raises(HachimiError, match="--quantize"):
        engine.encode_windows(ids)


def test_other_failures_are_not_taken_for_lack_of_memory(tiny_model, ids):
    engine = engine_of(tiny_model, batch_size=4)
    limit_batches(engine, 2, RuntimeError("illegal address"))
    with pytest.raises(RuntimeError, match="illegal address"):
        engine.encode_windows(ids)
    assert engine.batch_size == 4


def test_a_node_with_other_weights_is_refused(tiny_model, tmp_path):
    other = edited(tiny_model, tmp_path, "text_encoder_2", "text_projection.weight", 0.5)
    spec = dataclasses.replace(spec_of(tiny_model), options=ModelOptions(model=other))
    with pytest.raises(CheckpointError, match="differs in weights"):
        Engine(spec, detect_hardware_profile(gpu_share=0))


def test_a_loaded_encoder_is_independent_of_its_files(tiny_model, tmp_path, ids):
    shutil.copytree(tiny_model, tmp_path / "model")
    engine = engine_of(tmp_path / "model", precision="fp16")
    before = engine.encode_windows(ids[:1])
    for file in (tmp_path / "model").glob("*/model.safetensors"):
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
    assert all(map(torch.equal, engine.encode_windows(ids[:1]), before))


def test_auto_precision_follows_the_hardware(monkeypatch, caplog):
    monkeypatch.setattr(sizing, "native_bf16", lambda: True)
    assert [resolve_precision("auto", device) for device in (CPU, GPU)] == ["bf16", "fp16"]
    assert resolve_precision("auto", CPU, "ctranslate2") == "fp32"
    monkeypatch.setattr(sizing, "native_bf16", lambda: False)
    assert resolve_precision("auto", CPU) == "fp32"
    assert not caplog.records
    assert resolve_precision("bf16", CPU) == "bf16"
    assert "bf16 is slow on this device" in caplog.text


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_a_language_model_runs_in_bf16_on_a_gpu_that_has_it(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert resolve_precision("auto", GPU, language_model=True) == precision


def test_without_triton_torchs_kernels_are_used_and_the_user_is_told(tiny_model, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "hachimi_ray.encoder.backends.cuda_kernels", None)
    monkeypatch.delattr("hachimi_ray.encoder.backends.cuda_kernels", raising=False)
    assert choose_kernels(half_towers(tiny_model, torch.float16)[0].layers()[0], (9, 0)) == Kernels()
    assert "Triton can't run here" in caplog.text
