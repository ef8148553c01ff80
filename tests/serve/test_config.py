"""Options, the config file and placement, without a running Ray."""

import contextlib
import socket
import subprocess
import sys
from unittest import mock

import pytest
import yaml
from typer.testing import CliRunner

from hachimi_ray.cli import build_app
from hachimi_ray.cluster.sizing import Nodes
from hachimi_ray.errors import CheckpointError, InputError
from hachimi_ray.options import DEFAULT_MODEL, ModelOptions, fill
from hachimi_ray.serve.deploy import proxy
from hachimi_ray.serve.deploy.placement import size_replicas
from hachimi_ray.serve.local import _unwrap, serve_until_stopped
from hachimi_ray.serve.options import ServeOptions, named_models
from tests.conftest import ROOT

CONFIG = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
LAPTOP, BOX = [Nodes(cpus=8, gpus=0)], [Nodes(cpus=32, gpus=2)]


def placed(present, possible=(), embedded=True, **options):
    pool = size_replicas(present, possible, ServeOptions(**options), embedded)
    return pool.minimum, pool.initial, pool.maximum, pool.cpus, pool.gpus


@pytest.fixture
def builder(monkeypatch):
    """The module of `build`, which here needs no cluster and returns the models."""
    from hachimi_ray.serve import app

    monkeypatch.setattr(app.ray, "is_initialized", lambda: True)
    monkeypatch.setattr(app.ray_private, "serve_http_host", lambda: None)
    monkeypatch.setattr(app, "application", lambda model, options, **_: named_models(model, options))
    return app


@pytest.mark.ray
def test_the_config_file_has_no_key_that_serve_would_ignore():
    from ray.serve.schema import ServeDeploySchema

    assert ServeDeploySchema.model_validate(CONFIG).model_dump(mode="json", exclude_unset=True) == CONFIG
    assert not CONFIG["applications"][0]["args"].get("no_auth")


@pytest.mark.ray
def test_the_config_file_autoscales_gpu_replicas_and_its_override_runs_on_cpus():
    args = CONFIG["applications"][0]["args"]
    for nodes, override, expected in ((BOX, {}, (1, 4, 1.0)), (LAPTOP, {"gpus_per_replica": 0}, (1, 4, 0.0))):
        pool = size_replicas(nodes, [], fill(args | override, ModelOptions, ServeOptions)[1], embedded=False)
        assert (pool.minimum, pool.maximum, pool.gpus) == expected


@pytest.mark.ray
def test_the_builder_refuses_a_misspelt_argument():
    from hachimi_ray.serve.app import build

    with pytest.raises(InputError, match="Did you mean 'max_replicas'"):
        build({"max_replica": 2})


@pytest.mark.ray
@pytest.mark.parametrize(("args", "names"), [({}, ["a", "b"]), ({"model": DEFAULT_MODEL}, ["default", "a", "b"])])
def test_in_a_config_file_the_first_checkpoint_is_the_default_unless_there_is_a_model(builder, args, names):
    assert list(builder.build(args | {"checkpoint": ["a=x", "b=y"]})) == names


def test_by_default_there_is_one_cpu_replica_or_up_to_one_a_gpu():
    assert placed(LAPTOP) == (1, 1, 1, 8, 0)
    assert placed(BOX) == (1, 1, 2, 0, 1)
    assert placed(BOX, gpus_per_replica=0.5, min_replicas=0) == (0, 1, 4, 0, 0.5)


def test_cpu_replicas_divide_the_cores_and_never_outnumber_them():
    assert placed(LAPTOP, min_replicas=2, max_replicas=4) == (2, 2, 4, 2, 0)
    assert placed(LAPTOP, max_replicas=100) == (1, 1, 8, 1, 0)


def test_a_replica_takes_exactly_the_cores_that_it_is_given():
    assert placed(LAPTOP, cpus_per_replica=3) == (1, 1, 1, 3, 0)
    assert placed(LAPTOP, cpus_per_replica=3, max_replicas=4) == (1, 1, 2, 3, 0)
    assert placed([Nodes(64, 0)], cpus_per_replica=32) == (1, 1, 1, 32, 0)
    assert placed(BOX, cpus_per_replica=10, gpus_per_replica=0.25) == (1, 1, 3, 10, 0.25)
    # KubeRay does not say which nodes it can add, and they may be larger than the head node.
    assert placed([Nodes(2, 0)], None, embedded=False, cpus_per_replica=6, gpus_per_replica=0) == (1, 1, 1, 6, 0)


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        (LAPTOP, {"cpus_per_replica": 9}, "1 replica with 9 CPU cores each.*Lower --cpus-per-replica, or"),
        (LAPTOP, {"cpus_per_replica": 3, "min_replicas": 3}, "room for 2. Lower --cpus-per-replica or --min-replicas"),
        (BOX, {"cpus_per_replica": 33}, "1 GPU and 33 CPU cores each.*Lower --cpus-per-replica"),
        (LAPTOP, {"cpus_per_replica": 2, "gpus_per_replica": 1}, "--gpus-per-replica 0"),
    ],
)
def test_cores_that_can_never_come_are_refused(nodes, options, message):
    with pytest.raises(InputError, match=message):
        placed(nodes, **options)


