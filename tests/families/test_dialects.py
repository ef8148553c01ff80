"""The kohya dialect in the families other than SDXL."""

import json
import shutil

import pytest

from hachimi_ray import HachimiError
from hachimi_ray.families.registry import family_named
from hachimi_ray.text.dialects.kohya import differs_from_plain
from tests.families.models import load, opened
from tests.kohya import TOKENIZERS
from tests.text.test_kohya_itself import CAPTIONS
from tests.tools import tool

pytestmark = pytest.mark.slow

AWKWARD = [*CAPTIONS, "  spaces  around ", "and so\x85on\x85 ", "a </s> b <extra_id_0>"]
KOHYAS_OWN = """
import json, sys
from library.strategy_flux import FluxTokenizeStrategy
from library.strategy_sd import SdTokenizeStrategy
from library.strategy_sd3 import Sd3TokenizeStrategy

captions, cache = json.load(sys.stdin), sys.argv[1]
ids = {
    "flux1": FluxTokenizeStrategy(512, cache).tokenize(captions)[:2],
    "sd3": Sd3TokenizeStrategy(256, cache).tokenize(captions)[:3],
    "sd15": [SdTokenizeStrategy(False, None, cache).tokenize(captions)[0][:, 0]],
}
json.dump({family: [each.tolist() for each in encoders] for family, encoders in ids.items()}, open(sys.argv[2], "w"))
"""


def ids_of(model, dialect, captions):
    """By encoder and then by caption."""
    checkpoint = opened(model, dialect=dialect)
    windows = checkpoint.windower(dialect, None)(captions)
    return [[ids[ids >= 0].tolist() for ids in encoder] for encoder in windows.ids.swapaxes(0, 1)]


def test_every_encoder_gets_the_ids_that_kohya_itself_gives_it(family_model, family_configs, tmp_path):
    kohya = tool("kohya")
    for name in TOKENIZERS:
        shutil.copytree(family_configs / "flux1" / "tokenizer", tmp_path / name)
    shutil.copytree(family_configs / "flux1" / "tokenizer_2", tmp_path / "google_t5-v1_1-xxl")
    kohya.run("-c", KOHYAS_OWN, tmp_path, tmp_path / "ids.json", input=json.dumps(AWKWARD))
    for family, theirs in json.loads((tmp_path / "ids.json").read_text()).items():
        assert ids_of(family_model(family, real_tokenizers=True), "kohya", AWKWARD) == theirs, family


@pytest.mark.parametrize("family", ["flux1", "sd3"])
def test_clip_reads_repaired_text_and_t5_the_caption_as_it_is(family_model, family):
    model, caption = family_model(family), "it\u2019s salt &amp; pepper"
    (*clip, t5), (*plain_clip, plain_t5) = (ids_of(model, dialect, [caption]) for dialect in ("kohya", None))
    assert clip == ids_of(model, None, ["it's salt & pepper"])[:-1] != plain_clip and t5 == plain_t5


@pytest.mark.parametrize("family", ["flux1", "sd3", "sd15"])
def test_the_captions_that_are_said_to_differ_are_those_whose_ids_do(family_model, family):
    model = family_model(family, real_tokenizers=True)
    kohya, plain = (zip(*ids_of(model, dialect, AWKWARD), strict=True) for dialect in ("kohya", None))
    differing = [caption for caption, one, other in zip(AWKWARD, kohya, plain, strict=True) if one != other]
    encoders = family_named(family).encoders
    assert [caption for caption in AWKWARD if differs_from_plain(caption, encoders)] == differing
    assert ("k-on!, 1girl, guitar" in differing) == (family == "sd3")


def test_a_missing_negative_prompt_is_still_the_empty_one(family_model):
    out = load(family_model("sd3"), dialect="kohya", max_length=16).encode("", negative_prompts=[None])
    assert out.text_embeds.any() and out.negative_text_embeds.equal(out.text_embeds)


@pytest.mark.parametrize(
    ("family", "dialect", "has"), [("flux1", "a1111", "plain or kohya"), ("wan", "kohya", "plain")]
)
def test_a_dialect_that_a_family_lacks_is_refused_with_those_that_it_has(family_model, family, dialect, has):
    with pytest.raises(HachimiError, match=f"{dialect} dialect does not apply.* {has}\\.$"):
        opened(family_model(family), dialect=dialect)
