"""Half precision and quantization of the language models, mostly on trained weights."""

import pytest
import torch

from hachimi_ray import HachimiError, Store
from hachimi_ray.encoder.check.comparison import relative_error
from hachimi_ray.encoder.quantize.samples import BUILT_IN
from hachimi_ray.models import loading
from testbed.cublas import LikeCublas
from testbed.trained_models import T5_SMALL, trained_flux, trained_qwen_image
from tests.families.models import FAMILIES, PROMPTS, assert_close, load, opened, real_rows, reference, saved
from tests.families.test_adapters import in_layout, requested, trained_with_peft
from tests.stores import build_store

pytestmark = pytest.mark.slow

SOME = list(BUILT_IN[1:9])


@pytest.fixture(scope="module", params=["t5", "qwen"])
def trained(request, tmp_path_factory):
    """A model, and its exact embeddings of SOME."""
    folder = tmp_path_factory.mktemp("trained") / "model"
    try:
        model = trained_flux(folder, T5_SMALL) if request.param == "t5" else trained_qwen_image(folder, layers=4)
    except HachimiError as error:
        pytest.skip(str(error))
    return model, reference(model, max_length=48).encode(SOME)


def error_of(encoder, exact):
    return relative_error(real_rows(encoder.encode(SOME))[0], exact[0])


@pytest.mark.download
def test_trained_weights_match_in_fp32(trained):
    assert_close(real_rows(load(trained[0], max_length=48).encode(SOME)), trained[1])


@pytest.mark.download
@pytest.mark.parametrize("trained", ["t5"], indirect=True)
def test_so_does_a_trained_t5_whose_padding_is_masked(trained):
    as_chroma = {"model": trained[0] / "text_encoder_2/model.safetensors", "tokenizer": trained[0] / "tokenizer_2"}
    for options in ({"model": trained[0], "apply_t5_attn_mask": True}, as_chroma | {"family": "chroma"}):
        assert_close(
            real_rows(load(**options, max_length=48).encode(SOME)), reference(**options, max_length=48).encode(SOME)
        )


@pytest.mark.download
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_errs_at_most_a_tenth_more_than_diffusers(trained, precision, dtype, monkeypatch):
    (model, exact), device = trained, "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setenv("HACHIMIMT_THREADS", "1")
    monkeypatch.setattr("hachimi_ray.encoder.backends.cpu.can_pack", lambda dtype: False)
    with LikeCublas():  # which is also far faster than a CPU's own fp16
        ours = error_of(load(model, max_length=48, precision=precision), exact)
        theirs = relative_error(reference(model, dtype, device, max_length=48).encode(SOME)[0], exact[0])
    assert 0 < ours <= 1.1 * theirs


@pytest.mark.download
@pytest.mark.parametrize("trained", ["qwen"], indirect=True)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_shared_prefix_errs_no_more_than_each_prompt_alone(trained, precision, monkeypatch):
    tags = ("masterpiece, best quality, ", "masterpiece, best quality, a photo of ohwx, ")
    prompts = [tags[n % 2] + prompt for n, prompt in enumerate(SOME)]
    (exact,) = reference(trained[0], max_length=48).encode(prompts)
    monkeypatch.setenv("HACHIMIMT_THREADS", "1")
    monkeypatch.setattr("hachimi_ray.encoder.backends.cpu.can_pack", lambda dtype: False)
    with LikeCublas():
        encoder = load(trained[0], max_length=48, precision=precision)
        shared = relative_error(real_rows(encoder.encode(prompts))[0], exact)
        alone = relative_error(torch.cat([real_rows(encoder.encode(each))[0] for each in prompts]), exact)
    print(f"{precision}: {shared:.3e} shared, {alone:.3e} alone")
    assert 0 < shared <= 1.02 * alone  # the two round differently


