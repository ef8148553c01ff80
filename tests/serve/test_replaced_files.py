"""Models and LoRAs whose files change while the server runs."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from hachimi_ray import Client
from hachimi_ray.errors import CheckpointError, HachimiError, InputError
from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.http.service import Service
from hachimi_ray.serve.models import files
from hachimi_ray.serve.options import ServeOptions
from tests.processes import wait_for
from tests.serve.conftest import api_for, api_of, load_on_cpu, service_for, spec_of, write_lora
from tests.serve.references import assert_same, reference

pytestmark = pytest.mark.usefixtures("one_thread")

CLIP_L, BIG_G = "text_encoder/model.safetensors", "text_encoder_2/model.safetensors"


def overwrite(source, target):
    """In place, and with the same size and modification time."""
    before = target.stat()
    target.write_bytes(source.read_bytes())
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_lora_that_is_added_replaced_or_removed_counts_from_the_next_request(tiny_model, tmp_path):
    versions, served = [write_lora(tmp_path / f"{seed}.safetensors", seed) for seed in range(3)], tmp_path / "loras"
    served.mkdir()
    with api_for({"model": tiny_model}, lora_dir=served) as http:
        client = Client(str(http.base_url), retries=0)
        for version, place in zip(versions, (shutil.copy, overwrite, os.replace), strict=True):
            expected = reference(tiny_model, lora=version).encode("a fox")
            place(version, served / "ink.safetensors")
            assert_same(client.encode("a fox", loras="ink"), expected)
        (served / "ink.safetensors").unlink()
        with pytest.raises(InputError, match="no LoRA 'ink'"):
            client.encode("a fox", loras="ink")


def test_a_lora_that_is_replaced_while_its_request_waits_never_enters_the_cache_as_the_old_one(tiny_model, tmp_path):
    old, new = (write_lora(tmp_path / f"{seed}.safetensors", seed) for seed in range(2))
    ink, release = write_lora(tmp_path / "ink.safetensors", 0), threading.Event()
    service = service_for({"model": tiny_model}, lora_dir=tmp_path)
    actor = service.loaded.actor(service.catalog.first.spec)
    actor.encode = lambda *ids, encode=actor.encode, **keywords: release.wait(60) and encode(*ids, **keywords)
    with api_of(service) as http, ThreadPoolExecutor() as pool:
        waiting = pool.submit(http.post, "/v1/encode", json={"prompts": "a fox", "loras": [{"name": "ink"}]})
        wait_for(lambda: service.metrics.registry.get_sample_value("hachimi_queued_requests"))
        overwrite(new, ink)
        release.set()
        assert (waiting.result().status_code, waiting.result().json()["error"]["code"]) == (503, "file_changed")
        for name, file in (("ink", new), ("0", old)):
            served = Client(str(http.base_url)).encode("a fox", loras=name)
            assert_same(served, reference(tiny_model, lora=file).encode("a fox"))


def test_a_replaced_checkpoint_is_served_and_a_broken_one_hides_no_other(models, tmp_path, caplog):
    copy = shutil.copytree(models["anime"], tmp_path / "copy")
    with api_for({"model": models["base"]}, checkpoint=[f"mine={copy}"], settle_seconds=0) as http:
        client = Client(str(http.base_url), retries=0)
        client.encode("a fox", model="mine")
        (copy / "text_encoder" / "model.safetensors").write_bytes(b"")
        assert http.post("/v1/encode", json={"prompts": "a fox", "model": "mine"}).status_code == 503
        assert ["error" in model for model in client.models()["data"]] == [False, True]
        shutil.copytree(models["photo"], copy, dirs_exist_ok=True)
        assert_same(client.encode("a fox", model="mine"), reference(models["photo"]).encode("a fox"))
    assert "another encoder" in caplog.text


def test_a_link_that_is_pointed_at_a_lora_of_the_same_size_and_age_is_followed(tiny_model, tmp_path, monkeypatch):
    def stat_without_times(path):
        status = os.stat(path)
        return SimpleNamespace(st_size=status.st_size, st_ino=status.st_ino, st_mtime_ns=0, st_ctime_ns=0)

    monkeypatch.setattr(files, "os", SimpleNamespace(**vars(os) | {"stat": stat_without_times}))
    link = tmp_path / "ink.safetensors"
    with api_for({"model": tiny_model}, lora_dir=tmp_path) as http:
        for seed in range(2):
            link.unlink(missing_ok=True)
            link.symlink_to(version := write_lora(tmp_path / f"{seed}.safetensors", seed))
            served = Client(str(http.base_url)).encode("a fox", loras="ink")
            assert_same(served, reference(tiny_model, lora=version).encode("a fox"))


@pytest.mark.slow
@pytest.mark.parametrize("is_replaced", [True, False], ids=["replaced", "removed"])
def test_a_server_without_checkpoints_keeps_its_weights_and_says_when_it_needs_the_files(models, tmp_path, is_replaced):
    copy, ink = shutil.copytree(models["anime"], tmp_path / "copy"), write_lora(tmp_path / "ink.safetensors", 0)
    with api_for({"model": copy}, lora_dir=tmp_path) as http:
        client = Client(str(http.base_url), retries=0)
        shutil.rmtree(copy)
        if is_replaced:
            shutil.copytree(models["photo"], copy)
        assert_same(client.encode("a fox", loras="ink"), reference(models["anime"], lora=ink).encode("a fox"))
        with pytest.raises(HachimiError, match=r"have changed since the server started.*Restart"):
            client.encode("a fox", layer=-1)


@pytest.fixture
def copy(models, tmp_path):
    return shutil.copytree(models["anime"], tmp_path / "copy")


@pytest.fixture
def clock(monkeypatch):
    """The time that settling is judged by: the real one, and `ahead` seconds. Sleeping calls `meanwhile`."""

    def sleep(seconds):
        clock.meanwhile()
        clock.ahead += 60

    clock = SimpleNamespace(ahead=0, time=lambda: time.time() + clock.ahead, sleep=sleep, meanwhile=lambda: None)
    monkeypatch.setattr(files, "time", clock, raising=False)
    return clock


def statuses(http):
    return http.post("/v1/encode", json={"prompts": "a fox"}).status_code, http.get("/health").status_code


def test_a_checkpoint_is_not_served_while_rsync_has_replaced_only_one_of_its_encoders(models, copy, clock):
    with api_for({}, checkpoint=[f"mine={copy}"]) as http:
        client = Client(str(http.base_url), retries=0)
        old = client.encode("a fox").identity
        partial = shutil.copy(models["photo"] / CLIP_L, copy / "text_encoder" / ".model.safetensors.Xy12ab")
        assert client.encode("a fox").identity == old
        os.replace(partial, copy / CLIP_L)
        assert statuses(http) == (503, 503)
        partial = shutil.copy(models["photo"] / BIG_G, copy / "text_encoder_2" / ".model.safetensors.Zq34cd")
        clock.ahead = 3600  # the transfer has stalled
        with pytest.raises(HachimiError, match=r"unfinished copy.*Zq34cd"):
            client.encode("a fox")
        clock.ahead = 0
        os.replace(partial, copy / BIG_G)
        assert statuses(http) == (503, 503)
        clock.ahead = 11
        assert_same(client.encode("a fox"), reference(models["photo"]).encode("a fox"))
        assert statuses(http) == (200, 200)


def test_a_file_that_is_replaced_while_its_model_loads_never_enters_the_cache_as_the_old_one(models, copy):
    def load(spec, **keywords):
        actor = load_on_cpu(spec, **keywords)
        if spec.options.model == str(copy):
            shutil.copy(models["photo"] / BIG_G, copy / BIG_G)  # the loader may have read either version
        return actor

    service = service_for({"model": models["base"]}, load, checkpoint=[f"mine={copy}"])
    with api_of(service) as http:
        assert http.post("/v1/encode", json={"prompts": "a fox", "model": "mine"}).status_code == 503
    assert service.metrics.registry.get_sample_value("hachimi_cache_bytes") == 0


def test_health_fails_while_the_default_model_cannot_be_opened_or_loaded(models, copy, clock):
    failures = []

    def load(spec, **keywords):
        if failures:
            raise failures[0]
        return load_on_cpu(spec, **keywords)

    clock.ahead = 60
    with api_of(service_for({}, load, checkpoint=[f"mine={copy}"])) as http:
        (copy / CLIP_L).write_bytes(b"")
        reply = http.get("/health")
        assert reply.status_code == 503 and str(copy) not in reply.text  # the route needs no key
        failures.append(RuntimeError("out of memory"))
        shutil.copytree(models["photo"], copy, dirs_exist_ok=True)
        assert http.get("/health").status_code == 503
        failures.clear()
        assert http.get("/health").status_code == 200


def replica_of(spec, **keywords):
    return Service({"default": spec}, load_on_cpu, ServeOptions(), "here", **keywords)


def test_a_new_replica_waits_for_a_replacement_to_end_and_serves_it(models, copy, clock):
    spec = spec_of(ModelOptions(model=copy, precision="fp32"))
    shutil.copy(models["photo"] / CLIP_L, copy / CLIP_L)
    clock.meanwhile = lambda: shutil.copy(models["photo"] / BIG_G, copy / BIG_G)
    with api_of(replica_of(spec)) as http:
        client, expected = Client(str(http.base_url), retries=0), reference(models["photo"]).encode("a fox")
        assert_same(client.encode("a fox"), expected)
        assert client.models()["data"][0]["id"] == expected.identity


def test_a_node_that_had_other_files_all_along_is_refused(models, copy, clock):
    spec = spec_of(ModelOptions(model=copy, precision="fp32"))
    shutil.copytree(models["photo"], copy, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="Give every node the same files"):
        replica_of(spec, deployed=time.time())


def test_a_peft_adapter_whose_settings_change_counts_from_the_next_request(tiny_model, tmp_path):
    layer, file = "base_model.model.text_model.encoder.layers.0.mlp.fc1", tmp_path / "adapter_model.safetensors"
    draw = torch.Generator().manual_seed(0)
    down, up = torch.randn(2, 64, generator=draw) / 10, torch.randn(256, 2, generator=draw)
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, file)
    with api_for({"model": tiny_model}, lora_dir=tmp_path) as http:
        served = []
        for alpha in (1, 4):
            (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": alpha}))
            served.append(Client(str(http.base_url)).encode("a fox", loras="adapter_model"))
            assert_same(served[-1], reference(tiny_model, lora=file).encode("a fox"))
    assert served[0].identity != served[1].identity
