"""Files that were quantized by each format's own library, against transformers with that library's decoding."""

import json
import shutil
import subprocess
import sys

import gguf
import pytest
import torch
from safetensors.torch import save_file

from hachimi_ray.checkpoint.formats import quantized
from hachimi_ray.errors import CheckpointError, HachimiError
from hachimi_ray.location import Location
from hachimi_ray.models.loading import load_model
from hachimi_ray.quantization.int4 import import_bitsandbytes
from testbed.gguf_files import finish, write_gguf
from testbed.trained_models import T5_SMALL, trained_flux
from tests.families.models import PROMPTS, assert_close, load, opened, real_rows, reference, saved, tensors_of
from tests.families.test_adapters import requested
from tests.quantization.test_family_folders import assert_same
from tests.quantization.test_folder import quantize

pytestmark = pytest.mark.slow

TEXTS = PROMPTS[:3]
UP = "model.layers.1.mlp.up_proj."


@pytest.fixture(autouse=True)
def _several_pieces(monkeypatch):
    """Even a tiny layer is then decoded in several pieces, of which the last is shorter."""
    monkeypatch.setattr(quantized, "_STEP", 7 * 1024)


def last_folder(model, stem="text_encoder"):
    return max(model.glob(f"{stem}*"))


@pytest.fixture
def umt5_gguf(family_model, tmp_path):
    model = family_model("wan")
    return write_gguf(last_folder(model), tmp_path / "umt5.gguf", "Q8_0", model / "tokenizer")


def ours(model, **options):
    return real_rows(load(model, **options).encode(TEXTS))


def assert_equals_its_gguf(model, file):
    """transformers reads the file itself, with its own names for the tensors."""
    theirs = reference(model, max_length=64)
    usual, kind = theirs.encode(TEXTS), type(theirs.encoders[-1])
    read = kind.from_pretrained(
        file.parent, gguf_file=file.name, config=theirs.encoders[-1].config, dtype=torch.float32
    )
    theirs.encoders[-1].load_state_dict(read.state_dict())
    assert_close(ours(model, encoder_file=[file], max_length=64), wanted := theirs.encode(TEXTS))
    assert not torch.allclose(usual[0], wanted[0], atol=1e-4)


@pytest.mark.parametrize(("family", "quantization"), [("flux1", "Q8_0"), ("wan", "Q5_1"), ("z-image", "Q4_0")])
def test_a_quantized_gguf_gives_what_transformers_makes_of_it(family_model, tmp_path, family, quantization):
    model = family_model(family)
    assert_equals_its_gguf(model, write_gguf(last_folder(model), tmp_path / "encoder.gguf", quantization))


@pytest.mark.download
@pytest.mark.parametrize("quantization", ["Q8_0", "Q6_K", "Q4_K_M"])
def test_a_trained_t5_from_llama_cpps_quantizer_gives_what_transformers_makes_of_it(tmp_path, quantization):
    if not shutil.which("llama-quantize"):
        pytest.skip("llama.cpp is not installed")
    try:
        model = trained_flux(tmp_path / "model", T5_SMALL)
    except HachimiError as error:
        pytest.skip(str(error))
    whole = write_gguf(last_folder(model), tmp_path / "whole.gguf", "F32", last_folder(model, "tokenizer"))
    subprocess.run(["llama-quantize", whole, tmp_path / "t5.gguf", quantization], check=True, capture_output=True)
    assert_equals_its_gguf(model, tmp_path / "t5.gguf")


@pytest.mark.parametrize("family", ["wan", "z-image", "qwen-image"])
def test_an_unquantized_gguf_is_the_same_encoder_with_the_config_and_tokenizer_in_it(family_model, tmp_path, family):
    model = shutil.copytree(family_model(family), tmp_path / "model")
    config = model / "text_encoder" / "config.json"
    unusual = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "layer_norm_epsilon": 3e-6}
    config.write_text(json.dumps(json.loads(config.read_text()) | unusual))
    file = write_gguf(config.parent, tmp_path / "any name", "BF16", model / "tokenizer")
    got, wanted = opened(file, family=family), opened(model)
    assert got.identity == wanted.identity != opened(family_model(family)).identity
    assert got.language.tokenizer.pad == wanted.language.tokenizer.pad
    assert_close(ours(file, family=family), reference(model).encode(TEXTS))


def test_a_gguf_is_found_in_a_folder_and_in_a_bucket_and_can_be_checked(umt5_gguf, tmp_path, s3):
    (remote := Location(s3) / "umt5.gguf").write(umt5_gguf.read_bytes())
    assert opened(str(remote)).identity == opened(tmp_path, family="wan").identity == opened(umt5_gguf).identity
    assert_close(ours(umt5_gguf), reference(umt5_gguf).encode(TEXTS))


