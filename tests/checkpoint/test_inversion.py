import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray import Encoder
from hachimi_ray.checkpoint.tokenizer_files import read_tokenizer
from hachimi_ray.errors import CheckpointError
from hachimi_ray.text.clip_windows import ClipWindower
from tests.checkpoint.checks import errors_against, identity, opened, save_tokenizers
from tests.reference import reference_encode, reference_pipeline, worst_row_error

PROMPTS = ["a zorp red car", "zorp, blip and zorp!", "a cat", "cat " * 73 + "zorp", "a zorpish blip"]


def inversion(vectors, seed=0):
    generator = torch.Generator().manual_seed(seed)
    widths = {"clip_l": 64, "clip_g": 128}
    return {name: 0.2 * torch.randn(vectors, width, generator=generator) for name, width in widths.items()}


@pytest.fixture
def paths(save):
    return [save(inversion(3), "zorp.safetensors"), save(inversion(1, seed=1), "blip.safetensors")]


def pipeline_with(model, paths):
    pipeline = reference_pipeline(model)
    for path in paths:
        for key, suffix in (("clip_l", ""), ("clip_g", "_2")):
            parts = {name: getattr(pipeline, name + suffix) for name in ("text_encoder", "tokenizer")}
            pipeline.load_textual_inversion(load_file(path)[key], token=path.stem, **parts)
    return pipeline


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["tiny_model", "tiny_clip_model"])
def test_inversions_equal_diffusers_and_pool_at_the_end_token(request, fixture, paths):
    model = request.getfixturevalue(fixture)
    pipeline = pipeline_with(model, paths)
    hidden_error, pooled_error = errors_against(pipeline, model, PROMPTS, embedding=paths)
    assert hidden_error < 2e-3
    assert pooled_error > 0.1  # transformers pools at the highest id, which is now an added token
    pipeline.text_encoder_2.text_model.eos_token_id = pipeline.tokenizer_2.eos_token_id
    assert max(errors_against(pipeline, model, PROMPTS, embedding=paths)) < 2e-3


@pytest.mark.slow
def test_words_after_an_inversion_reach_the_pooled_vector(tiny_model, paths):
    prompts = ["a zorp red car", "a zorp blue boat"]
    ours = Encoder.load(tiny_model, precision="fp32", embedding=paths).encode(prompts).pooled_text_embeds
    assert worst_row_error(*ours) > 0.1
    assert worst_row_error(*reference_encode(pipeline_with(tiny_model, paths), prompts)[1]) < 1e-5


@pytest.mark.slow
def test_a_pipeline_saved_with_its_inversions_equals_diffusers(tiny_model, paths, tmp_path):
    pipeline = pipeline_with(tiny_model, paths)
    pipeline.save_pretrained(tmp_path / "saved")
    assert errors_against(pipeline, tmp_path / "saved", PROMPTS)[0] < 2e-3


@pytest.mark.slow
def test_saved_tokenizers_keep_their_inversions(tiny_model, paths, folder):
    checkpoint = opened(tiny_model, embedding=paths)
    save_tokenizers(checkpoint, folder)
    assert tuple(read_tokenizer(folder / name, name) for name in ("tokenizer", "tokenizer_2")) == checkpoint.tokenizers


@pytest.mark.parametrize("stem", ["EasyNegative", "my style", "画风-v1.2"])
def test_any_stem_names_the_token_in_any_case(tiny_model, save, stem):
    checkpoint = opened(tiny_model, embedding=save(inversion(2), f"{stem}.safetensors"))
    first = checkpoint.towers[0].extended_config.vocab - 2
    ids = ClipWindower(checkpoint.tokenizers)([f"a {stem}", f"a {stem.lower()}"]).ids
    assert np.array_equal(ids[:, :, 2:5], np.broadcast_to([first, first + 1, first - 1], (2, 2, 3)))


def test_the_identity_follows_the_vectors_and_the_windower_their_names(tiny_model, paths, save):
    renamed = [paths[1], save(inversion(3), "a-zorp.safetensors")]
    first, second = opened(tiny_model, embedding=paths), opened(tiny_model, embedding=renamed)
    assert first.identity_parts == second.identity_parts != identity(tiny_model, embedding=paths[0])
    before, after = ClipWindower(first.tokenizers), ClipWindower(second.tokenizers)
    assert np.array_equal(before(["zorp"]).ids, after(["a-zorp"]).ids)
    assert not np.array_equal(before(["zorp"]).ids, after(["zorp"]).ids)


@pytest.mark.parametrize(
    ("tensors", "stem", "message"),
    [
        ({"emb_params": torch.ones(2, 768)}, "old", "Stable Diffusion 1.5"),
        ({"clip_l": torch.ones(2, 64)}, "half", "lacks the tensor clip_g"),
        ({**inversion(1), "clip_g": torch.ones(1, 1280)}, "wide", "vectors 128 wide"),
        ({**inversion(1), "clip_g": torch.full((1, 128), torch.nan)}, "nan1", "NaN"),
        ({"<cat>": torch.ones(1, 64)}, "learned_embeds", "learned_embeds_2.safetensors does not exist"),
        ({"text_encoders_0": torch.ones(2, 64)}, "embeddings", "lacks the tensor text_encoders_1"),
        ({"lora_te1.alpha": torch.ones(1)}, "ink", "Pass it as --lora"),
        *((inversion(1), stem, "FILE:TOKEN") for stem in ("q", "ZORP", "zorp_2", "wow!")),
    ],
)
def test_an_inversion_that_cannot_work_is_refused(tiny_model, paths, save, tensors, stem, message):
    with pytest.raises(CheckpointError, match=message):
        opened(tiny_model, embedding=[*paths, save(tensors, f"{stem}.safetensors")])
