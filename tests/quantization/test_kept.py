"""A calibration on the built-in prompts is made once, and kept in the cache folder."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from hachimi_ray import Encoder, HachimiError
from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder import calibrate
from hachimi_ray.encoder.quantize.kept import kept_calibration
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.options import ModelOptions
from tests.batch.fakes import other_tokenizer
from tests.quantization.conftest import PROMPTS


class Calibrating(Exception):
    pass


@pytest.fixture(scope="module")
def first(tiny_model, tmp_path_factory):
    """A cache folder, and the encoder whose calibration it holds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HACHIMIMT_CACHE", str(folder := tmp_path_factory.mktemp("kept")))
        return folder, Encoder.load(tiny_model, quantize="int8")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def load(first, cache, tiny_model, monkeypatch):
    """Loads with a copy of that cache, and raises instead of calibrating."""
    shutil.copytree(first[0], cache)
    monkeypatch.setattr(calibrate, "run_calibration", mock.Mock(side_effect=Calibrating))
    return lambda **options: Encoder.load(**{"model": tiny_model, "quantize": "int8"} | options)


def test_the_next_start_gives_the_same_encoder_and_report_without_calibrating(first, load):
    encoder, again = first[1], load(batch_size=64, dialect="comfyui")
    assert again.identity == encoder.identity and again._engine.spec.fidelity == encoder._engine.spec.fidelity
    assert torch.equal(load().encode(PROMPTS).text_embeds, encoder.encode(PROMPTS).text_embeds)
    with pytest.raises(HachimiError, match=r"above --max-error 0\.001"):
        load(max_error=0.001)


def test_it_is_not_used_for_other_weights_tokens_methods_or_kernels(load, tiny_model, tmp_path, monkeypatch):
    vocabulary = other_tokenizer(tiny_model, tmp_path / "tokenizers", ("a</w>", "dog</w>"))
    model = generate_checkpoint(tmp_path / "model", seed=1)
    changes = {"model": model, "layer": -1, "tokenizer": vocabulary, "quantize": "int4", "precision": "bf16"}
    for name, value in changes.items():
        with pytest.raises(Calibrating):
            load(**{name: value})
    monkeypatch.setattr("torch.__version__", "99")
    with pytest.raises(Calibrating):
        load()


def test_a_calibration_on_the_users_prompts_is_neither_kept_nor_replaced(first, cache, tiny_model):
    shutil.copytree(first[0], cache)
    before, options = sorted(cache.rglob("*")), ModelOptions(model=tiny_model, quantize="int8")
    spec = resolve_spec(options, open_checkpoint(options), prompts=[f"secret {n}" for n in range(9)])
    assert spec.identity != first[1].identity and sorted(cache.rglob("*")) == before


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-5], lambda data: data.replace(b"41", b"42"), lambda data: b"[]", lambda data: b"\xff"],
    ids=["cut short", "changed", "other JSON", "not text"],
)
def test_a_damaged_entry_is_made_again(cache, damage):
    kept_calibration("question", lambda: [41])
    (file,) = cache.rglob("*.json")
    file.write_bytes(damage(file.read_bytes()))
    assert kept_calibration("question", lambda: [43]) == kept_calibration("question", lambda: [44]) == [43]


def test_a_cache_that_cannot_be_written_costs_only_time(cache):
    cache.touch()
    assert [kept_calibration("question", lambda n=n: n) for n in (1, 2)] == [1, 2]


def test_starts_at_the_same_time_share_one_calibration(cache):
    is_waiting, seconds = threading.Event(), []

    def calibrate_first():
        seconds.append(threads.submit(kept_calibration, "question", lambda: "second"))
        assert is_waiting.wait(60)
        return "first"

    with ThreadPoolExecutor(1) as threads, mock.patch("hachimi_ray.encoder.quantize.kept.log") as log:
        log.info.side_effect = lambda *given: is_waiting.set()
        assert kept_calibration("question", calibrate_first) == seconds[0].result() == "first"
