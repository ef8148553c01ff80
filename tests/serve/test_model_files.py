"""/v1/compare and /v1/sentencepiece. tests/integrations/comfyui has the nodes that call them."""

import shutil

import pytest
import torch

from hachimi_ray.checkpoint.formats.files import TensorFile
from tests.families.models import saved, tensors_of
from tests.serve.conftest import api_of, api_over, load_actor, service_over

PREFIX = "text_encoders.umt5xxl.transformer."
PIECES = bytes(range(256)) * 2**14  # 4 MiB, like umT5's


@pytest.fixture(scope="module")
def model(family_model, tmp_path_factory):
    """Wan in true fp32, so that rounding it changes it."""
    folder = shutil.copytree(family_model("wan"), tmp_path_factory.mktemp("wan") / "model")
    for file in folder.glob("text_encoder/*.safetensors"):
        own = TensorFile(file)
        saved({key: own.read(key).float() * 0.0137 for key in own.shapes}, file)
    (folder / "tokenizer" / "spiece.model").write_bytes(PIECES)
    return folder


@pytest.fixture(scope="module")
def actor(model):
    return load_actor(model)


def starts(model, change=lambda values: values, prefix=PREFIX):
    return {
        key: {"shape": list(tensor.shape), "values": change(tensor.flatten()[:64]).float().tolist()}
        for key, tensor in tensors_of(model / "text_encoder", prefix).items()
    }


def difference(http, tensors):
    return http.post("/v1/compare", json={"tensors": tensors}).json()["difference"]


def test_a_language_model_is_compared_without_reading_its_tensors_whole(actor, model, monkeypatch):
    with api_over(actor) as http:
        monkeypatch.delattr(TensorFile, "read")
        assert difference(http, starts(model)) is None
        assert "differs by more than rounding" in difference(http, starts(model, lambda values: values * 1.002))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_copy_that_was_rounded_twice_is_the_same(http, model, dtype):
    assert difference(http, starts(model, lambda values: values.half().to(dtype))) is None


def test_each_encoder_is_compared_only_once_however_many_a_request_names(http, model):
    assert "no encoder like the one under b" in difference(
        http, starts(model, prefix="a.") | starts(model, prefix="b.")
    )


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([], "tensors should be an object"),
        ({"a": {"shape": [], "values": [1.0]}}, "tensors.a.shape is empty"),
        ({"a": {"shape": [65], "values": [1.0] * 65}}, "holds too many items"),
        ({str(n): {"shape": [1], "values": [1.0]} for n in range(4097)}, "holds too many items"),
    ],
)
def test_a_malformed_comparison_is_refused(http, tensors, cause):
    reply = http.post("/v1/compare", json={"tensors": tensors})
    assert reply.status_code == 422 and cause in reply.json()["error"]["message"]


def test_the_tokenizer_is_sent_within_the_bound_on_memory_and_only_for_a_models_name(http, actor):
    assert http.get("/v1/sentencepiece").content == PIECES
    assert http.get("/v1/sentencepiece", params={"model": "../tokenizer"}).json()["error"]["code"] == "model_not_found"
    with api_of(service := service_over(actor)) as full:
        service.memory.size = service.memory.budget
        assert full.get("/v1/sentencepiece").status_code == 503


def test_a_server_still_describes_its_model_once_the_files_are_gone(family_model, tmp_path):
    with api_over(load_actor(shutil.copytree(family_model("sd3"), tmp_path / "sd3"))) as http:
        shutil.rmtree(tmp_path / "sd3")
        assert http.get("/info").json()["encoder"]["projected"] == ["clip_l", "clip_g"]
