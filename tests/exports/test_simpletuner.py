import hashlib
import json
import re

import pytest
import torch

from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from tests.exports.expected import assert_encodes, long_caption
from tests.exports.repairs import run


def cache_file(out, caption):
    return out / f"{hashlib.md5(caption.encode()).hexdigest()}-sdxl.pt"


def assert_cached(out, model, key, caption):
    cached = torch.load(cache_file(out, key), weights_only=True)
    assert cached.keys() == {"prompt_embeds", "pooled_prompt_embeds"}
    (text,) = cached["prompt_embeds"]
    assert_encodes(model, caption, text, cached["pooled_prompt_embeds"])


def test_each_caption_and_the_empty_one_equal_transformers(extracted, tiny_model, tmp_path):
    captions, out = ["a red fox", "café, 猫", long_caption(tiny_model, 100), "a red fox"], tmp_path / "out"
    _, plan = export(extracted(captions, max_windows=2), "simpletuner", out)
    assert len(list(out.iterdir())) == 4
    for caption in [*captions, ""]:
        assert_cached(out, tiny_model, caption, caption)
    assert cache_file(out, "").stat().st_size < 1.2 * 77 * 192 * 2
    assert json.loads(plan.settings.split("\n")[1])["cache_dir"] == str(out)


@pytest.mark.parametrize("prefix", ["ohwx", "ohwx "])
def test_files_are_named_by_the_raw_lines_that_simpletuner_hashes(images, extracted, tiny_model, tmp_path, prefix):
    folder = images({"a.png": "\ufeffa red fox \r\nan old lake\r\n"})
    _, plan = export(extracted(folder, caption_lines="variants", prefix=prefix), "simpletuner", tmp_path / "out")
    assert_cached(tmp_path / "out", tiny_model, "ohwx \ufeffa red fox \r", "ohwx a red fox")
    assert_cached(tmp_path / "out", tiny_model, "ohwx an old lake\r", "ohwx an old lake")
    assert '"instance_prompt": "ohwx"' in plan.settings


def test_lines_that_the_user_left_out_are_left_to_simpletuner(images, extracted, tiny_model, tmp_path, caplog):
    store = extracted(images({"a.png": "a fox\na lake\nold trees"}), caption_lines="first")
    export(store, "simpletuner", tmp_path / "out")
    assert "2 caption line(s)" in caplog.text
    run(*re.findall("`(hachimi update .*?)`", caplog.text))
    assert_cached(tmp_path / "out", tiny_model, "old trees", "old trees")


def test_the_empty_captions_file_is_left_once_simpletuner_rewrote_it(extracted, tmp_path):
    store, out = extracted(["a fox"]), tmp_path / "out"
    export(store, "simpletuner", out)
    torch.save({"theirs": torch.ones(1)}, cache_file(out, ""))
    assert export(store, "simpletuner", out)[0].written == 0
    assert "theirs" in torch.load(cache_file(out, ""))


def test_a_longer_length_is_refused(extracted):
    with pytest.raises(InputError, match="75 tokens"):
        export(extracted(["a fox"]), "simpletuner", max_tokens=150)


def test_one_caption_with_two_second_prompts_is_refused(extracted, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,style\na fox,oil\na fox,ink\n")
    with pytest.raises(InputError, match="--column-2"):
        export(extracted(tmp_path / "rows.csv", column_2="style"), "simpletuner")


def test_a_tables_caption_is_written_under_its_stripped_name_too(with_ids, tiny_model, tmp_path):
    export(with_ids([("a", " a red fox\n")]), "simpletuner", tmp_path / "out")
    for key in (" a red fox\n", "a red fox"):
        assert_cached(tmp_path / "out", tiny_model, key, "a red fox")
