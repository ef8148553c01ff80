"""The nodes against a real server, with stand-ins for the few parts of ComfyUI that they import."""

import ast
import contextlib
import copy
import json
import shutil
import socket
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray import Encoder
from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS, freshness, server, tokens
from hachimi_ray.integrations.comfyui.loaders import CheckpointLoader, ClipLoader, LoraLoader
from hachimi_ray.integrations.comfyui.server import NodeError
from hachimi_ray.serve.http.gate import api_key_digest
from tests.families.models import load, tensors_of
from tests.integrations.comfyui.files import EXAMPLE, NODES, error, save_lora
from tests.serve.conftest import api_for, api_over, load_actor

pytestmark = pytest.mark.slow

WEIGHTED = "a (red:1.4) fox, ((snow)), (text:-1)"
LONG = "a red fox in deep snow, " * 8 + WEIGHTED


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("served")
    models = {"base": tiny_model, "refiner": generate_checkpoint(folder / "refiner", refiner=True)}
    save_lora(folder / "loras" / "ink.safetensors", 1)
    with api_for({}, checkpoint=[f"{n}={m}" for n, m in models.items()], lora_dir=str(folder / "loras")) as http:
        yield SimpleNamespace(http=http, url=str(http.base_url), models=models, loras=folder / "loras")


