"""Requests that choose a model, a dialect, a layer and LoRAs, on real encoders and without Ray."""

import gc
import random
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray import Client
from hachimi_ray.errors import InputError
from tests.serve.conftest import api_for, api_of, load_on_cpu, service_for, write_lora
from tests.serve.references import assert_same, reference

LONG = "a red fox, " * 25

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside") / "loras"
    for seed, name in enumerate(("ink", "styles/oil v1.5", "../secret", ".hidden", "twin", "styles/twin")):
        write_lora(folder / f"{name}.safetensors", seed)
    (folder / "cut.safetensors").write_bytes((folder / "ink.safetensors").read_bytes()[:-9])
    (folder / "styles" / "loop").symlink_to(folder)
    return folder


def checkpoints(models):
    return [f"{name}={model}" for name, model in models.items()]


@pytest.fixture(scope="module")
def http(models, loras):
    with api_for({}, checkpoint=checkpoints(models), lora_dir=loras) as http:
        yield http


@pytest.fixture(scope="module")
def client(http):
    with Client(str(http.base_url), retries=0) as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices",
    [
        {},
        {"model": "anime"},
        {"layer": -1},
        {"dialect": "kohya"},
        {"dialect": "a1111", "layer": -3},
        {"model": "photo", "dialect": "comfyui", "layer": -1, "loras": {"ink": 0.8, "oil v1.5": -0.5}},
    ],
    ids=str,
)
def test_a_reply_equals_that_of_an_encoder_loaded_with_the_requests_choices(client, models, loras, choices):
    options = {name: value for name, value in choices.items() if name in ("dialect", "layer")}
    options["lora"] = [f"{next(loras.rglob(f'{n}.*'))}:{scale}" for n, scale in choices.get("loras", {}).items()]
    encoder = reference(models[choices.get("model", "base")], **options)
    texts = ["a (red:1.3) fox!", f"((snow)) BREAK {LONG}", "(a fox:0.7)"], None, ["(blurry:1.2)", None, ""]
    assert_same(client.encode(*texts, **choices), encoder.encode(*texts))
    assert torch.equal(client.pooled(texts[0], **choices), client.encode(texts[0], **choices).pooled_text_embeds)


def test_changing_a_weight_encodes_nothing(http):
    bodies = [{"prompts": f"a (green:{weight}) boat", "dialect": "comfyui"} for weight in (1.1, 1.4)]
    first, second = (http.post("/v1/encode", json=body) for body in bodies)
    assert (second.headers["X-Compute-Ms"], second.content != first.content) == ("0.00", True)


def test_tokenize_gives_the_weights_of_the_chosen_dialect(client):
    weighted, unweighted = client.tokenize(["a (b:1.5)", "a b"], dialect="comfyui")
    assert weighted["ids"] == unweighted["ids"] and "weights" not in unweighted
    assert weighted["weights"]["clip_g"] == [[1, 1, 1.5] + [1] * 74]


def test_a1111s_tags_load_loras_from_the_folder(client):
    expected = client.encode("a fox ", dialect="a1111", loras=[("ink", 0.5)])
    assert_same(client.encode("a fox <lora:ink:0.5>", dialect="a1111"), expected)
    assert expected.identity != client.info()["identity"]


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["plain", "comfyui"])
def test_each_prompt_comes_at_its_own_length_as_if_it_had_been_sent_alone(tiny_model, dialect):
    prompts, negatives = ["a (red:1.3) fox", LONG, "a cat", LONG * 9], ["blurry", None, LONG, ""]
    encoder = reference(tiny_model, dialect=dialect, max_windows=3)
    with api_for({"model": tiny_model, "dialect": dialect, "max_windows": 3}) as http:
        served = Client(str(http.base_url)).encode_each(prompts, negative_prompts=negatives)
    for results in (served, encoder.encode_each(prompts, negative_prompts=negatives)):
        assert results[0].text_embeds.shape == (1, 77, 192) != results[1].text_embeds.shape
        for result, prompt, negative in zip(results, prompts, negatives, strict=True):
            assert_same(result, encoder.encode(prompt, negative_prompts=[negative]))


def test_token_ids_give_what_their_text_gives(client):
    prompts, choices = ["a fox!", LONG], {"dialect": "comfyui", "model": "anime", "loras": "ink"}
    ids = [torch.tensor(list(row["ids"].values())) for row in client.tokenize(prompts, **choices)]
    assert_same(client.encode_ids(ids, "blurry", **choices), client.encode(prompts, None, "blurry", **choices))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda one, two, end: [one], r"\[0\] has ids for 1 encoder.*has 2: clip_l, clip_g"),
        (lambda one, two, end: [one, two * 2], r"1 window\(s\) for one encoder and 2"),
        (lambda one, two, end: [one, [two[0][:76]]], r"\[0\]\[1\]\[0\] has 76 ids, but a window has 77"),
        (lambda one, two, end: [one, [[*two[0][:76], end + 1]]], "the highest in this encoder's vocabulary"),
        (lambda one, two, end: [one, [[*two[0][:76], -1]]], r"\[0\]\[1\]\[0\] has a negative id"),
        (lambda one, two, end: [one, [[end] * 77]], "must begin with the start token"),
        (lambda one, two, end: [one, [two[0][:1] * 77]], "has no end token"),
        (lambda one, two, end: one[0], "nested by prompt, encoder and window"),
    ],
)
def test_token_ids_that_the_encoder_cannot_take_are_refused(client, change, cause):
    one, two = client.tokenize("")[0]["ids"].values()
    with pytest.raises(InputError, match=cause):
        client.encode_ids([change(one, two, one[0][-1])])


