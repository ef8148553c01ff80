import dataclasses
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hachimi_ray.encoder.quantize import fidelity
from hachimi_ray.location import Location
from hachimi_ray.report import captions
from hachimi_ray.report.page import render
from hachimi_ray.report.summary import as_text, summarize
from hachimi_ray.store import tables
from hachimi_ray.store.manifest import read_manifest
from tests.exports.expected import long_caption, token_count
from tests.stores import build_store

MARKUP = """</td></table><script>document.title="ran"</script><img src=x> &amp; {{ 7 * 7 }}"""


class Page(HTMLParser):
    """Every element as (section's id, tag, attributes, its text)."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.open, self.section = [], [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.section = dict(attributes)["id"] if tag == "section" else self.section
        self.elements.append([self.section, tag, dict(attributes), ""])
        if tag != "meta":
            self.open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self.open.pop()[1] == tag

    def handle_data(self, data):
        for element in self.open:
            element[3] += data

    def texts(self, section, tag):
        return [text for where, name, _, text in self.elements if (where, name) == (section, tag)]


def page_of(folder, **changes):
    root = Location(folder)
    manifest = dataclasses.replace(read_manifest(root), **changes)
    return render(root, manifest, summarize(root, manifest, verify=False))


@pytest.fixture(scope="module")
def prompts(tiny_model):
    long = [long_caption(tiny_model, 80) + MARKUP, long_caption(tiny_model, 90)]
    return ["a fox", "<b>lake</b>", long[1], "a fox", "<b>lake</b>", "old trees", "<b>lake</b>", long[0]]


@pytest.fixture(scope="module")
def store(prompts, tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "<i>store"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "INDEX_ROW_GROUP", 3)
        build_store(prompts, out=out, model=tiny_model)
    return out


def assert_captions_stay_text(page, prompts):
    assert not {tag for _, tag, _, _ in page.elements} & {"script", "img", "i", "link", "iframe"}
    assert not [name for _, _, attributes, _ in page.elements for name in attributes if name in ("src", "href")]
    assert page.texts(None, "title") == ["<i>store: hachimi store report"]
    assert page.texts("truncated", "td")[2::3] == [prompts[7], prompts[2]]
    assert page.texts("repeated", "td") == ["3", "<b>lake</b>", "2", "a fox"]


def test_captions_stay_text_and_the_page_loads_nothing(store, prompts):
    assert_captions_stay_text(Page(page_of(store)), prompts)


def test_a_browser_builds_the_same_page(store, prompts, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("Chromium is not installed")
    (tmp_path / "report.html").write_text(page_of(store), encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command = [browser, *flags, "--dump-dom", (tmp_path / "report.html").as_uri()]
    run = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    assert_captions_stay_text(Page(run.stdout), prompts)


def test_the_marked_words_are_those_past_the_75th_token(store, prompts, tiny_model):
    for caption, lost in zip((prompts[7], prompts[2]), Page(page_of(store)).texts("truncated", "mark"), strict=True):
        assert caption.endswith(lost)
        assert token_count(tiny_model, caption.removesuffix(lost)) <= 75
        assert token_count(tiny_model, caption.removesuffix(lost) + lost[0] + lost[1:].split(" ")[0]) > 75


def test_only_the_longest_truncated_captions_are_listed(store, prompts, monkeypatch):
    monkeypatch.setattr(captions, "MAX_TRUNCATED", 1)
    page = Page(page_of(store))
    assert page.texts("truncated", "td")[2::3] == [prompts[7]]
    assert "1 of 2 are shown." in page.texts("truncated", "p")


def test_a_second_prompt_that_lost_text_is_named(tiny_model, tmp_path):
    (tmp_path / "rows.csv").write_text(f"prompt,style\na fox,{long_caption(tiny_model, 90)}\n")
    build_store(tmp_path / "rows.csv", out=tmp_path / "store", model=tiny_model, column_2="style")
    page = Page(page_of(tmp_path / "store"))
    assert not page.texts("truncated", "mark")
    assert "second prompt" in page.texts("truncated", "td")[2]


def test_the_histogram_counts_the_tokenizers_lengths(store, prompts, tiny_model):
    lengths = [token_count(tiny_model, prompt) for prompt in prompts]
    bars = re.findall(r'title="(\d+) to (\d+) tokens: (\d+) rows"', page_of(store))
    assert sum(int(rows) for _, _, rows in bars) == len(prompts)
    for low, high, rows in bars:
        assert int(rows) == sum(int(low) <= length <= int(high) for length in lengths)


@given(st.lists(st.integers(0, 20_000), min_size=1), st.integers(0, 5000), st.sampled_from([75, 150, 225]))
def test_bars_are_few_and_hold_every_row_once(lengths, short, limit):
    bars = captions.CaptionStatistics(np.bincount(lengths + [10] * short), [], [], 0).bars(limit, 75)
    assert len(bars) <= captions.MAX_BARS + 1
    assert sum(bar.rows for bar in bars) == len(lengths) + short


def test_the_runs_throughput_is_shown(store):
    run = {"encoded": 3000, "reused": 1, "duplicate": 2, "seconds": 2.0, "steady_rate": 2500.0, "hardware": ["a card"]}
    assert Page(page_of(store, run=run)).texts("run", "dd") == [
        "3,000 encoded, 1 reused, 2 duplicate",
        "2.0 s",
        "1,500.0 windows per second overall, 2,500.0 while encoding",
        "a card",
    ]


def test_a_quantized_encoders_fidelity_is_shown(store):
    hidden, pooled, windows = torch.ones(2, 4), torch.eye(2), torch.arange(2)
    parts = {"clip_g": (1.25 * hidden, hidden, windows), "pooled": (pooled, pooled, windows)}
    report = fidelity.fidelity_report(parts, [MARKUP] * 2)
    root = Location(store)
    manifest = read_manifest(root)
    encoder = dataclasses.replace(manifest.encoder, fidelity=report | {"method": "int8", "backend": "torch"})
    cells = Page(page_of(store, encoder=encoder)).texts("fidelity", "td")
    assert (cells[:2], cells[3:]) == (["clip_g", "0.2500"], ["pooled", "0.0000", "1.0000", MARKUP, "0.2500"])
    manifest = dataclasses.replace(manifest, encoder=encoder)
    assert "0.2500" in as_text(root, manifest, summarize(root, manifest, verify=False))


def test_a_slow_run_is_not_rounded_to_nothing(store):
    run = {"encoded": 1, "reused": 0, "duplicate": 0, "seconds": 80.0, "steady_rate": 0.5, "hardware": []}
    assert Page(page_of(store, run=run)).texts("run", "dd")[2] == "0.013 windows per second overall, 0.5 while encoding"


def test_the_advised_max_windows_holds_every_rows_longest_variant(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(captions, "MAX_TRUNCATED", 1)
    rows = [[long_caption(tiny_model, 120)], [long_caption(tiny_model, 90), long_caption(tiny_model, 200)]]
    build_store(rows, out=tmp_path / "store", model=tiny_model)
    assert Page(page_of(tmp_path / "store")).texts("truncated", "code") == ["--max-windows 3"]
