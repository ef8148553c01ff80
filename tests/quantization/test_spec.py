import logging
import pickle
import re
import socket

import pytest
import torch

from hachimi_ray import Encoder, HachimiError
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.identity import Recorded
from hachimi_ray.encoder.quantize.fidelity import HeldOutOutputs, describe, measure
from hachimi_ray.encoder.quantize.samples import BUILT_IN, choose_sample
from hachimi_ray.encoder.selection import needs_device, resolve_spec
from hachimi_ray.errors import InputError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hashing import digest
from hachimi_ray.options import ModelOptions
from hachimi_ray.quantization.int8 import Int8Linear
from hachimi_ray.text.clip_windows import ClipWindower
from tests.quantization.conftest import PROMPTS, relative

OWN = [f"{n} green bottles" for n in range(60)]


@pytest.fixture(scope="module")
def resolve(tiny_model):
    def run(prompts=(), recorded=None, **options):
        options = ModelOptions(model=tiny_model, **options)
        return resolve_spec(options, open_checkpoint(options), prompts=prompts, recorded=recorded)

    return run


@pytest.fixture(scope="module")
def int8(resolve):
    return resolve(OWN, quantize="int8", backend="torch")


def record(spec):
    return Recorded(spec.parts, spec.calibration, spec.fidelity)


def encode(spec):
    engine = Engine(spec, detect_hardware_profile())
    return engine.encode_windows(engine.windower(PROMPTS).ids, torch.float32)


def test_an_identity_is_the_same_in_every_release():
    assert digest({"weights": "w", "layer": -2}) == "12262da8669e3af8989dba159e2bee36"


def test_auto_is_never_lossy_unasked_and_needs_no_device(resolve):
    spec = resolve()
    assert (spec.method, spec.backend, spec.fidelity) == (None, "torch", None)
    assert not needs_device(spec.options, open_checkpoint(spec.options))
    assert resolve(backend="ctranslate2").identity == spec.identity


@pytest.mark.slow
@pytest.mark.parametrize(("method", "limit"), [("int8", 0.03), ("int4", 0.2), ("fp8", 0.08)])
def test_a_quantized_encoder_is_close_and_keeps_row_0_exact(tiny_model, simulated_fp8, method, limit):
    exact = Encoder.load(tiny_model, precision="fp32").encode(PROMPTS)
    ours = Encoder.load(tiny_model, precision="fp32", quantize=method).encode(PROMPTS)
    assert limit / 10 < relative(ours.text_embeds[:, 1:], exact.text_embeds[:, 1:]) < limit
    assert relative(ours.pooled_text_embeds, exact.pooled_text_embeds) < 1.5 * limit
    assert relative(ours.text_embeds[:, 0], exact.text_embeds[:, 0]) < 1e-4


@pytest.mark.slow
def test_every_actor_rebuilds_the_same_encoder_whatever_the_prompts_order(resolve, int8):
    again = resolve(OWN[::-1], quantize="int8", backend="torch")
    assert again.identity == int8.identity
    assert all(map(torch.equal, encode(pickle.loads(pickle.dumps(again))), encode(int8)))


@pytest.mark.slow
def test_method_back_end_and_calibration_each_change_the_identity(resolve, int8):
    recalibrated = resolve(quantize="int8", backend="torch")
    others = [resolve(), resolve(OWN, quantize="int4"), resolve(OWN, quantize="int8", backend="ctranslate2")]
    assert len({spec.identity for spec in (int8, recalibrated, *others)}) == 5
    assert not torch.equal(encode(recalibrated)[0], encode(int8)[0])


@pytest.mark.parametrize("prompts", [[], ["one"], OWN[:3], OWN, list(BUILT_IN), ["same", "SAME ", "word " * 300]])
def test_held_out_windows_are_never_calibrated_on_and_the_users_come_first(tiny_model, prompts):
    windower = ClipWindower(open_checkpoint(ModelOptions(model=tiny_model)).tokenizers, max_windows=3)
    sample = choose_sample(windower, prompts, 8)
    seen, unseen = ({ids.tobytes() for ids in part} for part in (sample.calibration, sample.held_out))
    assert (len(seen), len(unseen), seen & unseen) == (16, 8, set())
    own = {ids.tobytes() for ids in windower(prompts).ids}
    assert len(own & (seen | unseen)) == min(len(own), 24)
    assert bool(own & unseen) == (len(own) >= 3)


def test_a_recorded_encoder_is_kept_whatever_the_prompts_and_auto_would_choose(resolve, int8):
    again = resolve(["something else"], record(int8), quantize="int8")
    assert (again.identity, again.calibration, again.backend) == (int8.identity, int8.calibration, "torch")
    assert not needs_device(again.options, open_checkpoint(again.options), record(int8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"quantize": None}, {"quantize": "int4"}, {"backend": "ctranslate2"}, {"layer": -3}]
)
def test_a_record_of_another_encoder_is_ignored(resolve, int8, change):
    options = {"quantize": "int8"} | change
    assert resolve(OWN, record(int8), **options).identity == resolve(OWN, **options).identity != int8.identity


