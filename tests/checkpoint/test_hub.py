import hashlib
import json
import pickle
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from hachimi_ray.checkpoint.fetch import hub as hub_module
from hachimi_ray.checkpoint.fetch.hub import HubUnavailableError
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.errors import CheckpointError, InputError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from testbed.gguf_files import write_gguf
from tests.checkpoint.checks import CLIP_G, identity
from tests.stores import build_store


class Handler(BaseHTTPRequestHandler):
    """Serves the server's folder as every repository, or answers with its refusal."""

    def do_GET(self):
        hub = self.server
        files = {str(p.relative_to(hub.folder)): p.read_bytes() for p in sorted(hub.folder.rglob("*")) if p.is_file()}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        status, headers, body = 200, {}, b""
        hub.requests.append(self.path)
        if hub.faults and hub.refused_part in self.path:
            if (status := hub.faults.pop(0)) == "silence":
                self.rfile.read()  # until the client gives up
                return
        elif hub.refusal and hub.refused_part in self.path:
            status, headers = hub.refusal
        elif "/resolve/" not in self.path and not self.path.startswith("/api/models/"):
            status = 404
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "a/b", "sha": commit, "siblings": [{"rfilename": f} for f in files]}).encode()
        else:
            name = self.path.split("/", 5)[5]
            hub.fetched.append(name)
            body = files[name]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            if span := self.headers["Range"]:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
            hub.sent += len(body) * (self.command == "GET")
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    (folder / "unet").mkdir()
    (folder / "unet" / "diffusion_pytorch_model.safetensors").write_text("unet")
    (folder / "sd_xl_base_1.0.safetensors").write_text("everything")
    for name in ("text_encoder", "text_encoder_2"):
        shutil.copy(folder / name / "model.safetensors", folder / name / "model.fp16.safetensors")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.fetched, server.refusal, server.refused_part = folder, [], None, ""
    server.requests, server.faults, server.sent = [], [], 0
    monkeypatch.setenv("HACHIMIMT_RETRY_SECONDS", "0")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def test_only_the_encoders_of_one_file_are_fetched_and_a_new_upload_is_noticed(hub, tensors, tiny_model):
    encoders, uri = len(save(tensors)), "hf://studio/model/sd_xl_base_1.0.safetensors"
    tensors["model.diffusion_model.out.weight"] = torch.zeros(encoders)
    (file := hub.folder / "sd_xl_base_1.0.safetensors").write_bytes(save(tensors))
    assert identity(uri, tokenizer=tiny_model) == identity(tiny_model)
    assert hub.sent < encoders + 1000
    tensors[CLIP_G + "ln_final.bias"] += 1
    file.write_bytes(save(tensors))
    assert identity(uri, tokenizer=tiny_model) == identity(file, tokenizer=tiny_model) != identity(tiny_model)
    with pytest.raises(CheckpointError, match=r"has no file sd\.gguf\. It has sd_xl_base_1\.0\.safetensors"):
        identity("hf://studio/model/sd.gguf")
    stop(hub)
    assert identity(uri, tokenizer=tiny_model) == identity(file, tokenizer=tiny_model)


def test_an_encoders_file_is_fetched_whole_and_serves_a_store_when_the_hub_is_gone(hub, family_model, tmp_path):
    model, uri = family_model("wan"), "hf://studio/model@v2/gguf/umt5.gguf"
    (hub.folder / "gguf").mkdir()
    file = write_gguf(model / "text_encoder", hub.folder / "gguf/umt5.gguf", "Q8_0", model / "tokenizer")
    assert identity(uri) == identity(model, encoder_file=[uri]) == identity(file)
    assert set(hub.fetched) == {"gguf/umt5.gguf"}
    stop(hub)
    assert build_store(["a fox"], out=tmp_path / "store", model=uri).encoded == 1
    assert build_store(["a fox"], out=tmp_path / "store", model=file).encoded == 0


def test_only_encoders_and_tokenizers_are_fetched_once_and_serve_when_the_hub_is_gone(hub, tiny_model):
    assert identity("studio/model") == identity(tiny_model)
    weights = {name for name in hub.fetched if name.endswith(".safetensors")}
    assert weights == {"text_encoder/model.fp16.safetensors", "text_encoder_2/model.fp16.safetensors"}
    hub.fetched.clear()
    assert identity("studio/model") == identity(tiny_model)
    assert not hub.fetched
    stop(hub)
    assert identity("studio/model") == identity(tiny_model)


def test_a_new_commit_on_the_hub_is_picked_up(hub):
    before = identity("studio/model")
    config = hub.folder / "text_encoder" / "config.json"
    config.write_text(config.read_text().replace("quick_gelu", "gelu"))
    assert identity("studio/model") == identity(hub.folder) != before


def test_a_single_file_fetches_the_default_models_tokenizers_alone(hub, single, tiny_model):
    assert identity(single) == identity(tiny_model)
    assert {name.split("/")[0] for name in hub.fetched} == {"tokenizer", "tokenizer_2"}
    stop(hub)
    assert identity(single) == identity(tiny_model)
    with pytest.raises(HubUnavailableError, match="can't be reached"):
        identity("stabilityai/stable-diffusion-xl-base-1.0")