@pytest.fixture(autouse=True)
def comfyui(served, tmp_path, monkeypatch):
    """The checkpoints that ComfyUI was asked to load. Its files are in `tmp_path`."""

    def tokenize_with_weights(text, **options):
        (prompt,) = served.http.post("/v1/tokenize", json={"prompts": text, "dialect": "comfyui"}).json()["prompts"]
        ids = prompt["ids"]
        weights = prompt.get("weights") or {key: [[1.0] * 77] * prompt["windows"] for key in ids}
        windows = {key[-1]: zip(ids[key], weights[key], strict=True) for key in ids}
        return {key: [list(zip(*window, strict=True)) for window in each] for key, each in windows.items()}

    def load_checkpoint_guess_config(path, output_clip):
        loads.append(path)
        return [], None, "vae", None

    def files(folder):
        return sorted(str(path.relative_to(tmp_path / folder)) for path in (tmp_path / folder).rglob("*.*"))

    loads, tokenizer = [], SimpleNamespace(tokenize_with_weights=tokenize_with_weights)
    sd = SimpleNamespace(load_checkpoint_guess_config=load_checkpoint_guess_config)
    utils = SimpleNamespace(load_torch_file=load_file)
    unet_lora = SimpleNamespace(load_lora_model_only=lambda model, *lora: ([*model, lora],))
    modules = {
        "comfy": SimpleNamespace(sd=sd, utils=utils),
        "comfy.utils": utils,
        "comfy.sd": sd,
        "comfy.sdxl_clip": SimpleNamespace(SDXLTokenizer=lambda **_: tokenizer),
        "nodes": SimpleNamespace(LoraLoaderModelOnly=lambda: unet_lora),
        "folder_paths": SimpleNamespace(
            get_filename_list=files, get_full_path_or_raise=lambda *parts: str(tmp_path.joinpath(*parts))
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(server, "_RETRY", server._RETRY.new(backoff_factor=0))
    shutil.copytree(served.loras, tmp_path / "loras")
    (tmp_path / "checkpoints").mkdir()
    save_file({}, tmp_path / "checkpoints" / "base.safetensors")
    yield loads
    freshness.identities_of.cache_clear()
    tokens.tokenizer_for.cache_clear()


@pytest.fixture
def clip(served):
    return ClipLoader().load("base", served.url)[0]


def assert_encodes_as(clip, text, model, **options):
    ((states, extras),) = clip.encode_from_tokens_scheduled(clip.tokenize(text), add_dict={"width": 64})
    expected = Encoder.load(model, dialect="comfyui", precision="fp32", **options).encode(text)
    assert extras.keys() == {"pooled_output", "width"}
    assert error(states, expected.text_embeds) < 2e-3
    assert error(extras["pooled_output"], expected.pooled_text_embeds) < 2e-3


@pytest.mark.parametrize(("model", "text"), [("base", ""), ("base", LONG), ("refiner", WEIGHTED)])
def test_the_conditioning_is_that_of_the_comfyui_dialect(served, model, text):
    assert_encodes_as(ClipLoader().load(model, served.url)[0], text, served.models[model])


def test_a_prompt_of_more_windows_than_one_request_takes_is_kept_whole(served, clip, monkeypatch):
    monkeypatch.setattr("hachimi_ray.integrations.comfyui.clip._WINDOWS_PER_REQUEST", 1)
    assert_encodes_as(clip, LONG, served.models["base"])


def test_a_lora_and_clip_skip_change_only_the_clip_that_comes_out_of_their_node(served, clip):
    unet, adapted = LoraLoader().load([], clip, "ink.safetensors", 0.9, 0.6)
    skipping = clip.clone()
    skipping.clip_layer(-1)
    assert unet == [("ink.safetensors", 0.9)]
    assert_encodes_as(adapted, WEIGHTED, served.models["base"], lora=f"{served.loras}/ink.safetensors:0.6")
    assert_encodes_as(skipping, WEIGHTED, served.models["base"], layer=-1)
    assert_encodes_as(clip, WEIGHTED, served.models["base"])


def test_the_layer_is_comfyuis_default_whatever_the_servers_is(tiny_model):
    with api_over(load_actor(tiny_model, layer=-3)) as http:
        assert_encodes_as(ClipLoader().load("", str(http.base_url))[0], WEIGHTED, tiny_model)


def test_the_server_needs_a_lora_only_if_it_would_change_the_text_encoders(clip, tmp_path):
    save_lora(tmp_path / "loras" / "pose.safetensors", 2, encoders=False)
    save_lora(tmp_path / "loras" / "oil.safetensors", 3)
    assert LoraLoader().load([], clip, "pose.safetensors", 1, 1) == ([("pose.safetensors", 1)], clip)
    assert LoraLoader().load([], clip, "oil.safetensors", 1, 0) == ([("oil.safetensors", 1)], clip)
    with pytest.raises(NodeError, match="There is no LoRA 'oil'"):
        LoraLoader().load([], clip, "oil.safetensors", 1, 1)


def test_two_files_that_would_have_one_name_on_the_server_are_refused(clip, tmp_path):
    save_lora(tmp_path / "loras" / "old" / "ink.safetensors", 2)
    with pytest.raises(NodeError, match="would both be 'ink'"):
        LoraLoader().load([], clip, "old/ink.safetensors", 1, 1)


def test_a_checkpoint_is_read_again_only_when_its_file_changes(served, comfyui, tmp_path):
    loader = CheckpointLoader()
    versions = []
    for content in (None, None, {"unet": torch.ones(1)}):
        if content:
            save_file(content, tmp_path / "checkpoints" / "base.safetensors")
        versions.append(loader.IS_CHANGED("base.safetensors", served.url))
        _, clip, vae = loader.load("base.safetensors", served.url)
    assert (clip.model.name, vae, len(comfyui)) == ("base", "vae", 2)
    assert versions[0] == versions[1] != versions[2]


def scaled_fp8(key, tensor):
    if tensor.ndim < 2 or not key.endswith(".weight"):
        return {key: tensor}
    scale = tensor.float().abs().max() / 448
    return {key: (tensor / scale).to(torch.float8_e4m3fn), key.removesuffix("weight") + "scale_weight": scale}


def with_a_stray_encoder(key, tensor):
    return {key.replace("conditioner.embedders.0.", "cond_stage_model."): tensor * 2, key: tensor}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda key, tensor: {key: tensor}, None),
        (lambda key, tensor: {key: tensor.bfloat16().half()}, None),
        (lambda key, tensor: {key: tensor.to(torch.float8_e4m3fn)}, None),
        (scaled_fp8, None),
        (with_a_stray_encoder, None),
        (lambda key, tensor: {} if "embedding" in key else {key: tensor}, "no text encoder was recognized"),
        (lambda key, tensor: {key: tensor * (1.004 if "layers.1.self_attn.v_proj.weight" in key else 1)}, "v_proj"),
        (lambda key, tensor: {key: tensor.T.contiguous() if key.endswith("text_projection") else tensor}, "projection"),
        (lambda key, tensor: {key: tensor[..., :32].contiguous() if tensor.ndim else tensor}, "has no encoder like"),
    ],
    ids=["the same", "bf16", "fp8", "scaled fp8", "stray", "unknown", "one layer tuned", "transposed", "another size"],
)
def test_a_checkpoint_is_refused_if_its_encoders_differ_from_the_servers_by_more_than_rounding(
    served, tmp_path, change, message
):
    whole = load_file(generate_checkpoint(tmp_path / "single", layout="single"))
    tensors = {key: value for item in whole.items() for key, value in change(*item).items()}
    save_file(tensors, tmp_path / "checkpoints" / "base.safetensors")
    with pytest.raises(NodeError, match=message) if message else contextlib.nullcontext():
        assert CheckpointLoader().load("base.safetensors", served.url)[1].model.name == "base"


