import pytest
from safetensors.torch import save_file

from tests.batch.fakes import assert_spells, other_tokenizer, write_lines
from tests.checkpoint.test_inversion import inversion


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_a_prefix_that_is_left_out_goes_with_a_warning(run, out, tiny_model, tmp_path, caplog):
    file = write_lines(tmp_path / "p.txt", ["a fox"])
    run(file, prefix="ohwx ")
    run(file, prefix="ohwx ")
    assert not warnings(caplog)
    run(file)
    (warning,) = warnings(caplog)
    assert "--prefix 'ohwx '" in warning and "no --prefix" in warning
    assert_spells(out, ["a fox"], tiny_model)


@pytest.mark.parametrize("second", [{}, {"append": True}, {"dry_run": True}, {"overwrite": True}])
def test_every_input_option_that_differs_is_named_even_for_another_input(run, caplog, second):
    run([{"a": "red, fox", "text": "hen"}], column="a", suffix="!", variants=2, shuffle_tags=True, on_error="skip")
    run([{"text": "a hen"}], seed=3, on_error="skip", **second)
    said = [warning for warning in warnings(caplog) if "last run" in warning]
    assert len(said) == 5
    for flag in ("--column a", "--suffix '!'", "--variants 2", "--shuffle-tags", "--seed 3"):
        assert any(flag in warning for warning in said)


def test_each_input_is_compared_with_the_options_that_it_was_added_with(run, tmp_path, caplog):
    first, second = (write_lines(tmp_path / f"{word}.txt", [word]) for word in ("fox", "dog"))
    run(first, prefix="ohwx ")
    run(second, append=True)
    caplog.clear()
    run(first, second)
    (warning,) = warnings(caplog)
    assert "fox.txt" in warning and "--prefix 'ohwx '" in warning


@pytest.mark.parametrize(
    ("token", "prompts", "dialect", "expected"),
    [
        ("", ["a <s0><s1> dog"], "plain", "word 'dog_emb', apart"),
        (":<s0><s1>", ["a fox", "a <s0><s1> dog"], "plain", None),
        (":<s0><s1>", ["a <s0> dog", "dog, " * 80 + "<s1>"], "plain", "word '<s1>', apart"),
        ("", ["a DOG_emb"], "a1111", None),
        ("", ["a dog_emb"], "comfyui", "must say embedding:dog_emb."),
    ],
)
def test_a_trigger_word_that_no_prompt_uses_is_a_warning(run, tmp_path, caplog, token, prompts, dialect, expected):
    save_file(inversion(2), path := tmp_path / "dog_emb.safetensors")
    run(prompts, embedding=f"{path}{token}", dialect=dialect, dry_run=True)
    said = [warning for warning in warnings(caplog) if "trigger word" in warning]
    assert [expected in warning for warning in said] == ([True] if expected else [])


def test_a_tokenizer_that_is_left_out_is_named(run, tiny_model, tmp_path, caplog):
    run(["a fox"], tokenizer=other_tokenizer(tiny_model, tmp_path / "other"))
    run(["a fox"])
    (warning,) = warnings(caplog)
    assert "--tokenizer" in warning