def test_another_model_is_refused_before_its_weights_are_fetched(hub):
    (hub.folder / "model_index.json").write_text('{"_class_name": "Flux2Pipeline"}')
    with pytest.raises(CheckpointError, match=r"studio/model is a FLUX\.2 dev model"):
        identity("studio/model")
    assert set(hub.fetched) == {"model_index.json"}


@pytest.mark.slow
def test_only_the_encoders_of_another_family_are_fetched_and_work_when_the_hub_is_down(hub, family_model):
    shutil.rmtree(hub.folder)
    shutil.copytree(family_model("sd3"), hub.folder)
    (hub.folder / "transformer").mkdir()
    (hub.folder / "transformer" / "diffusion_pytorch_model.safetensors").write_text("transformer")
    with pytest.raises(InputError, match="--max-windows does not apply"):
        identity("studio/model", max_windows=2)
    assert set(hub.fetched) == {"model_index.json"}
    assert identity("studio/model") == identity(family_model("sd3"))
    assert not any(name.startswith("transformer") for name in hub.fetched)
    hub.refusal = 503, {}
    assert identity("studio/model") == identity(family_model("sd3"))


@pytest.mark.parametrize(
    ("status", "code", "part", "message"),
    [
        (401, "GatedRepo", "/resolve/", "gated"),
        (403, "", "/resolve/", "refuses access"),
        (404, "RepoNotFound", "", "neither a local path nor a model on the hub"),
        (404, "RevisionNotFound", "", "no revision v2"),
        (403, "", "", "refuses access"),
        (503, "", "", "HTTP 503"),
    ],
)
def test_a_refusal_is_explained(hub, status, code, part, message):
    hub.refusal, hub.refused_part = (status, {"X-Error-Code": code}), part
    with pytest.raises(HubUnavailableError, match=message):
        identity("studio/model@v2")


def test_without_the_hub_the_message_names_the_way_out(hub, single, monkeypatch):
    stop(hub)
    with pytest.raises(HubUnavailableError, match="Give --tokenizer"):
        identity(single)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HubUnavailableError, match="HF_HUB_OFFLINE"):
        identity("studio/model")


@pytest.fixture
def patient(hub, monkeypatch):
    """Retries as by default, with no pause in between."""
    monkeypatch.delenv("HACHIMIMT_RETRY_SECONDS")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


@pytest.fixture(params=[429, 503, "silence"])
def fault(request, patient, monkeypatch):
    if request.param == "silence":
        monkeypatch.setattr(hub_module, "_TIMEOUT_SECONDS", 0.3)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
        monkeypatch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", 0.3, raising=False)
    return request.param


@pytest.fixture
def start_job(hub, tmp_path, monkeypatch):
    """Opens a model as the driver does. Returns a function that loads it on a new node, whose cache is empty."""

    def start(model):
        options = ModelOptions(model=model, precision="fp32")
        spec = pickle.loads(pickle.dumps(resolve_spec(options, open_checkpoint(options))))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "node"))
        hub.requests.clear()
        return lambda: Engine(spec, detect_hardware_profile(gpu_share=0))

    return start


@pytest.mark.slow
def test_a_new_node_outlasts_a_busy_hub(hub, start_job, fault):
    load = start_job("studio/model")
    hub.faults, hub.refused_part = [fault] * 8, "text_encoder_2/model"  # more than the hub's own client retries
    load()
    assert not hub.faults


@pytest.mark.slow
@pytest.mark.parametrize("single_file", [False, True])
def test_a_node_asks_only_for_the_drivers_files_at_the_drivers_commit(hub, start_job, single, tmp_path, single_file):
    load = start_job(single if single_file else "studio/model")
    (commit,) = (path.name for path in tmp_path.glob("hub/*/snapshots/*"))
    load()
    asked = [path for path in hub.requests if "stabilityai" in path or "studio" in path]
    assert asked
    assert all(f"/resolve/{commit}/" in path for path in asked)
    stop(hub)
    load()  # the node's next actor


def test_a_driver_that_used_its_own_copy_hands_that_on(hub, start_job):
    identity("studio/model")
    hub.refusal, hub.refused_part = (429, {}), "/api/"
    start_job("studio/model")()
    assert any("text_encoder_2/model" in path for path in hub.requests)


@pytest.mark.slow
def test_the_driver_asks_a_busy_hub_again(hub, tiny_model, fault):
    hub.faults, hub.refused_part = [fault] * 2, "/api/models/"
    assert identity("studio/model") == identity(tiny_model)
    assert not hub.faults


def test_a_node_does_not_retry_a_refusal(hub, patient, start_job):
    load = start_job("studio/model")
    hub.faults, hub.refused_part = [403, 403], "/resolve/"
    with pytest.raises(HubUnavailableError, match="refuses access"):
        load()
    assert hub.faults == [403]


def test_a_node_gives_up_with_the_cause_when_its_time_is_over(hub, patient, start_job, monkeypatch):
    load = start_job("studio/model")
    monkeypatch.setenv("HACHIMIMT_RETRY_SECONDS", "0.2")
    hub.refusal = (429, {})
    with pytest.raises(HubUnavailableError, match="HTTP 429"):
        load()
