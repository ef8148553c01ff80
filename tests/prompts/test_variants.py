import collections

import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.read import read_list
from tests.prompts.reading import as_rows

CAPTION = "ohwx,1girl,  red hair, smile, outdoors, sky, star (sky), "
TAGS = ["ohwx", "1girl", "red hair", "smile", "outdoors", "sky", "star (sky)"]


def made(items, **options):
    return [row["prompts"] for row in as_rows(read_list(items, InputOptions(**options)))]


def test_the_first_variant_is_the_caption_and_the_rest_are_its_tags_shuffled():
    (found,) = made([CAPTION], variants=8, shuffle_tags=True, keep_tags=2)
    assert found[0] == CAPTION
    assert len(set(found)) > 5
    for variant in found[1:]:
        assert variant.split(", ")[:2] == TAGS[:2]
        assert sorted(variant.split(", ")) == sorted(TAGS)


def test_dropout_drops_each_loose_tag_at_its_rate_and_keeps_the_order():
    (found,) = made([CAPTION], variants=1001, tag_dropout=0.3, keep_tags=1)
    counts = collections.Counter(tag for variant in found[1:] for tag in variant.split(", "))
    assert counts["ohwx"] == 1000
    assert all(640 < counts[tag] < 760 for tag in TAGS[1:])
    assert all(variant.split(", ") == sorted(variant.split(", "), key=TAGS.index) for variant in found[1:])


def test_dropout_never_leaves_the_empty_prompt():
    (found,) = made([CAPTION], variants=20, tag_dropout=1.0)
    assert set(found[1:]) <= set(TAGS)


def test_variants_depend_on_the_caption_and_the_seed_alone():
    options = {"shuffle_tags": True, "tag_dropout": 0.2}
    (alone,) = made([CAPTION], variants=4, **options)
    assert made(["x, y, z", CAPTION], variants=4, **options)[1] == alone
    assert made([CAPTION], variants=6, **options)[0][:4] == alone
    assert made([CAPTION], variants=4, seed=1, **options)[0] != alone


def test_variants_stay_the_same_between_releases_so_that_stores_stay_reusable():
    assert made(["a, b, c, d, e"], variants=3, shuffle_tags=True, tag_dropout=0.2) == [
        ["a, b, c, d, e", "a", "b, a, c, d, e"]
    ]


def test_a_rows_own_captions_come_before_their_variants():
    (found,) = made([["a, b, c", "a sentence"]], variants=3, shuffle_tags=True)
    assert found[0] == "a, b, c"
    assert found[1::2] == ["a sentence"] * 3


def test_the_prefix_and_suffix_stay_in_place():
    options = {"variants": 6, "shuffle_tags": True, "tag_dropout": 0.5}
    (bare,) = made([CAPTION], **options)
    assert made([CAPTION], prefix="zorp, ", suffix=", hd", **options) == [[f"zorp, {text}, hd" for text in bare]]


def test_a_second_prompt_is_varied_in_step():
    options = InputOptions(column_2="g", variants=4, shuffle_tags=True, prefix="p")
    same, partly = as_rows(read_list([{"text": CAPTION, "g": CAPTION}, {"text": ["a", "b"], "g": ["x", ""]}], options))
    assert same["prompts_2"] == same["prompts"]
    assert partly["prompts_2"] == ["p x", ""] * 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prefix": "ohwx"}, ["ohwx a dog", "ohwx"]),
        ({"prefix": "ohwx, "}, ["ohwx, a dog", "ohwx"]),
        ({"suffix": "in ink"}, ["a dog in ink", "in ink"]),
        ({"prefix": "ohwx,", "suffix": ", ink"}, ["ohwx, a dog, ink", "ohwx, ink"]),
    ],
)
def test_an_affix_never_runs_into_the_caption(options, expected):
    assert made(["a dog", ""], **options) == [[text] for text in expected]


def test_a_prefix_that_is_not_unicode_is_refused():
    with pytest.raises(InputError, match="--prefix"):
        made(["a"], prefix="caf\udce9")
