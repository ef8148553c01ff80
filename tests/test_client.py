import pickle
import runpy
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from starlette.responses import JSONResponse, PlainTextResponse

from hachimi_ray import Client, Encoder, HachimiError
from hachimi_ray.errors import InputError
from hachimi_ray.serve.http.routes import create_api
from testbed.pipelines import render, tiny_pipeline
from tests.conftest import ROOT
from tests.serve.conftest import load_actor, service_over
from tests.serve.servers import running


class Front:
    """The real API, behind a list of faults that the next requests meet."""

    def __init__(self, actor):
        self.actor, self.faults, self.seen = actor, [], []
        self._api = create_api(service_over(actor))

    async def __call__(self, scope, receive, send):
        self.seen.append(dict(scope["headers"]) | {"port": scope["client"][1]})
        await (self.faults.pop(0) if self.faults else self._api)(scope, receive, send)


async def cut_off(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"100")]})
    await send({"type": "http.response.body", "body": b"half", "more_body": True})


async def silent(scope, receive, send):
    while (await receive())["type"] != "http.disconnect":
        pass


@pytest.fixture(scope="module")
def served(tiny_model):
    front = Front(load_actor(tiny_model))
    with running(front) as front.url:
        yield front


@pytest.fixture
def server(served):
    served.faults, served.seen = [], []
    return served


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": taken.append, "time": time.time}))
    return taken


def test_the_result_is_the_encoders(server, caplog):
    arguments = (["a fox", "(red:1.3) boat " * 90], ["in oil", None], [None, "blurry"])
    with Client(server.url) as client:
        result, _ = client.encode(*arguments), client.encode(*arguments)
        assert (caplog.text.count("plain text"), caplog.text.count("1 prompt(s) were cut")) == (1, 2)
        expected = Encoder(server.actor.engine).encode(*arguments)
        assert result.identity == expected.identity == client.info()["identity"]
        assert (result.truncated.tolist(), result.windows.tolist()) == ([False, True], [1, 1])
        assert result.pipeline_kwargs().keys() == expected.pipeline_kwargs().keys()
        for name, tensor in result.pipeline_kwargs().items():
            torch.testing.assert_close(tensor.float(), expected.pipeline_kwargs()[name], rtol=1e-3, atol=1e-4)
        assert torch.equal(client.pooled(iter(["a cat"])), client.encode("a cat").pooled_text_embeds)
        assert [row["truncated"] for row in client.tokenize(arguments[0])] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("negative", [None, "blurry"])
def test_a_pipeline_without_text_encoders_draws_the_same_image_as_from_the_prompt(server, tiny_model, negative):
    pipeline = tiny_pipeline(tiny_model)
    expected, other = (render(pipeline, prompt=text, negative_prompt=negative) for text in ("a red fox", "a blue boat"))
    bare = type(pipeline)(
        **pipeline.components | dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    )
    image = render(bare, **Client(server.url).encode("a red fox", negative_prompts=negative).pipeline_kwargs())
    assert np.abs(image - expected).max() < 1 / 255 < np.abs(other - expected).max() / 10


