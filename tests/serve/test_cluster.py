"""`hachimi serve` itself, on Ray Serve. The tests of each class share a server, and may run in any order."""

import contextlib
import functools
import ipaddress
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import openai
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray import Client, Encoder, Store
from hachimi_ray.checkpoint.generate import generate_checkpoint
from tests.processes import frozen_agents, is_alive, none_outlives, wait_for
from tests.serve.conftest import write_lora
from tests.serve.servers import Served
from tests.stores import build_store

KEY = "a-test-key"
SLOWLY = 0.25  # seconds between polls that take CPU time from the replicas that they wait for
PROMPTS = ["a red fox", "a zorp boat!", "キツネ", "a red fox, " * 25, "a blue boat, " * 300]

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("serve")]


def total(http, metric):
    return sum(map(float, re.findall(rf"^hachimi_{metric}\{{.*\}} (\S+)$", http.get("/metrics").text, re.MULTILINE)))


def heavy(http):
    """128 windows that no cache holds."""
    return http.post("/v1/encode", json={"prompts": [uuid.uuid4().hex for _ in range(128)], "outputs": "pooled"})


def send_without_reading(url, body):
    """The open connection of a client that has sent a request."""
    address, content = httpx2.URL(url), json.dumps(body).encode()
    connection = socket.create_connection((address.host, address.port), timeout=180)
    head = f"POST /v1/encode HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + content)
    return connection


@contextlib.contextmanager
def restarted_when_stopped(start):
    """Yields a function that returns a running server. If a test has stopped it, `start` makes another."""
    with contextlib.ExitStack() as stack:
        server = None

        def running():
            nonlocal server
            if server is None or server.process.poll() is not None:
                stack.close()
                server = stack.enter_context(start())
            return server

        yield running


@pytest.fixture
def server(running_server):
    return running_server()


