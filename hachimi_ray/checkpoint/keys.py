"""Maps our tensor names to those of transformers and OpenCLIP."""

from dataclasses import dataclass
from typing import Literal

CLIP_L_PREFIX = "conditioner.embedders.0.transformer."
CLIP_G_PREFIX = "conditioner.embedders.1.model."
REFINER_PREFIX = "conditioner.embedders.0.model."
ENCODER_PREFIXES = (CLIP_L_PREFIX, CLIP_G_PREFIX, REFINER_PREFIX)
BUNDLED_PREFIXES = ("cond_stage_model.transformer.", "text_encoders.")  # of the other families' whole checkpoints

TRANSFORMERS_BLOCK = {
    "norm1": ("layer_norm1",),
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.out_proj",),
    "norm2": ("layer_norm2",),
    "fc1": ("mlp.fc1",),
    "fc2": ("mlp.fc2",),
}
_TRANSFORMERS_REST = {
    "token_embedding": "embeddings.token_embedding",
    "position_embedding": "embeddings.position_embedding",
    "final_norm": "final_layer_norm",
}
_OPEN_CLIP_BLOCK = {
    "norm1": "ln_1.",
    "qkv": "attn.in_proj_",
    "out": "attn.out_proj.",
    "norm2": "ln_2.",
    "fc1": "mlp.c_fc.",
    "fc2": "mlp.c_proj.",
}
_OPEN_CLIP_REST = {
    "token_embedding.weight": "token_embedding.weight",
    "position_embedding.weight": "positional_embedding",
    "final_norm.weight": "ln_final.weight",
    "final_norm.bias": "ln_final.bias",
}


@dataclass(frozen=True)
class Naming:
    """The naming scheme of one tower's tensors in a file."""

    dialect: Literal["transformers", "open_clip"]
    prefix: str
    projection: str  # its key. A tower that pools without one uses the identity

    def file_keys(self, name: str) -> tuple[str, ...]:
        """The file's keys for our tensor `name`. If there are several, their tensors are concatenated by rows."""
        if name == "projection.weight":
            return (self.projection,)
        *path, module, kind = name.split(".")
        if self.dialect == "open_clip":
            if not path:
                return (self.prefix + _OPEN_CLIP_REST[name],)
            return (f"{self.block_prefix}{path[1]}.{_OPEN_CLIP_BLOCK[module]}{kind}",)
        if not path:
            return (f"{self.prefix}{_TRANSFORMERS_REST[module]}.{kind}",)
        return tuple(f"{self.block_prefix}{path[1]}.{m}.{kind}" for m in TRANSFORMERS_BLOCK[module])

    @property
    def block_prefix(self) -> str:
        blocks = "transformer.resblocks." if self.dialect == "open_clip" else "encoder.layers."
        return self.prefix + blocks

    def is_transposed(self, name: str) -> bool:
        # OpenCLIP's bare `text_projection` multiplies from the right. Under the name
        # `text_projection.weight` it is an nn.Linear's weight already, as ComfyUI reads it.
        return name == "projection.weight" and not self.projection.endswith(".weight")
