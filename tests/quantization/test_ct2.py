import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hachimi_ray import Encoder, HachimiError
from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends import ct2
from hachimi_ray.encoder.backends.ct2_convert import convert
from hachimi_ray.encoder.backends.load import load_backend
from hachimi_ray.encoder.calibrate import Trial, candidate_backends, choose_backend
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.models.encoders import Encoders
from hachimi_ray.models.loading import load_model
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip_windows import ClipWindower
from tests.quantization.conftest import PROMPTS, relative

ctranslate2 = pytest.importorskip("ctranslate2")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ctranslate2"


def opened(model, **options):
    options = ModelOptions(model=model, backend="ctranslate2", **options)
    checkpoint = open_checkpoint(options)
    return resolve_spec(options, checkpoint), checkpoint


def load(spec, checkpoint, threads=1):
    return load_backend(spec, checkpoint, CPU, torch.float32, threads)


@pytest.mark.slow
@pytest.mark.parametrize(("refiner", "layer"), [(False, -1), (False, -2), (False, -3), (True, -2)])
def test_float32_gives_what_torch_does(tmp_path, refiner, layer):
    spec, checkpoint = opened(generate_checkpoint(tmp_path / "model", refiner=refiner), layer=layer)
    ids = torch.tensor(ClipWindower(checkpoint.tokenizers)(PROMPTS).ids)
    exact = Encoders([load_model(each, torch.float32, CPU) for each in checkpoint.towers])(ids)
    assert max(map(relative, load(spec, checkpoint)(ids), exact)) < 1e-5


def test_int8_leaves_the_embeddings_and_the_identity_projection_in_float(tiny_model, tmp_path):
    tower = load_model(opened(tiny_model)[1].towers[0], torch.float32, CPU)
    for block in tower.layers():  # blocks that add nothing, so that only those two could err
        for parameter in (*block.out.parameters(), *block.fc2.parameters()):
            parameter.zero_()
    convert(tower, None, tmp_path / "converted")
    generator = ctranslate2.Generator(str(tmp_path / "converted"), compute_type="int8_float32")
    ids = torch.arange(77)[None]
    hidden = torch.from_numpy(np.array(generator.forward_batch(ids.tolist())))
    assert relative(hidden[:, 1:], tower.embed(ids)) < 1e-6


def test_int8_runs_in_int8_with_the_threads_given(tiny_model, monkeypatch):
    spec, checkpoint = opened(tiny_model, quantize="int8")
    generator, threads = ctranslate2.Generator, []
    monkeypatch.setattr(
        ctranslate2, "Generator", lambda *a, **k: threads.append(k["intra_threads"]) or generator(*a, **k)
    )
    assert {tower.generator.compute_type for tower in load(spec, checkpoint, 3).towers} == {"int8_float32"}
    assert threads == [3, 3]
    assert 0.003 < spec.fidelity["error"] < 0.04


def test_actors_that_start_together_convert_once(tiny_model, monkeypatch, cache):
    spec, checkpoint = opened(tiny_model)
    calls = []
    monkeypatch.setattr(ct2, "convert", lambda tower, *rest: calls.append(tower.config.name) or convert(tower, *rest))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: load(spec, checkpoint), range(4)))
    assert calls == ["clip_l", "clip_g"]
    assert [path.name[:32] for path in cache.iterdir() if path.is_dir()] == [spec.identity]


def test_a_failed_conversion_leaves_nothing_and_a_damaged_one_says_what_to_do(tiny_model, monkeypatch, cache):
    spec, checkpoint = opened(tiny_model)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ct2, "convert", lambda *_: 1 / 0)
        load(spec, checkpoint)
    assert not any(path.is_dir() for path in cache.iterdir())
    load(spec, checkpoint)
    os.truncate(next(cache.glob("*/clip_g/model.bin")), 1000)
    with pytest.raises(HachimiError, match="Delete that folder"):
        load(spec, checkpoint)


def test_the_cache_drops_only_conversions_that_are_old_and_beyond_the_last_three(tiny_model):
    spec, _ = opened(tiny_model)
    folders = [ct2.converted(replace(spec, identity=str(n)), []) for n in range(5)]
    os.utime(folders[1], (0, 0))
    ct2.converted(spec, [])
    assert [folder.exists() for folder in folders] == [True, False, True, True, True]


def test_a_token_id_beyond_the_table_is_refused(tiny_model):
    with pytest.raises(HachimiError, match="token id"):
        load(*opened(tiny_model))(torch.full((1, 2, 77), 10**6))


@pytest.fixture
def not_x86(monkeypatch):
    monkeypatch.setattr("hachimi_ray.encoder.calibrate.has_onednn", lambda: False)


def test_auto_keeps_torch_where_it_has_fast_int8_kernels(monkeypatch):
    monkeypatch.setattr("hachimi_ray.encoder.calibrate.has_onednn", lambda: True)
    assert candidate_backends(ModelOptions(), "int8", CPU) == ["torch"]


def test_elsewhere_auto_tries_ctranslate2_for_int8_on_a_cpu(not_x86):
    assert candidate_backends(ModelOptions(), "int8", CPU) == ["torch", "ctranslate2"]
    assert candidate_backends(ModelOptions(), "int4", CPU) == ["torch"]
    assert candidate_backends(ModelOptions(), "int8", torch.device("cuda")) == ["torch"]
    assert candidate_backends(ModelOptions(precision="bf16"), "int8", CPU) == ["torch"]


@pytest.mark.parametrize(
    ("seconds", "max_error", "chosen"),
    [(0.98, None, "torch"), (0.96, None, "ctranslate2"), (0.5, 0.05, "ctranslate2"), (0.5, 0.04, "torch")],
)
def test_ctranslate2_is_chosen_only_if_clearly_faster_and_within_max_error(seconds, max_error, chosen):
    torchs = SimpleNamespace(backend="torch", fidelity={"error": 0.02})
    theirs = SimpleNamespace(backend="ctranslate2", fidelity={"error": 0.05})
    assert choose_backend([Trial(torchs, 1), Trial(theirs, seconds)], max_error).backend == chosen


@pytest.mark.slow
def test_the_chosen_back_end_is_the_one_that_runs_and_is_reported(tiny_model, not_x86, monkeypatch, tmp_path):
    monkeypatch.setenv("HACHIMIMT_CACHE", str(tmp_path))  # which has no calibration
    clock = iter([0, 10, 10, 11, 11, 12])  # torch takes ten times as long
    monkeypatch.setattr("hachimi_ray.encoder.calibrate.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    encoder = Encoder.load(tiny_model, quantize="int8")
    assert encoder._engine.spec.fidelity["backend"] == "ctranslate2"
    assert encoder.identity == Encoder.load(tiny_model, quantize="int8", backend="ctranslate2").identity


def test_without_ctranslate2_auto_takes_torch_and_asking_for_it_is_refused(tiny_model, not_x86, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    assert candidate_backends(ModelOptions(), "int8", CPU) == ["torch"]
    with pytest.raises(HachimiError, match="pip install ctranslate2"):
        Encoder.load(tiny_model, backend="ctranslate2")
