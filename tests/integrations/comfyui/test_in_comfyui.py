"""The nodes in a running ComfyUI, against ComfyUI's own nodes. Needs COMFYUI_DIR and COMFYUI_PYTHON."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray.checkpoint.generate import generate_checkpoint
from testbed import random_models
from tests.integrations.comfyui.files import EXAMPLE, NODES, error, save_encoder_lora, save_lora
from tests.processes import free_port, wait_for
from tests.serve.conftest import api_for
from tests.tools import tool

pytestmark = pytest.mark.slow

LONG = "a red fox in deep snow, " * 12 + "(golden hour:1.3), " + "pine trees under a pale sky! " * 14
PROMPTS = {
    "plain": "a red fox in the snow",
    "empty": "",
    "weighted": "a (red:1.4) fox, ((snow)), (blurry:0.5), (text:-1), (gone:0), star \\(sky\\)!",
    "unusual": "(16:9) :) (a (b:1.5) BREAK [c] <lora:ink:1> café 狐 <|endoftext|> after",
    "long": LONG,
    "embedding": "embedding:zorp, a (embedding:zorp.safetensors:1.3) fox\nembedding:zorp at night",
    "embedding_in_brackets": "(embedding:zorp), a fox, (worst quality, embedding:zorp)",
    "embedding_at_a_window_edge": "fox " * 73 + "embedding:zorp fox",
}
LORAS = {
    "one": [("ink", 0.8)],
    "two": [("ink", 1.0), ("styles/oil v2.1", -0.6)],
    "lycoris": [("loha", 1.0), ("lokr", 0.7)],
    "unet_only": [("pose", 1.0)],
}


def tokenizers(comfyui, folder):
    """SDXL's, which differ from ComfyUI's only in the second one's padding."""
    for name in ("tokenizer", "tokenizer_2"):
        shutil.copytree(comfyui.folder / "comfy" / "sd1_tokenizer", folder / name)
    for path in (folder / "tokenizer_2" / name for name in ("tokenizer_config.json", "special_tokens_map.json")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token": "!"}))
    return folder


@contextlib.contextmanager
def running_comfyui(comfyui, base):
    """An HTTP client of a ComfyUI that keeps all its files in `base`."""
    shutil.copytree(NODES, base / "custom_nodes" / "hachimi")
    shutil.copy(Path(__file__).with_name("tiny_support.py"), base / "custom_nodes")
    port, log = free_port(), base / "log"
    flags = f"--cpu --listen 127.0.0.1 --port {port} --disable-api-nodes --database-url sqlite:///:memory:".split()
    command = [comfyui.python, comfyui.folder / "main.py", *flags, "--fp32-text-enc", "--base-directory", base]
    environment = {**os.environ, "PYTHONPATH": "", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
        try:
            wait_for(lambda: process.poll() is not None or "To see the GUI" in log.read_text(), 350)
            assert process.poll() is None, log.read_text()
            with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http:
                yield http
        finally:
            process.kill()


@pytest.fixture(scope="module")
def comfy(tmp_path_factory):
    comfyui, base = tool("comfyui"), tmp_path_factory.mktemp("comfyui")
    models, tokenizer = base / "models", tokenizers(comfyui, base / "tokenizers")
    checkpoint, embedding = models / "checkpoints" / "tiny.safetensors", models / "embeddings" / "zorp.safetensors"
    for folder in (checkpoint.parent, embedding.parent):
        folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    widths = {"clip_l": 64, "clip_g": 128}
    save_file({key: 0.2 * torch.randn(3, width, generator=generator) for key, width in widths.items()}, embedding)

    def lora(name, seed, **options):
        for folder in (models / "loras", base / "served"):
            save_lora(folder / f"{name}.safetensors", seed, **options)

    def write_checkpoint(seed):
        encoders = generate_checkpoint(base / f"seed{seed}", seed=seed, tokenizer=tokenizer, layout="single")
        save_file(load_file(encoders) | load_file(base / "unet_and_vae.safetensors"), base / "next.safetensors")
        (base / "next.safetensors").replace(checkpoint)

    lora("ink", 1)
    lora("styles/oil v2.1", 2)
    lora("loha", 6, kind="loha")
    lora("lokr", 7, kind="lokr")
    save_lora(models / "loras" / "pose.safetensors", 3, encoders=False)
    save_lora(models / "loras" / "only_here.safetensors", 4)
    with running_comfyui(comfyui, base) as http:
        write_checkpoint(0)
        model = {"tokenizer": str(tokenizer), "embedding": [str(embedding)]}
        with api_for(
            model, checkpoint=[f"tiny={checkpoint}"], lora_dir=str(base / "served"), settle_seconds=0
        ) as server:
            url = str(server.base_url)
            yield SimpleNamespace(http=http, base=base, url=url, lora=lora, write_checkpoint=write_checkpoint)


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def run(comfy, graph):
    """The events of the run, by name."""
    queued = comfy.http.post("/prompt", json={"prompt": graph})
    assert queued.status_code == 200, queued.text
    number = queued.json()["prompt_id"]
    return dict(wait_for(lambda: comfy.http.get(f"/history/{number}").json())[number]["status"]["messages"])


def graph_for(comfy, remote, text="a fox", loras=(), layer=None, encoder=None):
    """Loads the checkpoint and LoRAs with hachimi's nodes or with ComfyUI's. All other nodes are ComfyUI's."""
    loader = node("HachimiCheckpointLoader", url=comfy.url) if remote else node("CheckpointLoaderSimple")
    loader["inputs"]["ckpt_name"] = "tiny.safetensors"
    graph, last = {"loader": loader}, "loader"
    for name, scale in loras:
        inputs = {"model": [last, 0], "clip": [last, 1], "strength_model": 1.0, "strength_clip": scale}
        graph[name] = node("HachimiLoraLoader" if remote else "LoraLoader", lora_name=f"{name}.safetensors", **inputs)
        last = name
    clip = [last, 1]
    if layer:
        graph["skip"], clip = node("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=layer), ["skip", 0]
    encoder = encoder or node("CLIPTextEncode", text=text)
    graph["encode"] = node(encoder["class_type"], clip=clip, **encoder["inputs"])
    return graph | {"save": node("SaveConditioning", conditioning=["encode", 0], name=f"remote_{remote}")}


def conditioning(comfy, remote, **options):
    return result_of(comfy, graph_for(comfy, remote, **options), remote)


def result_of(comfy, graph, remote):
    built = (comfy.base / "encoders_built").read_text()
    events = run(comfy, graph)
    assert "execution_success" in events, events
    assert not remote or (comfy.base / "encoders_built").read_text() == built, "ComfyUI built a text encoder"
    ((states, extras),) = torch.load(comfy.base / f"remote_{remote}.pt")
    return states, extras


def assert_same(ours, theirs):
    (states, extras), (expected, expected_extras) = ours, theirs
    assert extras.keys() == expected_extras.keys()
    errors = [error(states, expected)]
    for name, value in expected_extras.items():
        if name == "pooled_output" and value is not None:
            errors.append(error(extras[name], value))
        else:
            assert torch.equal(extras[name], value) if torch.is_tensor(value) else extras[name] == value
    print(f"{tuple(states.shape)}: {max(errors):.1e}")
    assert max(errors) < 2e-3


def compare(comfy, **options):
    assert_same(ours := conditioning(comfy, True, **options), conditioning(comfy, False, **options))
    return ours[0]


@pytest.mark.parametrize("name", PROMPTS)
def test_a_prompt_gives_comfyuis_own_conditioning(comfy, name):
    windows = {"long": 3, "embedding_at_a_window_edge": 2}.get(name, 1)
    assert compare(comfy, text=PROMPTS[name]).shape == (1, 77 * windows, 192)


@pytest.mark.parametrize("name", LORAS)
def test_loras_give_comfyuis_own_conditioning(comfy, name):
    change = error(compare(comfy, text=LONG, loras=LORAS[name]), conditioning(comfy, True, text=LONG)[0])
    assert change == 0 if name == "unet_only" else change > 0.05


@pytest.mark.parametrize("layer", [-1, -2, -3])
def test_clip_skip_gives_comfyuis_own_conditioning(comfy, layer):
    compare(comfy, text=PROMPTS["weighted"], loras=LORAS["one"], layer=layer)


def test_the_node_with_a_text_per_encoder_gives_comfyuis_own_conditioning(comfy):
    sizes = dict.fromkeys(["width", "height", "crop_w", "crop_h", "target_width", "target_height"], 64)
    compare(comfy, encoder=node("CLIPTextEncodeSDXL", text_g=PROMPTS["weighted"], text_l=LONG, **sizes))


@pytest.mark.parametrize(
    ("options", "failing", "message"),
    [
        ({"text": "embedding:missing"}, "encode", "missing"),
        ({"text": "embedding:zorp,fox"}, "encode", "would drop embedding:zorp"),
        ({"text": "(fox:nan)"}, "encode", "weight"),
        ({"loras": [("only_here", 1.0)]}, "only_here", "There is no LoRA 'only_here'"),
        ({"layer": -24}, "encode", "layer"),
    ],
)
def test_what_the_server_cannot_do_stops_the_workflow(comfy, options, failing, message):
    failure = run(comfy, graph_for(comfy, True, **options))["execution_error"]
    assert failure["node_id"] == failing and message in failure["exception_message"]


def test_only_comfyuis_own_loader_builds_the_text_encoders(comfy):
    comfy.write_checkpoint(0)
    shutil.copy(*(comfy.base / "models" / "checkpoints" / f"{name}.safetensors" for name in ("tiny", "copy")))
    graph, built = graph_for(comfy, False), (comfy.base / "encoders_built").read_text()
    graph["loader"]["inputs"]["ckpt_name"] = "copy.safetensors"
    conditioning(comfy, True)
    result_of(comfy, graph, False)
    assert (comfy.base / "encoders_built").read_text().removeprefix(built).split() == ["SDClipModel", "SDXLClipG"]


def test_a_server_with_other_weights_under_the_checkpoints_name_stops_the_workflow(comfy):
    tokenizer = comfy.base / "tokenizers"
    other = generate_checkpoint(comfy.base / "other", seed=9, tokenizer=tokenizer)
    with api_for({}, checkpoint=[f"tiny={other}"]) as server:
        graph = graph_for(comfy, True)
        graph["loader"]["inputs"]["url"] = str(server.base_url)
        assert "differs by more than rounding" in run(comfy, graph)["execution_error"]["exception_message"]


def test_comfyuis_own_lora_node_says_which_node_to_use(comfy):
    graph = graph_for(comfy, True, loras=LORAS["one"])
    graph["ink"]["class_type"] = "LoraLoader"
    assert 'use "Load LoRA (hachimi)"' in run(comfy, graph)["execution_error"]["exception_message"]


def test_the_example_workflow_draws_the_picture_that_comfyuis_own_nodes_draw(comfy):
    from PIL import Image

    def picture(remote, **changes):
        graph = as_request(json.loads(EXAMPLE.read_text()), comfy.http.get("/object_info").json())
        changes = {"ckpt_name": "tiny.safetensors", "url": comfy.url, "width": 64, "height": 64, "steps": 3} | changes
        for each in graph.values():
            each["inputs"] |= {name: value for name, value in changes.items() if name in each["inputs"]}
            stock = {"HachimiCheckpointLoader": "CheckpointLoaderSimple", "HachimiLoraLoader": "LoraLoader"}
            each["class_type"] = each["class_type"] if remote else stock.get(each["class_type"], each["class_type"])
        events = run(comfy, graph)
        assert "execution_success" in events, events
        return np.asarray(Image.open(max((comfy.base / "output").glob("*.png"))), float)

    expected = picture(False)
    same, *others = (
        np.abs(picture(True, **changes) - expected).mean()
        for changes in ({}, {"strength_model": 0}, {"strength_clip": 0})
    )
    print(f"mean pixel difference: {same:.3f}; without either half of the LoRA: {min(others):.3f}")
    # Guidance and a random UNet amplify the rounding to fp16, so the pictures can't be identical.
    assert same < min(others) / 100


def as_request(workflow, kinds):
    """What the browser sends for a saved workflow."""
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    graph = {}
    for saved in workflow["nodes"]:
        inputs = {each["name"]: sources[each["link"]] for each in saved["inputs"]}
        widgets = [name for name in kinds[saved["type"]]["input_order"]["required"] if name not in inputs]
        values = [value for value in saved["widgets_values"] if value != "randomize"]  # the seed's second widget
        graph[str(saved["id"])] = node(saved["type"], **inputs, **dict(zip(widgets, values, strict=True)))
    return graph


def test_comfyui_reuses_a_result_until_a_file_on_the_server_changes(comfy):
    options = {"text": PROMPTS["weighted"], "loras": LORAS["one"]}
    first, _ = conditioning(comfy, True, **options)
    assert "encode" in run(comfy, graph_for(comfy, True, **options))["execution_cached"]["nodes"]

    save_lora(comfy.base / "served" / "ink.safetensors", 5)  # nothing that ComfyUI can see has changed
    second, _ = conditioning(comfy, True, **options)
    comfy.write_checkpoint(1)
    third = conditioning(comfy, True, **options)
    assert min(error(second, first), error(third[0], second)) > 0.05

    comfy.lora("ink", 5)
    assert_same(third, conditioning(comfy, False, **options))


# ComfyUI has only one width for Qwen's heads, and widens SD3's CLIP rows to that of the real T5.
SIZES = {"sd3": {"t5": (4096, 2, 2, 16, 64, 2, 0)}, "z-image": {"qwen3": (48, 2, 1, 128, 96, 3, 0)}}
FAMILY_PROMPTS = {name: PROMPTS[name] for name in ("plain", "empty", "weighted", "long")} | {
    "beyond the least length": "(one:1.2), two, three,  four\n" * 34,
    "unusual": "(16:9) :) (a (b:1.5) [c] café 狐 </s> (after:1.2)",
}


@pytest.fixture(scope="module", params=["sd15", "sd3", "flux1", "chroma", "wan", "z-image", "qwen-image"])
def family(request, comfy, family_configs):
    name, folder = request.param, comfy.base / request.param
    if name == "z-image" and not (tool("comfyui").folder / "comfy" / "text_encoders" / "z_image.py").exists():
        pytest.skip("this ComfyUI is older than Z-Image")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(random_models.LANGUAGE_SIZES, "tiny", random_models.LANGUAGE_SIZES["tiny"] | SIZES.get(name, {}))
        random_models.generate_family(folder, name, tokenizers=family_configs / name)
    if name == "wan":  # the real one is not at hand, and T5's gives ids that umT5 has too
        shutil.copyfile(
            family_configs / "flux1" / "tokenizer_2" / "spiece.model", folder / "tokenizer" / "spiece.model"
        )
    if name == "sd3":  # as in the published files
        weights = load_file(path := folder / "text_encoder" / "model.safetensors")
        save_file(weights | {"text_projection.weight": torch.eye(64)}, path)
    for loras in (comfy.base / "models" / "loras", comfy.base / "served"):
        save_encoder_lora(loras / f"{name}.safetensors", name, folder)
    options = {"model": str(folder)} | ({} if name == "sd15" else {"max_length": 512})
    if has_clip := name in ("sd15", "sd3", "flux1"):
        widths = {"clip_l": 64, "clip_g": 128} if name == "sd3" else {"clip_l": 64}
        vectors = {key: torch.linspace(-1, 1, 3 * width).sin().reshape(3, width) for key, width in widths.items()}
        save_file(vectors, path := comfy.base / "models" / "embeddings" / f"for_{name}.safetensors")
        options["embedding"] = [str(path)]
    with api_for(options, lora_dir=str(comfy.base / "served")) as server:
        yield SimpleNamespace(name=name, folder=folder, url=str(server.base_url), has_clip=has_clip)


def family_graph(family, remote, text="a fox", lora=0, between=None, encoder=None):
    loader = node("HachimiCLIPLoader", model_name="", url=family.url)
    graph = {"clip": loader if remote else node("TinyCLIPLoader", family=family.name, folder=str(family.folder))}
    clip = ["clip", 0]
    if lora:
        graph["unet"] = node("CheckpointLoaderSimple", ckpt_name="only_unet.safetensors")
        inputs = {"model": ["unet", 0], "clip": clip, "strength_model": 0.0, "strength_clip": lora}
        graph["lora"] = node(
            ("LoraLoader", "HachimiLoraLoader")[remote], lora_name=f"{family.name}.safetensors", **inputs
        )
        clip = ["lora", 1]
    if between:
        graph["between"], clip = node(between["class_type"], clip=clip, **between["inputs"]), ["between", 0]
    encoder = encoder or node("CLIPTextEncode", text=text)
    graph["encode"] = node(encoder["class_type"], clip=clip, **encoder["inputs"])
    return graph | {"save": node("SaveConditioning", conditioning=["encode", 0], name=f"remote_{remote}")}


def compare_family(comfy, family, **options):
    ours, theirs = (result_of(comfy, family_graph(family, remote, **options), remote) for remote in (True, False))
    assert_same(ours, theirs)
    return ours[0]


def test_every_familys_prompts_give_comfyuis_own_conditioning(comfy, family):
    for text in FAMILY_PROMPTS.values():
        compare_family(comfy, family, text=text)
    if family.has_clip:
        compare_family(comfy, family, text=f"a (embedding:for_{family.name}:1.2) (red:0.7) fox")


def test_every_familys_lora_gives_comfyuis_own_conditioning(comfy, family):
    shutil.copy(
        comfy.base / "unet_and_vae.safetensors", comfy.base / "models" / "checkpoints" / "only_unet.safetensors"
    )
    run(comfy, family_graph(family, False, lora=1))  # ComfyUI's own loader for the UNet may build encoders
    plain, adapted = (compare_family(comfy, family, text=PROMPTS["weighted"], lora=scale) for scale in (0, 0.8))
    assert error(adapted, plain) > 0.05


def test_the_nodes_that_change_how_a_family_encodes_give_comfyuis_own_conditioning_or_stop(comfy, family):
    skip = node("CLIPSetLastLayer", stop_at_clip_layer=-2)
    if family.name == "sd15":
        compare_family(comfy, family, text=PROMPTS["weighted"], between=skip)
        return
    assert (
        "CLIP Set Last Layer"
        in run(comfy, family_graph(family, True, between=skip))["execution_error"]["exception_message"]
    )
    assert (
        "--max-length" in run(comfy, family_graph(family, True, "fox " * 600))["execution_error"]["exception_message"]
    )
    compare_family(comfy, family, text=LONG, between=node("T5TokenizerOptions", min_padding=1, min_length=0))
    if family.name == "flux1":
        compare_family(comfy, family, encoder=node("CLIPTextEncodeFlux", clip_l="a boat", t5xxl=LONG, guidance=3.5))
    if family.name == "sd3":
        texts = {"clip_l": LONG, "clip_g": "a (boat:1.2)", "t5xxl": "a fox", "empty_padding": "empty_prompt"}
        compare_family(comfy, family, encoder=node("CLIPTextEncodeSD3", **texts))


def test_the_other_example_workflows_are_valid_and_encode_on_the_server(comfy, family):
    if not (example := EXAMPLE.with_name(f"{family.name}.json")).exists():
        pytest.skip("this family has no example")
    graph = as_request(json.loads(example.read_text()), comfy.http.get("/object_info").json())
    for number, folder, name in (("1", "diffusion_models", "unet_name"), ("3", "vae", "vae_name")):
        (comfy.base / "models" / folder).mkdir(exist_ok=True)
        (comfy.base / "models" / folder / graph[number]["inputs"][name]).touch()
    graph["2"]["inputs"] |= {"model_name": "", "url": family.url}
    # ComfyUI accepts the whole workflow, and gets as far as the files that are left empty here.
    assert run(comfy, graph)["execution_error"]["node_type"] in ("UNETLoader", "VAELoader")
    text_part = {key: graph[key] for key in "24"} | {
        "save": node("SaveConditioning", conditioning=["4", 0], name="remote_True")
    }
    expected = result_of(comfy, family_graph(family, False, graph["4"]["inputs"]["text"]), False)
    assert_same(result_of(comfy, text_part, True), expected)
