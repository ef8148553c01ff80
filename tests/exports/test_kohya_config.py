"""The kohya export of a store that was made from kohya's dataset config or from a metadata file."""

import json

import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from tests.exports.test_kohya import assert_cache, caches
from tests.exports.test_pairing import table


@pytest.fixture
def config(tmp_path):
    def write(*subsets):
        lines = ["[general]", 'caption_extension = ".txt"', "[[datasets]]"]
        for subset in subsets:
            lines += ["[[datasets.subsets]]", *(f"{key} = {json.dumps(value)}" for key, value in subset.items())]
        (tmp_path / "dataset.toml").write_text("\n".join(lines))
        return tmp_path / "dataset.toml"

    return write


def test_each_subsets_caches_go_beside_its_images(images, config, extracted, tiny_model, tmp_path, caplog):
    folder = images({"one/a.png": "a fox", "one/sub/x.png": "no", "two/a.png": "no", "two/unlisted.png": "no"})
    (tmp_path / "meta.json").write_text(json.dumps({"a.png": {"caption": "a lake", "tags": "blue"}}))
    file = config(
        {"image_dir": "images/one", "caption_prefix": "ohwx", "shuffle_caption": True},
        {"image_dir": "images/two", "metadata_file": "meta.json"},
    )
    store = extracted(file, base_dir=tmp_path)
    export(store, "kohya")
    assert set(caches(folder)) == {"one/a_te_outputs.npz", "two/a_te_outputs.npz"}
    assert_cache(folder / "one/a_te_outputs.npz", tiny_model, "ohwx a fox")
    assert_cache(folder / "two/a_te_outputs.npz", tiny_model, "a lake,blue")
    assert "not in the store" not in caplog.text
    with pytest.raises(InputError, match="leave out --out"):
        export(store, "kohya", tmp_path / "out")
    images({"one/b.png": "a hen"})
    (folder / "one/b_te_outputs.npz").write_bytes(b"from elsewhere")
    with pytest.raises(InputError, match="cache from elsewhere"):
        export(store, "kohya", as_stored=True)
    images({"one/a.png": "a wolf"})
    with pytest.raises(InputError, match="has changed"):
        export(store, "kohya")


def test_two_subsets_may_share_an_image_only_with_the_same_caption(images, config, extracted):
    subset = {"image_dir": str(images({"a.png": "a fox"}))}
    other = {"image_dir": subset["image_dir"] + "/."}  # kohya ignores a subset that repeats another's folder
    assert export(extracted(config(subset, other)), "kohya")[0].written == 1
    with pytest.raises(InputError, match=r"Two subsets give .*a\.png' different captions"):
        export(extracted(config(subset, other | {"caption_prefix": "ohwx"})), "kohya")


@pytest.mark.parametrize("in_config", [True, False])
def test_an_absolute_path_in_a_metadata_file_gets_a_cache_under_the_name_of_its_latents_too(
    images, config, extracted, tiny_model, tmp_path, in_config
):
    folder = images({"a.png": "a fox"})
    file = table(tmp_path / "meta.jsonl", [{"image_path": str(folder / "a.png"), "caption": "a lake"}])
    store = extracted(config({"metadata_file": str(file)}) if in_config else file)
    assert "cached the latents" in export(store, "kohya")[1].settings
    (folder / "a_1024x0768_sdxl.npz").touch()
    export(store, "kohya")
    assert set(caches(folder)) == {"a_te_outputs.npz", "a_1024x0768_sdxl_te_outputs.npz"}
    for name in caches(folder):
        assert_cache(folder / name, tiny_model, "a lake")
