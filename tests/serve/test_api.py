"""The routes' answers, without Ray."""

import base64
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors import safe_open
from safetensors.torch import load

from hachimi_ray import Encoder
from hachimi_ray.serve.metrics import Metrics
from tests.processes import wait_for
from tests.serve.conftest import api_of, api_over, load_actor, service_over

LONG = "a red fox, " * 25  # more than one window
ENDLESS = "a blue boat, " * 300


def assert_close(served, expected):
    """Equal but for the rounding to fp16."""
    assert served.dtype == torch.float16
    torch.testing.assert_close(served.float(), expected.float(), rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def encoder(actor):
    return Encoder(actor.engine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        {"prompts": "a red fox"},
        {"prompts": ["a fox", "", "a fox", "キツネ 🦊\0"]},
        {"prompts": ["a fox", "a boat"], "prompts_2": ["oil painting", None]},
        {"prompts": ["a fox", LONG], "negative_prompts": "blurry"},
        {"prompts": ["a fox", "a cat", "a dog"], "negative_prompts": [None, "", LONG]},
        {"prompts": [f"fox {n}" for n in range(40)], "negative_prompts": [None]},
    ],
)
def test_a_reply_holds_what_the_encoder_gives(http, encoder, body):
    tensors, expected = load(http.post("/v1/encode", json=body).content), encoder.encode(**body)
    names = ["text_embeds", "pooled_text_embeds"]
    names += [f"negative_{name}" for name in names if "negative_prompts" in body]
    assert sorted(tensors) == sorted([*names, "windows"])
    for name in names:
        assert_close(tensors[name], getattr(expected, name))
    assert torch.equal(tensors["windows"], expected.windows)


def test_a_saved_reply_names_the_encoder_and_the_truncated_prompts(http, encoder, tmp_path):
    reply = http.post("/v1/encode", json={"prompts": ["a fox", ENDLESS, LONG, ENDLESS], "negative_prompts": ENDLESS})
    (tmp_path / "reply.safetensors").write_bytes(reply.content)
    with safe_open(tmp_path / "reply.safetensors", "pt") as file:
        metadata, shape = file.metadata(), file.get_slice("text_embeds").get_shape()
    assert shape == [4, 3 * 77, 192]
    assert metadata["identity"] == reply.headers["X-Encoder-Identity"] == encoder.identity
    assert (json.loads(metadata["truncated"]), reply.headers["X-Truncated"]) == ([1, 3], "1,3")
    assert json.loads(metadata["notices"]) == ["A negative prompt was cut at 225 tokens, this server's limit."]


@pytest.mark.parametrize("count", [1, 2, 3, 25])
def test_json_holds_the_same_bytes_as_safetensors(http, count):
    body = {"prompts": [f"boat {n}" for n in range(count)], "negative_prompts": "blurry"}
    tensors = load(http.post("/v1/encode", json=body).content)
    by_field = http.post("/v1/encode", json=body | {"format": "json"}).json()
    assert by_field == http.post("/v1/encode", json=body, headers={"Accept": "application/json"}).json()
    assert set(by_field) == {*tensors, "identity", "truncated", "notices"}
    for name, tensor in tensors.items():
        entry = by_field[name]
        array = np.frombuffer(base64.b64decode(entry["data"], validate=True), entry["dtype"]).reshape(entry["shape"])
        assert np.array_equal(array, tensor.numpy())


def test_pooled_only_leaves_out_the_hidden_states_and_their_work(actor, encoder):
    with api_over(actor) as http:
        body = {"prompts": [ENDLESS, "a fox"], "negative_prompts": [None, "ugly"]}
        tensors = load(http.post("/v1/encode", json=body | {"outputs": "pooled"}).content)
        assert 'hachimi_batch_windows_sum{replica="here"} 3.0' in http.get("/metrics").text
    expected = encoder.encode(**body)
    assert sorted(tensors) == ["negative_pooled_text_embeds", "pooled_text_embeds", "windows"]
    assert_close(tensors["pooled_text_embeds"], expected.pooled_text_embeds)
    assert_close(tensors["negative_pooled_text_embeds"], expected.negative_pooled_text_embeds)


