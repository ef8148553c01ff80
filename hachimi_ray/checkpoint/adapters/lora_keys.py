"""Parses the key names of a LoRA's text-encoder weights, as kohya, diffusers and PEFT write them."""

import re
from dataclasses import dataclass, field

from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.errors import CheckpointError

# A PEFT adapter saved from a single encoder does not name that encoder, so its tower is "".
_TOWERS = {
    "lora_te1_": "clip_l",
    "lora_te2_": "clip_g",
    "lora_te_": "clip_l",
    "text_encoder.": "clip_l",
    "text_encoder_2.": "clip_g",
    "te1.": "clip_l",
    "te2.": "clip_g",
    "text_encoders.clip_l.transformer.": "clip_l",
    "text_encoders.clip_g.transformer.": "clip_g",
    "base_model.model.text_model.": "",
    "base_model.model.encoder.layers.": "",
    "base_model.model.text_projection.": "",
}
_MODULE = re.compile(
    r"(?:layers[._](?P<block>\d+)[._](?:self_attn[._](?:(?P<attn>q|k|v|out)_proj|to_(?P<old>q|k|v|out)_lora)"
    r"|mlp[._](?P<mlp>fc[12]))|text_projection)\.(?P<rest>.+)"
)
_ROLES = {
    "down": re.compile(r"(lora_down|lora_A(\.\w+)?|((lora|lora_linear_layer)\.)?down)\.weight"),
    "up": re.compile(r"(lora_up|lora_B(\.\w+)?|((lora|lora_linear_layer)\.)?up)\.weight"),
    "alpha": re.compile(r"alpha"),
}
_UNSUPPORTED = {
    "hada_": "a LoHa",
    "lokr_": "a LoKr",
    "dora_scale": "a DoRA",
    "magnitude": "a DoRA",
    "oft_": "an OFT adapter",
    "on_input": "an IA3 adapter",
    "ia3_": "an IA3 adapter",
}
_ANY_ADAPTER = re.compile("|".join(["lora", *_UNSUPPORTED]))
_ON_AN_ENCODER = re.compile(r"text_model|text_encoder|^lora_te|clip_[lg][._]|self_attn|resblocks")
BUNDLED = "bundle_emb."  # textual inversions that OneTrainer and A1111 keep inside a LoRA
_OTHER_MODELS = {"double_blocks": "Flux", "single_transformer_blocks": "Flux", "joint_blocks": "Stable Diffusion 3"}


@dataclass
class LoraModule:
    """The keys that change one linear layer."""

    tower: str
    block: int | None
    linear: str  # q, k, v, out, fc1, fc2 or projection
    keys: dict[str, str] = field(default_factory=dict)  # by role: down, up, alpha

    @property
    def tensor(self) -> str:
        if self.block is None:
            return "projection.weight"
        return f"blocks.{self.block}.{'qkv' if self.linear in ('q', 'k', 'v') else self.linear}.weight"

    @property
    def path(self) -> str:
        """The layer's name in transformers, which PEFT's patterns match."""
        if self.block is None:
            return "text_projection"
        layer = f"mlp.{self.linear}" if self.linear.startswith("fc") else f"self_attn.{self.linear}_proj"
        return f"text_model.encoder.layers.{self.block}.{layer}"


def find_modules(file: TensorFile) -> list[LoraModule]:
    """Every text-encoder layer that the file changes. An unsupported key is an error, and is never ignored."""
    if not any(map(_ANY_ADAPTER.search, file.shapes)):
        hint = "Pass it as --embedding" if "clip_g" in file.shapes else "If it is a checkpoint, pass it as --model"
        raise CheckpointError(f"{file.name} is not a LoRA: it has no LoRA weights. {hint}.")
    modules: dict[tuple[str, int | None, str], LoraModule] = {}
    for key in file.shapes:
        if other := next((model for mark, model in _OTHER_MODELS.items() if mark in key), None):
            raise CheckpointError(f"{file.name} is a LoRA for {other}, not for SDXL.")
        tower = next((tower for prefix, tower in _TOWERS.items() if key.startswith(prefix)), None)
        if tower is None:
            if _ON_AN_ENCODER.search(key) and not key.startswith(BUNDLED):
                raise _unsupported(file, key)
            continue
        found = _MODULE.search(key)
        role = found and next((role for role, pattern in _ROLES.items() if pattern.fullmatch(found["rest"])), None)
        if not found or not role:
            raise _unsupported(file, key)
        block = int(found["block"]) if found["block"] else None
        place = (tower, block, found["attn"] or found["old"] or found["mlp"] or "projection")
        if modules.setdefault(place, LoraModule(*place)).keys.setdefault(role, key) != key:
            raise CheckpointError(f"{file.name} holds two LoRAs for one layer ({key}). Save them as separate files.")
    for module in modules.values():
        if lacking := [role for role in ("down", "up") if role not in module.keys]:
            raise CheckpointError(
                f"{file.name} is incomplete: {next(iter(module.keys.values()))} has no {lacking[0]} weight beside it."
            )
    return list(modules.values())


def _unsupported(file: TensorFile, key: str) -> CheckpointError:
    siblings = [other for other in file.shapes if other.startswith(key.partition(".")[0])]
    kinds = (kind for mark, kind in _UNSUPPORTED.items() if any(mark in other for other in siblings))
    return CheckpointError(
        f"{file.name} is {next(kinds, 'a kind of adapter')} that is not supported (it holds {key}). Only plain "
        "LoRAs on the encoders' linear layers are supported. Merge it into the checkpoint with its trainer's tools."
    )
