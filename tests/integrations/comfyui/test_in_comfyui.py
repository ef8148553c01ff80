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
from tests.integrations.comfyui.files import EXAMPLE, NODES, error, save_lora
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
        with api_for(model, checkpoint=[f"tiny={checkpoint}"], lora_dir=str(base / "served")) as server:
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
    events = run(comfy, graph_for(comfy, remote, **options))
    assert "execution_success" in events, events
    ((states, extras),) = torch.load(comfy.base / f"remote_{remote}.pt")
    return states, extras


def assert_same(ours, theirs):
    (states, extras), (expected, expected_extras) = ours, theirs
    errors = error(states, expected), error(extras["pooled_output"], expected_extras["pooled_output"])
    print(f"{tuple(states.shape)}: {errors[0]:.1e}, pooled {errors[1]:.1e}")
    assert max(errors) < 2e-3
    assert extras | {"pooled_output": None} == expected_extras | {"pooled_output": None}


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
