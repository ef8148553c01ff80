"""The sizes of a language model (a T5 encoder or a Qwen decoder), and the names and shapes of its tensors."""

import math
from dataclasses import dataclass
from typing import Any

from hachimi_ray.checkpoint.configs import Shape
from hachimi_ray.errors import CheckpointError

T5_KINDS = ("t5", "umt5")
POSITION_BIAS = "layer.0.SelfAttention.relative_attention_bias.weight"

_KINDS = {"t5": "t5", "umt5": "umt5", "qwen3": "qwen3", "qwen2_5_vl": "qwen2_5_vl", "qwen2_5_vl_text": "qwen2_5_vl"}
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
class LanguageConfig:
    """The defaults are those of the real models. They apply to a loose file, which does not state them."""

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
        if self.kind in T5_KINDS:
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
            **(norms if self.kind == "qwen3" else biases),
            "self_attn.o_proj.weight": (width, inner),
            "post_attention_layernorm.weight": (width,),
            **{f"mlp.{name}_proj.weight": (mlp, width) for name in ("gate", "up")},
            "mlp.down_proj.weight": (width, mlp),
        }

    def tensor_shapes(self, penultimate: bool) -> dict[str, Shape]:
        """The tensors that are needed for the last hidden state, or for the one before it, which is not normed."""
        shapes: dict[str, Shape] = {"embedding.weight": (self.vocab, self.width)}
        for index in range(self.layers - penultimate):
            shapes |= {f"blocks.{index}.{name}": shape for name, shape in self.block_shapes(index).items()}
        return shapes if penultimate else shapes | {"final_norm.weight": (self.width,)}

    def as_transformers(self) -> dict[str, Any]:
        """The settings by their names in config.json."""
        is_t5 = self.kind in T5_KINDS
        values = {key: getattr(self, name) for name, (key, _) in (_T5_SETTINGS if is_t5 else _QWEN_SETTINGS).items()}
        return values | {"feed_forward_proj": "gated-gelu"} if is_t5 else values

    @property
    def block_parameters(self) -> int:
        return sum(map(math.prod, self.block_shapes(0).values()))


def language_kind(values: dict[str, Any]) -> str | None:
    """The kind of language model that a config.json describes, if it is one that a family uses."""
    return _KINDS.get(str(values.get("model_type")))


def read_config(values: dict[str, Any], origin: str) -> LanguageConfig:
    """`values` is the config.json of a kind that `language_kind` knows, as transformers 4 or 5 saved it."""
    kind = _KINDS[values["model_type"]]
    try:
        values = _t5_values(values, kind) if kind in T5_KINDS else _qwen_values(values, kind)
    except (AttributeError, LookupError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"{origin}/config.json is incomplete ({error!r}). Download it again.") from None
    except ValueError as error:
        raise CheckpointError(f"{origin} uses {error}, which is not supported. Use the standard encoder.") from None
    settings: dict[str, Any] = {}
    for name, (key, default) in (_T5_SETTINGS if kind in T5_KINDS else _QWEN_SETTINGS).items():
        value, is_real = values.get(key, default), name in ("eps", "rope_theta")
        if type(value) not in ((int, float) if is_real else (int,)) or not value > 0:
            raise CheckpointError(f"{origin}/config.json: {key} cannot be {value!r}.")
        settings[name] = float(value) if is_real else value
    return LanguageConfig(kind, **settings)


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
    # On text alone, Qwen2.5-VL's multimodal rotary embedding is the ordinary one.
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "mrope"):
        raise ValueError(f"the rotary scaling {scaling!r}")
    if values.get("use_sliding_window"):
        raise ValueError("sliding-window attention")
    if (activation := values.get("hidden_act", "silu")) != "silu":
        raise ValueError(f"the activation {activation!r}")
    if kind == "qwen2_5_vl":
        values["head_dim"] = values["hidden_size"] // values["num_attention_heads"]
    return values | {"rope_theta": rope.get("rope_theta", values.get("rope_theta"))}
