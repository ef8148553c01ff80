import contextlib
import functools

import httpx2
import pytest

from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.options import ServeOptions
from tests.serve.servers import running


def write_lora(path, seed, rank=2):
    import torch
    from safetensors.torch import save_file

    draw, tensors = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed)), {}
    for encoder, width in ((1, 64), (2, 128)):
        name = f"lora_te{encoder}_text_model_encoder_layers_0_mlp_fc1"
        tensors[f"{name}.lora_down.weight"] = draw(rank, width) / (10 * rank**0.5)
        tensors[f"{name}.lora_up.weight"] = draw(4 * width, rank)
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    return path


def spec_of(options):
    from hachimi_ray.checkpoint.opening import open_checkpoint
    from hachimi_ray.encoder.selection import resolve_spec

    return resolve_spec(options, open_checkpoint(options))


def load_on_cpu(spec, **keywords):
    from hachimi_ray.actor import EncoderActor

    return EncoderActor(spec, gpu_share=0, **keywords)


def load_actor(model, **options):
    return load_on_cpu(spec_of(ModelOptions(model=model, precision="fp32", **options)))


def service_over(actor, **options):
    from hachimi_ray.serve.http.service import Service

    return Service({"default": actor.spec}, lambda spec, **_: actor, ServeOptions(**options), "here")


def service_for(model_options, load=load_on_cpu, **options):
    """What a replica holds after `hachimi serve` with these options. It loads its own models."""
    from hachimi_ray.serve.http.service import Service
    from hachimi_ray.serve.options import named_models, without_model

    model, serving = ModelOptions(**{"precision": "fp32"} | model_options), ServeOptions(**options)
    models = named_models(model if "model" in model_options else without_model(model, serving), serving)
    return Service({name: spec_of(each) for name, each in models.items()}, load, serving, "here")


@contextlib.contextmanager
def api_of(service, digest=None, other_pages=dict):
    """An HTTP client of the API, which runs in this process and without Ray."""
    from hachimi_ray.serve.http.routes import create_api

    with (
        running(create_api(service, lambda: digest, other_pages)) as url,
        httpx2.Client(base_url=url, timeout=120) as http,
    ):
        yield http


def api_over(actor, digest=None, other_pages=dict, **options):
    return api_of(service_over(actor, **options), digest, other_pages)


def api_for(model_options, **options):
    return api_of(service_for(model_options, **options))


@pytest.fixture(scope="session")
def actor(tiny_model):
    return load_actor(tiny_model, max_windows=3)


@pytest.fixture(scope="module")
def http(actor):
    with api_over(actor) as http:
        yield http


@pytest.fixture(scope="module")
def one_thread():
    """Threads that wait for each other make the tiny model much slower on a busy machine."""
    import torch

    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HACHIMIMT_THREADS", "1")
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def models(tiny_model, tmp_path_factory):
    from hachimi_ray.checkpoint.generate import generate_checkpoint

    folder = tmp_path_factory.mktemp("models")
    return {"base": tiny_model} | {
        name: generate_checkpoint(folder / name, seed=seed) for seed, name in enumerate(("anime", "photo"), 1)
    }
