import shutil

import pytest
from safetensors.torch import load_file, save_file

from hachimi_ray.checkpoint.generate import generate_checkpoint


@pytest.fixture
def folder(tiny_model, tmp_path):
    """A copy of the tiny model that a test may change."""
    return shutil.copytree(tiny_model, tmp_path / "folder")


@pytest.fixture(scope="session")
def single(tmp_path_factory):
    """The tiny model's weights as one file."""
    return generate_checkpoint(tmp_path_factory.mktemp("single"), layout="single")


@pytest.fixture
def tensors(single):
    return {key: tensor.clone() for key, tensor in load_file(single).items()}


@pytest.fixture
def save(tmp_path):
    def write(tensors, name="file.safetensors", metadata=None):
        save_file(tensors, tmp_path / name, metadata)
        return tmp_path / name

    return write
