"""The pooled vector of FLUX.1 and SD3 is CLIP's, so a request for it alone does not run T5."""

import asyncio

import pytest
import torch
from safetensors.torch import load

from hachimi_ray import Encoder
from hachimi_ray.models.language import LanguageModel
from hachimi_ray.serve.http.bodies import EmbeddingsRequest
from hachimi_ray.serve.http.gate import Exchange
from tests.serve.conftest import api_over, load_actor, service_over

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


def test_t5_counts_neither_in_the_memory_nor_in_the_wait_of_pooled_requests(family_model):
    service = service_over(load_actor(family_model("flux1")), requests_mb=8)
    model, seconds = service.catalog.first, 3  # with T5, 100 windows would take 19 MiB and 300 s
    service.batcher._pace.note_batch(model, seconds, 1)

    async def ask_at_once():
        bodies = [EmbeddingsRequest(input=[f"{client} {n}" for n in range(18)]) for client in range(8)]
        bodies.append(EmbeddingsRequest(input=[f"fox {n}" for n in range(100)]))
        return await asyncio.gather(*(service.embeddings(body, Exchange(service.memory)) for body in bodies))

    assert {reply.status_code for reply in asyncio.run(ask_at_once())} == {200}