@pytest.mark.slow
def test_the_example_saves_the_image_of_its_prompt(server, tiny_model, tmp_path, monkeypatch):
    from PIL import Image

    pipeline = tiny_pipeline(tiny_model)
    pipeline.save_pretrained(tmp_path / "model")
    flags = ["--url", server.url, "--model", tmp_path / "model", "--steps", 2, "--out", tmp_path / "fox.png"]
    monkeypatch.setattr(sys, "argv", ["from_server.py", "a red fox", *map(str, flags)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(ROOT / "examples" / "from_server.py"), run_name="__main__")
    expected = render(pipeline, prompt="a red fox")[0] * 255
    assert np.abs(np.asarray(Image.open(tmp_path / "fox.png")) - expected).max() <= 1


def test_passing_failures_are_retried_after_the_pause_that_the_server_asks_for(server, pauses):
    server.faults = [
        JSONResponse({"error": {"message": "full"}}, 503, {"Retry-After": "7"}),
        PlainTextResponse("Internal Server Error", 500),
        PlainTextResponse("slow down", 429, {"Retry-After": "Fri, 31 Dec 2027 23:59:59 GMT"}),
        cut_off,
        PlainTextResponse("Path '/v1/encode' not found. Ping http://.../-/routes for available routes.", 404),
    ]
    assert Client(server.url).encode("a fox").text_embeds.shape == (1, 77, 192)
    assert len(server.seen) == 6
    assert [pause > 7 for pause in pauses] == [True, False, False, False, False]


def test_a_silent_server_times_out_after_the_retries(server, pauses):
    server.faults = [silent] * 2
    with pytest.raises(HachimiError, match=r"2 attempt.*timed out"):
        Client(server.url, timeout=0.2, retries=1).info()


def test_a_server_that_is_not_there_is_named(pauses):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(HachimiError, match="Is `hachimi serve` running"):
            Client(f"http://127.0.0.1:{unused.getsockname()[1]}").encode("a fox")
    assert len(pauses) == 16


def test_what_would_only_fail_again_is_raised_at_once_in_the_servers_words(server):
    with pytest.raises(InputError, match="the limit is 256"):
        Client(server.url).encode(["a fox"] * 300)
    server.faults = [JSONResponse({"error": {"message": "gave NaN"}}, 500)]
    with pytest.raises(HachimiError, match="gave NaN"):
        Client(server.url).encode("a fox")
    assert len(server.seen) == 2


@pytest.mark.parametrize("call", [lambda client: client.encode("a fox"), lambda client: client.info()])
def test_another_kind_of_server_is_named(server, call):
    server.faults = [PlainTextResponse("<html>Welcome</html>")]
    with pytest.raises(HachimiError, match="not as a hachimi server"):
        call(Client(server.url))


def test_the_key_comes_from_the_argument_or_else_the_environment(server, monkeypatch):
    Client(server.url).info()
    monkeypatch.setenv("HACHIMIMT_API_KEY", "from-env")
    Client(server.url + "/v1/").info()
    Client(server.url, api_key="given").info()
    assert [seen.get(b"authorization") for seen in server.seen] == [None, b"Bearer from-env", b"Bearer given"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda url: Client("localhost:8000"), "must look like"),
        (lambda url: Client(url, timeout=0), "timeout"),
        (lambda url: Client(url).encode({"a", "b"}), "not set"),
        (lambda url: Client(url).encode([b"a fox"]), "must be strings"),
        (lambda url: Client(url).encode("\ud83e"), "surrogate"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(server, call, cause):
    with pytest.raises(InputError, match=cause):
        call(server.url)
    assert not server.seen


@pytest.mark.slow
def test_a_forked_or_unpickled_client_has_connections_of_its_own(server):
    code = "import os, sys; from hachimi_ray import Client; c = Client(sys.argv[1]); c.info(); "
    code += "child = os.fork(); child and os.wait(); c.info(); child or c.close()"
    subprocess.run([sys.executable, "-c", code, server.url], check=True)
    before, child, after = (seen["port"] for seen in server.seen)
    assert before == after != child
    client = Client(server.url)
    assert client.info() == pickle.loads(pickle.dumps(client)).info()


def test_a_server_that_comes_back_with_another_encoder_is_a_warning(server, tiny_model, caplog):
    client = Client(server.url)
    client.encode("a fox"), client.encode("a fox")
    assert "another encoder" not in caplog.text
    server.faults = [Front(load_actor(tiny_model, layer=-3))]
    client.encode("a fox")
    assert "another encoder" in caplog.text


@pytest.mark.parametrize(("status", "cause"), [(401, "Pass api_key"), (404, "HTTP 404")])
def test_a_wrong_key_or_address_is_not_taken_for_a_bad_prompt(server, status, cause):
    server.faults = [PlainTextResponse("no", status)]
    with pytest.raises(HachimiError, match=cause) as caught:
        Client(server.url).encode("a fox")
    assert not isinstance(caught.value, ValueError)


def test_the_client_imports_neither_ray_nor_the_encoder():
    code = "import sys; from hachimi_ray import Client; Client(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "hachimi_ray.client" in modules
    assert not {"ray", "fastapi", "hachimi_ray.encoder"} & set(modules)


def test_no_message_shows_a_secret_in_the_address(server, tiny_model, caplog):
    url = server.url.replace("://", "://me:s3cret@")
    client, messages = Client(url, retries=0), []
    client.encode("a fox")
    server.faults = [Front(load_actor(tiny_model, layer=-3))]
    client.encode("a fox")
    server.faults = [PlainTextResponse("no", status) for status in (200, 401, 503)]
    for call in (*[client.info] * 3, lambda: Client("ftp://me:s3cret@127.0.0.1"), lambda: Client("http://me:s3cret@")):
        with pytest.raises(HachimiError) as caught:
            call()
        messages.append(str(caught.value))
    assert all(server.url in message for message in (caplog.text, *messages[:3]))
    assert "s3cret" not in caplog.text + " ".join(messages)
