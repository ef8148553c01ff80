import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.batch.fakes import Spelling
from tests.batch.shell import Shell
from tests.stores import build_store


@pytest.fixture(scope="session")
def other_model(tiny_model, tmp_path_factory):
    """The tiny model with one weight changed."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("other") / "model")
    (file,) = (folder / "text_encoder_2").glob("*.safetensors")
    tensors = load_file(file)
    next(tensor for name, tensor in tensors.items() if name.endswith("layers.0.mlp.fc1.weight"))[0, 0] += 0.25
    save_file(tensors, file, {"format": "pt"})
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run(out, tiny_model):
    """Extracts into `out` with the spelling encoder."""

    def run(*inputs, **options):
        return build_store(*inputs, **{"out": out, "model": tiny_model, "encode": Spelling(), **options})

    return run


@pytest.fixture
def shell(tmp_path, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_anywhere", Spelling())
    (tmp_path / "model").symlink_to(tiny_model)
    (tmp_path / "elsewhere").mkdir()
    return Shell(tmp_path, monkeypatch, capsys)
