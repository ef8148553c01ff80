import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray.hardware.probe import native_bf16
from tests.reference import reference_encode, reference_pipeline, worst_row_error

pytestmark = pytest.mark.ray

SCRIPT = "extract_sdxl_embeddings.py"
PROMPTS = ["id,prompt", "", '1,"two, three"', "2,a red fox", "2,a red fox", "3," + "a very long caption " * 40]


def test_each_line_becomes_one_numbered_file_and_nothing_else_is_left(run_job, tiny_model, tmp_path):
    # Neither the extension nor the look of a table may turn the first line into a header, or commas into columns.
    (tmp_path / "prompts.csv").write_text("\n".join(PROMPTS) + "\n")
    out = tmp_path / "output_embeddings"
    out.mkdir()
    earlier = {"text_embeds": torch.zeros(1, 77, 2048), "pooled_text_embeds": torch.zeros(1, 1280)}
    save_file(earlier, out / "00000.safetensors")
    save_file({"lora_down.weight": torch.ones(2)}, out / "00006.safetensors")  # past the last line
    (out / "notes.txt").write_text("mine")

    done = run_job(SCRIPT, "--sdxl_checkpoint", tiny_model, "--prompts_txt", "prompts.csv", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert "6 file(s) to output_embeddings; 1 prompt(s) were cut" in done.stdout
    names = [f"0000{number}.safetensors" for number in range(len(PROMPTS))]
    assert sorted(path.name for path in out.iterdir()) == [*names, "00006.safetensors", "notes.txt"]
    text, pooled = reference_encode(reference_pipeline(tiny_model), PROMPTS)
    tolerance = 3e-2 if native_bf16() else 2e-3  # the default precision follows the hardware
    for number, name in enumerate(names):
        tensors = load_file(out / name)
        expected = {"text_embeds": text[[number]], "pooled_text_embeds": pooled[[number]]}
        assert tensors.keys() == expected.keys()
        for key, tensor in tensors.items():
            assert (tensor.dtype, tensor.shape) == (torch.float16, expected[key].shape)
            assert worst_row_error(tensor, expected[key]) < tolerance


def test_a_numbered_file_that_holds_something_else_stops_the_script_before_any_work(run_job, tiny_model, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red fox\na dog\n")
    (out := tmp_path / "output_embeddings").mkdir()
    save_file({"lora_down.weight": torch.ones(2)}, out / "00001.safetensors")

    done = run_job(SCRIPT, "--sdxl_checkpoint", tiny_model, "--prompts_txt", "prompts.txt", cwd=tmp_path)

    assert done.returncode == 2 and "00001.safetensors" in done.stderr and "--out_dir" in done.stderr
    assert [path.name for path in out.iterdir()] == ["00001.safetensors"]
    assert list(load_file(out / "00001.safetensors")) == ["lora_down.weight"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompts_txt", "absent.txt"], "absent.txt does not exist"),
        (["--prompts_txt", "empty.txt"], "empty.txt is empty"),
        (["--prompts_txt", "."], "is a folder"),
        (["--sdxl_checkpoint", "absent.safetensors"], "absent.safetensors"),
        (["--out_dir", "empty.txt/out"], "empty.txt/out"),
        (["--pad_width", "0"], "--pad_width: takes a whole number"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_file(run_job, tiny_model, tmp_path, flags, cause):
    (tmp_path / "prompts.txt").write_text("a red fox\n")
    (tmp_path / "empty.txt").touch()

    done = run_job(SCRIPT, "--sdxl_checkpoint", tiny_model, "--prompts_txt", "prompts.txt", *flags, cwd=tmp_path)

    assert done.returncode == 2, done.stderr
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == ["empty.txt", "prompts.txt"]


def test_the_job_entry_point_is_hachimi_extract_with_its_exit_status(run_job, tiny_model, tmp_path):
    done = run_job("extract.py", "absent.txt", "--out", "store", "--model", tiny_model, cwd=tmp_path)
    assert done.returncode == 2
    assert "absent.txt does not exist" in done.stderr
