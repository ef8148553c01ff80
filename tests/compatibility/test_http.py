"""The HTTP API of each release keeps working.

http-v1.txt is what `describe` gave for the first release's server. Never regenerate it. A later release may add
fields, and pins them in a file of its own: http-v2.txt has those for choosing a model, a dialect, a layer and LoRAs,
and http-v3.txt those for truncating, for the memory of requests, and for metrics by model.
"""

import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.serve.conftest import api_for, api_over, load_actor, write_lora

LONG = "a (red:1.2) fox, " * 50  # it is truncated and causes a notice, so that no list in a reply is empty
TEXTS = {"prompts": ["a fox", LONG], "prompts_2": ["ink", None]}
ENCODE = TEXTS | {"negative_prompts": [None, "blurry"]}
EMBED = {"input": ["a fox", LONG], "model": "any", "dimensions": 128, "user": "someone", "truncate": True}

REQUESTS = {
    "encode": ("POST", "/v1/encode", {"json": ENCODE | {"outputs": "both", "format": "safetensors"}}),
    "encode-one": ("POST", "/v1/encode", {"json": {"prompts": "a fox"}}),
    "encode-pooled": ("POST", "/v1/encode", {"json": ENCODE | {"outputs": "pooled"}}),
    "encode-json": ("POST", "/v1/encode", {"json": ENCODE | {"format": "json"}}),
    "encode-accept": ("POST", "/v1/encode", {"json": TEXTS, "headers": {"Accept": "application/json"}}),
    "embeddings": ("POST", "/v1/embeddings", {"json": EMBED | {"encoding_format": "float"}}),
    "embeddings-base64": ("POST", "/v1/embeddings", {"json": {"input": "a fox", "encoding_format": "base64"}}),
    "tokenize": ("POST", "/v1/tokenize", {"json": TEXTS}),
    "models": ("GET", "/v1/models", {}),
    "info": ("GET", "/info", {}),
    "health": ("GET", "/health", {}),
    "health-head": ("HEAD", "/health", {}),
    "error-json": ("POST", "/v1/encode", {"content": "{"}),
    "error-field": ("POST", "/v1/encode", {"json": {"prompt": "a fox"}}),
    "error-type": ("POST", "/v1/encode", {"json": {"prompts": [7]}}),
    "error-count": ("POST", "/v1/encode", {"json": {"prompts": ["a fox"] * 257}}),
    "error-length": ("POST", "/v1/encode", {"json": {"prompts": "a" * 20_001}}),
    "error-compressed": ("POST", "/v1/encode", {"headers": {"Content-Encoding": "gzip"}}),
    "error-method": ("GET", "/v1/encode", {}),
    "error-route": ("GET", "/", {}),
    "metrics": ("GET", "/metrics", {}),
}
CHOICES = {"model": "anime", "dialect": "comfyui", "layer": -1, "loras": [{"name": "ink", "scale": 0.5}]}
WINDOW = [842, 843] + [0] * 75  # the start and end tokens of the tiny model, and padding
REQUESTS_2 = {
    "encode-choices": ("POST", "/v1/encode", {"json": ENCODE | CHOICES | {"padding": "longest"}}),
    "encode-own": ("POST", "/v1/encode", {"json": ENCODE | {"padding": "own"}}),
    "encode-own-json": ("POST", "/v1/encode", {"json": TEXTS | {"padding": "own", "format": "json"}}),
    "encode-ids": ("POST", "/v1/encode", {"json": {"input_ids": [[[WINDOW], [WINDOW]]]}}),
    "tokenize-choices": ("POST", "/v1/tokenize", {"json": TEXTS | CHOICES}),
    "models": ("GET", "/v1/models", {}),
    "info": ("GET", "/info", {"params": {"model": "anime"}}),
    "error-model": ("POST", "/v1/encode", {"json": TEXTS | {"model": "none"}}),
    "error-lora": ("POST", "/v1/encode", {"json": TEXTS | {"loras": [{"name": "none"}]}}),
    "error-ids": ("POST", "/v1/encode", {"json": {"input_ids": [[[WINDOW]]]}}),
    "metrics": ("GET", "/metrics", {}),
}
REQUESTS_3 = {
    "error-long": ("POST", "/v1/embeddings", {"json": {"input": LONG}}),
    "info": ("GET", "/info", {}),
    "metrics": ("GET", "/metrics", {}),
}
# Programs compare these fields with constants, so their values are pinned along with their types.
CONSTANTS = re.compile(r".*\.(object|status|dtype|shape|error\.(code|type|param))")


