import functools
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

ROOT = Path(__file__).parent.parent

pytest_plugins = ["tests.fast.plugin"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever modules are loaded, so examples would depend on the order of tests.
assert callable(providers._get_local_constants)
providers._get_local_constants = providers.Constants

# Tests reach nothing beyond loopback, whatever the developer's shell holds.
for name in [name for name in os.environ if name.startswith(("HACHIMIMT_", "AWS_", "RAY_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_WAIT_POLICY="PASSIVE",  # threads that spin crawl when test processes share the cores
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",  # `ray start` reports even that reporting is off
    RAY_worker_niceness="0",
    USE_HUB_KERNELS="0",
)


def pytest_addoption(parser):
    parser.addoption("--all-prompts", action="store_true", help="compare all real prompts with diffusers, not a sample")
    parser.addoption("--sequences", type=int, default=25, help="how many sequences the stateful test of a store runs")
    parser.addoption("--trained-layers", type=int, default=4, help="of GPT-2's 12, in the half-precision tests")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports create millions of objects that stay. Keeping the garbage collector off them saves several seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _cache(tmp_path_factory):
    os.environ["HACHIMIMT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    from testbed.prompts import DATA

    if not DATA.is_dir():
        pytest.skip("the real tokenizers and prompt sets are not beside this checkout")
    return DATA


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from hachimi_ray.checkpoint.generate import generate_checkpoint

    return generate_checkpoint(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="session")
def tiny_clip_model(tmp_path_factory, shared_data):
    """The tiny model with SDXL's real tokenizers."""
    from hachimi_ray.checkpoint.generate import generate_checkpoint

    return generate_checkpoint(tmp_path_factory.mktemp("tiny_clip") / "model", tokenizer=shared_data / "sdxl-config")


@pytest.fixture(scope="session")
def family_configs(tmp_path_factory, shared_data):
    """A folder with the real configs and tokenizers of each family but SDXL."""
    from testbed.random_models import unpack_tokenizers

    return unpack_tokenizers(shared_data / "families.tar.xz", tmp_path_factory.mktemp("configs"))


@pytest.fixture(scope="session")
def family_model(tmp_path_factory, request):
    """Gives a tiny diffusers folder of a family other than SDXL. Tests must not change it."""
    from testbed.random_models import generate_family

    @functools.cache
    def model(name, real_tokenizers=False):
        tokenizers = request.getfixturevalue("family_configs") / name if real_tokenizers else None
        return generate_family(tmp_path_factory.mktemp(name) / "model", name, tokenizers=tokenizers)

    return model


@pytest.fixture(scope="session")
def gpt2_model(tmp_path_factory):
    """Gives the trained stand-in for SDXL's encoders, or skips the test. Takes `build_standin`'s options."""
    from hachimi_ray.errors import HachimiError
    from testbed.gpt2 import build_standin

    @functools.cache
    def model(**options):
        try:
            return build_standin(tmp_path_factory.mktemp("standin"), **options)
        except HachimiError as error:
            pytest.skip(str(error))

    return model


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from testbed.s3_server import running_server

    with running_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URI of a fresh bucket, with the AWS_* variables set for this process and those that it starts."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3_server.new_bucket()}"


@pytest.fixture
def flaky_s3(s3, s3_server, monkeypatch):
    """A proxy that can be told to fail. It takes the server's place in AWS_ENDPOINT_URL, for the `s3` bucket too."""
    from testbed.s3_proxy import FlakyProxy

    with FlakyProxy(s3_server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture(scope="session")
def hachimi():
    """Runs the command in a process of its own."""

    def run(*arguments, env=None, timeout=300, **keywords):
        command = [sys.executable, "-m", "hachimi_ray", *map(str, arguments)]
        environment = {**os.environ, **(env or {})}
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout, **keywords)

    return run
