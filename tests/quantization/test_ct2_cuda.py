"""Which device CTranslate2 runs on, with fake GPUs."""

import contextlib
import dataclasses
import functools
import os
from types import SimpleNamespace
from unittest import mock

import ctranslate2
import pytest
import torch

from hachimi_ray.batch import context
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster.connect import forwarded_environment
from hachimi_ray.cluster.encoder_setup import refuse_idle_gpu
from hachimi_ray.cluster.sizing import Nodes, Pool
from hachimi_ray.encoder.backends import ct2_cuda
from hachimi_ray.encoder.backends.ct2_cuda import ct2_device
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.errors import HachimiError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions, RunOptions
from hachimi_ray.serve.options import ServeOptions
from tests.encoder.test_engine import spec_of
from tests.encoder.towers import some_ids

FORCED, VISIBLE = {"HACHIMIMT_FORCE_CT2_CUDA": "1"}, {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def machine(monkeypatch):
    """A machine with a GPU. `torch_cuda` is None where torch can't use it. Returns torch's device."""

    def build(torch_cuda, environment, cublas=True):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(ct2_cuda.probe, "cuda_device_count", lambda: int(bool(torch_cuda)))
        monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 1)
        monkeypatch.setattr(ct2_cuda, "CUBLAS", "libm.so.6" if cublas else "libcublas.so.0")
        return torch.device("cuda" if torch_cuda else "cpu")

    return build


@pytest.mark.parametrize(
    ("torch_cuda", "environment", "expected"),
    [
        ("12.6", {}, "cuda"),
        ("13.0", {}, "cpu"),
        ("13.0", VISIBLE, "cpu"),
        ("13.0", FORCED, "cuda"),
        (None, {}, "cpu"),
        (None, VISIBLE, "cuda"),
        (None, {"CUDA_VISIBLE_DEVICES": ""}, "cpu"),
        (None, VISIBLE | {"HACHIMIMT_GPUS_FROM_RAY": "1"}, "cpu"),
        (None, FORCED | {"HACHIMIMT_GPUS_FROM_RAY": "1"}, "cuda"),
        (None, {"HACHIMIMT_FORCE_CT2_CUDA": "0"}, "cpu"),
    ],
)
def test_a_gpu_needs_cuda_12_in_torch_or_the_users_word(machine, monkeypatch, torch_cuda, environment, expected):
    device = machine(torch_cuda, environment)
    before = dict(os.environ)
    assert ct2_device(device) == expected
    assert dict(os.environ) == before
    assert ct2_device(machine(torch_cuda, environment, cublas=False)) == "cpu"
    machine(torch_cuda, environment)
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 0)
    assert ct2_device(device) == "cpu"


def test_the_users_word_reaches_workers(machine):
    machine(None, VISIBLE)
    assert ct2_device(machine(None, VISIBLE | forwarded_environment(cpu_only=False))) == "cuda"


@pytest.mark.parametrize(("environment", "cause"), [({}, "torch is built for CUDA 13.0"), (FORCED, "libcublas.so.0")])
def test_on_a_mismatch_the_whole_encoder_runs_on_the_cpu_and_says_why(machine, tiny_model, caplog, environment, cause):
    profile = dataclasses.replace(detect_hardware_profile(gpu_share=0), has_cuda=True, gpu_name="L4", batch_size=96)
    machine("13.0", environment, cublas=False)
    engine = Engine(spec_of(tiny_model, backend="ctranslate2"), profile)
    assert (engine.device.type, engine.profile.gpu_name) == ("cpu", None)
    assert engine.profile == detect_hardware_profile(gpu_share=0)
    assert engine.encode_windows(some_ids(tiny_model, 2).numpy())[0].shape == (2, 77, 192)
    assert cause in caplog.text


def test_an_actor_refuses_to_hold_a_gpu_that_it_would_not_use(machine):
    machine("13.0", {})
    with pytest.raises(HachimiError, match=r"built for CUDA 13\.0\. Pass --gpus-per-replica 0"):
        refuse_idle_gpu("ctranslate2", 0.5, "replica")
    refuse_idle_gpu("ctranslate2", 0, "actor")
    refuse_idle_gpu("torch", 1, "actor")
    machine("12.6", {})
    refuse_idle_gpu("ctranslate2", 1, "actor")


@pytest.mark.ray
@pytest.mark.parametrize(("torch_cuda", "gpus"), [("12.6", 1), ("13.0", 0)])
def test_a_driver_without_a_gpu_sizes_jobs_and_servers_by_what_a_gpu_node_says(
    machine, monkeypatch, tiny_model, torch_cuda, gpus
):
    import ray

    from hachimi_ray.serve import app

    def on_a_gpu_node(function, environment):
        machine(torch_cuda, {})
        with mock.patch.dict(os.environ):
            answer = function(environment)
        machine(None, {})
        return answer

    def remote(num_gpus, **options):
        assert num_gpus == 1
        return lambda function: SimpleNamespace(remote=functools.partial(on_a_gpu_node, function))

    machine(None, {})
    head = app.head_actor(Pool(1, 1, 1, 1, 0), embedded=True)  # made with the real ray.remote
    monkeypatch.setattr(app, "head_actor", lambda pool, embedded: head)
    monkeypatch.setattr(ray, "remote", remote)
    monkeypatch.setattr(ray, "get", lambda answer: answer)
    monkeypatch.setattr(ray, "available_resources", lambda: {"GPU": 1})
    monkeypatch.setattr(context.Session, "start", lambda self: None)
    for module in (context, app):
        monkeypatch.setattr(module, "cluster_nodes", lambda: ([Nodes(4, 0), Nodes(8, 1)], []))
    options = ModelOptions(model=tiny_model, backend="ctranslate2")
    job, size = context.Session(RunOptions(), [], contextlib.ExitStack()), open_checkpoint(options).size
    assert job.pool(size, "torch").gpus == 1
    assert job.pool(size, "ctranslate2").gpus == gpus
    assert job.environment.get("CUDA_VISIBLE_DEVICES") == (None if gpus else "")
    server = app.application(options, ServeOptions(), embedded=False)
    assert server._bound_deployment.ray_actor_options["num_gpus"] == gpus
