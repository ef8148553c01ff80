import re
import shutil

import pytest
from safetensors.torch import save_file

from hachimi_ray import HachimiError, extract
from tests.batch.fakes import assert_spells, other_tokenizer, to_format_1, write_lines
from tests.batch.shell import prompts
from tests.checkpoint.test_inversion import inversion
from tests.stores import build_store


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("flags", ["", "--append", "--dry-run", "--overwrite"])
def test_a_prefix_that_is_left_out_stops_the_run_which_names_update(shell, out, tmp_path, flags):
    write_lines(tmp_path / "p.txt", ["a fox"])
    shell("extract p.txt --prefix 'ohwx man'")
    write_lines(tmp_path / "p.txt", ["a dog"])
    printed = shell(f"extract p.txt {flags}", 2)
    assert "made with --prefix 'ohwx man'" in printed and prompts(out) == ["ohwx man a fox"]
    shell.follow(printed)
    assert prompts(out) == ["ohwx man a dog"]


@pytest.mark.parametrize("again", ["extract p.txt --prefix ''", "update STORE --without prefix"])
def test_an_explicit_value_is_obeyed_in_silence(shell, out, tmp_path, tiny_model, again):
    write_lines(tmp_path / "p.txt", ["a fox"])
    shell("extract p.txt --prefix ohwx")
    assert "Warning" not in shell(again) + shell("extract p.txt")
    assert_spells(out, ["a fox"], tiny_model)


def test_every_option_that_shapes_captions_or_windows_is_named_and_can_be_dropped(shell, out, tmp_path, tiny_model):
    (tmp_path / "p.csv").write_text('text,long,name,url\nhen,"red, fox",n,u\n')
    had = [
        *("--column long", "--column-2 text", "--id-column name", "--encoding latin-1", "--suffix art", "--variants 2"),
        *("--shuffle-tags", "--keep-tags 1", "--tag-dropout 0.5", "--seed 3", "--keep-column url", "--dialect kohya"),
        *("--max-windows 2", f"--tokenizer {other_tokenizer(tiny_model, tmp_path / 'other')}"),
    ]
    shell(f"extract p.csv {' '.join(had)} --on-error skip --batch-size 8")
    printed = shell("extract p.csv", 2)
    assert [flag for flag in had if flag not in printed] == [] and "--on-error" not in printed
    shell(f"extract p.csv {re.search(r'`(--without.*)`', printed)[1]}")
    assert_spells(out, ["hen"], tiny_model)


def test_a_length_that_is_left_out_stops_a_run_from_python(out, family_model):
    build_store(["a fox"], out=out, model=family_model("wan"), max_length=32)
    with pytest.raises(HachimiError, match="made with --max-length 32, which this run leaves out"):
        extract(["a fox"], out=out, model=family_model("wan"), max_length=None)


@pytest.mark.parametrize("given", ["moved.txt", "copy/p.txt", "*.txt"])
def test_an_input_that_has_moved_or_taken_the_place_of_another_needs_its_options_too(shell, tmp_path, given):
    file = write_lines(tmp_path / "p.txt", ["a fox"])
    shell("extract *.txt --prefix ohwx")
    (tmp_path / "copy").mkdir()
    (shutil.copy if "copy" in given else shutil.move)(file, tmp_path / given.replace("*", "next"))
    printed = shell(f"extract {given}", 2)
    assert "--prefix ohwx" in printed and ("hachimi update" in printed) == (given == "*.txt")


def test_another_input_may_have_other_options_and_each_is_compared_with_its_own(run, out, tmp_path, caplog):
    first, second, third = (write_lines(tmp_path / f"{word}.txt", [word]) for word in ("fox", "dog", "hen"))
    run(first, prefix="ohwx")
    run(second, append=True)
    (warning,) = warnings(caplog)
    assert "--prefix ohwx" in warning and prompts(out) == ["ohwx fox", "dog"]
    with pytest.raises(HachimiError, match="--prefix ohwx"):
        run(first, second)
    run(second, suffix="art")
    run(third)
    assert prompts(out) == ["hen"]


def test_an_option_that_changes_nothing_by_itself_need_not_be_named(run, tmp_path):
    file = write_lines(tmp_path / "p.txt", ["red, fox"])
    run(file, variants=2, shuffle_tags=True, seed=3, dialect="comfyui")
    assert run(file, variants=1, dialect="plain").changed


@pytest.mark.parametrize(("flags", "error"), [("--without prefx", "not 'prefx'"), ("--without seed --seed 1", "one")])
def test_without_takes_an_option_that_is_not_given(shell, flags, error):
    assert error in shell(f"extract p.txt {flags}", 2)


@pytest.mark.parametrize(
    ("token", "texts", "dialect", "expected"),
    [
        ("", ["a <s0><s1> dog"], "plain", "word 'dog_emb', apart"),
        (":<s0><s1>", ["a fox", "a <s0><s1> dog"], "plain", None),
        (":<s0><s1>", ["a <s0> dog", "dog, " * 80 + "<s1>"], "plain", "word '<s1>', apart"),
        ("", ["a DOG_emb"], "a1111", None),
        ("", ["a dog_emb"], "comfyui", "must say embedding:dog_emb."),
    ],
)
def test_a_trigger_word_that_no_prompt_uses_is_a_warning(run, tmp_path, caplog, token, texts, dialect, expected):
    save_file(inversion(2), path := tmp_path / "dog_emb.safetensors")
    run(texts, embedding=f"{path}{token}", dialect=dialect, dry_run=True)
    said = [warning for warning in warnings(caplog) if "trigger word" in warning]
    assert [expected in warning for warning in said] == ([True] if expected else [])


def test_a_store_that_does_not_record_its_tokenizer_still_notices_that_it_is_left_out(run, out, tiny_model, tmp_path):
    run(["a fox"], tokenizer=other_tokenizer(tiny_model, tmp_path / "other"))
    to_format_1(out)
    with pytest.raises(HachimiError, match="Pass the same --tokenizer"):
        run(["a fox"])
    run(["a fox"], without="tokenizer")
    assert_spells(out, ["a fox"], tiny_model)


@pytest.mark.parametrize("versions", [1, 2])
@pytest.mark.parametrize("had", ["--prefix ohwx", "--max-windows 2", "--variants 4 --shuffle-tags"])
def test_the_repair_of_an_unreadable_manifest_notices_an_option_that_is_left_out(shell, out, tmp_path, had, versions):
    write_lines(tmp_path / "p.txt", ["red, fox, snow, lake", "a " * 80])
    for flags in ["", had][-versions:]:
        shell(f"extract p.txt {flags}")
    before = prompts(out)
    max(out.glob("manifests/*")).write_text("")
    assert "Add any option or input that is left out" in shell("extract p.txt --verify", 2)
    assert "encoded     0" in shell(f"extract p.txt --verify {had}") and prompts(out) == before


def test_such_a_repair_takes_another_encoder_or_an_edit_only_with_overwrite(shell, out, tmp_path, other_model):
    write_lines(tmp_path / "p.txt", ["a fox"])
    shell(f"extract p.txt --model {other_model}")
    (out / "manifests/000001.json").write_text("")
    assert "holds no window of this encoder" in shell("extract p.txt --verify", 2)
    write_lines(tmp_path / "p.txt", ["a dog"])
    assert "'a fox'" in shell(f"extract p.txt --verify --model {other_model}", 2)
    shell(f"extract p.txt --verify --model {other_model} --overwrite")
    assert_spells(out, ["a dog"], other_model)
