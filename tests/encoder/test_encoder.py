import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hachimi_ray import Encoder
from hachimi_ray.errors import InputError
from tests.encoder.towers import PROMPTS

LONG = "a very long street with many small shops, " * 40


@pytest.fixture(scope="module")
def encoder(tiny_model):
    return Encoder.load(tiny_model, precision="fp32", max_windows=2)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_embeddings_are_fp16_unless_fp32_is_asked_for(tiny_model, encoder):
    out = Encoder.load(tiny_model).encode("a fox")
    assert (out.text_embeds.shape, out.pooled_text_embeds.shape) == ((1, 77, 192), (1, 128))
    assert out.text_embeds.dtype == out.pooled_text_embeds.dtype == torch.float16
    assert out.negative_text_embeds is out.negative_pooled_text_embeds is None
    assert out.identity == encoder.identity
    assert encoder.encode("a fox").text_embeds.dtype == torch.float32


def test_short_prompts_are_padded_with_the_empty_window(encoder):
    out, fox, empty = encoder.encode(["a fox", LONG]), encoder.encode("a fox"), encoder.encode("")
    assert out.windows.tolist() == [1, 2]
    assert out.truncated.tolist() == [False, True]
    close(out.text_embeds[0], torch.cat([fox.text_embeds[0], empty.text_embeds[0]]))
    close(out.pooled_text_embeds[0], fox.pooled_text_embeds[0])


def test_a_long_prompt_pools_its_first_window(tiny_model, encoder):
    cut, whole = Encoder.load(tiny_model, precision="fp32").encode(LONG), encoder.encode(LONG)
    close(whole.text_embeds[:, :77], cut.text_embeds)
    close(whole.pooled_text_embeds, cut.pooled_text_embeds)


def test_one_long_negative_serves_and_pads_all_prompts(encoder):
    out = encoder.encode(["a fox", "a cat"], negative_prompts=LONG)
    assert out.text_embeds.shape == (2, 154, 192)
    assert out.windows.tolist() == [1, 1]
    close(out.negative_text_embeds, encoder.encode([LONG, LONG]).text_embeds)


def test_a_null_negative_is_zeros_in_every_window_and_spares_its_neighbours(encoder):
    out = encoder.encode([LONG, "a cat"], negative_prompts=[None, ""])
    assert not out.negative_text_embeds[0].any()
    assert not out.negative_pooled_text_embeds[0].any()
    close(out.negative_text_embeds[1], encoder.encode("").text_embeds[0].repeat(2, 1))
    close(out.text_embeds[0], encoder.encode(LONG).text_embeds[0])


def test_a_missing_second_prompt_is_the_first_and_a_lone_one_serves_all(encoder):
    close(encoder.encode(["a", "b"], [None, ""]).text_embeds, encoder.encode(["a", "b"]).text_embeds)
    close(encoder.encode(["a", "b"], "c").text_embeds, encoder.encode(["a", "b"], ["c", "c"]).text_embeds)


def test_equal_windows_are_encoded_once(encoder, monkeypatch):
    engine, counts = encoder._engine, []
    encode = engine.encode_windows
    monkeypatch.setattr(engine, "encode_windows", lambda ids, **rest: counts.append(len(ids)) or encode(ids, **rest))
    encoder.encode(["a fox", "A  fox", ""], negative_prompts=["", None, "a fox"])
    assert counts == [2]


def test_lost_text_is_warned_of(encoder, caplog):
    with caplog.at_level(logging.WARNING):
        encoder.encode("a fox")
        assert not caplog.records
        encoder.encode(LONG, negative_prompts=LONG)
    assert "2 prompt(s) were cut at 150 tokens" in caplog.text


def test_embeddings_can_feed_training(encoder):
    weight = torch.ones(192, requires_grad=True)
    text = encoder.encode("a fox").text_embeds
    (text * weight).sum().backward()
    close(weight.grad, text.sum((0, 1)))


def test_threads_can_share_an_encoder(encoder):
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(encoder.encode, PROMPTS))
    for prompt, out in zip(PROMPTS, together, strict=True):
        close(out.text_embeds, encoder.encode(prompt).text_embeds)


def test_pipeline_arguments_have_diffusers_names_and_the_refiner_gets_big_g(encoder):
    assert encoder.encode("a").pipeline_kwargs().keys() == {"prompt_embeds", "pooled_prompt_embeds"}
    out = encoder.encode("a", negative_prompts="b")
    kwargs = out.pipeline_kwargs(refiner=True)
    assert torch.equal(kwargs["prompt_embeds"], out.text_embeds[..., 64:])
    assert torch.equal(kwargs["negative_prompt_embeds"], out.negative_text_embeds[..., 64:])
    assert kwargs["negative_pooled_prompt_embeds"] is out.negative_pooled_text_embeds


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "at least one prompt"),
        ((None,), "prompts must be a string or a list"),
        ((b"fox",), "not bytes"),
        (({"a", "b"},), "not set"),
        ((["a", None],), r"prompts\[1\] must be a string"),
        ((["\ud83d"],), "surrogate"),
        ((["a", "b", "c"], ["x", "y"]), "prompts_2 has 2 items for 3 prompts"),
        ((["a"], None, []), "negative_prompts has 0 items"),
        ((["a"], None, [3]), r"negative_prompts\[0\] must be a string"),
    ],
)
def test_bad_arguments_are_named(encoder, arguments, message):
    with pytest.raises(InputError, match=message):
        encoder.encode(*arguments)


def test_a_misspelt_option_is_named(tiny_model):
    with pytest.raises(InputError, match="Did you mean 'precision'"):
        Encoder.load(tiny_model, precison="fp32")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"quantize": "int8", "backend": "torch"}])
def test_a_callers_autocast_changes_neither_loading_nor_encoding(tiny_model, options):
    expected = Encoder.load(tiny_model, **options).encode("a fox")
    with torch.autocast("cpu"):
        actual = Encoder.load(tiny_model, **options).encode("a fox")
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(actual.text_embeds, expected.text_embeds)
    assert torch.equal(actual.pooled_text_embeds, expected.pooled_text_embeds)
