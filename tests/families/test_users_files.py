"""What a trainer's user has on disk: a diffusion model without encoders, and tokenizers in other places."""

import json
import shutil
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import save
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from hachimi_ray.checkpoint.built_tokenizers import write_embedded
from hachimi_ray.checkpoint.configs import LanguageConfig
from hachimi_ray.checkpoint.fetch.locate import Fetched
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.checkpoint.tokenizers import read_language_tokenizer
from hachimi_ray.errors import CheckpointError
from hachimi_ray.location import Location
from testbed.gguf_files import add_tokenizer, finish, write_gguf
from testbed.random_models import LANGUAGE_SIZES
from tests.checkpoint.test_remote import reads  # noqa: F401
from tests.families.models import PROMPTS, assert_close, load, opened, real_rows, reference, saved, tensors_of

pytestmark = pytest.mark.slow

AWKWARD = [*PROMPTS, "a <extra_id_7> </s> <s>", "<|im_start|><think>hi!", "ﬁne ① 𠮷野家 🦊 “quoted”"]
SCHNELL = ["double_blocks.0.img_attn.qkv.weight", "time_in.in_layer.weight"]
DEV = [*SCHNELL, "guidance_in.in_layer.weight"]


def diffusion_model(path, keys):
    tensors = {key: torch.zeros(1024, 512) for key in keys}
    if path.suffix != ".gguf":
        return saved(tensors, path)
    writer, kind = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType.Q8_0
    for key, value in tensors.items():
        writer.add_tensor(key, gguf.quantize(value.numpy(), kind), raw_dtype=kind)
    finish(writer)
    return path


@pytest.fixture
def flux_options(family_model, tmp_path):
    model, names = family_model("flux1"), {"text_encoder": "clip_l", "text_encoder_2": "t5xxl"}
    files = [saved(tensors_of(model / folder), tmp_path / f"{name}.safetensors") for folder, name in names.items()]
    return {"encoder_file": files, "tokenizer": model}


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
@pytest.mark.parametrize(
    ("keys", "rows"), [(DEV, 512), (SCHNELL, 256), ([f"model.diffusion_model.{key}" for key in SCHNELL], 256)]
)
def test_only_the_header_of_a_diffusion_model_is_read_and_it_tells_dev_from_schnell(
    family_model,
    flux_options,
    tmp_path,
    s3,
    reads,  # noqa: F811
    suffix,
    keys,
    rows,
):
    file = diffusion_model(tmp_path / f"flux{suffix}", keys)
    (remote := Location(s3) / file.name).write(file.read_bytes())
    for source in (file, str(remote)):
        checkpoint = opened(source, **flux_options)
        assert (checkpoint.identity, checkpoint.max_length) == (opened(family_model("flux1")).identity, rows)
    assert 0 < sum(size for _, size in reads) < 300_000 < file.stat().st_size / 3
    assert opened(file, max_length=100, **flux_options).max_length == 100


def test_the_shards_of_a_diffusion_model_with_diffusers_names_tell_dev_from_schnell_together(flux_options, tmp_path):
    first = diffusion_model(tmp_path / "flux-00001-of-00002.safetensors", ["single_transformer_blocks.0.x"])
    for embedder, rows in (("guidance_embedder", 512), ("timestep_embedder", 256)):
        diffusion_model(tmp_path / "flux-00002-of-00002.safetensors", [f"time_text_embed.{embedder}.x"])
        assert opened(first, family="flux1", **flux_options).max_length == rows


def test_schnells_file_gives_what_diffusers_does_with_256_rows(family_model, flux_options, tmp_path):
    got = load(diffusion_model(tmp_path / "schnell.safetensors", SCHNELL), **flux_options).encode(PROMPTS[:2])
    assert_close(real_rows(got), reference(family_model("flux1"), max_length=256).encode(PROMPTS[:2]))


def test_kohyas_tokenizer_cache_gives_the_models_own_tokenizers(family_model, tmp_path, s3):
    from transformers import CLIPTokenizer

    model, cache = family_model("sd3"), tmp_path / "cache"
    for name in ("openai_clip-vit-large-patch14", "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k"):
        CLIPTokenizer.from_pretrained(model / "tokenizer").save_pretrained(cache / name)  # both pad with the end token
    shutil.copytree(model / "tokenizer_3", cache / "google_t5-v1_1-xxl")
    for file in cache.glob("*/*"):
        (Location(s3) / file.relative_to(cache).as_posix()).write(file.read_bytes())
    assert opened(model, tokenizer=cache).identity == opened(model, tokenizer=s3).identity == opened(model).identity
    shutil.rmtree(cache / "google_t5-v1_1-xxl")  # as after training only SDXL
    wanted = reference(model).encode(["a fox!"])
    assert_close(real_rows(load(model, tokenizer=cache).encode(["a fox!"])), wanted)
    assert_close(reference(model, tokenizer=cache).encode(["a fox!"]), wanted)


