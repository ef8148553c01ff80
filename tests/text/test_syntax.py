import pytest

from hachimi_ray.text.syntax import weighting_notice


@pytest.mark.parametrize("prompt", ["a (red:1.3) car", "(red car: .8)", "((a), b:2)", "(star \\(sky\\):1.2)"])
def test_a_weight_is_noticed(prompt):
    assert "plain text" in weighting_notice(["a fox", None, prompt])


def test_a_lora_tag_points_to_the_option():
    assert "--lora" in weighting_notice(["a fox <lora:ink:0.7>"])


@pytest.mark.parametrize(
    "prompts",
    [["star_(sky), :3"], ["wide (16:9)"], ["a clock (10:30)"], ["(a", "b:1.2)"], ["(" * 10**6], ["BREAKFAST"], []],
)
def test_ordinary_brackets_get_no_notice(prompts):
    assert weighting_notice(prompts) is None


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ("a fox BREAK snow", "BREAK"),
        ("a ((red)) fox", "((double brackets))"),
        ("embedding:zorp, fox", "embedding:name"),
        ("star \\(sky\\)", "escaped brackets"),
    ],
)
def test_other_syntax_is_noticed_and_the_option_is_named(prompt, named):
    notice = weighting_notice(["a fox", prompt])
    assert f"(found: {named})" in notice and "--dialect" in notice
