import io

import pytest
import torch
from safetensors.torch import save

from hachimi_ray.checkpoint.adapters.lora_file import lora_name
from hachimi_ray.checkpoint.fetch import object_storage
from hachimi_ray.errors import CheckpointError
from hachimi_ray.location import Location
from tests.checkpoint.checks import CLIP_G, identity, opened
from tests.checkpoint.test_inversion import inversion
from tests.checkpoint.test_lora import lora


@pytest.fixture
def reads(monkeypatch):
    """The name and length of each ranged read."""
    seen, read = [], object_storage._read
    monkeypatch.setattr(
        object_storage, "_read", lambda file, at, size: seen.append((file.path, size)) or read(file, at, size)
    )
    return seen


def test_a_folder_is_fetched_once_and_without_its_unet(s3, tiny_model, reads):
    root = Location(s3) / "sdxl"
    for path in tiny_model.rglob("*.*"):
        (root / str(path.relative_to(tiny_model))).write(path.read_bytes())
    (root / "unet/diffusion_pytorch_model.safetensors").write(b"unet")
    assert identity(f"{root}/") == identity(tiny_model)
    assert reads and not any("unet" in path for path, _ in reads)
    reads.clear()
    assert opened(str(root)).random_weights
    assert not reads


def test_only_a_single_files_encoders_are_fetched_and_a_new_upload_is_noticed(s3, tensors, tiny_model, reads):
    encoders = len(save(tensors))
    tensors |= {
        "model.diffusion_model.out.weight": torch.zeros(encoders),
        "conditioner.embedders.0.x": torch.ones(9).half(),
    }
    where = Location(s3) / "model.safetensors"
    where.write(save(tensors))
    assert identity(str(where), tokenizer=tiny_model) == identity(tiny_model)
    assert sum(size for _, size in reads) < encoders + 1000
    tensors[CLIP_G + "ln_final.bias"] += 1
    where.write(save(tensors))
    assert identity(str(where), tokenizer=tiny_model) != identity(tiny_model)


def test_a_ckpt_and_adapters_equal_their_local_copies(s3, tensors, tiny_model, tmp_path):
    torch.save(tensors, pickled := io.BytesIO())
    files = {"m.ckpt": pickled.getvalue(), "ink.safetensors": save(lora("kohya")), "zorp.sft": save(inversion(2))}
    found = []
    for root in (Location(s3), Location(tmp_path)):
        for name, content in files.items():
            (root / name).write(content)
        adapters = {"lora": f"{root}/ink.safetensors:0.5", "embedding": f"{root}/zorp.sft"}
        checkpoint = opened(f"{root}/m.ckpt", tokenizer=tiny_model, **adapters)
        found.append((checkpoint.identity_parts, checkpoint.tokenizers))
    assert found[0] == found[1]


def test_faults_are_named_by_the_uri(s3, single, tiny_model):
    (Location(s3) / "cut.safetensors").write(single.read_bytes()[:-10])
    with pytest.raises(CheckpointError, match=f"{s3}/cut.safetensors is cut off"):
        opened(f"{s3}/cut.safetensors")
    with pytest.raises(CheckpointError, match=f"{s3}/absent does not exist"):
        opened(f"{s3}/absent")
    with pytest.raises(CheckpointError, match=f"{s3}/absent.safetensors does not exist"):
        opened(tiny_model, lora=f"{s3}/absent.safetensors")


def test_a_loras_name_holds_nothing_of_its_uris_settings():
    assert lora_name("s3://bucket/ink.safetensors?secret_key=abc/def") == "ink"
