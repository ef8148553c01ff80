import contextlib

import httpx2
import pytest

from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.options import ServeOptions
from tests.serve.servers import running


def load_actor(model, **options):
    from hachimi_ray.actor import EncoderActor
    from hachimi_ray.encoder.selection import resolve_spec
    from hachimi_ray.families.registry import open_checkpoint

    model_options = ModelOptions(model=model, precision="fp32", **options)
    return EncoderActor(resolve_spec(model_options, open_checkpoint(model_options)), gpu_share=0)


@contextlib.contextmanager
def api_over(actor, digest=None, other_pages=dict, **options):
    """An HTTP client of the API, which runs in this process and without Ray."""
    from hachimi_ray.serve.http.routes import create_api
    from hachimi_ray.serve.http.service import Service

    api = create_api(Service(actor, ServeOptions(**options), "here"), digest, other_pages)
    with running(api) as url, httpx2.Client(base_url=url, timeout=120) as http:
        yield http


@pytest.fixture(scope="session")
def actor(tiny_model):
    return load_actor(tiny_model, max_windows=3)


@pytest.fixture(scope="module")
def http(actor):
    with api_over(actor) as http:
        yield http
