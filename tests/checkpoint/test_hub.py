import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from hachimi_ray.checkpoint.hub import HubUnavailableError
from hachimi_ray.errors import CheckpointError
from tests.checkpoint.checks import identity


class Handler(BaseHTTPRequestHandler):
    """Serves the server's folder as every repository, or answers with its refusal."""

    def do_GET(self):
        hub = self.server
        files = {str(p.relative_to(hub.folder)): p.read_bytes() for p in sorted(hub.folder.rglob("*")) if p.is_file()}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        status, headers, body = 200, {}, b""
        if hub.refusal and hub.refused_part in self.path:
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
    (hub.folder / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    with pytest.raises(CheckpointError, match="studio/model is a Flux model"):
        identity("studio/model")
    assert set(hub.fetched) == {"model_index.json"}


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