def sentencepiece_of(folder):
    """The SentencePiece model that a tokenizer.json without a table of characters was converted from."""
    model, types = ModelProto(), {"<unk>": "UNKNOWN"} | dict.fromkeys(["<pad>", "</s>", "<s>"], "CONTROL")
    for text, score in json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]:
        if not text.startswith("<extra_id_"):
            model.pieces.add(piece=text, score=score, type=types.get(text, "NORMAL"))
    return model.SerializeToString()


def as_tensor(content):
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def test_umt5s_file_needs_no_other_tokenizer_than_its_own(family_model, tmp_path):
    model = family_model("wan")
    content = sentencepiece_of(model / "tokenizer")
    tensors = tensors_of(model / "text_encoder") | {"spiece_model": as_tensor(content)}
    file = saved(tensors, tmp_path / "umt5.safetensors")
    assert opened(file).identity == opened(model).identity
    assert opened(file).language.sentencepiece() == opened(file, tokenizer=model).language.sentencepiece() == content
    assert_close(real_rows(load(file).encode(PROMPTS)), reference(model).encode(PROMPTS))

    (tmp_path / "alone").mkdir()
    (tmp_path / "alone" / "spiece.model").write_bytes(content)
    assert opened(model, tokenizer=tmp_path / "alone").identity == opened(model).identity

    damaged = saved(tensors | {"spiece_model": as_tensor(content[:-3])}, tmp_path / "damaged.safetensors")
    with pytest.raises(CheckpointError, match=r"tokenizer in .*damaged\.safetensors is damaged.*--tokenizer"):
        opened(damaged)
    assert opened(damaged, tokenizer=model).identity == opened(model).identity


def test_the_sentencepiece_model_of_a_gguf_gives_its_tokenizers_ids(family_model, tmp_path):
    model = family_model("wan")
    stored = opened(write_gguf(model / "text_encoder", tmp_path / "umt5.gguf", "F16", model / "tokenizer")).language
    assert SentencePieceProcessor(model_proto=stored.sentencepiece()).encode(PROMPTS[:3]) == stored.tokenizer.encode(
        PROMPTS[:3]
    )


def shortened(source, folder, count=6000):
    """A real tokenizer with only its first tokens and its added ones, since the whole takes many seconds to convert."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    whole, config = (json.loads((folder / f"tokenizer{end}.json").read_bytes()) for end in ("", "_config"))
    model, late = whole["model"], [each for each in whole["added_tokens"] if each["id"] >= count]
    for n, each in enumerate(late):
        each["id"] = count + n
    if model["type"] == "BPE":
        model["vocab"] = {text: n for text, n in model["vocab"].items() if n < count}
        model["merges"] = model["merges"][: count - 256]
    else:
        model["vocab"] = model["vocab"][:count] + model["vocab"][-len(late) :]
    config["added_tokens_decoder"] = {
        each["id"]: {k: v for k, v in each.items() if k != "id"} for each in whole["added_tokens"]
    }
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return count + len(late)


@pytest.mark.parametrize(
    ("kind", "name", "inside"),
    [
        ("t5", "flux1/tokenizer_2", "tensor"),
        ("t5", "flux1/tokenizer_2", "gguf"),
        ("umt5", "wan/tokenizer", "tensor"),
        ("umt5", "wan/tokenizer", "gguf"),
        ("qwen3", "z-image/tokenizer", "gguf"),
    ],
)
def test_a_real_tokenizer_inside_a_file_has_the_ids_and_fingerprint_of_its_json(
    family_configs, tmp_path, kind, name, inside
):
    folder, config, path = family_configs / name, LanguageConfig(kind, *LANGUAGE_SIZES["full"][kind]), tmp_path / "file"
    if (kind, inside) != ("t5", "tensor"):  # which has the real SentencePiece model
        config = replace(config, vocab=28 + shortened(folder, folder := tmp_path / "short"))
    if inside == "gguf":
        add_tokenizer(writer := gguf.GGUFWriter(path, kind), folder, config.vocab)
        finish(writer)
    else:
        content = (folder / "spiece.model").read_bytes() if kind == "t5" else sentencepiece_of(folder)
        path.write_bytes(save({"spiece_model": as_tensor(content)}))
    files = {"spiece_model" if inside == "tensor" else "": TensorFile(path)}
    write_embedded(KeyTable("qwen" if kind == "qwen3" else "t5", "", files), kind, config.vocab, tmp_path)
    got, wanted = (read_language_tokenizer(Fetched(each, name), config) for each in (tmp_path, folder))
    assert (got.fingerprint, got.size, got.pad, got.end) == (wanted.fingerprint, wanted.size, wanted.pad, wanted.end)
    assert got.encode(AWKWARD) == wanted.encode(AWKWARD)