@pytest.mark.parametrize("route", ["encode", "embeddings", "tokenize"])
def test_a_reply_says_once_that_weights_are_plain_text(http, route):
    def notices(prompts):
        body = {"input" if route == "embeddings" else "prompts": prompts}
        return http.post(f"/v1/{route}", json=body, headers={"Accept": "application/json"}).json()["notices"]

    [notice] = notices(["(red:1.3) fox", "(blue:1.1) boat <lora:x:1>"])
    assert "(red:1.3)" in notice and "--lora" in notice
    assert notices(["star_(sky)"]) == []


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_the_openai_client_gets_pooled_vectors(http, encoder, encoding):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused")
    prompts = [LONG, "a fox", "a boat"]
    reply = client.embeddings.create(model="sdxl", input=prompts, extra_body={"truncate": True}, **encoding)
    assert [item.index for item in reply.data] == [0, 1, 2]
    vectors = torch.tensor([item.embedding for item in reply.data])
    assert_close(vectors.half(), encoder.encode(prompts).pooled_text_embeds)
    counts = [row["tokens"] for row in http.post("/v1/tokenize", json={"prompts": prompts}).json()["prompts"]]
    assert (reply.usage.total_tokens, reply.truncated) == (sum(counts), [0])
    assert [model.id for model in client.models.list()] == [reply.model] == [encoder.identity]
    with pytest.raises(openai.UnprocessableEntityError, match="dimensions must be 128"):
        client.embeddings.create(model="sdxl", input="a fox", dimensions=16)


@pytest.mark.parametrize("long", [LONG, ENDLESS], ids=["several windows", "cut"])
def test_an_input_that_the_vector_would_not_cover_is_refused_as_by_openai(http, long):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused")
    with pytest.raises(openai.BadRequestError, match=r'input\[1\] is longer.*"truncate": true') as refused:
        client.embeddings.create(model="sdxl", input=["a fox", long])
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "input")


@pytest.mark.slow
def test_an_input_that_only_fluxs_clip_cuts_is_refused_too(family_model):
    with api_over(load_actor(family_model("flux1"))) as http:
        assert http.post("/v1/embeddings", json={"input": LONG}).status_code == 400
        assert http.post("/v1/embeddings", json={"input": LONG, "truncate": True}).json()["truncated"] == [0]


@pytest.mark.slow
def test_tokenize_gives_the_real_ids_and_the_lost_text(tiny_clip_model):
    prompts = ["a photo of a cat!", "cat " * 75 + "and a dog"]
    with api_over(load_actor(tiny_clip_model)) as http:
        short, long = http.post("/v1/tokenize", json={"prompts": prompts}).json()["prompts"]
    assert short["ids"] == {
        "clip_l": [[49406, 320, 1125, 539, 320, 2368, 256] + [49407] * 70],
        "clip_g": [[49406, 320, 1125, 539, 320, 2368, 0, 49407] + [0] * 69],
    }
    assert (short["tokens"], short["windows"], short["truncated"], short["lost_text"]) == (6, 1, False, "")
    assert (long["tokens"], long["truncated"], long["lost_text"].strip()) == (78, True, "and a dog")


def test_the_refiner_is_served_with_its_one_encoder(tmp_path):
    from hachimi_ray.checkpoint.generate import generate_checkpoint

    actor = load_actor(generate_checkpoint(tmp_path / "refiner", refiner=True))
    with api_over(actor) as http:
        tensors = load(http.post("/v1/encode", json={"prompts": "a fox"}).content)
        assert list(http.post("/v1/tokenize", json={"prompts": "a fox"}).json()["prompts"][0]["ids"]) == ["clip_g"]
    assert_close(tensors["text_embeds"], Encoder(actor.engine).encode("a fox").text_embeds)


def test_info_gives_identity_hardware_and_limits(http, encoder):
    info = http.get("/info").json()
    assert info["identity"] == encoder.identity
    assert (info["encoder"]["width"], info["encoder"]["random_weights"], info["hardware"]["device"]) == (
        192,
        True,
        "cpu",
    )
    assert (info["limits"]["max_prompts"], info["limits"]["max_tokens"]) == (256, 225)


def test_the_openapi_examples_are_requests_that_work(http):
    assert "swagger" in http.get("/docs").text
    paths = http.get("/openapi.json").json()["paths"]
    assert "#/$defs" not in json.dumps(paths)  # the document has no such section
    for path in ("/v1/encode", "/v1/embeddings", "/v1/tokenize"):
        fields = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        example = {name: field["examples"][0] for name, field in fields.items() if "examples" in field}
        assert http.post(path, json=example).status_code == 200


