"""From text to ids and weights. The first tests compare with what the tools themselves gave."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.errors import PromptError
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.dialects.a1111 import lora_tags
from hachimi_ray.text.dialects.kohya import differs_from_plain

REFUSED = {
    "comfyui": {"nan": "not finite", "emb_missing": "'nope', which is not loaded"},
    "a1111": {"square_number": "a schedule", "bad_number": "'1.2.3'"},
}


def with_zorp(model, folder):
    save_file({"clip_l": torch.ones(3, 64), "clip_g": torch.ones(3, 128)}, folder / "zorp.safetensors")
    return open_checkpoint(ModelOptions(model=model, embedding=folder / "zorp.safetensors"))


@pytest.fixture(scope="module")
def real(tiny_clip_model, tmp_path_factory):
    return with_zorp(tiny_clip_model, tmp_path_factory.mktemp("real"))


@pytest.fixture(scope="module")
def windower(tiny_model, tmp_path_factory):
    checkpoint = with_zorp(tiny_model, tmp_path_factory.mktemp("small"))
    return lambda dialect, max_windows=None: checkpoint.windower(dialect, max_windows, {"ink": 0.8})


@pytest.mark.slow
@pytest.mark.parametrize("dialect", REFUSED)
def test_ids_and_weights_equal_the_recorded_cases(dialect, real, tiny_clip_model, shared_data):
    cases = [json.loads(line) for line in (shared_data / "dialect_cases.jsonl").read_bytes().splitlines()]
    assert len(cases) >= 50
    # A1111's cases were recorded with no embedding loaded.
    checkpoint = real if dialect == "comfyui" else open_checkpoint(ModelOptions(model=tiny_clip_model))
    windower = checkpoint.windower(dialect, None, {"ink": 0.8})
    for case in cases:
        name, prompt = case["name"], case["prompt"]
        if name in REFUSED[dialect]:
            with pytest.raises(PromptError, match=REFUSED[dialect][name]):
                windower([prompt])
            continue
        windows = windower([prompt])
        weights = np.ones(windows.ids.shape) if windows.weights is None else windows.weights
        for index, (encoder, pad) in enumerate([("l", 49407), ("g", 0)]):
            vectors, ids, expected = iter(range(49408, 49411)), [], []
            for window in case[dialect][encoder]:
                own = [next(vectors) if id_ == "EMB" else id_ for id_ in window["ids"]]
                ids.append([49406, *own, 49407, *[pad] * (75 - len(own))])
                expected.append([1, *window["weights"], *[1] * (76 - len(own))])
            assert windows.ids[:, index].tolist() == ids, name
            np.testing.assert_allclose(weights[:, index], expected, rtol=1e-6, err_msg=name)


def test_repaired_text_gets_the_ids_recorded_from_transformers_4_and_open_clip(real, shared_data):
    plain, kohya, a1111 = (real.windower(name, 1) for name in ("plain", "kohya", "a1111"))
    for case in json.loads((shared_data / "token_ids.json").read_bytes()):
        text, repaired = case["text"], case["tf4_ftfy_tokenizer"]
        ids = kohya([text]).ids
        assert ids[0].tolist() == [(repaired + [pad] * 77)[:77] for pad in (49407, 0)], text
        if not np.array_equal(ids, plain([text]).ids):
            assert differs_from_plain(text), text
        if not set(text) & set("()[]\\:") and len(repaired) < 77:
            assert a1111([text]).ids[0, 1].tolist() == (case["open_clip"] + [0] * 77)[:77], text


def tokens(windower, prompt):
    """CLIP-L's ids and weights in each window, without the start, the end and the padding."""
    windows = windower([prompt])
    weights = np.ones(windows.ids.shape) if windows.weights is None else windows.weights
    ends = (windows.ids[:, 0] == windower.empty[0, 1]).argmax(axis=1)
    return [
        (ids[1:end].tolist(), [round(weight, 4) for weight in own[1:end].tolist()])
        for ids, own, end in zip(windows.ids[:, 0], weights[:, 0], ends, strict=True)
    ]


@pytest.mark.parametrize(
    ("dialect", "prompt", "text", "weights"),
    [
        ("comfyui", "a (red) (fox:0.5)", "a red fox", [1, 1.1, 0.5]),
        ("comfyui", "((red:1.5)) ((fox):1.5)", "red fox", [1.5, 1.65]),
        ("comfyui", "[red] \\(fox\\)", "[red] (fox)", [1] * 6),
        ("comfyui", "red) (fox:2)", "red) (fox:2)", [1] * 7),
        ("comfyui", "a (embedding:Bad/Zorp.pt:2), fox", "a zorp, fox", [1, 2, 2, 2, 1, 1]),
        ("a1111", "((red:1.5)) [fox]", "red fox", [1.65, 0.9091]),
        ("a1111", "a (red fox", "a red fox", [1, 1.1, 1.1]),
        ("a1111", "(sun)(set)", "sunset", [1.1]),
        ("a1111", "a <lora:ink:0.8:1> \\[fox\\]<hypernet:x:1>", "a [fox]", [1] * 4),
        ("a1111", "a (Zorp:2) fox", "a zorp fox", [1, 2, 2, 2, 1]),
        ("kohya", "(fox:2) &amp; \u201c\uff46\uff4f\uff58\u201d zorp", '(fox:2) & "fox" zorp', [1] * 12),
    ],
)
def test_syntax_becomes_the_weights_of_plain_text(windower, dialect, prompt, text, weights):
    [(ids, _)] = tokens(windower("plain"), text)
    assert tokens(windower(dialect), prompt) == [(ids, weights)]


