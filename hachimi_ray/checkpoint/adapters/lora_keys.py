"""Parses a LoRA's text-encoder keys, as kohya, LyCORIS, ComfyUI, diffusers and PEFT write them."""

import re
from dataclasses import dataclass, field

from hachimi_ray.checkpoint.adapters.lora_forms import FORMS, Form, form_with
from hachimi_ray.checkpoint.configs import Shape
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
_OUTSIDE_BLOCKS = {
    "text_projection": "projection",
    "final_layer_norm": "final_norm",
    "token_embedding": "token_embedding",
    "position_embedding": "position_embedding",
}
_MODULE = re.compile(
    r"(?:layers[._](?P<block>\d+)[._](?:self_attn[._](?:(?P<attn>q|k|v|out)_proj|to_(?P<old>q|k|v|out)_lora)"
    rf"|mlp[._](?P<mlp>fc[12])|layer_(?P<norm>norm[12]))|(?P<outside>{'|'.join(_OUTSIDE_BLOCKS)}))\.(?P<rest>.+)"
)
_ROLES = {role: role for form in FORMS for role in form.roles} | {
    "down": r"(lora_down|lora_A(\.\w+)?|((lora|lora_linear_layer)\.)?down)\.weight",
    "up": r"(lora_up|lora_B(\.\w+)?|((lora|lora_linear_layer)\.)?up)\.weight",
    "alpha": "alpha",
    "magnitude": r"dora_scale|lora_magnitude_vector(\.\w+){0,2}",
    "diff": "diff|w_norm",
    "diff_b": "diff_b|b_norm",
}
_ROLE = re.compile("|".join(f"(?P<{role}>{pattern})" for role, pattern in _ROLES.items()))
_UNSUPPORTED = {"oft_": "an OFT adapter", "on_input": "an IA3 adapter", "ia3_": "an IA3 adapter"}
ADAPTER_KEY = re.compile("|".join(["lora", "hada_", "lokr_", "dora_scale", r"\.diff(_b)?$", *_UNSUPPORTED]))
_ON_AN_ENCODER = (
    "text_model",
    "text_encoder",
    "lora_te",
    "clip_l.",
    "clip_l_",
    "clip_g.",
    "clip_g_",
    "self_attn",
    "resblocks",
)
BUNDLED = "bundle_emb."  # textual inversions that OneTrainer and A1111 keep inside a LoRA
_OTHER_MODELS = {"double_blocks": "Flux", "single_transformer_blocks": "Flux", "joint_blocks": "Stable Diffusion 3"}


@dataclass
class LoraModule:
    """The keys that change the weight or the bias of one layer."""

    tower: str
    block: int | None
    layer: str  # q, k, v, out, fc1, fc2, norm1 or norm2, or a value of _OUTSIDE_BLOCKS
    parameter: str  # weight or bias
    keys: dict[str, str] = field(default_factory=dict)  # by role

    @property
    def form(self) -> Form:
        form = form_with(*self.keys)
        assert form is not None, "find_modules refuses such keys"
        return form

    @property
    def is_fused(self) -> bool:
        """Whether the layer is one third of our tensor."""
        return self.layer in ("q", "k", "v")

    @property
    def tensor(self) -> str:
        name = f"{'qkv' if self.is_fused else self.layer}.{self.parameter}"
        return name if self.block is None else f"blocks.{self.block}.{name}"

    @property
    def path(self) -> str:
        """A linear layer's name in transformers, which PEFT's patterns match."""
        if self.block is None:
            return "text_projection"
        layer = f"mlp.{self.layer}" if self.layer.startswith("fc") else f"self_attn.{self.layer}_proj"
        return f"text_model.encoder.layers.{self.block}.{layer}"

    def shapes(self, file: TensorFile) -> dict[str, Shape]:
        return {role: file.shapes[key] for role, key in self.keys.items()}


def find_modules(file: TensorFile) -> list[LoraModule]:
    """Every text-encoder layer that the file changes. An unsupported key is an error, and is never ignored."""
    if not any(map(ADAPTER_KEY.search, file.shapes)):
        is_inversion = len(file.shapes) <= 2 or any(key == "clip_g" or key.startswith(BUNDLED) for key in file.shapes)
        hint = "a textual inversion, pass it as --embedding" if is_inversion else "a checkpoint, pass it as --model"
        raise CheckpointError(f"{file.name} is not a LoRA: it has no LoRA weights. If it is {hint}.")
    modules: dict[tuple[str, int | None, str, str], LoraModule] = {}
    prefixes, known = tuple(_TOWERS), (*_TOWERS, BUNDLED)
    # Most keys are the UNet's, and a server reads them for every new LoRA, so they are searched as one text.
    others = "\n".join(key for key in file.shapes if not key.startswith(known))
    for mark, model in _OTHER_MODELS.items():
        if mark in others:
            raise CheckpointError(f"{file.name} is a LoRA for {model}, not for SDXL.")
    for mark in _ON_AN_ENCODER:
        if mark in others:
            raise _unsupported(file, next(key for key in others.split("\n") if mark in key))
    for key in (key for key in file.shapes if key.startswith(prefixes)):
        found = _MODULE.search(key)
        named = found and _ROLE.fullmatch(found["rest"])
        if not found or not named:
            raise _unsupported(file, key)
        tower = next(tower for prefix, tower in _TOWERS.items() if key.startswith(prefix))
        layer = found["attn"] or found["old"] or found["mlp"] or found["norm"] or _OUTSIDE_BLOCKS[found["outside"]]
        parameter, role = ("bias", "diff") if named["diff_b"] else ("weight", str(named.lastgroup))
        place = (tower, int(found["block"]) if found["block"] else None, layer, parameter)
        keys = modules.setdefault(place, LoraModule(*place)).keys
        if keys.setdefault(role, key) != key or not form_with(*keys):
            raise CheckpointError(f"{file.name} holds two LoRAs for one layer ({key}). Save them as separate files.")
    for module in modules.values():
        if lacking := [role for role in module.form.roles if role not in module.keys]:
            raise CheckpointError(
                f"{file.name} is incomplete: {next(iter(module.keys.values()))} has no {lacking[0]} weight beside it."
            )
    return list(modules.values())


def _unsupported(file: TensorFile, key: str) -> CheckpointError:
    siblings = [other for other in file.shapes if other.startswith(key.partition(".")[0])]
    kinds = (kind for mark, kind in _UNSUPPORTED.items() if any(mark in other for other in siblings))
    return CheckpointError(
        f"{file.name} is {next(kinds, 'a kind of adapter')} that is not supported (it holds {key}). The supported "
        "kinds are LoRA, LoHa, LoKr, DoRA and weight differences. Merge it into the checkpoint with its trainer's "
        "tools."
    )
