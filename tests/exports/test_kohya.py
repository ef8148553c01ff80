import shutil
from pathlib import Path

import numpy as np
import pytest

from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from tests.exports.expected import assert_close, long_caption, states


def assert_cache(file, model, caption, windows=1):
    *hidden, pooled = states(model, caption, windows)
    with np.load(file) as cache:
        assert sorted(cache) == ["hidden_state1", "hidden_state2", "pool2"]
        for name, state in zip(("hidden_state1", "hidden_state2"), hidden, strict=True):
            rows = [state[0, 0], *(row for window in state for row in window[1:76]), state[-1, 76]]
            assert len(rows) == {1: 77, 2: 152, 3: 227}[windows]
            assert_close(cache[name], np.stack(rows))
        assert_close(cache["pool2"], pooled)


def caches(folder):
    return {str(file.relative_to(folder)): file.stat().st_ino for file in folder.rglob("*_te_outputs.npz")}


@pytest.mark.slow
@pytest.mark.parametrize("max_tokens", [None, 150, 225])
def test_caches_beside_the_images_equal_transformers_in_each_layout(images, extracted, tiny_model, max_tokens):
    captions = {
        "a.png": "a red fox.",
        "5_b/v1.2.JPG": long_caption(tiny_model, 100),
        "c.webp": long_caption(tiny_model, 240),
    }
    folder = images(captions)
    _, plan = export(extracted(folder, max_windows=3), "kohya", max_tokens=max_tokens)
    names = ["a_te_outputs.npz", "5_b/v1.2_te_outputs.npz", "c_te_outputs.npz"]
    assert set(caches(folder)) == set(names)
    for name, caption in zip(names, captions.values(), strict=True):
        assert_cache(folder / name, tiny_model, caption, (max_tokens or 75) // 75)
    assert "--cache_text_encoder_outputs_to_disk" in plan.settings and "--network_train_unet_only" in plan.settings
    assert (f"--max_token_length {max_tokens}" if max_tokens else "--max_token_length unset") in plan.settings


def test_after_an_edit_only_that_cache_is_written(images, extracted, tiny_model):
    folder = images({"a.png": "a fox", "b.png": "a lake", "c.png": "old trees"})
    export(extracted(folder), "kohya")
    before = caches(folder)
    images({"b.png": "a blue lake"})
    outcome, _ = export(extracted(folder), "kohya")
    assert (outcome.written, outcome.unchanged) == (1, 2)
    assert [name for name, inode in caches(folder).items() if inode != before[name]] == ["b_te_outputs.npz"]
    assert_cache(folder / "b_te_outputs.npz", tiny_model, "a blue lake")


def test_a_caption_edited_since_the_extraction_is_refused_but_a_touched_one_is_not(images, extracted):
    store = extracted(images({"a.png": "a fox"}))
    images({"a.png": "a fox\n"})
    assert export(store, "kohya")[0].written == 1
    images({"a.png": "a wolf"})
    with pytest.raises(InputError, match=r"'a\.png' has changed"):
        export(store, "kohya")


def test_another_length_rewrites_every_cache(images, extracted):
    store = extracted(images({"a.png": "a fox", "b.png": "a lake"}))
    export(store, "kohya")
    assert export(store, "kohya", max_tokens=150)[0].written == 2


def test_variants_leave_kohya_the_unchanged_caption(images, extracted, tiny_model, caplog):
    caplog.set_level("INFO", "hachimi_ray")
    folder = images({"a.png": "fox, red, lake, trees, snow"})
    export(extracted(folder, variants=4, shuffle_tags=True), "kohya")
    assert_cache(folder / "a_te_outputs.npz", tiny_model, "fox, red, lake, trees, snow")
    assert "unchanged caption" in caplog.text


def test_kohyas_own_cache_needs_overwrite_only_for_the_first_export(images, extracted, tiny_model):
    folder = images({"a.png": "a fox"})
    store = extracted(folder)
    np.savez(folder / "a_te_outputs.npz", pool2=np.zeros(3))
    with pytest.raises(InputError, match="--overwrite"):
        export(store, "kohya")
    export(store, "kohya", overwrite=True)
    assert_cache(folder / "a_te_outputs.npz", tiny_model, "a fox")
    images({"b.png": "a lake"})
    np.savez(folder / "b_te_outputs.npz", pool2=np.zeros(3))
    export(extracted(folder), "kohya")
    assert_cache(folder / "b_te_outputs.npz", tiny_model, "a lake")


def test_an_image_outside_the_store_is_a_warning_and_with_a_foreign_cache_a_refusal(images, extracted, caplog):
    store = extracted(images({"a.png": "a fox"}))
    (folder := images({"new/b.png": ""})).joinpath("new/b.txt").unlink()
    np.savez(folder / "new" / "b_te_outputs.npz", pool2=np.zeros(3))
    with pytest.raises(InputError, match=r"b_te_outputs\.npz"):
        export(store, "kohya", overwrite=True)
    assert list(caches(folder)) == ["new/b_te_outputs.npz"]
    (folder / "new" / "b_te_outputs.npz").unlink()
    export(store, "kohya")
    assert "new/b.png" in caplog.text


def test_our_cache_of_an_image_that_left_the_store_is_removed(images, extracted):
    folder = images({"a.png": "a fox", "sub/b.png": "a lake"})
    export(extracted(folder), "kohya")
    (folder / "sub" / "b.txt").unlink()
    assert export(extracted(folder, on_error="skip"), "kohya")[0].removed == 1
    assert list(caches(folder)) == ["a_te_outputs.npz"]


def test_cutting_what_the_store_holds_is_a_warning(images, extracted, tiny_model, caplog):
    export(extracted(images({"a.png": long_caption(tiny_model, 100)}), max_windows=2), "kohya")
    assert "1 caption(s) are cut at 75 tokens" in caplog.text


@pytest.mark.parametrize("format", ["kohya", "simpletuner"])
def test_another_layer_is_refused(images, extracted, format):
    with pytest.raises(InputError, match="layer -3"):
        export(extracted(images({"a.png": "a fox"}), layer=-3), format)


def test_a_refiners_store_is_refused(images, extracted, tmp_path):
    refiner = generate_checkpoint(tmp_path / "refiner", refiner=True)
    with pytest.raises(InputError, match="refiner"):
        export(extracted(images({"a.png": "a fox"}), model=refiner), "kohya")


def test_folders_with_the_same_names_each_get_their_own_caches(images, extracted, tiny_model):
    folder = images({"one/a.png": "a fox", "two/a.png": "a lake"})
    export(extracted(folder / "one", folder / "two"), "kohya")
    assert_cache(folder / "one" / "a_te_outputs.npz", tiny_model, "a fox")
    assert_cache(folder / "two" / "a_te_outputs.npz", tiny_model, "a lake")


def test_moved_images_need_out(images, extracted, tmp_path):
    store = extracted(images({"a.png": "a fox"}))
    shutil.move(tmp_path / "images", tmp_path / "moved")
    with pytest.raises(InputError, match="--out"):
        export(store, "kohya")
    export(store, "kohya", tmp_path / "moved")
    assert list(caches(tmp_path / "moved")) == ["a_te_outputs.npz"]


def test_a_table_needs_out_and_names_caches_by_id(with_ids, tmp_path):
    store = with_ids([("x/a.jpg", "a fox"), ("v1.5", "a lake")])
    with pytest.raises(InputError, match="--out"):
        export(store, "kohya")
    export(store, "kohya", tmp_path / "out")
    assert set(caches(tmp_path / "out")) == {"x/a_te_outputs.npz", "v1.5_te_outputs.npz"}


def test_images_that_would_share_a_cache_are_refused(with_ids, tmp_path):
    with pytest.raises(InputError, match="would share"):
        export(with_ids([("a.jpg", "a fox"), ("a.png", "a lake")]), "kohya", tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("id", ["../a.png", "x/../../a.png", "{tmp_path}/a.png", "..\\a.png"])
def test_an_id_that_leads_elsewhere_is_refused(with_ids, tmp_path, id):
    store = with_ids([("b.png", "a lake"), (id.format(tmp_path=tmp_path), "a fox")])
    with pytest.raises(InputError, match="lead out of"):
        export(store, "kohya", tmp_path / "out")
    assert not caches(tmp_path)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_text("\n")], ids=["deleted", "emptied"])
