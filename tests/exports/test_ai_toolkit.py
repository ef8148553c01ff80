"""The file name in the first test comes from ai-toolkit's own code, which test_trainers.py runs."""

import pytest
from safetensors.numpy import load_file

from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from tests.exports.expected import assert_encodes


def caches(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("_t_e_cache/*"))


def test_a_cache_is_named_by_the_caption_as_ai_toolkit_rewrites_it(images, extracted, tiny_model):
    folder = images({"sub/v1.2.png": "fox,red, snow\r\n"})
    _, plan = export(extracted(folder, prefix="ohwx"), "ai-toolkit")
    assert caches(folder) == ["sub/_t_e_cache/v1.2_PzpX98ExVgD54qKkeHXVyA.safetensors"]
    tensors = load_file(folder / caches(folder)[0])
    assert tensors.keys() == {"text_embed", "pooled_embed"}
    (text,), (pooled,) = tensors["text_embed"], tensors["pooled_embed"]
    assert_encodes(tiny_model, "ohwx fox, red,  snow\n", text, pooled)
    assert 'trigger_word: "ohwx"' in plan.settings


@pytest.mark.slow
@pytest.mark.parametrize("caption", ["a fox\nin snow", "(fox),(snow)", "a [trigger] fox", "a fox of ohwx"])
def test_a_caption_that_ai_toolkit_would_encode_differently_is_left_to_it(images, extracted, caplog, caption):
    folder = images({"a.png": caption})
    with pytest.raises(InputError, match=r"none of the store's captions \(a\.png\)"):
        export(extracted(folder, prefix="ohwx", caption_lines="first"), "ai-toolkit")
    export(extracted(images({"b.png": "a lake"}), prefix="ohwx", caption_lines="first"), "ai-toolkit")
    assert [name[:13] for name in caches(folder)] == ["_t_e_cache/b_"]
    assert "For 1 image(s), ai-toolkit will ask" in caplog.text


def test_an_edit_replaces_that_cache_and_leaves_other_files_alone(images, extracted):
    folder = images({"a.png": "a fox", "b.png": "a lake"})
    export(store := extracted(folder), "ai-toolkit")
    (folder / "_t_e_cache" / "a_dropout.safetensors").write_bytes(b"ai-toolkit's own")
    assert export(store, "files", folder)[0].removed == 0
    result, _ = export(extracted(images({"a.png": "a hen"})), "ai-toolkit")
    assert (result.written, result.unchanged, result.removed, len(caches(folder))) == (1, 1, 1, 3)
    assert (folder / "a.png.safetensors").exists()


def test_the_caption_file_that_the_store_read_names_the_cache(images, extracted):
    (folder := images({"sub/v1.2.png": "an unused caption"})).joinpath("sub/v1.2.cap").write_bytes(b"fox,red, snow\r\n")
    export(extracted(folder, prefix="ohwx", caption_extension=".cap"), "ai-toolkit")
    assert caches(folder) == ["sub/_t_e_cache/v1.2_PzpX98ExVgD54qKkeHXVyA.safetensors"]


def test_a_longer_length_is_refused(images, extracted):
    with pytest.raises(InputError, match="75 tokens"):
        export(extracted(images({"a.png": "a fox"})), "ai-toolkit", max_tokens=150)