@pytest.mark.download
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_requests_lora_errs_at_most_a_tenth_more_than_in_diffusers(trained, precision, dtype, tmp_path, monkeypatch):
    model, lora = trained[0], tmp_path / "ink.safetensors"
    pipeline = reference(model, max_length=48)
    saved(in_layout("kohya", trained_with_peft(pipeline, opened(model))), lora)
    exact = pipeline.encode(SOME)[0]
    assert relative_error(exact, trained[1][0]) > 0.05
    monkeypatch.setenv("HACHIMIMT_THREADS", "1")
    monkeypatch.setattr("hachimi_ray.encoder.backends.cpu.can_pack", lambda dtype: False)
    with LikeCublas():
        _, ours = requested(load(model, max_length=48, precision=precision), [(lora, 1.0)], prompts=SOME)
        theirs = reference(model, dtype, max_length=48, lora=lora).encode(SOME)
    assert 0 < relative_error(ours[0], exact) <= 1.1 * relative_error(theirs[0], exact)


@pytest.mark.download
def test_int8_is_close_on_trained_weights_and_the_report_says_how_close(trained):
    encoder = load(trained[0], max_length=48, quantize="int8")
    ours, exact = real_rows(encoder.encode(SOME))[0], trained[1][0]
    error, reported = relative_error(ours, exact), encoder._engine.spec.fidelity["error"]
    # T5 makes attention sinks of a few tokens, whose rows end up far shorter. Rounding can tip a token out of this.
    # Whether it does for one "the" in these prompts depends on the CPU, and bf16 can tip it too.
    tipped = ours.norm(dim=-1) > 3 * exact.norm(dim=-1)
    if error >= 0.05 and tipped.sum() == 1:
        others = relative_error(ours[~tipped], exact[~tipped])
        assert others < 0.05 and others / 2 < reported < 2 * others
        pytest.xfail(
            f"one token stopped being an attention sink, which raised the error from {others:.3f} to {error:.3f}"
        )
    assert error < 0.05 and error / 2 < reported < 2 * error


@pytest.mark.parametrize(
    ("family", "method", "parts"),
    [
        ("sd3", "int8", ["T5", "padding"]),
        ("wan", "int4", ["umT5"]),
        ("z-image", "fp8", ["Qwen3"]),
        ("flux2-klein", "int8", ["Qwen3", "padding"]),
        ("krea2", "int8", ["Qwen3-VL"]),
        ("anima", "int8", ["Qwen3"]),
        ("chroma", "int8", ["T5", "padding"]),
    ],
)
def test_a_quantized_store_keeps_its_calibration_and_report(family_model, tmp_path, family, method, parts, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_SIMULATE_FP8", "1")
    options = {"out": tmp_path / "store", "model": family_model(family), "quantize": method, "max_length": 48}
    with pytest.raises(HachimiError, match="above --max-error"):
        build_store(PROMPTS, **options, max_error=1e-4)
    build_store(PROMPTS, **options)
    assert build_store([*PROMPTS, "a hen"], **options).encoded == 1
    store = Store(tmp_path / "store")
    fidelity = store._manifest.encoder.fidelity
    assert (fidelity["method"], list(fidelity["outputs"])) == (method, parts)
    exact = load(family_model(family), max_length=48).encode(PROMPTS[2]).text_embeds[0]
    assert fidelity["error"] / 2 < relative_error(store[2]["text_embeds"][-48:], exact[-48:]) < 2 * fidelity["error"]
    assert fidelity["error"] < {"int8": 0.05, "fp8": 0.1, "int4": 0.3}[method]  # random weights round badly


def test_each_block_is_quantized_before_the_next_is_read(family_model, monkeypatch):
    load_blocks, unconverted = loading.load_blocks, []

    def watched(model, *arguments):
        for item in load_blocks(model, *arguments):
            linears = [[m for m in block.modules() if isinstance(m, torch.nn.Linear)] for block in model.blocks]
            unconverted.append(sum(any(not linear.weight.is_meta for linear in each) for each in linears))
            yield item

    monkeypatch.setattr(loading, "load_blocks", watched)
    load(family_model("wan"), quantize="int8")
    assert set(unconverted) == {1}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_matches_diffusers(family_model, family):
    model = family_model(family)
    exact = reference(model).encode(PROMPTS)
    assert_close(real_rows(load(model).encode(PROMPTS)), exact)
    assert relative_error(real_rows(load(model, precision="auto").encode(PROMPTS))[0], exact[0]) < 0.02
