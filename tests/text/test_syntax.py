import pytest

from hachimi_ray.text.syntax import weighting_notice


@pytest.mark.parametrize("prompt", ["a (red:1.3) car", "(red car: .8)", "((a), b:2)", "(star \\(sky\\):1.2)"])
def test_a_weight_is_noticed(prompt):
    assert "plain text" in weighting_notice(["a fox", None, prompt])


def test_a_lora_tag_points_to_the_option():
    assert "--lora" in weighting_notice(["a fox <lora:ink:0.7>"])


@pytest.mark.parametrize(
    "prompts", [["star_(sky), :3"], ["wide (16:9)"], ["a clock (10:30)"], ["(a", "b:1.2)"], ["(" * 10**6], []]
)
def test_ordinary_brackets_get_no_notice(prompts):
    assert weighting_notice(prompts) is None
