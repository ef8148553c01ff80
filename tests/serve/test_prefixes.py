"""Requests whose prompts start alike share rows, but never across a change of LoRA."""

from hachimi_ray import Client, Encoder
from tests.encoder.test_prefixes import TAGS, counted, towers_of
from tests.reference import worst_row_error
from tests.serve.conftest import api_over, load_actor, write_lora


def test_later_requests_reuse_a_prefix_and_a_lora_gets_its_own(tiny_model, tmp_path):
    lora, actor = write_lora(tmp_path / "ink.safetensors", 1), load_actor(tiny_model)
    expected = {name: Encoder.load(tiny_model, precision="fp32", lora=[lora] * len(name)) for name in ((), ("ink",))}
    with api_over(actor, lora_dir=str(tmp_path)) as http, Client(str(http.base_url)) as client:
        rows = counted(towers_of(actor.engine)[1])
        for number, loras in enumerate([()] * 3 + [("ink",)] * 3 + [()]):
            prompt = f"{TAGS[0]}fox {number}"
            ours, theirs = client.encode(prompt, loras=loras), expected[loras].encode(prompt)
            assert worst_row_error(ours.text_embeds, theirs.text_embeds) < 2e-3
    assert rows[2] < rows[0] - 10