class TestOneReplica:
    @pytest.fixture(scope="class")
    @staticmethod
    def adapters(tmp_path_factory):
        folder, layer = tmp_path_factory.mktemp("adapters"), "lora_te2_text_model_encoder_layers_0_mlp_fc1"
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        save_file({f"{layer}.lora_down.weight": draw(1, 128), f"{layer}.lora_up.weight": draw(512, 1)}, folder / "ink")
        save_file({"clip_l": draw(2, 64), "clip_g": draw(2, 128)}, folder / "zorp.safetensors")
        return {"lora": f"{folder}/ink:0.05", "embedding": folder / "zorp.safetensors"}

    @pytest.fixture(scope="class")
    @staticmethod
    def running_server(tiny_model, adapters, tmp_path_factory):
        # Batches of one make the tiny model slow enough to have a queue.
        model = ("--model", tiny_model, "--precision", "fp32", "--max-windows", 3, "--layer", -3, "--batch-size", 1)
        model += ("--lora", adapters["lora"], "--embedding", adapters["embedding"])
        key = {"HACHIMIMT_API_KEY": KEY}

        @contextlib.contextmanager
        def start():
            with Served(*model, "--max-replicas", 1, "--max-queue", 32, "--settle-seconds", 0, env=key) as server:
                # The example has to work as soon as it is printed, whichever test comes first.
                server.folder = tmp_path_factory.mktemp("example")
                server.curl = subprocess.run(server.example, shell=True, cwd=server.folder, env=os.environ | key)
                yield server

        with restarted_when_stopped(start) as running:
            yield running

    @pytest.fixture
    def http(self, server):
        with httpx2.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=180) as http:
            yield http

    @pytest.fixture(scope="class")
    @staticmethod
    def store(tiny_model, adapters, tmp_path_factory):
        out = tmp_path_factory.mktemp("batch") / "store"
        build_store(
            PROMPTS, out=out, model=tiny_model, precision="fp32", max_windows=3, layer=-3, batch_size=1, **adapters
        )
        return Store(out)

    def test_the_ready_lines_curl_example_works_at_once(self, server):
        assert KEY not in server.example and server.curl.returncode == 0
        assert load_file(server.folder / "fox.safetensors")["text_embeds"].shape == (1, 77, 192)

    def test_the_ready_line_names_the_model_and_its_family(self, server):
        assert f" with {Client(server.url, api_key=KEY).info()['encoder']['model']} (sdxl). " in server.ready_line

    def test_replies_equal_the_batch_jobs(self, server, store):
        client = Client(server.url, api_key=KEY)
        for prompt, row in zip(PROMPTS, store, strict=True):
            reply = client.encode(prompt)
            assert torch.equal(reply.text_embeds[0], row["text_embeds"])
            assert torch.equal(reply.pooled_text_embeds[0], row["pooled_text_embeds"])
            assert (reply.identity, bool(reply.truncated)) == (store.identity, prompt == PROMPTS[-1])

    def test_the_official_openai_client_works_with_the_key_and_not_without(self, server, store):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
        reply = client.embeddings.create(model="sdxl", input=PROMPTS, extra_body={"truncate": True})
        assert [item.embedding for item in reply.data] == [row["pooled_text_embeds"].tolist() for row in store]
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong").embeddings.create(model="sdxl", input="a")
        assert [httpx2.request(verb, f"{server.url}/health").status_code for verb in ("GET", "HEAD")] == [200, 200]

    def test_every_port_is_on_loopback(self, server):
        addresses = []
        for process in server.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses += [each.laddr for each in process.net_connections() if each.status == "LISTEN"]
        assert int(server.url.rpartition(":")[2]) in [address.port for address in addresses]
        assert [
            each for each in addresses if not ipaddress.ip_address(each.ip.removeprefix("::ffff:")).is_loopback
        ] == []

    @pytest.mark.skipif(sys.platform != "linux", reason="Ray brings HAProxy on Linux only")
    def test_haproxy_holds_the_port(self, server):
        ports = [each.laddr.port for process in server.named("haproxy") for each in process.net_connections()]
        assert int(server.url.rpartition(":")[2]) in ports

    @pytest.mark.parametrize(
        ("body", "code"),
        [
            (b'{"prompts": ["\\ud83e"]}', "invalid_json"),
            (b"[" * 10**5, "invalid_json"),
            (b" " * 10**7, "body_too_large"),
        ],
        ids=["surrogate", "nesting", "size"],
    )
    def test_refusals_pass_through_the_proxy(self, http, body, code):
        assert http.post("/v1/encode", content=body).json()["error"]["code"] == code

    def test_the_access_log_has_the_id_that_the_reply_has(self, server, http):
        request_id = http.post("/v1/encode", json={"prompts": "a private fox"}).headers["X-Request-Id"]
        logs = Path(re.search(r"Logs are in (\S+)", server.stderr)[1])
        text = wait_for(lambda: "".join(t for log in logs.glob("access-*") if request_id in (t := log.read_text())))
        assert "private" not in text and KEY not in text

    def test_an_unknown_route_is_still_a_404(self, http):
        assert http.get("/v2").json()["error"]["code"] == "no_such_route"

    def test_under_overload_every_request_is_answered_or_told_when_to_retry(self, http):
        with ThreadPoolExecutor(24) as pool:
            replies = list(pool.map(heavy, [http] * 24))
        assert {reply.status_code for reply in replies} == {200, 503}
        assert all(int(reply.headers["Retry-After"]) >= 1 for reply in replies if reply.status_code == 503)
        assert total(http, "queued_requests") == 0

    def test_the_requests_of_clients_that_hang_up_never_reach_the_encoder(self, server, http):
        before = total(http, "cache_misses_total")
        bodies = [{"prompts": [os.urandom(10_000).hex() for _ in range(25)]} for _ in range(3)]
        with contextlib.ExitStack() as connections:
            for body in bodies:
                connections.enter_context(send_without_reading(server.url, body))
            wait_for(lambda: total(http, "tokenizing_requests") >= 2)
        wait_for(lambda: total(http, "tokenizing_requests") == 0)
        assert total(http, "cache_misses_total") - before <= 2 * 25 * 3  # the last one, at least, was still waiting

    @pytest.fixture
    def stalled_client(self, server):
        """Has stopped reading a reply of 23 MB, which is more than the sockets' buffers hold."""
        with send_without_reading(server.url, {"prompts": [PROMPTS[-1]] * 256}) as connection:
            assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
            yield

    def test_sigterm_answers_what_was_accepted_drops_a_stalled_client_and_leaves_no_process(
        self, server, http, stalled_client
    ):
        family, before = server.family(), total(http, "cache_misses_total")
        with ThreadPoolExecutor(4) as pool:
            replies = [pool.submit(heavy, http) for _ in range(4)]
            wait_for(lambda: total(http, "cache_misses_total") == before + 4 * 128)
            server.process.send_signal(signal.SIGTERM)
            assert not all(reply.done() for reply in replies)
            latecomers = set()

            def has_stopped():
                with contextlib.suppress(httpx2.TransportError):
                    latecomers.add(http.post("/v1/encode", json={"prompts": "a red fox"}).status_code)
                return server.process.poll() is not None

            wait_for(has_stopped)
            assert latecomers - {200} == {503}
            assert [reply.result().status_code for reply in replies] == [200] * 4
        assert server.process.wait(180) == 0
        assert "Traceback" not in server.stderr
        wait_for(lambda: not any(map(is_alive, family)), 60)