@pytest.mark.slow
@pytest.mark.parametrize("method", ["int4", "fp8"])
def test_a_fallback_is_recorded_and_holds_where_the_method_could_run(
    resolve, int8, method, no_bitsandbytes, no_gpu, monkeypatch, caplog
):
    spec = resolve(OWN, quantize=method, backend="torch")
    assert (spec.method, spec.identity, spec.fidelity["requested"]) == ("int8", int8.identity, method)
    assert "Using int8 instead" in caplog.text
    assert resolve(["other"], record(int8), quantize=method).identity == int8.identity
    monkeypatch.undo()
    monkeypatch.setenv("HACHIMIMT_SIMULATE_FP8", "1")
    assert resolve(["other"], record(spec), quantize=method).identity == int8.identity


def test_a_node_that_cannot_run_the_jobs_method_is_named(resolve, simulated_fp8, no_gpu, monkeypatch):
    spec = resolve(quantize="fp8")
    monkeypatch.delenv("HACHIMIMT_SIMULATE_FP8")
    kept = resolve(recorded=record(spec), quantize="fp8")
    with pytest.raises(HachimiError, match=rf"node {socket.gethostname()} can't run .*fp8 needs a GPU"):
        encode(kept)


def test_the_report_is_logged_and_names_the_users_worst_prompts(resolve, int8, caplog):
    with caplog.at_level(logging.INFO, "hachimi_ray"):
        resolve(recorded=record(int8), quantize="int8")
    assert [entry.levelname for entry in caplog.records] == ["INFO"]
    assert list(int8.fidelity["outputs"]) == ["clip_l", "clip_g", "pooled"]
    assert len(int8.fidelity["worst"]) == 3
    assert all(item["prompt"] in OWN and item["prompt"] in caplog.text for item in int8.fidelity["worst"])


@pytest.mark.slow
def test_a_large_error_warns_and_max_error_stops_also_on_a_record(resolve, int8, caplog):
    assert resolve(quantize="int4").fidelity["error"] > 0.1
    assert "above 0.1" in caplog.text
    for recorded in (None, record(int8)):
        with pytest.raises(HachimiError, match=r"above --max-error 0\.001"):
            resolve(recorded=recorded, quantize="int8", max_error=0.001)
    assert resolve(recorded=record(int8), quantize="int8", max_error=0.1).identity == int8.identity


@pytest.mark.slow
def test_an_encoder_that_quantizing_ruins_is_refused_until_its_error_is_accepted(resolve, monkeypatch, tmp_path):
    monkeypatch.setenv("HACHIMIMT_CACHE", str(tmp_path))  # which has no sound calibration, and keeps this one
    encode = Int8Linear.encode
    monkeypatch.setattr(Int8Linear, "encode", staticmethod(lambda weight, each: encode(-weight, each)))
    with pytest.raises(InputError, match=r"--max-error \S+ to accept") as raised:
        resolve(quantize="int8")
    accepted = resolve(quantize="int8", max_error=float(re.search(r"--max-error (\S+)", str(raised.value))[1]))
    assert accepted.fidelity["error"] > 0.5
    assert resolve(recorded=record(accepted), quantize="int8").identity == accepted.identity


def test_the_measures_leave_out_row_0_and_the_channel_means(int8):
    checkpoint = open_checkpoint(int8.options)
    signs = torch.tensor([1.0, -1.0])[:, None, None].expand(2, 77, 192)
    reference = HeldOutOutputs(torch.zeros(2, 2, 77), ["a", "b\x1b[2J"], 100 + signs[:, 1:], torch.randn(2, 128))
    hidden = 100 + signs
    hidden[1, :, :64] += 2
    hidden[:, 0] = 1e6
    report = measure(lambda ids: (hidden, reference.pooled), reference, checkpoint, torch.device("cpu"))
    assert report["outputs"]["clip_l"] == pytest.approx({"relative_l2": 2**0.5 / 100, "centred_cosine": 0}, abs=1e-5)
    assert report["outputs"]["clip_g"] == {"relative_l2": 0, "centred_cosine": 1}
    assert report["worst"][0] == {"prompt": "b\x1b[2J", "relative_l2": pytest.approx(2 / 99, abs=1e-5)}
    assert "\x1b" not in describe(report | {"method": "int8", "backend": "torch"})


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"quantize": "fp8"}, {"precision": "fp16"}])
def test_what_ctranslate2_cannot_run_is_refused(resolve, options):
    with pytest.raises(InputError, match="--backend torch"):
        resolve(backend="ctranslate2", **options)
