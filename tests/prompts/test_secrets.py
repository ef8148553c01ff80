"""A URI's credentials and settings are used, and never recorded or printed."""

import json
from unittest import mock

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from hachimi_ray import Store
from hachimi_ray.checkpoint.adapters.lora_file import split_scale
from hachimi_ray.cli import build_app
from hachimi_ray.location import Location
from testbed.s3_server import CREDENTIALS
from tests.batch.fakes import Spelling
from tests.prompts.reading import stored_pairs

SECRET = CREDENTIALS["AWS_SECRET_ACCESS_KEY"]
PIECES = (b"hush", b"Hush", b"HUSH", b"endpoint_override")


def hachimi(*arguments):
    with mock.patch("hachimi_ray.batch.steps.encode.encode_anywhere", Spelling()):
        result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert not [piece for piece in PIECES if piece in result.output.encode()], result.output
    return result


def assert_no_secret_in(folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        content = bytes(path) + path.read_bytes()
        if path.suffix == ".parquet":  # it is compressed
            content += repr(pq.read_table(path).to_pydict()).encode()
        assert not [piece for piece in PIECES if piece in content], path


@pytest.fixture
def private(s3, s3_server, flaky_s3):
    """Gives a path's URI with credentials and settings. The environment's endpoint records whatever ignores them."""
    files = {"d/a.png": "", "d/a.txt": "a fox", "d/b.png": "", "d/b.txt": "", "m.json": '{"a.png": {"caption": "c"}}'}
    for name, content in files.items():
        (Location(s3) / name).write(content.encode())
    flaky_s3.requests.clear()
    settings = f"region=us-east-1&endpoint_override=http://127.0.0.1:{s3_server.port}"
    return lambda path: f"s3://testing:{SECRET}@{s3.removeprefix('s3://')}/{path}?{settings}"


@pytest.mark.parametrize("through", ["image_dir", "base_dir", "unused base_dir"])
def test_no_byte_of_a_store_its_export_or_the_output_holds_the_secret(
    private, flaky_s3, s3, file, tiny_model, tmp_path, through
):
    images, metadata = ("d", "m.json") if through == "base_dir" else (private("d"), private("m.json"))
    subsets = [
        {"image_dir": images, "caption_extension": ".txt"},
        {"image_dir": images},  # a notice says that it is left out
        {"image_dir": images.replace("d?", "none?") if "?" in images else "none"},  # a bad record
        {"image_dir": images, "metadata_file": metadata},
    ]
    config, out = file("dataset.json", json.dumps({"datasets": [{"subsets": subsets}]})), tmp_path / "out"
    extract = ["extract", config, "--model", tiny_model, "--out", out / "store"]
    extract += ["--base-dir", private("")] * (through != "image_dir")
    assert hachimi(*extract).exit_code == 2
    assert hachimi(*extract, "--on-error", "skip").exit_code == 0
    store, image = Store(out / "store"), "d/a.png" if through == "base_dir" else f"{s3}/d/a.png"
    assert [(store[row]["id"], store[row]["prompt"]) for row in range(2)] == [(image, "a fox"), (f"{image}#4", "c")]
    assert not flaky_s3.requests
    assert hachimi("export", out / "store", "--format", "parquet", "--as-stored").exit_code == 0
    assert hachimi("inspect", out / "store", "--html", out / "page.html").exit_code == 0
    assert hachimi("inspect", out / "store", "--json").exit_code == 0
    assert hachimi("update", out / "store").exit_code == (0 if through == "image_dir" else 2)
    assert hachimi("update", out / "store", *extract[6:]).exit_code == 0
    assert not flaky_s3.requests
    assert_no_secret_in(out)


@pytest.mark.parametrize("uri", [f"sss://key:{SECRET}@bucket/a", f"s3://key:{SECRET}@bucket/a?token=hush"])
@pytest.mark.parametrize("role", ["input", "--out", "--model", "--lora", "--base-dir", "image_dir", "dataset_config"])
def test_a_uri_that_is_refused_is_shown_without_its_secret(s3, file, tiny_model, tmp_path, uri, role):
    # With `s3`, a URI that wrongly loses its settings still goes to the test's own server.
    subset = f'[[datasets]]\n[[datasets.subsets]]\nimage_dir = "{uri if role == "image_dir" else "d"}"'
    config = file("dataset.toml", f'dataset_config = "{uri}"' if role == "dataset_config" else subset)
    given = {"input": file("p.txt", "a fox"), "--out": tmp_path / "store", "--model": tiny_model}
    given |= {"input": config} if "dir" in role or role == "dataset_config" else {}
    given |= {role: uri} if role in given or role.startswith("--") else {}
    result = hachimi("extract", given.pop("input"), *(each for option in given.items() for each in option))
    assert result.exit_code == 2 and "://bucket" in result.output


def test_a_setting_of_the_wrong_type_is_refused_without_its_secret(file, tiny_model, tmp_path):
    config = file("d.toml", f'[[datasets]]\n[[datasets.subsets]]\nimage_dir = ["a", "s3://key:{SECRET}@bucket/a"]')
    assert "takes text" in hachimi("extract", config, "--model", tiny_model, "--out", tmp_path / "store").output


def test_an_id_that_is_taken_from_an_image_column_has_no_secret(file):
    path = file("p.csv", f"image,text\ns3://key:{SECRET}@bucket/a.png,a fox")
    assert stored_pairs(path) == [("s3://bucket/a.png", ["a fox"])]


@pytest.mark.parametrize(("name", "message"), [("page.txt", "--html takes"), ("page.html", "There is no store")])
def test_a_report_may_be_named_by_a_uri_with_settings(tmp_path, name, message):
    assert message in hachimi("inspect", tmp_path, "--html", f"s3://key:{SECRET}@bucket/{name}?region=hush").output


@pytest.mark.parametrize(("end", "scale"), [(":9000", ""), (":9000", ":0.5"), (":9000", ":10"), ("", ":1")])
def test_the_port_of_a_loras_endpoint_is_not_its_scale(end, scale):
    uri = f"s3://bucket/ink.safetensors?endpoint_override=http://minio{end}"
    assert split_scale(uri + scale) == (uri, float(scale[1:] or 1))
