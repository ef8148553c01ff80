"""The sizes of each kind of encoder, the names and shapes of its tensors, and reading its config.json.

Quantized folders and identities hold the names of these fields and tensors, so they must never change.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.family import KINDS
from hachimi_ray.text.clip_tokenizer import ROWS

Shape = tuple[int, ...]

RANDOM_MARK = "hachimi_random_weights"
POSITION_BIAS = "layer.0.SelfAttention.relative_attention_bias.weight"

# transformers omits a setting from config.json when it has its default value.
_CLIP_DEFAULTS: dict[str, Any] = {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
    "vocab_size": 49408,
}
_ACTIVATIONS: dict[str, Any] = {
    "quick_gelu": "quick_gelu",
    "gelu": "gelu",
    "gelu_new": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
}
_LANGUAGE_KINDS = {
    "t5": "t5",
    "umt5": "umt5",
    "qwen3": "qwen3",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_text": "qwen3_vl",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen2_5_vl_text": "qwen2_5_vl",
}
# Our name for each setting, with transformers' name and its default, which it may omit from config.json.
_T5_SETTINGS: dict[str, tuple[str, Any]] = {
    "width": ("d_model", 512),
    "heads": ("num_heads", None),
    "kv_heads": ("num_heads", None),
    "head_width": ("d_kv", 64),
    "mlp_width": ("d_ff", None),
    "layers": ("num_layers", None),
    "vocab": ("vocab_size", None),
    "eps": ("layer_norm_epsilon", 1e-6),
    "buckets": ("relative_attention_num_buckets", 32),
    "max_distance": ("relative_attention_max_distance", 128),
}
_QWEN_SETTINGS: dict[str, tuple[str, Any]] = {
    "width": ("hidden_size", None),
    "heads": ("num_attention_heads", None),
    "kv_heads": ("num_key_value_heads", None),
    "head_width": ("head_dim", 128),
    "mlp_width": ("intermediate_size", None),
    "layers": ("num_hidden_layers", None),
    "vocab": ("vocab_size", None),
    "eps": ("rms_norm_eps", None),
    "rope_theta": ("rope_theta", None),
}


@dataclass(frozen=True)
class TowerConfig:
    """A CLIP text encoder."""

    name: str  # its kind
    width: int
    heads: int
    mlp_width: int
    layers: int
    activation: Literal["quick_gelu", "gelu", "gelu_new"]
    eps: float
    vocab: int
    projection: int | None = None  # the width of the pooled vector, if that is projected

    def tensor_shapes(self, blocks: int | None = None, normed: bool = True) -> dict[str, Shape]:
        """All its tensors, or those of the first `blocks` blocks, with or without the final norm."""
        width = self.width
        block = {
            "norm1": (width,),
            "qkv": (3 * width, width),
            "out": (width, width),
            "norm2": (width,),
            "fc1": (self.mlp_width, width),
            "fc2": (width, self.mlp_width),
        }
        shapes: dict[str, Shape] = {
            "token_embedding.weight": (self.vocab, width),
            "position_embedding.weight": (ROWS, width),
        }
        for index in range(blocks or self.layers):
            for module, shape in block.items():
                shapes[f"blocks.{index}.{module}.weight"] = shape
                shapes[f"blocks.{index}.{module}.bias"] = shape[:1]
        if normed:
            shapes["final_norm.weight"] = shapes["final_norm.bias"] = (width,)
        if self.projection is not None:
            shapes["projection.weight"] = (self.projection, width)
        return shapes

    def as_transformers(self) -> dict[str, Any]:
        """The settings by their names in config.json."""
        return {
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "hidden_act": self.activation,
            "layer_norm_eps": self.eps,
            "vocab_size": self.vocab,
            "projection_dim": self.projection or self.width,
            "max_position_embeddings": ROWS,
            # SDXL's own configs hold these ids, which are not its tokenizers'.
            "bos_token_id": 0,
            "pad_token_id": 1,
            "eos_token_id": 2,
        }

    @property
    def block_parameters(self) -> int:
        return self.width * (4 * self.width + 2 * self.mlp_width)


@dataclass(frozen=True)
class LanguageConfig:
    """T5 or Qwen. The defaults are those of the real models. They apply to a file that does not state them."""

    kind: str
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    layers: int
    vocab: int
    eps: float = 1e-6
    buckets: int = 32  # of T5's position bias
    max_distance: int = 128  # likewise
    rope_theta: float = 1e6  # Qwen's

    def block_shapes(self, index: int) -> dict[str, Shape]:
        """The tensors of one block, by their names in transformers' module for it."""
        width, inner, mlp = self.width, self.heads * self.head_width, self.mlp_width
        if is_t5(self.kind):
            has_bias = index == 0 or self.kind == "umt5"
            return {
                "layer.0.layer_norm.weight": (width,),
                **{f"layer.0.SelfAttention.{name}.weight": (inner, width) for name in "qkv"},
                "layer.0.SelfAttention.o.weight": (width, inner),
                **({POSITION_BIAS: (self.buckets, self.heads)} if has_bias else {}),
                "layer.1.layer_norm.weight": (width,),
                **{f"layer.1.DenseReluDense.{name}.weight": (mlp, width) for name in ("wi_0", "wi_1")},
                "layer.1.DenseReluDense.wo.weight": (width, mlp),
            }
        rows = {"q": inner, "k": self.kv_heads * self.head_width, "v": self.kv_heads * self.head_width}
        norms = {f"self_attn.{name}_norm.weight": (self.head_width,) for name in "qk"}
        biases = {f"self_attn.{name}_proj.bias": (count,) for name, count in rows.items()}
        return {
            "input_layernorm.weight": (width,),
            **{f"self_attn.{name}_proj.weight": (count, width) for name, count in rows.items()},
            **(norms if KINDS[self.kind].head_norms else biases),
            "self_attn.o_proj.weight": (width, inner),
            "post_attention_layernorm.weight": (width,),
            **{f"mlp.{name}_proj.weight": (mlp, width) for name in ("gate", "up")},
            "mlp.down_proj.weight": (width, mlp),
        }

    def tensor_shapes(self, blocks: int | None = None, normed: bool = True) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"embedding.weight": (self.vocab, self.width)}
        for index in range(blocks or self.layers):
            shapes |= {f"blocks.{index}.{name}": shape for name, shape in self.block_shapes(index).items()}
        return shapes | {"final_norm.weight": (self.width,)} if normed else shapes

    def as_transformers(self) -> dict[str, Any]:
        """The settings by their names in config.json."""
        values = {key: getattr(self, name) for name, (key, _) in _settings(self.kind).items()}
        return values | {"feed_forward_proj": "gated-gelu"} if is_t5(self.kind) else values

    @property
    def block_parameters(self) -> int:
        return sum(map(math.prod, self.block_shapes(0).values()))


