"""The keys that files give an encoder's tensors, by our names for them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hachimi_ray.checkpoint.configs import POSITION_BIAS, Shape
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.formats.quantized import quantized_form


class Scheme(NamedTuple):
    architecture: str
    mark: str  # a key that shows such an encoder, however that is quantized
    blocks: str  # what a block's keys start with, before its number
    # A block's keys where they differ from our names. Several are concatenated by rows.
    inside: dict[str, tuple[str, ...]]
    # For each other tensor, the keys that it may have. The first that a file has counts, and the last is the usual one.
    outside: dict[str, tuple[str, ...]]


def _weights_and_biases(layers: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    return {
        f"{ours}.{kind}": tuple(start + kind for start in starts)
        for ours, starts in layers.items()
        for kind in ("weight", "bias")
    }


_CLIP_BLOCK = {
    "norm1": ("layer_norm1.",),
    "qkv": ("self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj."),
    "out": ("self_attn.out_proj.",),
    "norm2": ("layer_norm2.",),
    "fc1": ("mlp.fc1.",),
    "fc2": ("mlp.fc2.",),
}
_OPEN_CLIP_BLOCK: dict[str, tuple[str, ...]] = {
    "norm1": ("ln_1.",),
    "qkv": ("attn.in_proj_",),
    "out": ("attn.out_proj.",),
    "norm2": ("ln_2.",),
    "fc1": ("mlp.c_fc.",),
    "fc2": ("mlp.c_proj.",),
}
_WAN_BLOCK: dict[str, tuple[str, ...]] = {
    "layer.0.layer_norm.weight": ("norm1.weight",),
    **{f"layer.0.SelfAttention.{name}.weight": (f"attn.{name}.weight",) for name in "qkvo"},
    POSITION_BIAS: ("pos_embedding.embedding.weight",),
    "layer.1.layer_norm.weight": ("norm2.weight",),
    "layer.1.DenseReluDense.wi_0.weight": ("ffn.gate.0.weight",),
    "layer.1.DenseReluDense.wi_1.weight": ("ffn.fc1.weight",),
    "layer.1.DenseReluDense.wo.weight": ("ffn.fc2.weight",),
}
_T5_GGUF_BLOCK: dict[str, tuple[str, ...]] = {
    "layer.0.layer_norm": ("attn_norm.",),
    **{f"layer.0.SelfAttention.{name}": (f"attn_{name}.",) for name in "qkvo"},
    POSITION_BIAS.removesuffix(".weight"): ("attn_rel_b.",),
    "layer.1.layer_norm": ("ffn_norm.",),
    "layer.1.DenseReluDense.wi_0": ("ffn_gate.",),
    "layer.1.DenseReluDense.wi_1": ("ffn_up.",),
    "layer.1.DenseReluDense.wo": ("ffn_down.",),
}
_QWEN_GGUF_BLOCK: dict[str, tuple[str, ...]] = {
    "input_layernorm": ("attn_norm.",),
    **{f"self_attn.{name}_proj": (f"attn_{name}.",) for name in "qkv"},
    **{f"self_attn.{name}_norm": (f"attn_{name}_norm.",) for name in "qk"},
    "self_attn.o_proj": ("attn_output.",),
    "post_attention_layernorm": ("ffn_norm.",),
    **{f"mlp.{name}_proj": (f"ffn_{name}.",) for name in ("gate", "up", "down")},
}
# The scheme that is named after an architecture is transformers'.
SCHEMES = {
    "clip": Scheme(
        "clip",
        "embeddings.token_embedding.weight",
        "encoder.layers.",
        _weights_and_biases(_CLIP_BLOCK),
        {
            "token_embedding.weight": ("embeddings.token_embedding.weight",),
            "position_embedding.weight": ("embeddings.position_embedding.weight",),
            **_weights_and_biases({"final_norm": ("final_layer_norm.",)}),
            "projection.weight": ("text_projection", "text_projection.weight"),
        },
    ),
    "open_clip": Scheme(
        "clip",
        "positional_embedding",
        "transformer.resblocks.",
        _weights_and_biases(_OPEN_CLIP_BLOCK),
        {
            "token_embedding.weight": ("token_embedding.weight",),
            "position_embedding.weight": ("positional_embedding",),
            **_weights_and_biases({"final_norm": ("ln_final.",)}),
            "projection.weight": ("text_projection", "text_projection.weight", "text_projection"),
        },
    ),
    "t5": Scheme(
        "t5",
        "encoder.block.0.layer.0.layer_norm.weight",
        "encoder.block.",
        {},
        {
            "embedding.weight": ("encoder.embed_tokens.weight", "shared.weight"),
            "final_norm.weight": ("encoder.final_layer_norm.weight",),
        },
    ),
    "wan": Scheme(
        "t5",
        "blocks.0.pos_embedding.embedding.weight",
        "blocks.",
        _WAN_BLOCK,
        {"embedding.weight": ("token_embedding.weight",), "final_norm.weight": ("norm.weight",)},
    ),
    "qwen": Scheme(
        "qwen",
        "layers.0.post_attention_layernorm.weight",
        "layers.",
        {},
        {"embedding.weight": ("embed_tokens.weight",), "final_norm.weight": ("norm.weight",)},
    ),
    "t5_gguf": Scheme(
        "t5",
        "enc.blk.0.attn_norm.weight",
        "enc.blk.",
        _weights_and_biases(_T5_GGUF_BLOCK),
        {"embedding.weight": ("token_embd.weight",), "final_norm.weight": ("enc.output_norm.weight",)},
    ),
    "qwen_gguf": Scheme(
        "qwen",
        "blk.0.attn_output.weight",
        "blk.",
        _weights_and_biases(_QWEN_GGUF_BLOCK),
        {"embedding.weight": ("token_embd.weight",), "final_norm.weight": ("output_norm.weight",)},
    ),
}


@dataclass(frozen=True)
class KeyTable:
    """Where one encoder's tensors are. Without `files`, it gives the keys to write them under."""

    scheme: str
    prefix: str = ""
    files: Mapping[str, TensorFile] = field(default_factory=dict, repr=False)  # the file that holds each key

    def keys(self, name: str) -> tuple[str, ...]:
        """The keys for our tensor `name`. If there are several, their tensors are concatenated by rows."""
        scheme = SCHEMES[self.scheme]
        if name in scheme.outside:
            prefix = self.prefix.removesuffix("text_model.") if name == "projection.weight" else self.prefix
            choices = [prefix + key for key in scheme.outside[name]]
            return (next((key for key in choices if key in self.files), choices[-1]),)
        _, index, own = name.split(".", 2)
        return tuple(f"{self.block_prefix}{index}.{key}" for key in scheme.inside.get(own, (own,)))

    def has(self, name: str) -> bool:
        return all(key in self.files for key in self.keys(name))

    def is_transposed(self, name: str) -> bool:
        # OpenCLIP's bare `text_projection` multiplies from the right. Under the name
        # `text_projection.weight` it is an nn.Linear's weight already, as ComfyUI reads it.
        return name == "projection.weight" and not self.keys(name)[0].endswith(".weight")

    def shape(self, key: str) -> Shape:
        """As the tensor is read. That of its codes may differ."""
        return form.shape if (form := quantized_form(self.files, key)) else self.files[key].shapes[key]

    @property
    def metadata(self) -> dict[str, Any]:
        """That of the first file, which among GGUF's shards describes the model."""
        return next((file.metadata for file in self.files.values()), {})

    @property
    def architecture(self) -> str:
        return SCHEMES[self.scheme].architecture

    @property
    def block_prefix(self) -> str:
        return self.prefix + SCHEMES[self.scheme].blocks

    @property
    def layers(self) -> int:
        """The number of blocks that the files have."""
        block = re.compile(re.escape(self.block_prefix) + r"(\d+)\.")
        return 1 + max((int(found[1]) for key in self.files if (found := block.match(key))), default=-1)


def key_tables(files: Mapping[str, TensorFile]) -> Iterator[KeyTable]:
    """A table for each encoder among these keys."""
    for name, scheme in SCHEMES.items():
        for key in files:
            if key == scheme.mark or key.endswith("." + scheme.mark):
                yield KeyTable(name, key.removesuffix(scheme.mark), files)


def clip_table(files: Mapping[str, TensorFile], prefix: str) -> KeyTable | None:
    """The table of a CLIP encoder that should be under this prefix, even if some of its tensors are missing."""
    places = (("clip", prefix + "text_model."), ("clip", prefix), ("open_clip", prefix))
    return next((table for place in places if (table := KeyTable(*place, files)).layers), None)