def test_cached_results_expire_when_a_lora_that_made_them_changes_on_the_server(served, clip):
    save_lora(served.loras / "changing.safetensors", 2)
    version, adapted = ClipLoader.IS_CHANGED("base", served.url), clip.with_lora("changing", 1)
    adapted.encode("a fox")
    save_lora(served.loras / "unused.safetensors", 3)
    assert ClipLoader.IS_CHANGED("base", served.url) == version
    save_lora(served.loras / "changing.safetensors", 4)
    assert ClipLoader.IS_CHANGED("base", served.url) != version

    adapted.encode("a fox")
    save_lora(served.loras / "changing.safetensors", 5)
    with pytest.raises(NodeError, match="changed while the workflow was running"):
        adapted.encode("blurry")


def test_cached_results_expire_when_the_server_is_gone(tiny_model):
    with api_over(load_actor(tiny_model)) as http:
        ClipLoader().load("", url := str(http.base_url))
        version = ClipLoader.IS_CHANGED("", url)
    assert ClipLoader.IS_CHANGED("", url) != version


def test_nothing_is_cached_if_the_models_name_comes_from_a_link(served):
    assert ClipLoader.IS_CHANGED(None, served.url) != ClipLoader.IS_CHANGED(None, served.url)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda clip: clip.encode("a embedding:zorp"), "zorp"),
        (lambda clip: clip.encode("embedding: zorp"), "without a name"),
        (lambda clip: clip.encode_from_tokens({"t5xxl": [[(1, 1.0)]]}), "Tokenize with this same CLIP"),
        (lambda clip: clip.encode_from_tokens(clip.tokenize(""), "unprojected"), "no unprojected"),
        (lambda clip: clip.cond_stage_model, "needs local text encoders"),
        (lambda clip: setattr(clip, "use_clip_schedule", True), "needs local text encoders"),
        (lambda clip: LoraLoader().load([], object(), "ink.safetensors", 1, 1), "This CLIP is local"),
        (lambda clip: ClipLoader().load("", clip.server.url), "several models.*base, refiner"),
        (lambda clip: ClipLoader().load("my pony", clip.server.url), "--checkpoint 'my pony=FILE'"),
        (lambda clip: ClipLoader().load("base", clip.server.url + "/wrong"), "refused the request"),
        (lambda clip: ClipLoader().load("base", "127.0.0.1"), "must look like http://"),
    ],
)
def test_what_cannot_be_done_exactly_is_an_error(clip, action, message):
    with pytest.raises(NodeError, match=message):
        action(clip)


def test_a_weight_that_is_not_a_number_is_an_error(clip):
    given = clip.tokenize("fox")
    given["l"][0][1] = given["l"][0][1][0], float("nan")
    with pytest.raises(NodeError, match="not a number"):
        clip.encode_from_tokens(given)


def test_the_stand_in_can_be_probed_and_copied(clip):
    assert not hasattr(clip, "get_ram_usage") and copy.copy(clip).model.name == "base"


def test_a_server_that_does_not_answer_is_named_without_its_password():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(NodeError, match=f"{url} did not answer"):
            ClipLoader().load("", url.replace("://", "://me:s3cret@"))


