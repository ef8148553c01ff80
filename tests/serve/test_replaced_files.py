"""Models and LoRAs whose files change while the server runs."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hachimi_ray import Client
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.serve.models import files
from tests.processes import wait_for
from tests.serve.conftest import api_for, api_of, service_for, write_lora
from tests.serve.references import assert_same, reference

pytestmark = pytest.mark.usefixtures("one_thread")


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
    with api_for({"model": models["base"]}, checkpoint=[f"mine={copy}"]) as http:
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

    monkeypatch.setattr(files, "os", SimpleNamespace(path=os.path, walk=os.walk, stat=stat_without_times))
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