def test_a_quantized_tensor_is_decoded_into_the_precision_that_it_is_used_in(umt5_gguf):
    stored, name = opened(umt5_gguf).language, "blocks.0.layer.1.DenseReluDense.wo.weight"
    exact, narrow = stored.read(name), stored.read(name, torch.bfloat16)
    assert (exact.dtype, narrow.dtype) == (torch.float32, torch.bfloat16) and torch.equal(exact.bfloat16(), narrow)
    assert stored.is_quantized(name) and not stored.is_quantized("final_norm.weight")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_ggufs_token_table_takes_no_more_memory_than_a_16_bit_one(family_model, umt5_gguf, dtype):
    models = (
        load_model(opened(each).language, dtype, torch.device("cpu")) for each in (umt5_gguf, family_model("wan"))
    )
    from_gguf, from_plain = (sum(each.nbytes for each in model.embedding.parameters()) for model in models)
    assert from_gguf <= from_plain


def test_a_lora_can_change_a_ggufs_token_table_at_load_and_in_a_request(umt5_gguf, tmp_path):
    theirs, base = reference(umt5_gguf), load(umt5_gguf)
    plain, table = theirs.encode(TEXTS), theirs.encoders[-1].shared.weight.data
    table += (change := 0.1 * torch.randn(table.shape, generator=torch.Generator().manual_seed(0)))
    lora = saved({"text_encoders.umt5xxl.transformer.shared.diff": change}, tmp_path / "table.safetensors")
    stored, names = (
        opened(umt5_gguf, lora=lora).language,
        ("embedding.weight", "blocks.0.layer.0.SelfAttention.q.weight"),
    )
    assert [stored.read(name, torch.bfloat16).dtype for name in names] == [torch.float32, torch.bfloat16]
    assert_close(ours(umt5_gguf, lora=lora), wanted := theirs.encode(TEXTS))
    assert_close(requested(base, [(lora, 1.0)], prompts=TEXTS)[1], wanted)
    assert_close(requested(base, prompts=TEXTS)[1], plain)
    assert not torch.allclose(plain[0], wanted[0], atol=1e-2)


def test_a_gguf_can_be_quantized_again_and_saved_so(umt5_gguf, tmp_path):
    direct = load(umt5_gguf, quantize="int8", max_length=16).encode(TEXTS)
    assert_close(real_rows(direct), ours(umt5_gguf, max_length=16), limit=0.05)
    assert quantize("--model", umt5_gguf, "--max-length=16", "--out", tmp_path / "int8") == 0
    assert_same(load(tmp_path / "int8").encode(TEXTS), direct)


def test_a_gguf_with_transformers_names_and_reshaped_tensors_is_read_too(family_model, tmp_path):
    model, writer = family_model("flux1"), gguf.GGUFWriter(tmp_path / "clip_l.gguf", "clip")
    decoded, kind = tensors_of(model / "text_encoder"), gguf.GGMLQuantizationType.Q8_0
    for key, value in decoded.items():
        writer.add_array(f"comfy.gguf.orig_shape.{key}", list(value.shape))
        writer.add_tensor(key, codes := gguf.quantize(value.float().view(-1, 32).numpy(), kind), raw_dtype=kind)
        decoded[key] = torch.from_numpy(gguf.dequantize(codes, kind)).view(value.shape)
    finish(writer)
    files = tmp_path / "clip_l.gguf", saved(decoded, tmp_path / "clip_l.safetensors")
    assert opened(model, encoder_file=files[:1]).identity == opened(model, encoder_file=files[1:]).identity


def test_a_gguf_that_was_pruned_to_the_layers_in_use_is_the_same_encoder(family_model, tmp_path, monkeypatch):
    monkeypatch.setattr("hachimi_ray.checkpoint.scan._QWEN3_LAYERS", {48: 3})  # as if the tiny model were a real one
    model = family_model("z-image")
    config = json.loads((model / "text_encoder/config.json").read_text()) | {"num_hidden_layers": 2}
    tensors = {key: each for key, each in tensors_of(model / "text_encoder").items() if ".layers.2." not in key}
    saved(tensors, tmp_path / "model.safetensors").with_name("config.json").write_text(json.dumps(config))
    file = write_gguf(tmp_path, tmp_path / "pruned.gguf", "BF16")
    assert opened(model, encoder_file=[file]).identity == opened(model).identity


def retyped(content, kind):
    """The file with another type for one tensor, which follows its name and its two dimensions."""
    at = content.index(name := b"blk.0.ffn_down.weight") + len(name) + 4 + 16
    return content[:at] + int(kind).to_bytes(4, "little") + content[at + 4 :]


