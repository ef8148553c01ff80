"""GGUF files of a language model, made with llama.cpp's own writer, names and quantizer."""

import json
from pathlib import Path

import gguf
from safetensors import safe_open

from hachimi_ray.checkpoint.configs import is_t5, read_language_config

_ARCHITECTURES = {"t5": "t5encoder", "umt5": "t5encoder", "qwen3": "qwen3", "qwen2_5_vl": "qwen2vl"}


def write_gguf(encoder: Path, out: Path, quantization: str, tokenizer: Path | None = None, **metadata: str) -> Path:
    """Convert a transformers folder. `metadata` is more text, or another `architecture`."""
    config = read_language_config(json.loads((encoder / "config.json").read_text()), str(encoder))
    architecture = _ARCHITECTURES[config.kind]
    writer = gguf.GGUFWriter(out, metadata.pop("architecture", architecture))
    for key, value in metadata.items():
        writer.add_string(key, value)
    writer.add_block_count(config.layers)
    writer.add_context_length(512)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_layer_norm_rms_eps(config.eps)
    if is_t5(config.kind):
        writer.add_layer_norm_eps(config.eps)
        writer.add_relative_attn_buckets_count(config.buckets)
    else:
        writer.add_rope_freq_base(config.rope_theta)
    if tokenizer:
        add_tokenizer(writer, tokenizer, config.vocab)

    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, wanted = gguf.get_tensor_name_map(kind, config.layers), gguf.GGMLQuantizationType[quantization]
    for path in sorted(encoder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                values, name = file.get_tensor(key).float().numpy(), names.get_name(key, (".weight", ".bias"))
                is_kept = values.ndim == 1 or "rel_b" in name or values.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0]
                own = gguf.GGMLQuantizationType.F32 if is_kept else wanted
                writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    finish(writer)
    return out


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, rows: int) -> None:
    """As llama.cpp's converter does: T5's without its sentinels, and filled up to the rows of the token table."""
    whole, types = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8")), gguf.TokenType
    model = whole["model"]
    added = {
        each["content"]: types.CONTROL if each["special"] else types.USER_DEFINED for each in whole["added_tokens"]
    }
    if model["type"] == "Unigram":
        scores = {text: score for text, score in model["vocab"] if not text.startswith("<extra_id_")}
        tokens, added["<unk>"] = list(scores), types.UNKNOWN
        writer.add_tokenizer_model("t5")
        writer.add_token_scores([*scores.values(), *[-10000.0] * (rows - len(tokens))])
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)
        writer.add_add_eos_token(True)
        writer.add_eos_token_id(1)
        if (original := folder / "spiece.model").exists():
            from sentencepiece.sentencepiece_model_pb2 import ModelProto

            writer.add_precompiled_charsmap(
                ModelProto.FromString(original.read_bytes()).normalizer_spec.precompiled_charsmap
            )
    else:
        ids = model["vocab"] | {each["content"]: each["id"] for each in whole["added_tokens"]}
        tokens = sorted(ids, key=ids.__getitem__)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in model["merges"]])
        writer.add_pad_token_id(len(tokens) - 1)  # not Qwen's own, as in some publishers' files
    spare = [f"[PAD{n}]" for n in range(len(tokens), rows)]
    writer.add_token_list(tokens + spare)
    writer.add_token_types([added.get(text, types.NORMAL) for text in tokens] + [types.UNUSED] * len(spare))
