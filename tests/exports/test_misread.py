"""An export that a trainer would misread is refused, and the command in the message mends it."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from hachimi_ray import Encoder, Store
from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.cli import main
from hachimi_ray.exports.export import export
from tests.exports.expected import assert_close, assert_encodes, long_caption
from tests.exports.repairs import refusal, run
from tests.exports.test_kohya import assert_cache, caches
from tests.exports.test_pairing import table
from tests.prompts.reading import save

pytestmark = pytest.mark.slow

ODD = {"a.png": "a (red) fox", "b.png": "k-on!", "c.png": "“fox” &amp; hen", "d.png": "café"}


def array(file, name):
    with np.load(file) as cache:
        return cache[name]


@pytest.mark.parametrize(
    ("family", "named", "cache", "pooled"),
    [
        ("sdxl", "b.png, c.png", "c_te_outputs.npz", "pool2"),
        ("flux1", "c.png", "c_flux_te.npz", "l_pooled"),
        ("sd3", "b.png, c.png", "c_sd3_te.npz", "lg_pooled"),
    ],
)
def test_kohya_gets_its_own_tokens(images, extracted, tiny_model, family_model, family, named, cache, pooled):
    model = tiny_model if family == "sdxl" else family_model(family)
    store = extracted(folder := images(ODD), model=model)
    (command,) = refusal(f"whose dialect is plain: {named}\\. ", store, "kohya")
    assert not list(folder.glob("*.npz"))
    run(command)
    export(store, "kohya")
    repaired = Encoder.load(model, precision="fp32").encode(['"fox" & hen'])
    assert_close(array(folder / cache, pooled), repaired.pooled_text_embeds[0].numpy())


@pytest.mark.parametrize(
    ("format", "dialect", "named"),
    [("ai-toolkit", "kohya", "b.png, c.png"), ("simpletuner", "a1111", "a.png, b.png, c.png")],
)
def test_the_other_trainers_get_plain_tokens(images, extracted, tiny_model, format, dialect, named):
    store = extracted(images(ODD), dialect=dialect)
    run(refusal(f"whose dialect is {dialect}: {named}\\. ", store, format)[0])
    assert export(store, format)[0].written >= 4
    assert_encodes(tiny_model, "k-on!", *(Store(store)[1][name] for name in ("text_embeds", "pooled_text_embeds")))


def test_prompt_weights_reach_a_trainer_only_once_they_were_asked_for(images, extracted):
    folder = images({"a.png": "a (red:1.4) fox"})
    export(extracted(folder), "kohya")
    store = extracted(folder, dialect="comfyui")
    _, keep_weights = refusal("whose dialect is comfyui", store, "kohya")
    run(keep_weights)
    images({"a.png": "a (red:0.6) fox"})
    run(f"hachimi update {store}")
    weighted = torch.from_numpy(array(folder / "a_te_outputs.npz", "hidden_state1"))
    assert torch.equal(weighted, Store(store)[0]["text_embeds"][:, : weighted.shape[1]])


def test_a_store_of_a_list_is_told_what_to_pass_in_python(extracted):
    assert not refusal(r"extract\(\)` again with dialect='plain'", extracted(["k-on!"], dialect="kohya"), "simpletuner")


@pytest.fixture
def lines(tmp_path):
    return save(tmp_path / "lines.txt", "a fox\na lake\nold trees\n")


def pictures(folder, stems):
    for stem in stems:
        save(folder / f"{stem}.png", b"pixels")
    return folder


@pytest.mark.parametrize("format", ["kohya", "ai-toolkit"])
def test_row_numbers_are_refused_unless_they_are_exactly_the_images(extracted, lines, tmp_path, format):
    store = extracted(lines)
    for stems in ("123", "01", "0123", "013"):
        for as_stored in (False, True):
            refusal("not named exactly 0 to 2", store, format, pictures(tmp_path / stems, stems), as_stored=as_stored)
        assert len(os.listdir(tmp_path / stems)) == len(stems)
    assert export(store, format, pictures(tmp_path / "012", "012"))[0].written == 3


@pytest.mark.parametrize("format", ["kohya", "ai-toolkit"])
def test_row_numbers_are_refused_while_there_are_no_images_to_count(extracted, lines, tmp_path, format):
    assert not refusal("no image of theirs", extracted(lines), format, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_images_that_count_from_one_get_their_own_captions(extracted, lines, tiny_model, tmp_path):
    store, folder = extracted(lines, prefix="oh wx"), pictures(tmp_path / "my images", "123")
    (command,) = refusal("not named exactly", store, "kohya", folder)
    for stem, caption in zip("123", lines.read_text().splitlines(), strict=True):
        save(folder / f"{stem}.txt", caption)
    run(command)
    export(store, "kohya", folder)
    assert_cache(folder / "1_te_outputs.npz", tiny_model, "oh wx a fox")
    assert_cache(folder / "3_te_outputs.npz", tiny_model, "oh wx old trees")


def test_numbers_that_the_user_chose_as_ids_need_not_cover_the_images(with_ids, tmp_path):
    store, folder = with_ids([("0", "a fox")]), pictures(tmp_path / "img", "01")
    assert export(store, "kohya", folder, as_stored=True)[0].written == 1


def test_an_id_column_that_only_counts_the_rows_is_taken_for_row_numbers(extracted, tmp_path):
    def store(*ids):
        return extracted(table(tmp_path / "a.jsonl", [{"id": id, "caption": f"fox {id}"} for id in ids]))

    refusal("not named exactly 0 to 2", store(0, 1, 2), "kohya", folder := pictures(tmp_path / "img", "123"))
    assert export(store(3, 1, 2), "kohya", folder, as_stored=True)[0].written == 3


def test_a_generic_export_keeps_its_length_until_its_folder_is_deleted(extracted, tmp_path):
    def rows():
        export(store, "files", out)
        return safetensors.numpy.load_file(out / "0.safetensors")["text_embeds"].shape[1]

    export(store := extracted(["a fox"]), "files", out := tmp_path / "out", max_tokens=150)
    assert rows() == 154
    shutil.rmtree(out)
    assert rows() == 77


def test_the_length_of_an_unrecorded_export_is_not_changed_unasked(images, extracted, tiny_model):
    folder = images({"a.png": long_caption(tiny_model, 200)})
    export(store := extracted(folder, max_windows=3), "kohya", max_tokens=225)
    for record in store.glob("commands/export-*"):
        record.unlink()
    keep, cut = refusal("are for 225 tokens", store, "kohya")
    for command, rows in ((keep, 227), (cut, 77)):
        run(command)
        assert len(array(folder / "a_te_outputs.npz", "hidden_state1")) == rows


def test_the_length_of_kohyas_own_caches_is_not_changed_unasked(images, extracted, family_model):
    folder = images({"a.png": "a fox"})
    np.savez(folder / "a_flux_te.npz", t5_out=np.zeros((256, 4)))
    store = extracted(folder, model=family_model("flux1"))
    run(refusal("are for 256 tokens", store, "kohya", overwrite=True)[0])
    export(store, "kohya", overwrite=True)
    assert len(array(folder / "a_flux_te.npz", "t5_out")) == 256


@pytest.fixture
def flux(family_model, tmp_path):
    """The options for a FLUX.1 checkpoint that shows its kind in one of the ways that real ones do."""

    def make(form, *, schnell):
        folder = shutil.copytree(family_model("flux1"), tmp_path / "model")
        shutil.rmtree(folder / "transformer", ignore_errors=True)
        if form == "name":
            return {"model": folder.rename(tmp_path / f"FLUX.1-{'schnell' if schnell else 'dev'}")}
        if form == "folder":
            save(folder / "transformer/config.json", json.dumps({"guidance_embeds": not schnell}))
            return {"model": folder}
        names = ["double_blocks.0.img_attn.proj.bias", *["guidance_in.in_layer.bias"] * (not schnell)]
        tensors = {f"model.diffusion_model.{name}": torch.zeros(2) for name in names}
        for name, subfolder in (("clip_l", "text_encoder"), ("t5xxl", "text_encoder_2")):
            for file in folder.glob(f"{subfolder}/*.safetensors"):
                stored = safetensors.torch.load_file(file)
                tensors |= {f"text_encoders.{name}.transformer.{key}": value for key, value in stored.items()}
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        return {"model": tmp_path / "model.safetensors", "tokenizer": folder}

    return make


@pytest.mark.parametrize(("form", "length"), [("folder", 512), ("name", 256)])
def test_schnell_is_exported_at_512_rows_only_if_asked(images, extracted, flux, form, length):
    store = extracted(folder := images({"a.png": "a fox"}), **flux(form, schnell=True))
    commands = dict(zip((256, 512), refusal("schnell", store, "kohya"), strict=True))
    run(commands[length])
    export(store, "kohya")
    assert len(array(folder / "a_flux_te.npz", "t5_out")) == length


def test_schnells_single_file_is_exported_at_256_rows(images, extracted, flux):
    export(extracted(folder := images({"a.png": "a fox"}), **flux("file", schnell=True)), "kohya")
    assert len(array(folder / "a_flux_te.npz", "t5_out")) == 256


@pytest.mark.parametrize("form", ["file", "folder", "name"])
def test_dev_is_exported_at_512_rows(images, extracted, flux, form):
    export(extracted(folder := images({"a.png": "a fox"}), **flux(form, schnell=False)), "kohya")
    assert len(array(folder / "a_flux_te.npz", "t5_out")) == 512


def test_some_of_the_images_are_exported_only_if_kohya_computes_the_same_pooled_vectors(images, extracted, tmp_path):
    file = generate_checkpoint(tmp_path / "single", layout="single")
    folder = pictures(images({"a.png": "a fox"}), "b")
    store = extracted(folder, model=file, tokenizer=file.parent, on_error="skip")
    (command,) = refusal(r"b\.png.*pooled vector", store, "kohya")
    assert not caches(folder)
    images({"b.png": "a lake"})
    run(command)
    assert export(store, "kohya")[0].written == 2

    # kohya reads a projection that is named as an nn.Linear's weight in the same way as diffusers does.
    tensors = safetensors.numpy.load_file(file)
    (name,) = (name for name in tensors if name.endswith(".text_projection"))
    tensors[f"{name}.weight"] = np.ascontiguousarray(tensors.pop(name).T)
    safetensors.numpy.save_file(tensors, file)
    pictures(folder, "c")
    assert export(store, "kohya")[0].unchanged == 2


@pytest.mark.parametrize("format", ["kohya", "ai-toolkit", "simpletuner"])
def test_a_trainer_is_not_left_to_encode_some_captions_without_the_stores_lora(images, extracted, tmp_path, format):
    layer = "lora_te1_text_model_encoder_layers_0_mlp_fc1"
    lora = {f"{layer}.lora_down.weight": np.full((1, 64), 0.01, "f"), f"{layer}.lora_up.weight": np.ones((256, 1), "f")}
    safetensors.numpy.save_file(lora, tmp_path / "ink.safetensors")
    folder = pictures(images({"a.png": "a fox", "b.png": "a lake\nat dawn"}), "c")
    store = extracted(folder, lora=tmp_path / "ink.safetensors", caption_lines="first", on_error="skip")
    refusal("--lora", store, format)


def test_a_caption_that_the_store_cut_is_encoded_whole(images, extracted, tiny_model):
    store = extracted(folder := images({"a.png": (caption := long_caption(tiny_model, 100))}))
    run(*refusal(r"'a\.png'.*--max-windows 2", store, "kohya", max_tokens=150))
    export(store, "kohya", max_tokens=150)
    assert_cache(folder / "a_te_outputs.npz", tiny_model, caption, 2)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda folder: save(folder / "a.txt", "a hen"), "has changed"),
        (lambda folder: [save(folder / "c.png", b"pixels"), save(folder / "c.txt", "a hen")], "not in the store"),
        (lambda folder: (folder / "b.png").unlink(), "moved or deleted"),
    ],
    ids=["edited", "added", "deleted"],
)
def test_a_changed_dataset_is_exported_after_the_update(images, extracted, tiny_model, edit, problem):
    store = extracted(folder := images({"a.png": "a fox", "b.png": "a lake"}))
    edit(folder)
    run(*refusal(problem, store, "kohya"))
    assert export(store, "kohya")[0].written == len(list(folder.glob("*.png")))
    for image in folder.glob("*.png"):
        assert_cache(folder / f"{image.stem}_te_outputs.npz", tiny_model, image.with_suffix(".txt").read_text())


def test_a_column_of_images_is_taken_for_the_ids(extracted, tiny_model, tmp_path):
    rows = [{"id": number, "file_name": f"{1 - number}.png", "caption": f"fox {number}"} for number in range(2)]
    store, folder = extracted(table(tmp_path / "a.jsonl", rows)), pictures(tmp_path / "img", "01")
    (command,) = refusal("belongs to the image", store, "kohya", folder)
    run(command.replace("COLUMN", "file_name"))
    export(store, "kohya", folder)
    assert_cache(folder / "1_te_outputs.npz", tiny_model, "fox 0")


@pytest.mark.parametrize("format", ["kohya", "ai-toolkit"])
def test_a_trainer_of_images_gets_no_cache_for_a_video(images, extracted, format):
    store = extracted(images({"a.png": "a fox", "b.mp4": "a lake"}))
    assert (len(Store(store)), export(store, format)[0].written) == (2, 1)


def test_a_store_that_was_copied_with_its_images_does_not_export_to_the_originals(images, extracted, tmp_path, capsys):
    extracted(folder := images({"a.png": "a fox"}))
    for name in ("images", "store"):
        shutil.copytree(tmp_path / name, tmp_path / "copy" / name)
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(tmp_path / "copy/store"), "--format", "kohya"])
    assert "copied or moved" in capsys.readouterr().err and not caches(folder)


def test_the_summary_names_the_family_and_the_model(extracted, tiny_model, capsys):
    run(f"hachimi export {extracted(['a fox'])} --format files")
    assert f"sdxl embeddings of {tiny_model}" in capsys.readouterr().out.splitlines()[0]
