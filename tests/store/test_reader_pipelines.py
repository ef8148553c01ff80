"""A store feeds diffusers: the pipelines, and the two examples."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hachimi_ray import Store
from hachimi_ray.errors import InputError
from testbed.pipelines import render, tiny_pipeline
from tests.exports.expected import long_caption
from tests.stores import build_store

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPTS = ["a red fox in the snow", "an old lighthouse!", "blurry"]
SAME = 1 / 255


@pytest.fixture(scope="module")
def store(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("pipelines") / "store"
    build_store([*PROMPTS, long_caption(tiny_model, 100)], out=out, model=tiny_model, precision="fp32", max_windows=2)
    return Store(out)


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize("refiner", [False, True])
def test_a_pipeline_gives_the_same_image_from_the_store_as_from_the_prompt(store, tiny_model, refiner):
    pipeline, images = tiny_pipeline(tiny_model, refiner=refiner), []
    for prompt, negative in [(PROMPTS[0], None), (PROMPTS[1], None), (PROMPTS[0], "blurry")]:
        images.append(render(pipeline, prompt=prompt, negative_prompt=negative))
        ours = render(pipeline, **store.pipeline_kwargs(prompt, negative, refiner=refiner))
        assert np.abs(ours - images[-1]).max() < SAME
    assert min(np.abs(other - images[0]).max() for other in images[1:]) > 10 * SAME, "the text matters to the image"


def test_rows_prompts_and_items_mix_in_one_padded_call(store):
    kwargs = store.pipeline_kwargs([0, PROMPTS[1], store[2]], [3, None, ""])
    assert kwargs["prompt_embeds"].shape == kwargs["negative_prompt_embeds"].shape == (3, 154, 192)
    assert torch.equal(kwargs["prompt_embeds"][:, :77], store.collate([store[n] for n in range(3)])["text_embeds"])
    long, zeros, empty = kwargs["negative_prompt_embeds"]
    assert torch.equal(long, store[3]["text_embeds"])
    assert not zeros.any()
    assert torch.equal(empty, store.by_prompt("")["text_embeds"].repeat(2, 1))
    assert len(store.pipeline_kwargs(np.arange(2), "blurry")["negative_pooled_prompt_embeds"]) == 2
    with pytest.raises(InputError, match="3 and 2"):
        store.pipeline_kwargs([0, 1, 2], [0, 1])


def test_the_image_example_matches_the_prompt_without_text_encoders(store, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the comparison is in fp32
    pipeline = tiny_pipeline(tiny_model)
    pipeline.save_pretrained(tmp_path / "model")
    options = ("--model", tmp_path / "model", "--steps", 2, "--out", tmp_path / "image.png")
    run_example("from_store.py", store.path, "--row", 1, "--negative", "blurry", *options, monkeypatch=monkeypatch)
    (wanted,) = render(pipeline, prompt=PROMPTS[1], negative_prompt="blurry")
    assert np.abs(np.asarray(Image.open(tmp_path / "image.png")) / 255 - wanted).max() <= SAME


def test_the_training_example_lowers_its_loss_fed_by_workers(store, monkeypatch, capsys):
    run_example("train_step.py", store.path, "--epochs", 12, "--workers", 2, monkeypatch=monkeypatch)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 12
    assert np.mean(losses[-3:]) < 0.9 * np.mean(losses[:3])
