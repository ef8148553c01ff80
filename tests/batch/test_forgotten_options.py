import pytest

from tests.batch.fakes import assert_spells, other_tokenizer, write_lines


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


def test_a_tokenizer_that_is_left_out_is_named(run, tiny_model, tmp_path, caplog):
    run(["a fox"], tokenizer=other_tokenizer(tiny_model, tmp_path / "other"))
    run(["a fox"])
    (warning,) = warnings(caplog)
    assert "--tokenizer" in warning
