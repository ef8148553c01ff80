"""The pooled vector of FLUX.1 and SD3 is CLIP's, so a request for it alone does not run T5."""

import pytest
import torch
from safetensors.torch import load

from hachimi_ray import Encoder
from hachimi_ray.models.language import LanguageModel
from tests.serve.conftest import api_over, load_actor

PROMPTS = ["a red fox", "two boats on a lake"]


@pytest.fixture
def t5_rows(monkeypatch):
    """How many rows each of T5's blocks was given."""
    rows, step = [], LanguageModel.step
    monkeypatch.setattr(LanguageModel, "step", lambda *given: rows.append(len(given[2])) or step(*given))
    return rows


@pytest.mark.parametrize("family", ["flux1", "sd3"])
def test_t5_runs_only_for_full_requests_and_the_cache_keeps_the_two_apart(family_model, family, t5_rows):
    model = family_model(family)
    expected = Encoder.load(model, precision="fp32", max_length=96).encode(PROMPTS, negative_prompts="blurry")

    def encode(**fields):
        reply = http.post("/v1/encode", json={"prompts": PROMPTS, "negative_prompts": "blurry", **fields})
        tensors = load(reply.content)
        for name in tensors.keys() - {"windows"}:
            torch.testing.assert_close(tensors[name].float(), getattr(expected, name), rtol=2e-3, atol=1e-3)
        return len(tensors) - 1, int(reply.headers["X-Cached-Windows"])

    actor = load_actor(model, max_length=96)
    with api_over(actor) as http:
        t5_rows.clear()
        assert [encode(outputs="pooled") for _ in range(2)] == [(2, 0), (2, 3)]
        vector = http.post("/v1/embeddings", json={"input": ["a hen", PROMPTS[1]]}).json()["data"][1]["embedding"]
        torch.testing.assert_close(torch.tensor(vector), expected.pooled_text_embeds[1], rtol=2e-3, atol=1e-3)
        assert not any(t5_rows)
        assert encode() == (4, 0) and any(t5_rows)
    with api_over(actor) as http:
        assert [encode(), encode(outputs="pooled")] == [(4, 0), (2, 3)]