@pytest.mark.parametrize(
    ("fields", "status", "param", "cause"),
    [
        ({"model": "animé"}, 404, "model", "Did you mean 'anime'?"),
        ({"dialect": "compel"}, 422, "dialect", "'a1111' or 'a1111-no-norm'"),
        ({"layer": 2}, 422, "layer", "less than or equal to -1"),
        ({"layer": -9, "loras": [{"name": "ink"}]}, 422, "layer", "the lowest is -3"),
        ({"loras": ["ink"]}, 422, "loras", 'such as [{"name": "ink", "scale": 0.8}]'),
        ({"loras": [{"name": "ink", "scale": 1e30}]}, 422, "loras", "scale of ink"),
        ({"loras": [{"name": "ink"}] * 17}, 422, "loras", "more than 16"),
        ({"loras": [{"name": "cut"}]}, 422, "loras", "cut.safetensors"),
        ({"loras": [{"name": "twin"}]}, 409, "loras", "twin.safetensors and styles/twin.safetensors"),
        ({"input_ids": [[[[1]]]]}, 422, "input_ids", "either text or ids"),
        ({"prompts": "a AND b", "dialect": "a1111"}, 422, None, "AND"),
        ({"prompts": "(a:1e30)", "dialect": "comfyui"}, 422, None, "not finite"),
        ({"prompts": "<lora:nothing:1>", "dialect": "a1111"}, 404, "loras", "no LoRA 'nothing'"),
        ({"prompts": ["<lora:ink:1>", "a"], "dialect": "a1111"}, 422, "prompts", "separate requests"),
        ({"prompts": "a BREAK " * 1100, "negative_prompts": "", "dialect": "a1111"}, 413, None, "the limit is 1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_choice_that_cannot_be_met_is_refused_by_name(http, fields, status, param, cause):
    reply = http.post("/v1/encode", json={"prompts": "a fox"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert cause in reply.json()["error"]["message"]


def test_a_name_is_never_a_path(client, models, loras):
    paths = [
        "../secret",
        str(loras / "ink"),
        "./ink",
        "styles/oil v1.5",
        "ink.safetensors",
        ".hidden",
        "",
        "*",
        "ink\0",
    ]
    for name in paths:
        with pytest.raises(InputError, match="There is no LoRA"):
            client.encode("a fox", loras=[name])
    with pytest.raises(InputError, match="There is no model"):
        client.encode("a fox", model=str(models["anime"]))


def test_the_models_and_loras_are_listed_without_loading_any(models, loras):
    with api_for({"model": "photo"}, checkpoint=checkpoints(models), lora_dir=loras) as http:
        client = Client(str(http.base_url))
        anime, listing = client.info("anime"), client.models()
    rows = [(model["id"], model["default"], model["loaded"]) for model in listing["data"]]
    assert rows == [("photo", True, True), ("base", False, False), ("anime", False, False)]
    assert listing["data"][2]["identity"] == anime["identity"] == reference(models["anime"]).identity
    assert sorted(lora["name"] for lora in listing["loras"]) == ["cut", "ink", "oil v1.5", "twin"]


def test_openais_route_chooses_among_several_models_by_name(http, client):
    create = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused").embeddings.create
    reply = create(model="anime", input="a fox")
    assert (reply.model, reply.data[0].embedding) == ("anime", client.pooled("a fox", model="anime")[0].tolist())
    with pytest.raises(openai.NotFoundError, match="base, anime, photo"):
        create(model="sdxl", input="a fox")


def test_choosing_another_variant_is_not_taken_for_a_changed_server(client, caplog):
    for choices in ({}, {"model": "anime"}, {"loras": "ink"}, {"layer": -1}):
        client.encode("a fox", **choices)
    assert "another encoder" not in caplog.text


@pytest.mark.slow
def test_a_quantized_model_refuses_loras_and_a_layer(tiny_model, loras):
    with api_for({"model": tiny_model, "quantize": "int8"}, lora_dir=loras) as http:
        for field, value in (("loras", [{"name": "ink"}]), ("layer", -1)):
            error = http.post("/v1/encode", json={"prompts": "a", field: value}).json()["error"]
            assert (
                error["param"] == field and f"quantized to int8, so a request can't choose {field}" in error["message"]
            )
        assert http.post("/v1/encode", json={"prompts": "a", "layer": -2, "loras": []}).status_code == 200


def test_checkpoints_that_share_their_encoders_each_give_their_own_last_layer(tiny_model, tmp_path):
    twin = shutil.copytree(tiny_model, tmp_path / "twin")
    tensors = load_file(path := twin / "text_encoder" / "model.safetensors")
    save_file({name: tensor * (-1 if "layers.2.mlp.fc2" in name else 1) for name, tensor in tensors.items()}, path)
    with api_for({}, checkpoint=[f"base={tiny_model}", f"twin={twin}"]) as http:
        client = Client(str(http.base_url), retries=0)
        assert client.info("base")["identity"] == client.info("twin")["identity"]
        base, other = (client.encode("a fox", model=name, layer=-1) for name in ("base", "twin"))
    assert base.identity != other.identity
    assert_same(base, reference(tiny_model, layer=-1).encode("a fox"))
    assert_same(other, reference(twin, layer=-1).encode("a fox"))


def tensor_bytes():
    """The size of all dense tensors in this process, each storage counted once."""
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


@pytest.mark.slow
def test_under_concurrent_requests_for_more_than_fits_every_reply_is_right_and_memory_stays_flat(models, tmp_path):
    names, prompt = [f"lora{seed}" for seed in range(20)], "a fox"
    files = {name: write_lora(tmp_path / f"{name}.safetensors", seed, rank=32) for seed, name in enumerate(names)}
    expected = {
        (model, name): reference(models[model], lora=files[name]).encode(prompt) for model in models for name in names
    }
    actors, most_alive = weakref.WeakSet(), []

    def load(spec, **keywords):
        actors.add(actor := load_on_cpu(spec, **keywords))
        most_alive.append(len(actors))
        return actor

    gc.collect()
    before, held, draw = tensor_bytes(), [], random.Random(0)
    service = service_for({}, load, checkpoint=checkpoints(models), lora_dir=tmp_path, models_mb=12, cache_mb=1)
    with api_of(service) as http, Client(str(http.base_url), retries=0) as client, ThreadPoolExecutor(12) as pool:

        def check(choice):
            assert_same(client.encode(prompt, model=choice[0], loras=choice[1]), expected[choice])
            assert service.loaded.size <= service.loaded.budget

        gc.disable()  # eviction itself must free a model
        try:
            for _ in range(3):
                list(pool.map(check, draw.sample(sorted(expected), len(expected))))
                held.append((tensor_bytes() - before, threading.active_count()))
        finally:
            gc.enable()
    sizes, threads = zip(*held, strict=True)
    assert len(most_alive) > 6 and max(most_alive) == 2
    assert min(sizes) > 0 and max(sizes) <= service.loaded.budget
    assert threads[-1] <= threads[0] + 4


@pytest.mark.slow
def test_each_model_has_its_own_options_even_where_two_share_their_weights(tiny_model, family_model):
    flux = family_model("flux1")
    sources = {"sdxl": tiny_model, "v1.5:long": tiny_model, "flux": flux, "short": flux}
    given = ["v1.5:long:max-windows=3", "flux:max_length=64", "short:max_length=32", "flux:dialect=", "short:dialect="]
    expected = {
        "sdxl": {"dialect": "comfyui"},
        "v1.5:long": {"dialect": "comfyui", "max_windows": 3},
        "flux": {"max_length": 64},
        "short": {"max_length": 32},
    }
    with api_for({"dialect": "comfyui"}, checkpoint=checkpoints(sources), model_option=given) as http:
        for name, options in expected.items():
            served = Client(str(http.base_url), retries=0).encode(LONG * 4, model=name)
            assert_same(served, reference(sources[name], **options).encode(LONG * 4))
        page = http.get("/metrics").text
    assert all(f'hachimi_request_seconds_count{{model="{name}",' in page for name in sources)


def test_a_lora_with_bundled_inversions_is_refused_unless_the_server_has_loaded_them(tiny_model, tmp_path):
    file = write_lora(tmp_path / "oil.safetensors", 0)
    bundle = {"bundle_emb.zorp.clip_l": torch.ones(1, 64), "bundle_emb.zorp.clip_g": torch.ones(1, 128)}
    save_file({name: each.clone() for name, each in load_file(file).items()} | bundle, file)
    with api_for({"model": tiny_model}, lora_dir=tmp_path) as http:
        reply = http.post("/v1/encode", json={"prompts": "a zorp", "loras": [{"name": "oil"}]})
    assert reply.status_code == 422 and "--embedding" in reply.text and reply.json()["error"]["param"] == "loras"
    with api_for({"model": tiny_model, "embedding": file}, lora_dir=tmp_path) as http:
        served = Client(str(http.base_url), retries=0).encode("a zorp", loras="oil")
    assert_same(served, reference(tiny_model, lora=[file], embedding=file).encode("a zorp"))
