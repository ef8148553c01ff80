"""Malformed requests, limits and the API key."""

import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hachimi_ray.errors import InputError
from hachimi_ray.serve.http import routes
from hachimi_ray.serve.http.gate import api_key_digest
from tests.serve.conftest import api_over

MALFORMED = [
    (b"", 400, "not valid JSON"),
    (b'{"prompts": ["a"', 400, "not valid JSON"),
    (b'{"prompts": ["dog\x92s"]}', 400, "UTF-8"),
    (b'{"prompts": ["\\ud83e"]}', 400, "invalid Unicode"),
    (b'{"prompts": ["\\udd8a"]}', 400, "invalid Unicode"),
    (b'{"prompts": ' + b"[" * 100_000, 400, "nested too deeply"),
    (["a fox"], 422, "must be a JSON object"),
    ({}, 422, "prompts is missing"),
    ({"prompts": []}, 422, "prompts is empty"),
    ({"prompts": None}, 422, "prompts must be a string or a list of strings"),
    ({"prompts": ["a", 7]}, 422, "prompts[1] must be a string"),
    ({"prompts": ["a", None]}, 422, "prompts[1] must be a string"),
    ({"prompt": "a"}, 422, "no field 'prompt'. Did you mean 'prompts'?"),
    ({"prompts": "a", "clip_skip": 2}, 422, "no field 'clip_skip'"),
    ({"prompts": "a", "outputs": "all"}, 422, "outputs should be 'both' or 'pooled'"),
    ({"prompts": ["a"] * 3, "prompts_2": ["b"] * 2}, 422, "prompts_2 has 2 items for 3 prompts"),
    ({"prompts": ["a"] * 3, "negative_prompts": ["b"] * 2}, 422, "negative_prompts has 2 items for 3 prompts"),
    ({"prompts": ["a"] * 257}, 413, "257 prompts; the limit is 256"),
    ({"prompts": "a", "negative_prompts": "b" * 20_001}, 413, "negative_prompts[0] has 20001 characters"),
    ({"prompts": ["a"] * 256, "negative_prompts": "b c " * 200}, 413, "1536 windows; the limit is 1024"),
    ({"prompts": "a" * 2**21}, 413, "limit of 2 MiB"),
]


@pytest.mark.parametrize(("body", "status", "cause"), MALFORMED, ids=[case[2] for case in MALFORMED])
def test_a_malformed_request_gets_a_json_error_that_names_the_cause(http, body, status, cause):
    reply = http.post("/v1/encode", content=body if isinstance(body, bytes) else json.dumps(body))
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("method", "path", "keywords", "status", "cause"),
    [
        ("POST", "/v1/embeddings", {"json": {"input": [[1, 2]]}}, 422, "token ids are not accepted"),
        ("POST", "/v1/embeddings", {"json": {"input": "a", "dimensions": "128"}}, 422, "dimensions should be"),
        ("POST", "/v1/tokenize", {"json": {"prompts": "a", "prompts_2": ["b", "c"]}}, 422, "2 items for 1 prompts"),
        ("POST", "/v1/encode", {"headers": {"Content-Encoding": "gzip"}}, 415, "Compressed"),
        ("GET", "/v1/encode", {}, 405, "takes POST"),
        ("GET", "/", {}, 404, "/v1/encode"),
    ],
)
def test_other_mistakes_get_json_errors_too(http, method, path, keywords, status, cause):
    reply = http.request(method, path, **keywords)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


def first_line(http, headers, body=b""):
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/encode HTTP/1.1\r\nHost: here\r\n" + headers + b"\r\n\r\n" + body)
        return connection.makefile("rb").readline()


def test_a_large_body_is_refused_before_it_is_sent(http):
    assert b" 413 " in first_line(http, b"Content-Length: 10000000000")


def test_a_body_without_a_length_is_refused_as_it_passes_the_limit(http):
    assert b" 413 " in first_line(http, b"Transfer-Encoding: chunked", b"10000000\r\n" + b" " * (2**21 + 1))


def test_a_body_that_never_ends_does_not_hold_its_place(http, monkeypatch):
    monkeypatch.setattr(routes, "BODY_SECONDS", 0.05)
    assert b" 408 " in first_line(http, b"Content-Length: 100", b"{")


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
_TEXTS = st.lists(st.text(st.characters()), min_size=1, max_size=2)


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.fixed_dictionaries(
        {"prompts": _TEXTS | _VALUES},
        optional={"prompts_2": _TEXTS | _VALUES, "negative_prompts": _TEXTS | _VALUES, "outputs": _VALUES},
    )
)
def test_no_json_makes_the_server_fail(http, body):
    reply = http.post("/v1/encode", content=json.dumps(body))
    assert reply.status_code == 200 or (reply.is_client_error and reply.json()["error"]["message"])


def test_with_a_key_only_health_and_the_docs_are_open(actor, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_API_KEY", "s3cret")
    with api_over(actor, api_key_digest()) as http:
        document = http.get("/openapi.json").json()
        for path, methods in document["paths"].items():
            [(method, operation)] = methods.items()
            assert (http.request(method, path).status_code == 401) == (path != "/health") == bool(operation["security"])
        for wrong in (b"Bearer s3cre", b"Bearer s3cret2", b"s3cret", b"Basic s3cret", b"Bearer", b"Bearer \xff"):
            assert http.get("/info", headers={"Authorization": wrong}).json()["error"]["code"] == "invalid_api_key"
        assert http.get("/info", headers={"Authorization": "bearer s3cret"}).status_code == 200


@pytest.mark.parametrize("key", ["", " ", "two words", "key\n", "clé"])
def test_a_key_that_no_client_could_send_is_refused(monkeypatch, key):
    monkeypatch.setenv("HACHIMIMT_API_KEY", key)
    with pytest.raises(InputError, match="HACHIMIMT_API_KEY"):
        api_key_digest()