Config = TowerConfig | LanguageConfig


def is_t5(kind: str) -> bool:
    return KINDS[kind].architecture == "t5"


def language_kind(values: dict[str, Any]) -> str | None:
    """The kind of language model that a config.json describes, if it is one that a family uses."""
    return _LANGUAGE_KINDS.get(str(values.get("model_type")))


def read_tower_config(values: dict[str, Any], origin: str, name: str) -> TowerConfig:
    values = _CLIP_DEFAULTS | values
    if (kind := values.get("model_type", "clip_text_model")) != "clip_text_model":
        raise CheckpointError(f"{origin} is a {kind} model, where a CLIP text encoder should be.")
    if (activation := str(values["hidden_act"])) not in _ACTIVATIONS:
        raise CheckpointError(f"{origin} uses the activation {activation}; supported are {', '.join(_ACTIVATIONS)}.")
    for key, default in _CLIP_DEFAULTS.items():
        value = values[key]
        if key != "hidden_act" and not (isinstance(value, type(default)) and value > 0):
            raise CheckpointError(f"{origin}/config.json: {key} cannot be {value!r}.")
    if values["hidden_size"] % values["num_attention_heads"]:
        raise CheckpointError(f"{origin}/config.json: hidden_size is not a multiple of num_attention_heads.")
    return TowerConfig(
        name=name,
        width=values["hidden_size"],
        heads=values["num_attention_heads"],
        mlp_width=values["intermediate_size"],
        layers=values["num_hidden_layers"],
        activation=_ACTIVATIONS[activation],
        eps=values["layer_norm_eps"],
        vocab=values["vocab_size"],
    )


def read_language_config(values: dict[str, Any], origin: str) -> LanguageConfig:
    """`values` is the config.json of a kind that `language_kind` knows, as transformers 4 or 5 saved it."""
    kind = _LANGUAGE_KINDS[values["model_type"]]
    try:
        values = _t5_values(values, kind) if is_t5(kind) else _qwen_values(values, kind)
    except (AttributeError, LookupError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"{origin}/config.json is incomplete ({error!r}). Download it again.") from None
    except ValueError as error:
        raise CheckpointError(f"{origin} uses {error}, which is not supported. Use the standard encoder.") from None
    settings: dict[str, Any] = {}
    for name, (key, default) in _settings(kind).items():
        value, is_real = values.get(key, default), name in ("eps", "rope_theta")
        if type(value) not in ((int, float) if is_real else (int,)) or not value > 0:
            raise CheckpointError(f"{origin}/config.json: {key} cannot be {value!r}.")
        settings[name] = float(value) if is_real else value
    return LanguageConfig(kind, **settings)


def _settings(kind: str) -> dict[str, tuple[str, Any]]:
    return _T5_SETTINGS if is_t5(kind) else _QWEN_SETTINGS


def _t5_values(values: dict[str, Any], kind: str) -> dict[str, Any]:
    feed_forward = values.get("feed_forward_proj", "relu" if kind == "t5" else "gated-gelu")
    if feed_forward != "gated-gelu":
        raise ValueError(f"the feed-forward layer {feed_forward!r}")
    if (activation := values.get("dense_act_fn", "gelu_new")) not in ("gelu_new", "gelu_pytorch_tanh"):
        raise ValueError(f"the activation {activation!r}")
    return values


def _qwen_values(values: dict[str, Any], kind: str) -> dict[str, Any]:
    values = values | (values.get("text_config") or {})
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
    # On text alone, the multimodal rotary embedding of Qwen2.5-VL and Qwen3-VL is the ordinary one.
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "mrope"):
        raise ValueError(f"the rotary scaling {scaling!r}")
    if values.get("use_sliding_window"):
        raise ValueError("sliding-window attention")
    if (activation := values.get("hidden_act", "silu")) != "silu":
        raise ValueError(f"the activation {activation!r}")
    if not KINDS[kind].head_norms:
        values["head_dim"] = values["hidden_size"] // values["num_attention_heads"]
    return values | {"rope_theta": rope.get("rope_theta", values.get("rope_theta"))}
