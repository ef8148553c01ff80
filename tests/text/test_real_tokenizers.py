import csv
import json

import numpy as np
import pytest
from transformers import CLIPTokenizer

from hachimi_ray import Encoder
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip_windows import ClipWindower

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def windower(tiny_clip_model, shared_data):
    options = ModelOptions(model=tiny_clip_model, tokenizer=shared_data / "sdxl-config")
    return ClipWindower(open_checkpoint(options).tokenizers)


def test_token_ids_equal_those_recorded_from_transformers_5(windower, tiny_clip_model, shared_data):
    cases = json.loads((shared_data / "token_ids.json").read_bytes())
    loaded = Encoder.load(tiny_clip_model, precision="fp32")._engine.windower
    for each in (windower, loaded):
        ids = each([case["text"] for case in cases]).ids
        for case, window in zip(cases, ids.tolist(), strict=True):
            assert window[0] == (case["tf5_tokenizer"] + [49407] * 77)[:77]
            assert window[1] == (case["tf5_tokenizer_2"] + [0] * 77)[:77]


def test_real_prompts_get_the_ids_that_transformers_gives(windower, shared_data):
    prompts = ["A <|ENDOFTEXT|> b<|STARTOFTEXT|>c", "a<|endoftext|>\u0338 b"]
    for path in (shared_data / "prompts").iterdir():
        with path.open(encoding="utf-8", newline="") as file:
            if path.suffix == ".jsonl":
                prompts += [json.loads(line)["text"] for line in file]
            elif path.stem == "coco":
                prompts += [row["caption"] for row in csv.DictReader(file, delimiter="\t")]
            else:
                prompts += [line.split("\t")[0] for line in file][1:]
    assert len(prompts) > 8000
    ids = windower(prompts).ids
    for tower, name in enumerate(("tokenizer", "tokenizer_2")):
        reference = CLIPTokenizer.from_pretrained(shared_data / "sdxl-config" / name)
        expected = reference(prompts, padding="max_length", max_length=77, truncation=True).input_ids
        assert np.array_equal(ids[:, tower], expected)
