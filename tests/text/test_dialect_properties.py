"""Whatever the string, a dialect gives well-formed windows or a refusal, with work in proportion to its length."""

import contextlib
import re
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.errors import PromptError
from hachimi_ray.options import DIALECTS, ModelOptions
from hachimi_ray.text import syntax
from hachimi_ray.text.dialects import a1111, comfyui, kohya
from hachimi_ray.text.dialects.dialect import Loaded
from hachimi_ray.text.dialects.registry import dialect_named
from tests.text.work import Work

LOADED = Loaded({"ink": 1.0}, ["zorp"])
BRACKETS = [*"(((()))::\\ ,a1.", ":1.5)", ":-2", "1e9", "fox"]
ATOMS = [*BRACKETS, *"[[]]|<>\n!_9", "BREAK", " BREAK ", " AND ", "<a:", "<lora:", "ink", "embedding:", "zorp", "nan"]
ODD = ["\0", "&amp;", "\u2019", "\u00c3\u00a9", "\u0663", "\u03a3", "\u0130", "<|endoftext|>", "fox " * 70]


def strings(atoms, most):
    return st.lists(atoms, max_size=most).map("".join)


@pytest.fixture(scope="module")
def windowers(tiny_model):
    checkpoint = open_checkpoint(ModelOptions(model=tiny_model))
    return [checkpoint.windower(name, limit, LOADED.loras) for name in DIALECTS for limit in (None, 2)]


@pytest.mark.slow
@settings(max_examples=100)
@given(prompt=strings(st.sampled_from(ATOMS + ODD) | st.characters(codec="utf-8"), 25))
@example(prompt="(" * 5000 + "fox" + ")" * 5000)
@example(prompt="[" * 8000 + "fox")
@example(prompt="(fox:" + "9" * 5000 + ")")
@example(prompt="&#" + "9" * 5000 + ";")
@example(prompt="&#xd800; &#0;")
@example(prompt="BREAK " * 1100)
def test_any_string_gives_well_formed_windows_or_a_refusal(windowers, prompt):
    for windower in windowers:
        windower.dialect.notice([prompt])
        try:
            windows = windower(["a fox", prompt], [prompt, None])
        except PromptError as error:
            assert windower.dialect.syntax and error.prompt == prompt
            continue
        assert windows.ids.shape == (windows.counts.sum(), 2, 77)
        assert windows.counts.min() >= 1 and windows.counts.max() <= windower.max_windows
        assert (windows.ids[:, :, 0] == windower.empty[:, 0]).all()
        assert (windows.ids == windower.empty[:, 1:2]).any(axis=2).all(), "A window has no end token."
        assert -1 <= windows.cut[1] <= len(prompt)
        if windows.weights is not None:
            assert np.isfinite(windows.weights).all() and (windows.weights[:, :, [0, -1]] == 1).all()


def read(name, prompt):
    dialect = dialect_named(name)
    dialect.notice([prompt])
    with contextlib.suppress(PromptError):
        if dialect.syntax:
            dialect.syntax.pieces(prompt, LOADED)


def growth(function, parts, modules=(a1111, comfyui, kohya, syntax)):
    """How many times the work grows when the string's repeated parts are made four times as long."""
    head, left, middle, right, tail = parts
    short, long = (Work().of(function, head + left * n + middle + right * n + tail, modules) for n in (24, 96))
    return long / short


# Growth is 4 if the work is linear, and tends to 16 if it is quadratic.
LINEAR = 4.6
SHORT = strings(st.sampled_from(ATOMS), 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "comfyui", "a1111"])
@settings(max_examples=40)
@given(parts=st.tuples(*[SHORT] * 5))
@example(parts=("", "(", "fox", ")", ""))
@example(parts=("", "(a", "", ":1.1)", ""))
@example(parts=("", "[a", "", "]", ""))
@example(parts=("", "(a)", "", "", ""))
@example(parts=("", ")", "", "(", ""))
@example(parts=("", "<a:", "", "", ""))
@example(parts=("<", "a", "", "", ">"))
@example(parts=("[(a:", " ", "", "1", "x"))
@example(parts=("[a:1.", "1", "", " ", "x"))
@example(parts=("", "((a", "", "", ""))
@example(parts=("a", " ", "", " BREAK", ""))
def test_the_work_of_reading_a_string_is_linear_in_its_length(name, parts):
    assert growth(lambda prompt: read(name, prompt), parts) < LINEAR


_BACKTRACKS = re.compile(r"\s*BREAK")


def test_the_count_of_work_notices_a_quadratic_pattern_and_a_quadratic_parser():
    assert growth(lambda text: _BACKTRACKS.search(text), ("", " ", "", "", ""), [sys.modules[__name__]]) > 2 * LINEAR
    assert growth(lambda text: list(by_the_rules(text, 1.0)), ("", "(", "fox", ")", ""), []) > 2 * LINEAR


def by_the_rules(text, weight):
    """ComfyUI's brackets, read in the slow and obvious way."""
    depth, cuts = 0, [0]
    for position, character in enumerate(text):
        if character in "()" and text[position - 1 : position] != "\\":
            cuts += [position] if (character, depth) == ("(", 0) else []
            depth += 1 if character == "(" else -1
            cuts += [position + 1] if (character, depth) == (")", 0) else []
    for piece in filter(None, (text[start:stop] for start, stop in zip(cuts, [*cuts[1:], None], strict=True))):
        if piece[0] == "(" and piece[-1] == ")" and piece[-2] != "\\":
            inside, _, number = piece[1:-1].rpartition(":")
            try:
                inner = inside, float(number if inside else "")
            except ValueError:
                inner = piece[1:-1], weight * 1.1
            yield from by_the_rules(*inner)
        else:
            yield piece.replace("\\(", "(").replace("\\)", ")"), weight


@settings(max_examples=400)
@given(strings(st.sampled_from(BRACKETS), 16))
def test_the_linear_comfyui_parser_agrees_with_the_obvious_one(prompt):
    assert [piece[:2] for piece in comfyui.parse(prompt, LOADED) if piece.text] == list(by_the_rules(prompt, 1.0))