def test_gpus_that_can_never_come_are_refused_and_those_that_may_are_awaited():
    with pytest.raises(InputError, match="--gpus-per-replica 0"):
        placed(LAPTOP, gpus_per_replica=1)
    with pytest.raises(InputError, match=r"never hold 3 replicas.*Lower --min-replicas"):
        placed(BOX, min_replicas=3)
    assert placed(LAPTOP, [Nodes(4, 1, count=8)], embedded=False, max_replicas=4) == (1, 1, 4, 0, 1)


def test_what_is_wrong_is_refused_before_ray_starts(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("hachimi_ray.serve.local.connect", lambda address: pytest.fail("Ray was started"))

    def serve(model, port=0):
        serve_until_stopped(ModelOptions(model=model), ServeOptions(), "127.0.0.1", port, print)

    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match=r"in use.*--port"):
        serve(tiny_model, taken.getsockname()[1])
    with pytest.raises(CheckpointError):
        serve(tmp_path)
    with pytest.raises(InputError, match="more than --max-replicas"):
        ServeOptions(min_replicas=3, max_replicas=2)


@pytest.mark.parametrize(
    ("flags", "served"),
    [
        ([], [("default", DEFAULT_MODEL)]),
        (["--checkpoint", "a=x", "--checkpoint", "b c.1=y=z"], [("a", "x"), ("b c.1", "y=z")]),
        (["--checkpoint", "a=x", "--checkpoint", "b=y", "--model", "b"], [("b", "y"), ("a", "x")]),
        (["--checkpoint", "a=x", "--model", DEFAULT_MODEL], [("default", DEFAULT_MODEL), ("a", "x")]),
    ],
)
def test_the_default_is_model_if_it_is_given_and_otherwise_the_first_checkpoint(monkeypatch, flags, served):
    models = {}
    monkeypatch.setattr(
        "hachimi_ray.serve.local.serve_until_stopped", lambda *given: models.update(named_models(*given[:2]))
    )
    assert CliRunner().invoke(build_app(), ["serve", *flags]).exit_code == 0
    assert [(name, options.model) for name, options in models.items()] == served


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"checkpoint": "anime.safetensors"}, "takes NAME=MODEL"),
        ({"checkpoint": ["a=x", "a=y"]}, "the name 'a' twice"),
        ({"checkpoint": "default=x"}, "Rename that checkpoint"),
        ({"checkpoint": "a=/no/such/model.safetensors"}, "/no/such/model.safetensors"),
        ({"checkpoint": "s3://me:s3cret@bucket/a?region=x"}, "not 's3://bucket/a'"),
        ({"model_option": "max_length=64"}, "takes NAME:OPTION=VALUE"),
        ({"model_option": "flux:max_length=64"}, "no model 'flux'. The models are: default"),
        ({"model_option": "default:max_lenght=64"}, "Did you mean 'max_length'"),
        ({"model_option": "default:max_windows=many"}, "default.*--max-windows takes a whole number"),
        ({"model_option": "default:model=x"}, "--checkpoint"),
        ({"lora_dir": "s3://me:s3cret@bucket/a"}, "--lora-dir s3://bucket/a is not"),
        ({"lora_dir": "/no/such/folder"}, "--lora-dir /no/such/folder is not a folder"),
    ],
)
def test_a_bad_checkpoint_or_lora_folder_is_refused_before_ray_starts(tiny_model, monkeypatch, options, cause):
    monkeypatch.setattr("hachimi_ray.serve.local.connect", lambda address: pytest.fail("Ray was started"))
    with pytest.raises(InputError, match=cause):
        serve_until_stopped(ModelOptions(model=tiny_model), ServeOptions(**options), "127.0.0.1", 0, print)


def test_a_models_own_options_replace_the_shared_ones():
    given = ["a:lora=x:0.5", "a:lora=y", "a:max_error=0.1", "b:lora=", "b:layer=-3", "b:tokenizer=7"]
    options = ServeOptions(checkpoint=["a=1", "b=2"], model_option=given)
    models = named_models(ModelOptions(lora="shared", layer=-1), options)
    assert models == {
        "default": ModelOptions(lora="shared", layer=-1),
        "a": ModelOptions(model="1", lora=("x:0.5", "y"), layer=-1, max_error=0.1),
        "b": ModelOptions(model="2", layer=-3, tokenizer="7"),
    }


