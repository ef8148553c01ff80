"""Our encoder against diffusers' `encode_prompt`."""

import pytest
import torch

from hachimi_ray import Encoder
from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.encoder.backends.cpu import can_pack, pack
from hachimi_ray.models.clip import attend
from hachimi_ray.models.encoders import Encoders
from testbed.prompts import read_prompts
from tests.encoder.towers import PROMPTS, cpu_towers, error, fused_backend, half_towers, some_ids
from tests.reference import reference_encode, reference_pipeline, worst_row_error

pytestmark = pytest.mark.slow

LIMIT = 2e-3
NO_TRITON = (7, 0)


@pytest.fixture(scope="module")
def pipeline(tiny_model):
    return reference_pipeline(tiny_model)


@pytest.fixture(scope="module")
def exact(pipeline):
    return reference_encode(pipeline, PROMPTS)


@pytest.fixture(scope="module")
def both_layouts(tiny_clip_model, shared_data, tmp_path_factory):
    """Our encoders and diffusers' pipelines, from a folder and from a single file of the same weights."""
    folder = tmp_path_factory.mktemp("single")
    single = generate_checkpoint(folder, tokenizer=shared_data / "sdxl-config", layout="single")
    options = {"precision": "fp32", "batch_size": 16}
    encoders = Encoder.load(tiny_clip_model, **options), Encoder.load(single, tokenizer=folder, **options)
    return encoders, (reference_pipeline(tiny_clip_model), reference_pipeline(single, config=tiny_clip_model))


def assert_matches(out, expected):
    text, pooled = worst_row_error(out.text_embeds, expected[0]), worst_row_error(out.pooled_text_embeds, expected[1])
    print(f"worst row {text:.1e}, worst pooled vector {pooled:.1e}")
    assert text < LIMIT and pooled < LIMIT


@pytest.mark.parametrize("name", ["coco.tsv", "parti.tsv", "dense.jsonl", "non_english.jsonl", "tags_synthetic.jsonl"])
def test_every_row_of_real_prompts_matches_in_both_layouts(both_layouts, shared_data, name, request):
    encoders, pipelines = both_layouts
    prompts = read_prompts(shared_data / "prompts" / name)
    assert len(prompts) >= 300
    prompts = prompts[:: 1 if request.config.getoption("--all-prompts") else 16]  # all take three minutes
    for start in range(0, len(prompts), 256):
        some = prompts[start : start + 256]
        expected = reference_encode(pipelines[0], some, batch_size=16)
        for encoder in encoders:
            assert_matches(encoder.encode(some), expected)


def test_diffusers_reads_the_single_file_as_it_reads_the_folder(both_layouts):
    from_folder, from_file = (reference_encode(pipeline, PROMPTS) for pipeline in both_layouts[1])
    assert all(map(torch.equal, from_folder, from_file))


def test_the_second_prompt_feeds_big_g(tiny_model, pipeline):
    seconds = [prompt or "a boat" for prompt in reversed(PROMPTS)]
    out = Encoder.load(tiny_model, precision="fp32").encode(PROMPTS, seconds)
    assert_matches(out, reference_encode(pipeline, PROMPTS, seconds))


@pytest.mark.parametrize("layer", [-1, -2, -3])
def test_the_layer_is_the_one_that_clip_skip_takes(tiny_model, pipeline, layer):
    expected = reference_encode(pipeline, PROMPTS, layer=layer)
    ours = fused_backend(cpu_towers(tiny_model, torch.float32, layer=layer), NO_TRITON)(some_ids(tiny_model))
    assert max(map(worst_row_error, ours, expected)) < 1e-5
    assert_matches(Encoder.load(tiny_model, precision="fp32", layer=layer).encode(PROMPTS), expected)


def test_the_refiner_gives_big_g_alone(tmp_path):
    model = generate_checkpoint(tmp_path, refiner=True)
    out = Encoder.load(model, precision="fp32").encode(PROMPTS)
    assert_matches(out, reference_encode(reference_pipeline(model), PROMPTS))


def test_negatives_match_for_text_and_for_null(tiny_model, pipeline):
    encoder = Encoder.load(tiny_model, precision="fp32")
    for negative in ("blurry", "", None):
        ours = encoder.encode(["a fox"], negative_prompts=[negative])
        with torch.no_grad():
            _, text, _, pooled = pipeline.encode_prompt("a fox", negative_prompt=negative, device="cpu")
        torch.testing.assert_close(ours.negative_text_embeds, text, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(ours.negative_pooled_text_embeds, pooled, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shift", [0, 8], ids=["small scores", "large scores"])
def test_bf16_attention_errs_by_no_more_than_its_last_bit(shift):
    values = torch.randn(3 * 76 + 1, 3 * 128, generator=torch.Generator().manual_seed(0))
    values[:, :256] += shift  # queries and keys, so that scores are about 8 * shift**2
    qkv, start = values[1:].view(3, 76, -1).bfloat16(), values[0].bfloat16()
    ours, exact = attend(qkv, start, 2), attend(qkv.double(), start.double(), 2)
    assert ours.dtype == torch.bfloat16
    assert ((ours - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 2**-7


@pytest.mark.parametrize("fuse_gelu", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packing_does_not_change_the_result(tiny_model, dtype, fuse_gelu):
    if not can_pack(dtype):
        pytest.skip(f"oneDNN has no {dtype} kernels for this CPU")
    ids = some_ids(tiny_model)
    packed = Encoders([pack(tower, 4, fuse_gelu=fuse_gelu) for tower in cpu_towers(tiny_model, dtype)])
    limit = 1e-5 if dtype == torch.float32 else 2e-2
    assert max(map(worst_row_error, packed(ids), Encoders(cpu_towers(tiny_model, dtype))(ids))) < limit


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_errs_at_most_a_tenth_more_than_diffusers(tiny_model, exact, precision, dtype):
    theirs = reference_encode(reference_pipeline(tiny_model, dtype=dtype), PROMPTS)
    out = Encoder.load(tiny_model, precision=precision).encode(PROMPTS)
    gpu_recipe = fused_backend(half_towers(tiny_model, dtype), NO_TRITON)(some_ids(tiny_model))
    for ours in ((out.text_embeds, out.pooled_text_embeds), gpu_recipe):
        for our_part, their_part, exact_part in zip(ours, theirs, exact, strict=True):
            assert 0 < error(our_part, exact_part) <= 1.1 * error(their_part, exact_part)


def test_with_avx2_small_and_large_batches_take_different_layouts_and_agree(tiny_model, monkeypatch):
    if not can_pack(torch.float32):
        pytest.skip("oneDNN has no kernels for this CPU")
    monkeypatch.setenv("HACHIMIMT_THREADS", "1")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    small, large = (Encoder.load(tiny_model, precision="fp32", batch_size=size) for size in (2, 8))
    assert len({type(each._engine._runner.backend.towers[0].blocks[0].fc1) for each in (small, large)}) == 2
    ours, theirs = (each.encode(["a red fox", "a boat", ""]) for each in (small, large))
    assert worst_row_error(ours.text_embeds, theirs.text_embeds) < 1e-5
    assert worst_row_error(ours.pooled_text_embeds, theirs.pooled_text_embeds) < 1e-5
