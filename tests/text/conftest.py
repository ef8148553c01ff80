import pytest

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.options import ModelOptions


@pytest.fixture(scope="session", params=["tiny_model", "tiny_clip_model"])
def model(request):
    """Once with the generated tokenizers and once with SDXL's."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tokenizers(model):
    return open_checkpoint(ModelOptions(model=model)).tokenizers


@pytest.fixture(scope="session")
def references(model):
    from transformers import CLIPTokenizer

    return [CLIPTokenizer.from_pretrained(model / name) for name in ("tokenizer", "tokenizer_2")]