def test_a_caption_lost_since_the_extraction_is_refused(images, extracted, harm):
    folder = images({"a.png": "a fox", "b.png": "a lake"})
    store = extracted(folder)
    harm(folder / "b.txt")
    with pytest.raises(InputError, match=r"'b\.png' has changed"):
        export(store, "kohya")


def test_a_caption_edited_after_its_folder_moved_is_refused(images, extracted, tmp_path):
    store = extracted(images({"a.png": "a fox"}))
    shutil.move(tmp_path / "images", tmp_path / "moved")
    (tmp_path / "moved" / "a.txt").write_text("a grey wolf")
    with pytest.raises(InputError, match=r"'a\.png' has changed"):
        export(store, "kohya", tmp_path / "moved")


def test_an_edit_is_noticed_in_a_folder_that_was_extracted_with_a_table(images, extracted, tmp_path):
    (tmp_path / "rows.csv").write_text("id,words\nb.png,a lake\n")
    store = extracted([images({"a.png": "a fox"}), tmp_path / "rows.csv"], column="words")
    images({"a.png": "a grey wolf"})
    with pytest.raises(InputError, match=r"'a\.png' has changed"):
        export(store, "kohya", tmp_path / "out")


def test_a_renamed_folder_is_refused_until_it_is_extracted_again_and_never_comes_back(images, extracted):
    folder = images({"3_fox/a.png": "a fox", "b.png": "a lake"})
    export(store := extracted(folder), "kohya")
    (folder / "3_fox").rename(folder / "5_fox")
    before = caches(folder)
    with pytest.raises(InputError, match=r"1 image\(s\) were moved or deleted.*3_fox/a\.png"):
        export(store, "kohya")
    assert export(extracted(folder), "kohya")[0].unchanged == 2
    assert caches(folder) == before and not (folder / "3_fox").exists()


def test_an_export_keeps_its_length_until_another_is_asked_for(images, extracted, tiny_model, caplog):
    store = extracted(folder := images({"a.png": "a fox"}))
    export(store, "kohya", max_tokens=225)
    export(extracted(images({"0.png": "a lake"})), "kohya")
    assert_cache(folder / "a_te_outputs.npz", tiny_model, "a fox", 3)
    assert_cache(folder / "0_te_outputs.npz", tiny_model, "a lake", 3)
    assert "existing files" not in caplog.text
    export(store, "kohya", max_tokens=75)
    assert_cache(folder / "a_te_outputs.npz", tiny_model, "a fox")
    assert "are for 225 tokens, and this export is for 75" in caplog.text
