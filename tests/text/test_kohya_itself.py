"""The kohya dialect against the tokenizing and encoding of sd-scripts itself."""

import json

import numpy as np
import pytest
import torch

from hachimi_ray import Encoder
from tests.kohya import kohya_model
from tests.reference import worst_row_error
from tests.tools import tool

CAPTIONS = [
    "k-on!, 1girl, guitar",
    "wow!!! a fox!, really?!",
    "! at the start",
    "it\u2019s a \u201cred\u201d fox",
    "salt &amp; pepper, 3 &lt; 4",
    "&amp;amp; twice, &#39;quoted&#39;",
    "<b>markup</b> &amp; entities",
    "\uff46\uff55\uff4c\uff4c\u3000\uff37\uff29\uff24\uff34\uff28\uff01",
    "\uff76\uff9e\uff9d\uff80\uff9e\uff91, \u732b\u8033\uff0c\u5973\u306e\u5b50",
    "caf\u00c3\u00a9 and cafe\u0301",
    "the \ufb01rst \ufb02ower",
    "\u039f\u0394\u039f\u03a3 \u0130stanbul STRA\u1e9eE",
    "tabs\tand\r\nlines\u00a0and\u2028more",
    "\ufeffa mark\x07 and \x1b[31mcolour\x1b[0m",
    "(masterpiece:1.2), star_\\(sky\\) BREAK :3",
    "\U0001f98a in \u2744\ufe0f, 10\u00bd",
    "a fox <|endoftext|> it\u2019s over",
    "a fox <|ENDOFTEXT|> in capitals",
    "",
    "cat " * 75,
    "k-on! \u201cred\u201d fox &amp; dog, " * 20,  # 220 tokens
    "a quiet lake, old trees! " * 50,  # more than fit
]

KOHYAS_OWN = """
import json, sys
import numpy as np, torch
from transformers import CLIPTextModel, CLIPTextModelWithProjection
from library.strategy_sdxl import SdxlTextEncodingStrategy, SdxlTokenizeStrategy

model, out = sys.argv[1:]
encoders = [
    CLIPTextModel.from_pretrained(model + "/text_encoder").float(),
    CLIPTextModelWithProjection.from_pretrained(model + "/text_encoder_2").float(),
]
captions, arrays = json.load(sys.stdin), {}
for windows, length in (1, None), (3, 225):
    tokenizing = SdxlTokenizeStrategy(length, model)
    with torch.no_grad():
        *hidden, pooled = SdxlTextEncodingStrategy().encode_tokens(tokenizing, encoders, tokenizing.tokenize(captions))
    arrays |= {f"text{windows}": torch.cat(hidden, -1).numpy(), f"pooled{windows}": pooled.numpy()}
np.savez(out, **arrays)
"""


@pytest.mark.slow
def test_hidden_states_equal_kohyas_own_on_awkward_captions(shared_data, tmp_path):
    kohya = tool("kohya")
    model = kohya_model(tmp_path / "model", tokenizer=shared_data / "sdxl-config")
    kohya.run("-c", KOHYAS_OWN, model, tmp_path / "kohya.npz", input=json.dumps(CAPTIONS))
    theirs = {name: torch.tensor(array) for name, array in np.load(tmp_path / "kohya.npz").items()}

    def errors(dialect, windows):
        out = Encoder.load(model, precision="fp32", dialect=dialect, max_windows=windows).encode(CAPTIONS)
        text = out.text_embeds  # kohya keeps only the first window's start row and the last one's end row
        inner = text.unflatten(1, (windows, 77))[:, :, 1:-1].flatten(1, 2)
        joined = torch.cat([text[:, :1], inner, text[:, -1:]], dim=1)
        pairs = zip(joined, theirs[f"text{windows}"], out.pooled_text_embeds, theirs[f"pooled{windows}"], strict=True)
        return [max(worst_row_error(*pair[:2]), worst_row_error(*pair[2:])) for pair in pairs]

    for windows in (1, 3):
        found = dict(zip(CAPTIONS, errors("kohya", windows), strict=True))
        print(f"{windows} window(s): the worst relative error is {max(found.values()):.1e}")
        assert not [caption for caption, error in found.items() if error > 2e-3]
    assert sum(error > 0.05 for error in errors("plain", 3)) >= 12, "The captions are not awkward."