class Load:
    """Clients that send distinct prompts until the block ends, which raises any client's failure."""

    def __init__(self, url, clients=8):
        self.answers = []
        self._client, self._clients, self._stop = Client(url, retries=60), clients, threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(self._clients)
        self._running = [self._pool.submit(self._send, number) for number in range(self._clients)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for client in self._running:
            client.result()

    def _send(self, client):
        for number in itertools.count():
            if self._stop.is_set():
                return
            prompts = [f"{client} {number} {row} {id(self)}" for row in range(16)]
            self.answers.append((prompts[0], self._client.pooled(prompts)[0]))


class TestAutoscaling:
    @pytest.fixture(scope="class")
    @staticmethod
    def other_model(tmp_path_factory):
        """Beside a LoRA, in the folder that is the server's --lora-dir."""
        folder = tmp_path_factory.mktemp("choices")
        write_lora(folder / "ink.safetensors", 0)
        return generate_checkpoint(folder / "other", seed=1)

    @pytest.fixture(scope="class")
    @staticmethod
    def running_server(tiny_model, other_model):
        replicas = ("--min-replicas", 0, "--max-replicas", 2, "--gpus-per-replica", 0, "--target-requests", 1)
        delays = ("--upscale-delay", 0, "--downscale-delay", 2)
        arguments = ("--model", tiny_model, "--precision", "fp32", "--cache-mb", 8, *replicas, *delays)
        arguments += ("--checkpoint", f"other={other_model}", "--lora-dir", os.path.relpath(other_model.parent))
        arguments += ("--settle-seconds", 0)
        with restarted_when_stopped(lambda: Served(*arguments)) as running:
            yield running

    def test_an_idle_server_scales_to_zero_and_a_request_wakes_it(self, server, other_model):
        wait_for(lambda: not server.replicas(), pause=SLOWLY)
        served = Client(server.url, retries=0).encode("a fox", model="other", loras="ink")
        encoder = Encoder.load(other_model, precision="fp32", lora=other_model.parent / "ink.safetensors")
        torch.testing.assert_close(
            served.text_embeds.float(), encoder.encode("a fox").text_embeds, rtol=1e-3, atol=1e-3
        )

    def test_load_adds_a_replica_a_killed_one_costs_no_request_and_calm_removes_them(self, server, tiny_model):
        # A replica that is about to be removed must not count as answering.
        wait_for(lambda: not server.replicas(), pause=SLOWLY)
        answering = set()

        def have_answered(count):
            with contextlib.suppress(httpx2.TransportError, KeyError):
                answering.add(httpx2.post(f"{server.url}/v1/encode", json={"prompts": "a"}).headers["X-Replica"])
            return len(answering) >= count

        with Load(server.url) as load:
            wait_for(lambda: have_answered(2) and len(server.replicas()) == 2, pause=SLOWLY)
            wait_for(lambda: all(name in httpx2.get(f"{server.url}/metrics", timeout=60).text for name in answering))
            server.replicas()[0].kill()
            before = len(load.answers)
            wait_for(lambda: have_answered(3) and len(load.answers) > before + 20, pause=SLOWLY)
        prompts, vectors = zip(*load.answers[before - 8 : before + 20], strict=True)
        expected = Encoder.load(tiny_model, precision="fp32").encode(prompts).pooled_text_embeds
        torch.testing.assert_close(torch.stack(vectors).float(), expected, rtol=1e-3, atol=1e-4)
        wait_for(lambda: len(server.replicas()) < 2, pause=SLOWLY)

    def test_killing_the_command_leaves_no_process(self, server):
        assert server.named("haproxy") + server.named("Proxy") + server.replicas()
        assert frozen_agents(psutil.Process(server.process.pid))
        with none_outlives(server.family()):
            server.process.kill()


def test_replicas_agree_on_replaced_weights_after_one_dies_and_the_command_fails_when_none_can_start(models, tmp_path):
    copy = shutil.copytree(models["anime"], tmp_path / "copy")
    replicas = ("--min-replicas", 2, "--gpus-per-replica", 0, "--settle-seconds", 1)
    with Served("--model", copy, "--precision", "fp32", *replicas) as server:
        new, answers = Encoder.load(models["photo"], precision="fp32").identity, {}

        def serve_the_new_weights():
            with contextlib.suppress(httpx2.TransportError, KeyError):
                headers = httpx2.post(f"{server.url}/v1/encode", json={"prompts": "a"}).headers
                answers[headers["X-Replica"]] = headers["X-Encoder-Identity"]
            return list(answers.values()).count(new) == 2

        shutil.copytree(models["photo"], copy, dirs_exist_ok=True)
        assert Client(server.url).encode("a fox").identity != new
        server.replicas()[0].kill()
        wait_for(serve_the_new_weights, pause=SLOWLY)

        family = server.family()
        (copy / "text_encoder" / "model.safetensors").write_bytes(b"")
        for replica in server.replicas():
            replica.kill()
        assert server.process.wait(240) == 1
        assert re.search(r"Error: The server has no replica left.*model\.safetensors", server.stderr)
        assert "Traceback" not in server.stderr
        wait_for(lambda: not any(map(is_alive, family)), 60)