@pytest.mark.parametrize(
    ("metadata", "change", "message"),
    [
        ({"architecture": "gemma3"}, bytes, "architecture gemma3"),
        ({"qwen3.rope.scaling.type": "yarn"}, bytes, "rotary scaling 'yarn'"),
        ({}, lambda content: content[:-100], "cut off"),
        ({}, lambda content: content[:300], "damaged header: it ends too early"),
        ({}, lambda content: content[:5000] + content, "download had restarted"),
        ({}, lambda content: content[:4] + b"\x09" + content[5:], "GGUF version is 9"),
        ({}, lambda content: retyped(content, 211), "quantized as GGUF's type 211"),
        ({}, lambda content: retyped(content, gguf.GGMLQuantizationType.Q8_1), "quantized as GGUF's Q8_1"),
        ({}, lambda content: retyped(content, gguf.GGMLQuantizationType.I8), "int8 values"),
    ],
)
def test_a_gguf_that_would_be_misread_is_refused(family_model, tmp_path, metadata, change, message):
    model = family_model("z-image")
    file = write_gguf(last_folder(model), tmp_path / "qwen.gguf", "Q8_0", **metadata)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        opened(model, encoder_file=[file])


def as_tensor(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


COMFYUI = {  # comfy-kitchen's layout and its options, and the rest of the layer's description
    "float8_e4m3fn": ("TensorCoreFP8Layout", {}, {}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}, {}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}, {}),
    "int8_tensorwise": ("TensorWiseINT8Layout", {}, {}),
    "int8_tensorwise by rows": ("TensorWiseINT8Layout", {"per_channel": True}, {}),
    "int8_tensorwise rotated": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}, {"convrot": True}),
    "int8_tensorwise rotated by 16": (
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True, "convrot_groupsize": 16},
        {"params": {"convrot": True, "convrot_groupsize": 16}},
    ),
}