@pytest.mark.parametrize(
    ("dialect", "prompt", "lengths"),
    [
        ("kohya", "fox " * 200, [75]),
        ("comfyui", "fox " * 200, [75, 75, 50]),
        ("comfyui", "fox " * 70 + f"({'dog ' * 7})", [70, 7]),
        ("comfyui", "fox " * 70 + f"({'dog ' * 8})", [75, 3]),
        ("a1111", "fox " * 55 + ", " + "dog " * 20, [56, 20]),
        ("a1111", "fox " * 54 + ", " + "dog " * 21, [75, 1]),
        ("a1111", "fox " * 74 + "zorp", [74, 3]),
        ("a1111", "BREAK a fox BREAK dog BREAK", [0, 2, 1]),
    ],
)
def test_a_long_prompt_is_divided_as_the_tool_divides_it(windower, dialect, prompt, lengths):
    assert [len(ids) for ids, _ in tokens(windower(dialect), prompt)] == lengths


@pytest.mark.parametrize(
    ("dialect", "kept"),
    [
        ("kohya", "&quot;fox&quot; " * 25),
        ("comfyui", "((fox:1.2)) " * 75),
        ("comfyui", "(" + "fox " * 75),
        ("a1111", "[fox] " * 75),
        ("a1111", "a fox BREAK "),
        ("a1111", "<lora:ink:0.8> " + "fox " * 75),
    ],
)
def test_a_truncated_prompt_says_where_its_lost_text_starts(windower, dialect, kept):
    prompt = kept + "dog cat)"
    assert prompt[windower(dialect, 1)([prompt]).cut[0] :].strip() == "dog cat)"


@pytest.mark.parametrize(
    ("dialect", "prompt", "problem"),
    [
        ("a1111", "a fox AND a dog", "has AND"),
        ("a1111", "a [fox:dog:0.5]", "a schedule"),
        ("a1111", "a [fox::10]", "a schedule"),
        ("a1111", "a [fox|dog]", "alternating"),
        ("a1111", "a fox :1.2", "ends in ':1.2'"),
        ("a1111", "a fox <lora:oil:1>", "'oil' at scale 1, which is not loaded"),
        ("a1111", "a fox <lora:ink:0.5>", "'ink' at scale 0.5, which is loaded at scale 0.8"),
        ("a1111", "a fox <lora:ink:inf>", "not a finite number"),
        ("a1111", "(" * 1000 + "fox", "not finite"),
        ("comfyui", "(fox:inf)", "not finite"),
        ("comfyui", "(fox:1e39)", "not finite"),
        ("comfyui", "a embedding:blip", "'blip', which is not loaded"),
    ],
)
def test_what_cannot_be_encoded_is_refused_by_name(windower, dialect, prompt, problem):
    for prompts in (["a dog", prompt], None), (["a dog"], [prompt]):
        with pytest.raises(PromptError, match=problem):
            windower(dialect)(*prompts)


@pytest.mark.parametrize("prompt", ["a fox and a BAND", "\\[fox:dog:0.5\\]", "\\[fox|dog\\]", "a fox :3,", "fox|dog"])
def test_the_advice_of_a_refusal_works(windower, prompt):
    assert windower("a1111")([prompt]).weights is None


def test_a_lora_tag_gives_its_scale_for_the_text_encoders():
    tags = "<lora:a> <lyco:b:0.5:1> <lora:c:unet=1:te=0.2> <hypernet:d:1>"
    assert lora_tags(tags) == [("a", 1), ("b", 0.5), ("c", 0.2)]


def test_a_lora_tag_is_text_in_a_negative_prompt(windower):
    prompt = "<lora:oil:1>"
    assert tokens(windower("a1111").for_negatives(), prompt) == tokens(windower("plain"), prompt)


@pytest.mark.parametrize("dialect", ["kohya", "comfyui", "a1111"])
def test_an_exclamation_mark_is_not_big_gs_padding(windower, dialect):
    assert windower("plain")(["fox!"]).ids[0, 1, 2] == 0
    clip_l, big_g = windower(dialect)(["fox!"]).ids[0]
    assert big_g[2] == clip_l[2] != 0


@pytest.mark.parametrize("dialect", ["comfyui", "a1111"])
def test_trigger_words_in_angle_brackets_are_matched_anywhere(tiny_model, tmp_path, dialect):
    save_file({"clip_l": torch.ones(2, 64), "clip_g": torch.ones(2, 128)}, tmp_path / "dog.safetensors")
    checkpoint = open_checkpoint(ModelOptions(model=tiny_model, embedding=f"{tmp_path}/dog.safetensors:<s0><s1>"))
    [(ids, _)] = tokens(checkpoint.windower(None, None), "a <s0><s1>, fox")
    assert tokens(checkpoint.windower(dialect, None), "a (<s0><s1>:2), fox") == [(ids, [1, 2, 2, 1, 1])]


@pytest.mark.parametrize(("dialect", "ends"), [("kohya", 2), ("comfyui", 1)])
def test_both_encoders_read_an_end_marker_in_capitals_alike(windower, dialect, ends):
    clip_l, big_g = windower(dialect)(["a <|ENDOFTEXT|> fox"]).ids[0]
    assert (big_g == clip_l[-1]).sum() == ends
    assert (big_g == clip_l)[big_g != 0].all()


def test_a_second_prompt_has_its_own_weights_and_windows(windower):
    comfyui = windower("comfyui")
    windows = comfyui(["(fox:2)"], ["dog " * 75 + "(cat:3)"])
    assert np.argwhere(windows.weights != 1).tolist() == [[0, 0, 1], [1, 1, 1]]
    assert windows.ids[1, 0].tolist() == comfyui.empty[0].tolist()