def test_the_api_key_comes_from_the_environment_and_goes_only_to_the_configured_server(served, tiny_model, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_API_KEY", "secret")
    with api_over(load_actor(tiny_model), api_key_digest()) as http:
        monkeypatch.setenv("HACHIMIMT_URL", str(http.base_url))
        assert ClipLoader().load("", "")[0].encode("a fox").shape == (1, 77, 192)
        with pytest.raises(NodeError, match=r"only http\S+ may be used"):
            ClipLoader().load("base", served.url)
        monkeypatch.setenv("HACHIMIMT_API_KEY", "wrong")
        with pytest.raises(NodeError, match="Set HACHIMIMT_API_KEY"):
            ClipLoader().load("", "")


def test_the_folder_imports_only_what_comfyui_has_and_suits_its_oldest_python():
    imported = set()
    for path in NODES.glob("*.py"):
        for statement in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(statement, ast.Import):
                imported |= {alias.name for alias in statement.names}
            elif isinstance(statement, ast.ImportFrom) and statement.level != 1:
                imported.add("." * statement.level + (statement.module or ""))
    packages = {name.split(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages == {"comfy", "folder_paths", "nodes", "requests", "safetensors", "torch"}


def test_saved_workflows_still_find_the_nodes_and_their_inputs():
    assert {name: list(kind.INPUT_TYPES()["required"]) for name, kind in NODE_CLASS_MAPPINGS.items()} == {
        "HachimiCheckpointLoader": ["ckpt_name", "url"],
        "HachimiCLIPLoader": ["model_name", "url"],
        "HachimiLoraLoader": ["model", "clip", "lora_name", "strength_model", "strength_clip"],
    }


@pytest.mark.parametrize("name", ["sdxl_with_lora", "flux1", "wan"])
def test_an_example_workflow_fills_in_every_input_of_the_nodes(name):
    assert NODE_DISPLAY_NAME_MAPPINGS.keys() == NODE_CLASS_MAPPINGS.keys()
    ours = [node for node in json.loads(EXAMPLE.with_stem(name).read_text())["nodes"] if "Hachimi" in node["type"]]
    assert ours
    for node in ours:
        kind = NODE_CLASS_MAPPINGS[node["type"]]
        assert len(node["inputs"]) + len(node["widgets_values"]) == len(kind.INPUT_TYPES()["required"])
        assert tuple(output["type"] for output in node["outputs"]) == kind.RETURN_TYPES


@pytest.fixture(scope="module")
def others(family_model):
    names = ["flux1", "sd3", "wan", "anima"]
    with api_for({}, checkpoint=[f"{name}={family_model(name)}" for name in names]) as http:
        yield http


@pytest.fixture
def flux(others, monkeypatch):
    """A CLIP whose tokenizer pads T5's ids to 40, as ComfyUI's does to 256, and the weight 1.5 for its second id."""

    def tokenize_with_weights(text, **options):
        ids = others.post("/v1/tokenize", json={"model": "flux1", "prompts": text}).json()["prompts"][0]["ids"]
        t5 = ids["t5"][0][: max(40, ids["t5"][0].index(1) + 1)]
        weights = [1.5 if place == 1 and "red" in text else 1.0 for place in range(len(t5))]
        return {"l": [[(id_, 1.0) for id_ in ids["clip_l"][0]]], "t5xxl": [list(zip(t5, weights, strict=True))]}

    tokenizer = SimpleNamespace(tokenize_with_weights=tokenize_with_weights)
    monkeypatch.setitem(sys.modules, "comfy.text_encoders.flux", SimpleNamespace(FluxTokenizer=lambda **_: tokenizer))
    return ClipLoader().load("flux1", str(others.base_url))[0]


def test_t5_runs_at_comfyuis_length_whatever_the_servers_is_and_weights_are_relative_to_the_empty_prompt(
    flux, family_model
):
    expected = load(family_model("flux1"), max_length=40).encode(["a red fox", ""])
    text, empty = expected.text_embeds.float()
    text[1] = empty[1] + 1.5 * (text[1] - empty[1])
    states, pooled = flux.encode_from_tokens(flux.tokenize("a red fox"), return_pooled=True)
    assert max(error(states, text[None]), error(pooled, expected.pooled_text_embeds[:1])) < 2e-3


def test_a_kept_clip_takes_a_longer_prompt_once_the_server_has_a_higher_limit(flux, family_model):
    given = flux.tokenize("a fox")
    with api_for({"max_length": 32}, checkpoint=[f"flux1={family_model('flux1')}"]) as short:
        clip = ClipLoader().load("flux1", str(short.base_url))[0]
        with pytest.raises(NodeError, match="--max-length 40 or more"):
            clip.encode_from_tokens(given)
    clip.server = flux.server
    assert torch.equal(clip.encode_from_tokens(given), flux.encode_from_tokens(given))


def test_the_t5_in_a_whole_checkpoint_is_compared_too(flux, others, family_model, tmp_path):
    tensors = tensors_of(family_model("flux1") / "text_encoder_2", "text_encoders.t5xxl.transformer.")
    save_file(tensors, path := tmp_path / "checkpoints" / "flux1.safetensors")
    assert CheckpointLoader().load(path.name, str(others.base_url))[1].model.name == "flux1"
    save_file({key: tensor + 0.01 * (".block.1." in key) for key, tensor in tensors.items()}, path)
    with pytest.raises(NodeError, match=r"encoder\.block\.1\..* differs by more than rounding"):
        CheckpointLoader().load(path.name, str(others.base_url))


@pytest.mark.parametrize(
    ("name", "message"),
    [("anima", "of the family anima"), ("sd3", "has a text projection"), ("wan", "no SentencePiece model")],
)
def test_a_model_that_cannot_give_comfyuis_own_conditioning_is_refused(others, name, message):
    with pytest.raises(NodeError, match=message):
        ClipLoader().load(name, str(others.base_url))


@pytest.mark.parametrize("name", ["flux1", "wan", "anima"])
def test_the_server_takes_back_the_ids_that_it_gave(others, name):
    ids = others.post("/v1/tokenize", json={"model": name, "prompts": "a fox"}).json()["prompts"][0]["ids"]
    from_text, from_ids, invalid = (
        others.post("/v1/encode", json={"model": name, **fields})
        for fields in ({"prompts": "a fox"}, {"input_ids": [[*ids.values()]]}, {"input_ids": [[[[10**6]]] * len(ids)]})
    )
    assert from_text.content == from_ids.content and (from_ids.status_code, invalid.status_code) == (200, 422)
