"""Gated models, tokens and other secrets, on the stand-in for the hub."""

import logging
import pickle
import re
import socket
import traceback

import pytest
from huggingface_hub import constants

from hachimi_ray.checkpoint.fetch.hub import HubUnavailableError
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster.connect import forwarded_environment
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.options import ModelOptions
from tests.checkpoint.checks import identity
from tests.checkpoint.test_hub import Handler, hub, start_job, stop  # noqa: F401
from tests.stores import build_store

TOKEN = "hf_madeUpForThisTest"


class Gated(Handler):
    """As on the real hub, anyone may list a gated model's files."""

    def do_GET(self):
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        self.server.refusal = None if allowed else (401, {"X-Error-Code": "GatedRepo"})
        super().do_GET()

    do_HEAD = do_GET


@pytest.fixture
def gated(hub, tmp_path, monkeypatch):  # noqa: F811
    hub.RequestHandlerClass, hub.refused_part = Gated, "/resolve/"
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    for name in ("HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return hub


def test_the_token_opens_a_gated_model_and_is_neither_recorded_nor_sent_to_workers(gated, tmp_path, caplog):
    options = ModelOptions(model="studio/model")
    with caplog.at_level(logging.DEBUG):
        assert build_store(["a fox"], out=tmp_path / "store", model="studio/model").encoded
    sent = pickle.dumps([resolve_spec(options, open_checkpoint(options)), forwarded_environment(cpu_only=False)])
    stored = [file.read_bytes() for file in (tmp_path / "store").rglob("*") if file.is_file()]
    assert not any(TOKEN.encode() in each for each in (sent, caplog.text.encode(), *stored))


def test_a_node_without_the_drivers_token_is_named_with_where_to_set_it(gated, start_job, monkeypatch):  # noqa: F811
    load = start_job("studio/model")
    monkeypatch.delenv("HF_TOKEN")
    node = re.escape(socket.gethostname())
    with pytest.raises(HubUnavailableError, match=rf"gated.* {node} has no token.*HF_TOKEN.*every node.*`ray start`"):
        load()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    load()


def test_a_token_that_is_refused_is_blamed_but_not_shown(gated, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_ofAnotherAccount")
    with pytest.raises(HubUnavailableError, match=r"gated.*The token on .* has no access.*HF_TOKEN") as raised:
        identity("studio/model")
    assert token not in "".join(traceback.format_exception(raised.value))


def test_an_older_copy_does_not_stand_in_for_files_that_the_hub_lists_but_refuses(gated, monkeypatch):
    before = identity("studio/model")
    config = gated.folder / "text_encoder" / "config.json"
    config.write_text(config.read_text().replace("quick_gelu", "gelu"))
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(HubUnavailableError, match="has no token"):
        identity("studio/model")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert identity("studio/model") == identity(gated.folder) != before


def test_a_mirrors_password_is_not_shown(hub, monkeypatch):  # noqa: F811
    stop(hub)
    monkeypatch.setattr(constants, "ENDPOINT", constants.ENDPOINT.replace("//", "//me:sesame@"))
    with pytest.raises(HubUnavailableError, match=r"hub at http://127\.0\.0\.1:\d+ can't be reached"):
        identity("studio/model")