@pytest.mark.parametrize("described_in", ["tensors", "metadata"])
def test_a_file_that_mixes_comfyuis_formats_gives_comfy_kitchens_result(family_model, tmp_path, described_in):
    from comfy_kitchen.tensor import QuantizedTensor

    model = family_model("qwen-image")
    theirs, tensors, layers = reference(model), tensors_of(model / "text_encoder"), {}
    modules = theirs.encoders[-1].model.language_model.layers.named_modules(prefix="model.layers")
    linears = [(name, module) for name, module in modules if isinstance(module, torch.nn.Linear)]
    generator = torch.Generator().manual_seed(0)
    # Each format is used twice, the second time with scaled inputs. The rotation by 256 meets a layer that wide.
    for n, ((name, linear), title) in enumerate(zip(linears, 2 * list(COMFYUI), strict=True)):
        (layout, options, settings), weight = COMFYUI[title], linear.weight.detach()
        if n >= len(COMFYUI):
            tensors[f"{name}.pre_quant_scale"] = inputs = 0.5 + torch.rand(linear.in_features, generator=generator)
            linear.register_forward_pre_hook(lambda module, arguments, inputs=inputs: arguments[0] * inputs)
            weight = weight / inputs
        packed = QuantizedTensor.from_float(weight, layout, **options)
        linear.weight.data = packed.dequantize()
        tensors |= packed.state_dict(f"{name}.weight") | {f"{name}.input_scale": torch.tensor(3.0)}
        layers[name] = {"format": title.split()[0], **settings}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    if described_in == "tensors":
        tensors, metadata = tensors | {f"{name}.comfy_quant": as_tensor(each) for name, each in layers.items()}, None
        tensors |= {key: each.view(torch.uint8) for key, each in tensors.items() if each.dtype == torch.float8_e8m0fnu}
    save_file(
        {key: each.contiguous() for key, each in tensors.items()}, file := tmp_path / "qwen.safetensors", metadata
    )
    assert_close(ours(model, encoder_file=[file]), theirs.encode(TEXTS), limit=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("flux1", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        ("z-image", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        ("wan", {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}),
        ("flux1", {"load_in_8bit": True}),
    ],
)
def test_a_bitsandbytes_folder_gives_what_transformers_decodes(family_model, tmp_path, family, settings):
    from transformers import BitsAndBytesConfig

    import_bitsandbytes()
    theirs, model = reference(family_model(family)), shutil.copytree(family_model(family), tmp_path / "model")
    usual, config = theirs.encode(TEXTS), BitsAndBytesConfig(**settings)
    for folder, encoder in zip(sorted(model.glob("text_encoder*")), theirs.encoders, strict=True):
        original = family_model(family) / folder.name
        packed = type(encoder).from_pretrained(original, quantization_config=config, dtype=torch.float32)
        shutil.rmtree(folder)
        packed.save_pretrained(folder, max_shard_size="20KB")  # so that a layer's codes and scales can be apart
        encoder.load_state_dict(packed.dequantize(torch.float32).state_dict())
    assert_close(ours(model), wanted := theirs.encode(TEXTS), limit=1e-4)
    assert_close(reference(model).encode(TEXTS), wanted, limit=1e-4)
    assert not torch.allclose(usual[0], wanted[0], atol=1e-3)


CODES, BYTES = torch.ones(96, 48, dtype=torch.int8), torch.ones(96, 24, dtype=torch.uint8)
NF4_STATE = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [96, 48]}
NF4 = {"weight": BYTES.view(-1, 1), "weight.quant_map": torch.ones(16)} | {
    "weight.quant_state.bitsandbytes__nf4": as_tensor(NF4_STATE)
}
INT8 = {"weight": CODES, "weight_scale": torch.ones(96, 1)}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"weight": None, "qweight": CODES, "scales": torch.ones(96)}, "as GPTQ or AWQ"),
        ({"weight": None, "weight._data": CODES, "weight._scale": torch.ones(96)}, "as Quanto"),
        ({"weight": CODES.to(torch.float8_e4m3fn), "weight_scale_inv": torch.ones(1, 1)}, "as block-wise fp8"),
        ({"weight": CODES.to(torch.float8_e4m3fn), "row_scales": torch.ones(96)}, r"not supported \(.*row_scales"),
        (INT8, "as int8 without ComfyUI's description"),
        ({"weight": BYTES, "weight_scale": torch.ones(96, 3), "weight_scale_2": torch.ones(())}, "as NVFP4 without"),
        (INT8 | {"comfy_quant": as_tensor({"format": "convrot_w4a4"})}, "as ComfyUI's convrot_w4a4"),
        (INT8 | {"comfy_quant": as_tensor({"convrot": True})}, 'as {"convrot": true}'),
        (INT8 | {"comfy_quant": as_tensor({"format": "float8_e4m3fn"})}, "not valid scaled fp8.*int8"),
        (INT8 | {"comfy_quant": as_tensor({"format": "int8_tensorwise", "convrot": True})}, "not valid int8"),
        (INT8 | {"comfy_quant": BYTES[0]}, "comfy_quant is missing or damaged"),
        ({"weight": CODES, "comfy_quant": as_tensor({"format": "int8_tensorwise"})}, "weight_scale is missing"),
        ({"weight": CODES, "SCB": torch.ones(96), "weight_format": BYTES[0, 0]}, "as bitsandbytes' tiled int8"),
        (NF4 | {"weight.absmax": torch.ones(7)}, "not valid bitsandbytes NF4"),
        (NF4 | {"weight.absmax": torch.ones(72, dtype=torch.uint8)}, "not valid bitsandbytes NF4"),
    ],
)
def test_other_and_damaged_formats_are_refused_by_name(family_model, tmp_path, layer, message):
    model = family_model("z-image")
    tensors = tensors_of(model / "text_encoder") | {UP + key: value for key, value in layer.items()}
    file = saved({key: each.clone() for key, each in tensors.items() if each is not None}, tmp_path / "q.safetensors")
    with pytest.raises(CheckpointError, match=message):
        opened(model, encoder_file=[file])


def test_an_encoder_in_another_format_can_be_replaced_as_the_message_says(family_model, tmp_path):
    model = shutil.copytree(family_model("sd3"), tmp_path / "model")
    config = last_folder(model) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "hqq"}}))
    tensors = {"model.diffusion_model.joint_blocks.0.x": torch.zeros(1)}
    for name, folder in zip(("clip_l", "clip_g", "t5xxl"), sorted(model.glob("text_encoder*")), strict=True):
        tensors |= tensors_of(folder, f"text_encoders.{name}.transformer.")
    packed = {key.replace("Attention.q.weight", "Attention.q.W_q"): value for key, value in tensors.items()}
    file = write_gguf(last_folder(family_model("sd3")), tmp_path / "t5.gguf", "BF16")
    for source in (model, saved(packed, tmp_path / "whole.safetensors")):
        with pytest.raises(CheckpointError, match=r"(?i)quantized as hqq.*GGUF.*--encoder-file"):
            opened(source, tokenizer=model)
        assert opened(source, tokenizer=model, encoder_file=[file]).identity == opened(family_model("sd3")).identity


def test_the_formats_libraries_are_not_imported_for_other_files(family_model):
    opened(model := family_model("wan"))  # so that its hashes are cached, and torch is not needed either
    code = (
        "import sys; from hachimi_ray.checkpoint.opening import ModelOptions, open_checkpoint;"
        f"open_checkpoint(ModelOptions(model={str(model)!r})); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"gguf", "bitsandbytes", "sentencepiece", "torch"} & set(modules)
