"""File names that are not UTF-8, which old archives leave behind and pyarrow can't open."""

import pytest

from hachimi_ray import Store
from hachimi_ray.cli import main
from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from tests.exports.conftest import SDXL_FORMATS

LATIN = "caf\udce9"  # as Python spells the bytes b"caf\xe9"


def litter(folder):
    (folder / f"{LATIN} folder").mkdir(parents=True)
    files = [folder / f"{LATIN}.safetensors", folder / f"{LATIN} folder" / "a_te_outputs.npz"]
    for file in files:
        file.write_bytes(b"mine")
    return files


def run(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return exit.value.code


@pytest.mark.slow
@pytest.mark.parametrize("format", SDXL_FORMATS)
def test_an_export_leaves_them_alone(images, extracted, tmp_path, format):
    store = extracted(folder := images({"a.png": "a fox"}))
    files = litter(folder) + litter(tmp_path / "out")
    assert export(store, format, tmp_path / "out")[0].written
    assert all(file.read_bytes() == b"mine" for file in files)


def test_a_store_that_holds_them_can_be_extracted_to_inspected_and_collected(images, extracted):
    store = extracted(folder := images({"a.png": "a fox"}))
    folders = [folder, store, store / "manifests", store / "index", *store.glob("shards/*")]
    files = [file for each in folders for file in litter(each)]
    extracted(images({"a.png": "a lake"}), verify=True)
    assert run("gc", store, "--keep", 1, "--yes") == run("inspect", store, "--verify") == 0
    assert Store(store)[0]["prompt"] == "a lake"
    assert all(file.exists() for file in files)


@pytest.mark.parametrize("image", [f"{LATIN}.png", f"{LATIN}/b.png"], ids=["file", "folder"])
def test_an_image_with_such_a_name_is_a_bad_record(images, extracted, caplog, image):
    folder = images({"a.png": "a fox", image: "a lake"})
    with pytest.raises(InputError, match=r"caf\\xe9.*not valid UTF-8"):
        extracted(folder)
    assert export(extracted(folder, on_error="skip"), "kohya")[0].written == 1
    assert r"caf\xe9" in caplog.text and "kohya will encode" in caplog.text


@pytest.mark.parametrize("given", [f"{LATIN}.csv", "*.csv", "."], ids=["file", "pattern", "folder"])
def test_an_input_file_with_such_a_name_is_refused_by_name(extracted, tmp_path, caplog, given):
    caplog.set_level("INFO", "hachimi_ray")
    (tmp_path / f"{LATIN}.csv").write_text("prompt\na fox\n")
    with pytest.raises(InputError, match=r"caf\\xe9\.csv is not valid UTF-8"):
        extracted(tmp_path / given)
    assert LATIN not in caplog.text


def test_such_a_path_on_the_command_line_is_refused_by_name(extracted, tmp_path, capsys):
    store, path = extracted(["a fox"]), tmp_path / LATIN
    for command in (["gc", path], ["inspect", path], ["export", store, "--format", "files", "--out", path]):
        assert run(*command) == 2
        assert r"caf\xe9 is not valid UTF-8" in capsys.readouterr().err
