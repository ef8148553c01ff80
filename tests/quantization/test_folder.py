import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray import Encoder, HachimiError
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cli import main
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.errors import CheckpointError, InputError
from hachimi_ray.options import ModelOptions
from tests.quantization.conftest import PROMPTS


def quantize(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["quantize", *map(str, arguments)])
    return stop.value.code


@pytest.fixture(scope="module")
def written(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("quantized") / "int8"
    assert quantize("--model", tiny_model, "--out", out) == 0
    return out


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "copy")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "backend"), [("int8", "torch"), ("int8", "ctranslate2"), ("int4", "auto"), ("fp8", "auto")]
)
def test_a_folder_reloads_to_the_same_output_without_the_original(
    tiny_model, tmp_path, simulated_fp8, monkeypatch, method, backend
):
    original = shutil.copytree(tiny_model, tmp_path / "original")
    direct = Encoder.load(original, quantize=method, backend=backend, layer=-3).encode(PROMPTS)
    assert quantize("--model", original, "--method", method, "--layer", -3, "--out", tmp_path / "out") == 0
    shutil.rmtree(original)
    monkeypatch.setenv("HACHIMIMT_CACHE", str(tmp_path / "another-machine"))
    reloaded = Encoder.load(tmp_path / "out", backend=backend).encode(PROMPTS)
    assert reloaded.identity == direct.identity
    assert torch.equal(reloaded.text_embeds, direct.text_embeds)
    assert torch.equal(reloaded.pooled_text_embeds, direct.pooled_text_embeds)


@pytest.mark.slow
def test_the_command_calibrates_on_the_users_file_and_prints_its_report(tiny_model, tmp_path, capsys, no_gpu):
    (tmp_path / "prompts.txt").write_text("".join(f"{n} green bottles\n" for n in range(60)))
    arguments = ("--method", "fp8", "--calibration", tmp_path / "prompts.txt", "--out", tmp_path / "a" / "b")
    assert quantize("--model", tiny_model, *arguments) == 0
    out, err = capsys.readouterr()
    assert out.startswith(f"Wrote int8 encoders of {tiny_model} (sdxl) to")
    assert "Using int8 instead" in err and "centred cosine" in err and "green bottles" in err


@pytest.mark.slow
def test_a_folder_holds_none_of_the_prompts_that_it_was_calibrated_on(tiny_model, tmp_path):
    own = [f"{n} green bottles" for n in range(60)]
    (tmp_path / "prompts.txt").write_text("\n".join(own))
    assert quantize("--model", tiny_model, "--calibration", tmp_path / "prompts.txt", "--out", tmp_path / "out") == 0
    assert "bottles" not in (tmp_path / "out" / "hachimi.json").read_text()
    encoder, options = Encoder.load(tmp_path / "out"), ModelOptions(model=tiny_model, quantize="int8")
    saved = load_file(tmp_path / "out" / "reference.safetensors")["ids"].tolist()
    assert saved and not any(window in saved for window in encoder._engine.windower(own).ids.tolist())
    direct = resolve_spec(options, open_checkpoint(options), prompts=own)
    assert encoder.identity == direct.identity
    assert encoder._engine.spec.fidelity["error"] < 2 * direct.fidelity["error"]


@pytest.mark.slow
def test_nothing_is_written_above_max_error_or_over_existing_files(tiny_model, tmp_path, capsys):
    assert quantize("--model", tiny_model, "--max-error", 0.0001, "--out", tmp_path / "out") == 1
    assert not list(tmp_path.iterdir())
    (tmp_path / "mine.txt").write_text("mine")
    assert quantize("--model", tiny_model, "--out", tmp_path) == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("--method", "int2"), "--method takes"), (("--calibration", "absent.txt"), "absent.txt"), ((), "already")],
)
def test_bad_usage_is_one_message(written, tmp_path, capsys, arguments, words):
    assert quantize("--model", written, "--out", tmp_path / "out", *arguments) == 2
    assert words in capsys.readouterr().err


def test_a_uri_is_refused_as_the_folder_without_its_secret(tiny_model, capsys):
    assert quantize("--model", tiny_model, "--out", "s3://key:sesame@bucket/int8") == 2
    assert "not s3://bucket/int8." in capsys.readouterr().err


def test_a_folder_is_measured_when_loaded_and_keeps_its_method(written):
    with pytest.raises(HachimiError, match="above --max-error"):
        Encoder.load(written, max_error=0.0001)
    with pytest.raises(InputError, match="holds int8 weights"):
        Encoder.load(written, quantize="int4")


def test_a_later_format_is_refused(folder):
    description = json.loads((folder / "hachimi.json").read_text())
    (folder / "hachimi.json").write_text(json.dumps(description | {"format_version": 2}))
    with pytest.raises(CheckpointError, match="Upgrade"):
        Encoder.load(folder)


@pytest.mark.parametrize("name", ["clip_g", "calibration", "reference"])
def test_a_changed_or_missing_file_is_named(folder, name):
    path = folder / f"{name}.safetensors"
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"{name}\.safetensors is cut short or changed"):
        Encoder.load(folder, backend="torch")
    path.unlink()
    with pytest.raises(CheckpointError, match=rf"{name}\.safetensors is missing"):
        Encoder.load(folder, backend="torch")
