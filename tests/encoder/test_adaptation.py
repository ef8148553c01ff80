"""A loaded encoder that is given other LoRAs or another layer equals one that was loaded with them."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray.actor import EncoderActor
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.adaptation import Adaptations
from hachimi_ray.encoder.backends import cpu, load
from hachimi_ray.encoder.backends.adapted import adapt
from hachimi_ray.encoder.sizing import model_bytes
from hachimi_ray.errors import InputError
from hachimi_ray.models.encoders import Encoders
from tests.checkpoint.test_inversion import inversion
from tests.checkpoint.test_lora import FIRST, lora
from tests.encoder.test_engine import engine_of, spec_of
from tests.encoder.towers import cpu_towers, error, fused_backend, half_towers, some_ids
from tests.reference import worst_row_error

LAYOUTS = {
    "plain": lambda tower, *_: tower,
    "transposed": lambda tower, *_: cpu.transpose(tower),
    "packed": lambda tower, *_: cpu.pack(tower, 1, fuse_gelu=True),
}
# The LoRAs and the layer at loading, and then those of the call.
CASES = {
    "one lora": ({}, -2, {"ink": 0.8}, None),
    "on top of its own": ({"oil": 0.5}, -2, {"ink": -0.4, "oil": 0.25}, None),
    "one late layer": ({}, -2, {"late": 1}, None),
    "a dora between two": ({"oil": 0.5}, -2, {"dora": 0.7, "ink": 0.3}, None),
    "after its own dora": ({"dora": 1}, -2, {"ink": 0.3}, None),
    "differences": ({}, -2, {"differences": 0.9, "ink": 0.5}, None),
    "an earlier layer": ({}, -2, {}, -3),
    "layers that were not loaded": ({"oil": 0.5}, -3, {"ink": 0.5}, -1),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    torch.manual_seed(0)
    late, big = "lora_te2_text_model_encoder_layers_3_mlp_fc1", "text_encoders.clip_g.transformer."
    shapes = {
        "text_model.embeddings.position_embedding.diff": (77, 128),
        "text_model.encoder.layers.0.layer_norm1.diff": (128,),
        "text_model.encoder.layers.1.self_attn.v_proj.diff_b": (128,),
        "text_model.encoder.layers.2.mlp.fc1.diff": (512, 128),
        "text_model.final_layer_norm.diff_b": (128,),
        "text_projection.lora_down.weight": (2, 128),
        "text_projection.lora_up.weight": (128, 2),
    }
    contents = {
        "ink": lora("kohya", 1),
        "oil": lora("peft", 2),
        "late": {key: value for key, value in lora("kohya", 3).items() if key.startswith(late)},
        "dora": lora("kohya", 4) | {FIRST + ".dora_scale": 0.5 + torch.rand(256, 1)},
        "differences": {big + key: 0.1 * torch.randn(shape) for key, shape in shapes.items()},
        "unet": {"lora_unet_mid_block_attentions_0_proj_in.lora_down.weight": torch.ones(4, 8)},
        "zorp": inversion(2),
    }
    folder = tmp_path_factory.mktemp("loras")
    for name, tensors in contents.items():
        save_file(tensors, folder / f"{name}.safetensors")
    return {name: folder / f"{name}.safetensors" for name in contents}


@pytest.fixture(scope="module")
def ids(tiny_model):
    return some_ids(tiny_model, 4).numpy()


def adaptations_of(spec):
    return Adaptations(spec, open_checkpoint(spec.options))


def pairs(files, scales):
    return [(files[name], scale) for name, scale in scales.items()]


def flags(files, *scales):
    return [f"{path}:{scale}" for each in scales for path, scale in pairs(files, each)]


def assert_same(ours, loaded):
    assert max(map(worst_row_error, ours, loaded)) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_call_equals_loading_with_its_options(tiny_model, files, ids, monkeypatch, case):
    own, own_layer, more, layer = CASES[case]
    loaded = engine_of(tiny_model, lora=flags(files, own, more), layer=layer or own_layer, embedding=files["zorp"])
    for name, layout in LAYOUTS.items():
        if name != "packed" or cpu.can_pack(torch.float32):
            monkeypatch.setattr(load, "tune_for_cpu", layout)
            engine = engine_of(tiny_model, lora=flags(files, own), layer=own_layer, embedding=files["zorp"])
            adaptation = adaptations_of(engine.spec).resolve(pairs(files, more), layer)
            assert adaptation.identity == loaded.spec.identity != engine.spec.identity
            ours = engine.encode_windows(ids, torch.float32, adaptation=adaptation)
            assert_same(ours, loaded.encode_windows(ids, torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@torch.no_grad()
def test_in_half_precision_it_is_about_as_accurate_as_loading(tiny_model, files, backend):
    def load_half(**options):
        if backend == "gpu":
            return fused_backend(half_towers(tiny_model, torch.float16, **options), (7, 0))
        towers = cpu_towers(tiny_model, torch.bfloat16, **options)
        return Encoders([cpu.tune_for_cpu(tower, torch.bfloat16, 1) for tower in towers])

    ids, scales = some_ids(tiny_model), {"ink": 0.8, "differences": 0.5}
    options = {"lora": flags(files, scales), "layer": -1}
    checkpoint = adaptations_of(spec_of(tiny_model)).resolve(pairs(files, scales), -1).checkpoint
    exact = Encoders(cpu_towers(tiny_model, torch.float32, **options))(ids)
    for ours, loaded, want in zip(
        adapt(load_half(), checkpoint).backend(ids), load_half(**options)(ids), exact, strict=True
    ):
        assert error(ours, want) < 1.25 * error(loaded, want)


@pytest.mark.slow
def test_the_model_never_drifts_and_old_adaptations_are_freed(tiny_model, files, ids):
    actor = EncoderActor(spec := spec_of(tiny_model), cpus=2, gpu_share=0, adaptation_bytes=500_000)
    adaptations, size, built = adaptations_of(spec), actor.nbytes, []
    first = adaptations.resolve([(files["ink"], 0.8)])
    before = [actor.encode(ids, adaptation=each) for each in (None, first)]
    for n in range(20):
        changed = adaptations.resolve([(files[("ink", "dora", "differences")[n % 3]], 1 + n / 8)], -1 - n % 2)
        actor.encode(ids[:1], adaptation=changed)
        built.append(weakref.ref(actor.engine._adapted(changed)))
    after = [actor.encode(ids, adaptation=each) for each in (None, first)]
    assert all(np.array_equal(old[name], new[name]) for old, new in zip(before, after, strict=True) for name in old)
    assert size < actor.nbytes <= size + 500_000
    gc.collect()
    assert not any(backend() for backend in built[:-3])


def test_threads_each_get_their_own_adaptation(tiny_model, files, ids):
    actor = EncoderActor(spec := spec_of(tiny_model), cpus=2, gpu_share=0, adaptation_bytes=0)
    variants = [None, *(adaptations_of(spec).resolve([(files[name], 1)]) for name in ("ink", "oil"))]

    def encode(adaptation):
        return actor.encode(ids, adaptation=adaptation)["text_embeds"].tobytes()

    alone = list(map(encode, variants))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(encode, variants * 3)) == alone * 3
    assert len(set(alone)) == 3


def test_what_changes_nothing_keeps_the_models_identity(tiny_model, files):
    adaptations = adaptations_of(spec := spec_of(tiny_model))
    for scales, layer in (({}, -2), ({"ink": 0}, None), ({"unet": 1}, -2)):
        assert adaptations.resolve(pairs(files, scales), layer).identity == spec.identity


def test_a_replaced_file_gets_a_new_identity_and_is_never_encoded_under_the_old_one(tiny_model, files, ids, tmp_path):
    engine, path = engine_of(tiny_model), tmp_path / "style.safetensors"
    adaptations = adaptations_of(engine.spec)
    save_file(load_file(files["ink"]), path)
    old = adaptations.resolve([(path, 1)])
    save_file(load_file(files["oil"]), path)
    with pytest.raises(InputError, match=r"^style\.safetensors changed"):
        engine.encode_windows(ids, adaptation=old)
    assert adaptations.resolve([(path, 1)]) == adaptations.resolve([(files["oil"], 1)]) != old


def test_a_bad_request_is_named_and_leaves_the_encoder_working(tiny_model, files, ids):
    engine = engine_of(tiny_model)
    adaptations, before = adaptations_of(engine.spec), engine.encode_windows(ids)
    cases = [
        ([], 0, "must be at most -1"),
        ([], -4, "the lowest is -3"),
        ([(files["ink"], float("nan"))], None, "scale of ink"),
        ([(files["ink"], 1e6)], None, "NaN or infinity"),
        ([(files["zorp"], 1)], None, "is not a LoRA"),
        ([("absent.safetensors", 1)], None, "Can't read the LoRA absent"),
    ]
    for loras, layer, message in cases:
        with pytest.raises(InputError, match=message):
            engine.encode_windows(ids, adaptation=adaptations.resolve(loras, layer))
    assert all(map(torch.equal, engine.encode_windows(ids), before))


@pytest.mark.parametrize("kind", [{"method": "int8"}, {"backend": "ctranslate2"}])
def test_a_converted_model_refuses_loras_and_layer_by_name(tiny_model, files, kind):
    adaptations = adaptations_of(replace(spec_of(tiny_model), **kind))
    with pytest.raises(InputError, match="can't choose loras"):
        adaptations.resolve([(files["ink"], 1)])
    with pytest.raises(InputError, match="can't choose layer"):
        adaptations.resolve(layer=-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_size_is_known_before_loading_and_is_close_to_that_of_the_weights(tiny_model, precision):
    actor = EncoderActor(spec := spec_of(tiny_model, precision=precision), cpus=1, gpu_share=0, shared=False)
    towers = Encoders(cpu_towers(tiny_model, {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]))
    assert model_bytes(spec, actor.profile) == actor.nbytes
    assert actor.nbytes == pytest.approx(sum(each.nbytes for each in towers.parameters()), rel=0.2)