def test_metrics_count_this_replicas_work_beside_the_other_replicas(actor):
    other = Metrics()
    other.cache_hits.inc(7)
    with api_over(actor, other_pages=lambda: {"there": other.text(), "here": other.text()}) as http:
        replies = [http.post("/v1/encode", json={"prompts": ["a fox", "a cat"]}) for _ in range(2)]
        http.get("/no/such/route")
        families = list(text_string_to_metric_families(http.get("/metrics").text))
    assert [reply.headers["X-Cached-Windows"] for reply in replies] == ["0", "2"]
    assert [float(reply.headers["X-Compute-Ms"]) > 0 for reply in replies] == [True, False]
    assert len({family.name for family in families}) == len(families)
    values = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
    assert values["hachimi_requests_total", "/v1/encode", "200", "default", "here"] == 2
    assert values["hachimi_requests_total", "404", "here", "other"] == 1
    assert (values["hachimi_cache_hits_total", "here"], values["hachimi_cache_hits_total", "there"]) == (2, 7)
    assert (values["hachimi_queue_seconds_count", "here"], values["hachimi_compute_seconds_count", "here"]) == (2, 1)


def test_a_busy_encoder_holds_up_neither_health_nor_cached_replies_nor_refusals(actor, monkeypatch):
    encode, release = actor.engine.encode_windows, threading.Event()
    with api_over(actor, max_queue=1) as http, ThreadPoolExecutor() as pool:
        http.post("/v1/encode", json={"prompts": "cached"})
        monkeypatch.setattr(actor.engine, "encode_windows", lambda ids, **_: release.wait(120) and encode(ids))
        slow = pool.submit(http.post, "/v1/encode", json={"prompts": "slow"})
        try:
            wait_for(lambda: 'hachimi_queued_requests{replica="here"} 1.0' in http.get("/metrics").text, 60)
            assert http.get("/health").json() == {"status": "ready"}
            assert http.post("/v1/encode", json={"prompts": "cached"}).status_code == 200
            refused = http.post("/v1/encode", json={"prompts": "one too many"})
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "overloaded")
            assert int(refused.headers["Retry-After"]) >= 1
        finally:
            release.set()
        assert slow.result().status_code == 200


def test_health_fails_once_the_device_has(actor, monkeypatch):
    def fail(ids, **_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with api_over(actor) as http:
        monkeypatch.setattr(actor.engine, "encode_windows", fail)
        assert http.post("/v1/encode", json={"prompts": "a fox"}).json()["error"]["code"] == "device_failed"
        assert http.get("/health").status_code == 503


@pytest.mark.parametrize("asked", [False, True])
def test_prompts_are_logged_only_on_request(actor, caplog, asked):
    with caplog.at_level(logging.DEBUG, "hachimi_ray"), api_over(actor, log_prompts=asked) as http:
        http.post("/v1/encode", json={"prompts": "my secret\nplan " + ENDLESS})
    assert ("my secret\\nplan" in caplog.text, "my secret" in caplog.text) == (asked, asked)


def test_the_access_log_has_each_requests_id_and_model_and_none_of_its_text(actor, caplog):
    headers = {"X-Request-Id": 'id "7"', "Authorization": "Bearer secret"}
    with caplog.at_level(logging.INFO, "hachimi_ray"), api_over(actor) as http:
        reply = http.post("/v1/encode?secret", json={"prompts": ["my secret", "plan"]}, headers=headers)
        http.post("/v1/encode", json={"prompts": "a fox", "model": "secret"})
        http.get("/secret")
    lines = [json.loads(record.getMessage()) for record in caplog.records if record.name == "hachimi_ray.access"]
    assert [(line["route"], line["status"], line["model"], line["error"]) for line in lines] == [
        ("/v1/encode", 200, "default", ""),
        ("/v1/encode", 404, "", "model_not_found"),
        ("other", 404, "", "no_such_route"),
    ]
    assert (lines[0]["request_id"], lines[0]["bytes"]) == ('id "7"', len(reply.content))
    assert "secret" not in json.dumps(lines)


def test_info_shows_a_models_uri_without_its_secret(actor):
    service = service_over(actor)
    model = service.catalog.first
    model.spec = replace(model.spec, options=replace(model.spec.options, model="s3://me:s3cret@bucket/model?x=s3cret"))
    with api_of(service) as http:
        assert http.get("/info").json()["encoder"]["model"] == "s3://bucket/model"
