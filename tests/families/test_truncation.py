"""CLIP reads 75 tokens of a prompt, however many more T5 beside it reads."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from hachimi_ray import Client, extract
from hachimi_ray.cli import build_app
from tests.families.models import load
from tests.serve.conftest import api_over, load_actor
from tests.stores import build_store, encode_here

pytestmark = pytest.mark.slow

# "a" is one token for every encoder.
FITS, BEYOND_CLIP, BEYOND_T5 = ("a " * tokens for tokens in (75, 76, 96))
PROMPTS = [FITS, BEYOND_CLIP, BEYOND_CLIP + "kite", BEYOND_T5]
NOTICE = "1 prompt(s) were cut at 95 tokens. Raise max_length to keep more. 2 prompt(s) were cut for CLIP alone"


@pytest.mark.parametrize("family", ["flux1", "sd3"])
def test_the_encoder_says_which_prompts_clip_cut_and_offers_max_length_only_for_t5(family_model, family, caplog):
    encoder = load(family_model(family), max_length=96)
    assert encoder.encode(PROMPTS).truncated.tolist() == [False, True, True, True] and NOTICE in caplog.text
    caplog.clear()
    encoder.encode(FITS, negative_prompts=BEYOND_CLIP)
    assert "1 prompt(s) were cut for CLIP alone" in caplog.text and "max_length" not in caplog.text


def test_without_t5_no_option_is_offered(family_model, tmp_path, caplog):
    model = shutil.copytree(family_model("sd3"), tmp_path / "model", ignore=shutil.ignore_patterns("*_3"))
    (model / "model_index.json").write_text(json.dumps({"_class_name": "StableDiffusion3Pipeline"}))
    assert load(model, max_length=16).encode(BEYOND_T5).truncated.all()
    assert "1 prompt(s) were cut for CLIP alone" in caplog.text and "max_length" not in caplog.text


def test_the_server_counts_what_clip_cut_and_shows_the_lost_text(family_model):
    with api_over(load_actor(family_model("flux1"), max_length=96)) as http, Client(str(http.base_url)) as client:
        assert client.encode(PROMPTS).truncated.tolist() == [False, True, True, True]
        assert [each["lost_text"] for each in client.tokenize(PROMPTS)] == ["", "a ", "a kite", "a "]


def test_extract_says_what_was_cut_and_the_report_shows_it(family_model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_on_ray", encode_here())
    out, page, options = tmp_path / "store", tmp_path / "page.html", {"model": family_model("flux1"), "max_length": 96}
    extract(PROMPTS, out=out, **options)
    assert NOTICE in caplog.text
    summary = build_store([BEYOND_CLIP + "boat"], out=out, append=True, **options)
    assert (summary.truncated, summary.clip_truncated) == (4, 3)
    shown = CliRunner().invoke(build_app(), ["inspect", str(out), "--html", str(page)]).stdout
    assert "5, of which 1 truncated at 95 tokens, and 3 for CLIP alone" in shown
    assert "<mark>a kite</mark>" in page.read_text() and page.read_text().count("Only CLIP lost") == 3
    assert "--max-length 97<" in page.read_text()