class Accepted(Exception):
    pass


@pytest.mark.parametrize(
    ("host", "key", "no_auth", "is_refused"),
    [
        ("0.0.0.0", None, False, True),
        ("::", None, False, True),
        ("0", None, False, True),
        ("0.0.0.0", "k", False, False),
        ("0.0.0.0", None, True, False),
        ("::1", None, False, False),
        ("localhost", None, False, False),
    ],
)
def test_an_address_beyond_loopback_needs_a_key_or_no_auth(monkeypatch, host, key, no_auth, is_refused):
    monkeypatch.setattr("hachimi_ray.serve.local.reserve_address", mock.Mock(side_effect=Accepted))  # nothing is bound
    if key:
        monkeypatch.setenv("HACHIMIMT_API_KEY", key)
    result = CliRunner().invoke(build_app(), ["serve", "--host", host, *["--no-auth"] * no_auth])
    if is_refused:
        assert result.exit_code == 2 and "HACHIMIMT_API_KEY" in result.stderr and "--no-auth" in result.stderr
    else:
        assert isinstance(result.exception, Accepted)


@pytest.mark.ray
def test_a_config_file_with_an_address_beyond_loopback_needs_a_key_or_no_auth(builder, monkeypatch):
    monkeypatch.setattr(builder.ray_private, "serve_http_host", lambda: "0.0.0.0")
    with pytest.raises(InputError, match=r"0\.0\.0\.0.*HACHIMIMT_API_KEY.*no_auth: true"):
        builder.build({})
    assert builder.build({"no_auth": True})
    monkeypatch.setenv("HACHIMIMT_API_KEY", "k")
    assert builder.build({})


@pytest.mark.ray
def test_gpu_replicas_that_the_heads_haproxy_could_not_reach_are_refused(builder, monkeypatch):
    head = {"Alive": True, "NodeManagerAddress": "192.0.2.1", "Resources": {builder.ray_private.HEAD_NODE_RESOURCE: 1}}
    monkeypatch.setattr(builder.ray, "nodes", lambda: [head])
    monkeypatch.setattr(builder.ray_private, "serve_http_host", lambda: "127.0.0.1")
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "1")
    with pytest.raises(InputError, match=r"Set http_options.host to 0\.0\.0\.0"):
        builder.build({"gpus_per_replica": 1})
    assert builder.build({"gpus_per_replica": 0})


def test_a_replicas_own_error_is_taken_out_of_serves_report():
    report = (
        "Deploying failed:\n\x1b[36mray::x\x1b[39m\nTraceback:\n  File\nhachimi_ray.errors.CheckpointError: Cut off.\n"
    )
    error = _unwrap(RuntimeError(report))
    assert (type(error), str(error)) == (CheckpointError, "Cut off.")


@pytest.mark.skipif(sys.platform != "linux", reason="Ray brings HAProxy on Linux only")
class TestProxy:
    def test_an_haproxy_that_does_not_run_gives_way_to_the_default_proxy(self, monkeypatch, caplog):
        assert proxy.find_haproxy()
        monkeypatch.setenv("RAY_SERVE_HAPROXY_BINARY_PATH", "/bin/false")
        assert proxy.find_haproxy() is None
        assert "slower proxy" in caplog.text

    def test_reserved_ports_go_to_nobody_else_but_take_a_server(self):
        with contextlib.ExitStack() as stack:
            # So many that, were they free, some of the next 400 would be among them.
            reserved = {proxy.reserve_address("127.0.0.1", 0, stack) for _ in range(400)}
            for _ in range(400):
                with socket.create_server(("127.0.0.1", 0)) as other:
                    assert other.getsockname() not in reserved
            with socket.create_server(address := reserved.pop()):
                socket.create_connection(address).close()

    def test_only_the_front_takes_the_public_address(self, tmp_path):
        folder = tmp_path / "it's here"
        config = folder / "node" / "haproxy.cfg"
        config.parent.mkdir(parents=True)
        config.write_text("  bind :9101\n  bind 127.0.0.1:8000\n  bind *:8404\n  server a 127.0.0.1:8000\n")
        with contextlib.ExitStack() as stack:
            environment = proxy.haproxy_environment("/bin/cat", folder, "0.0.0.0", 8000, stack)
        launcher = environment["RAY_SERVE_HAPROXY_BINARY_PATH"]
        assert subprocess.check_output([launcher, config], text=True) == (
            "  bind 127.0.0.1:9101\n  bind 0.0.0.0:8000\n"
            "  http-response return status 503 content-type text/plain string Unavailable hdr Retry-After 1"
            " if { status 404 } !{ res.hdr(content-type) -m sub json }\n"
            "  bind 127.0.0.1:8404\n  server a 127.0.0.1:8000\n"
        )