def request_fields(http):
    """Each field of each body: its default if it is optional, and every type or constant that it accepts."""
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        if "post" in methods:
            schema = methods["post"]["requestBody"]["content"]["application/json"]["schema"]
            for name, field in schema["properties"].items():
                if name not in schema.get("required", ()):
                    yield f"POST {path} request {name} defaults to {json.dumps(field.get('default'))}"
                yield from (f"POST {path} request {name} takes {kind}" for kind in accepted(field))


def accepted(schema):
    if "anyOf" in schema:
        return [kind for choice in schema["anyOf"] for kind in accepted(choice)]
    if "properties" in schema:
        return [f"{{{name}: {kind}}}" for name, field in schema["properties"].items() for kind in accepted(field)]
    if "items" in schema:
        return [f"[{kind}]" for kind in accepted(schema["items"])]
    return [json.dumps(value) for value in schema.get("enum", ())] or [schema["type"]]


def json_fields(value, path):
    if CONSTANTS.fullmatch(path):
        yield f"{path} = {json.dumps(value)}"
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from json_fields(item, f"{path}.{name}")
    elif ".hardware." in path:  # which of these are null depends on the machine
        yield path
    elif isinstance(value, list):
        for item in value:
            yield from json_fields(item, f"{path}[]")
    else:
        yield f"{path}: {type(value).__name__}"


def safetensors_fields(content):
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    for name, text in header.pop("__metadata__").items():
        yield from json_fields(json.loads(text) if text.startswith("[") else text, f"metadata.{name}")
    yield from (f"tensor {name}: {entry['dtype']} {entry['shape']}" for name, entry in header.items())


def reply_fields(reply):
    media_type = reply.headers["Content-Type"].partition(";")[0]
    yield f"{reply.request.method} {reply.url.path} -> {reply.status_code} {media_type}"
    yield from (f"header {name}" for name in reply.headers if name.startswith("x-") or name == "allow")
    if media_type == "application/octet-stream":
        yield from safetensors_fields(reply.content)
    elif media_type == "text/plain":
        for family in text_string_to_metric_families(reply.text):
            yield from (f"{family.type} {sample.name} {sorted(sample.labels)}" for sample in family.samples)
    elif reply.content:
        yield from json_fields(reply.json(), "body")


def describe(http, requests):
    lines = set(request_fields(http))
    for name, (method, path, keywords) in requests.items():
        lines |= {f"{name}: {line}" for line in reply_fields(http.request(method, path, **keywords))}
    return lines


def assert_pinned(file, found):
    pinned = Path(__file__).with_name(file).read_text().splitlines()
    assert pinned and [line for line in pinned if line not in found] == []


def test_every_route_takes_and_returns_the_fields_of_the_first_release(tiny_model):
    with api_over(load_actor(tiny_model, max_windows=2)) as http:
        assert_pinned("http-v1.txt", describe(http, REQUESTS))


def test_requests_can_still_choose_a_model_a_dialect_a_layer_loras_and_padding(tiny_model, tmp_path):
    write_lora(tmp_path / "ink.safetensors", 0)
    with api_for({"max_windows": 2}, checkpoint=f"anime={tiny_model}", lora_dir=tmp_path) as http:
        assert_pinned("http-v2.txt", describe(http, REQUESTS_2))


def test_long_inputs_are_still_refused_and_metrics_still_name_the_model(tiny_model):
    with api_over(load_actor(tiny_model)) as http:
        assert_pinned("http-v3.txt", describe(http, REQUESTS_3))
