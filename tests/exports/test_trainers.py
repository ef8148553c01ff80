"""The trainers' own code finds and loads our files. tests/tools.py says how to point these tests at it."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hachimi_ray.exports.export import export
from tests.exports.expected import assert_encodes, long_caption
from tests.tools import tool

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("trainers")


@pytest.fixture
def pictures(images, tiny_model):
    captions = ["a red fox", "fox,red, snow\r\n", " café, 猫 \n", "an old lake\nwith trees\n", "k-on!"]
    captions.append(long_caption(tiny_model, 100))
    folder = images({f"{'sub/' * (number % 2)}v1.{number}.png": caption for number, caption in enumerate(captions)})
    for image in folder.rglob("*.png"):
        Image.new("RGB", (64, 64)).save(image)
    return folder


@pytest.mark.parametrize("trigger", ["", "ohwx"])
def test_ai_toolkit_loads_the_embedding_of_the_caption_that_it_would_have_encoded(
    pictures, extracted, tiny_model, tmp_path, trigger
):
    ai_toolkit = tool("ai-toolkit")
    export(extracted(pictures, caption_lines="whole", prefix=trigger), "ai-toolkit")
    ai_toolkit.run(SCRIPTS / "ai_toolkit_reads.py", pictures, trigger, tmp_path / "read.npz", cwd=tmp_path)
    with np.load(tmp_path / "read.npz") as read:
        captions = json.loads(str(read["captions"]))
        assert len(captions) == 6
        for image, caption in captions.items():
            (text,), (pooled,) = read[f"{image} text"], read[f"{image} pooled"]
            assert_encodes(tiny_model, caption, text, pooled)


@pytest.mark.parametrize("instance_prompt", ["", "ohwx"])
def test_simpletuner_loads_the_embedding_of_every_line(pictures, extracted, tiny_model, tmp_path, instance_prompt):
    simpletuner, cache = tool("simpletuner"), tmp_path / "cache"
    export(extracted(pictures, caption_lines="variants", prefix=instance_prompt), "simpletuner", cache)
    arguments = (pictures, cache, instance_prompt, tmp_path / "read.npz")
    simpletuner.run(SCRIPTS / "simpletuner_reads.py", *arguments, cwd=tmp_path)
    with np.load(tmp_path / "read.npz") as read:
        captions = json.loads(str(read["captions"]))
        assert len(captions) == 7
        for number, caption in enumerate(captions):
            assert_encodes(tiny_model, caption, read[f"{number} text"][0], read[f"{number} pooled"].reshape(-1))
