"""Parses a LoRA's text-encoder keys, as kohya, LyCORIS, ComfyUI, diffusers and PEFT write them.

A key has three parts: a label that says which encoder is meant, the layer's path in transformers, and a role.
"""

import re
from dataclasses import dataclass, field

from hachimi_ray.checkpoint.adapters.lora_forms import FORMS, Form, form_with
from hachimi_ray.checkpoint.configs import Shape
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.family import Family, Slot
from hachimi_ray.families.registry import FAMILIES

PEFT_LABEL = "base_model.model."
BUNDLED = "bundle_emb."  # textual inversions that OneTrainer and A1111 keep inside a LoRA

_WRAPPERS = r"(?:(?:text_model|model|language_model)[._])*"
_LABEL = re.compile(
    r"(?:lora_te|te|text_encoder_?)(?P<number>\d?)[._](?=.)|text_encoders\.(?:(?P<name>\w+)\.)?transformer\."
    # PEFT and LyCORIS save a single model without saying which, so there only the path tells an encoder.
    rf"|(?:base_model\.model\.|lycoris_)(?={_WRAPPERS}(?:encoder[._]|text_projection|final_layer_norm|embed_tokens"
    r"|embeddings[._]|layers[._]\d+[._](?:self_attn|mlp|\w+_layernorm)))"
)
_ROLES = {role: role for form in FORMS for role in form.roles} | {
    "down": r"(lora_down|lora_A(\.\w+)?|((lora|lora_linear_layer)\.)?down)\.weight",
    "up": r"(lora_up|lora_B(\.\w+)?|((lora|lora_linear_layer)\.)?up)\.weight",
    "alpha": "alpha",
    "magnitude": r"dora_scale|lora_magnitude_vector(\.\w+){0,2}",
    "diff": "diff|w_norm",
    "diff_b": "diff_b|b_norm",
}
_ROLE = re.compile(rf"\.(?:{'|'.join(f'(?P<{role}>{pattern})' for role, pattern in _ROLES.items())})\Z")
_UNSUPPORTED = {"oft_": "an OFT adapter", "on_input": "an IA3 adapter", "ia3_": "an IA3 adapter"}
ADAPTER_KEY = re.compile("|".join(["lora", "hada_", "lokr_", "dora_scale", r"\.diff(_b)?$", *_UNSUPPORTED]))
_ON_AN_ENCODER = re.compile(
    r"text_model|text_encoder|lora_te|clip_[lg][._]|resblocks|SelfAttention|DenseReluDense"
    r"|layers[._]\d+[._](?:self_attn|mlp[._](?:fc|gate_proj|up_proj|down_proj))"
)
_NEVER_RUN = ("visual_", "lm_head")  # the parts of Qwen that no prompt passes through
_KOHYAS_T5 = "3"  # kohya numbers T5 as in SD3, whatever the family

# Several families share an encoder, so only the keys of the diffusion model tell their LoRAs apart.
_DENOISERS = {
    r"double_blocks|single_blocks|single_transformer_blocks": ("flux1", "chroma", "flux2-klein"),
    r"joint_blocks": ("sd3",),
    r"transformer_blocks_\d+_(?:img|txt)_m": ("qwen-image",),
    r"transformer_blocks_\d+_attn_add_": ("sd3", "flux1", "chroma", "flux2-klein", "qwen-image"),
    r"transformer_blocks_\d+_attn_to_": ("sd3", "flux1", "chroma", "flux2-klein", "qwen-image", "krea2"),
    r"\d_transformer_blocks_[1-9]": ("sdxl",),
    r"down_blocks_0_attentions|input_blocks_[12]_1_": ("sd15",),
    r"blocks_\d+_ffn_": ("wan",),
    r"layers_\d+_(?:attention|feed_forward)_": ("z-image",),
    r"blocks_\d+_mlp_layer[12]": ("anima",),
    r"blocks_\d+_attn_w[qkvo]_": ("krea2",),
}


@dataclass
class LoraModule:
    """The keys that change the weight or the bias of one layer."""

    label: str
    path: str  # as the keys spell it
    parameter: str  # weight or bias
    keys: dict[str, str] = field(default_factory=dict)  # by role

    @property
    def form(self) -> Form:
        form = form_with(*self.keys)
        assert form is not None, "find_modules refuses such keys"
        return form

    @property
    def key(self) -> str:
        """The one that messages name."""
        return self.keys[self.form.roles[-1]]

    @property
    def flat_name(self) -> str:
        """The parameter's name in transformers' bare model, with underscores for dots, as kohya writes it."""
        path = re.sub(f"^{_WRAPPERS}", "", self.path).replace(".", "_")
        path = re.sub(r"to_(q|k|v|out)_lora$", r"\1_proj", path)  # in diffusers' oldest layout
        return f"{'shared' if path == 'encoder_embed_tokens' else path}_{self.parameter}"

    def may_be_for(self, slot: Slot) -> bool:
        """Whether the label allows this encoder."""
        label = _LABEL.match(self.label + self.path)
        assert label is not None
        if name := label["name"]:  # ComfyUI's, such as t5xxl or qwen25_7b
            return name == slot.kind if slot.is_clip else name.startswith(slot.kind[:5])
        if (number := label["number"]) is None:
            return True
        return int(number or 1) == slot.number or (number, slot.kind) == (_KOHYAS_T5, "t5")

    def shapes(self, file: TensorFile) -> dict[str, Shape]:
        return {role: file.shapes[key] for role, key in self.keys.items()}


def find_modules(file: TensorFile) -> list[LoraModule]:
    """Every text-encoder layer that the file changes. An unsupported key is an error, and is never ignored."""
    if not any(map(ADAPTER_KEY.search, file.shapes)):
        is_inversion = len(file.shapes) <= 2 or any(key == "clip_g" or key.startswith(BUNDLED) for key in file.shapes)
        hint = "a textual inversion, pass it as --embedding" if is_inversion else "a checkpoint, pass it as --model"
        raise CheckpointError(f"{file.name} is not a LoRA: it has no LoRA weights. If it is {hint}.")
    modules: dict[tuple[str, str], LoraModule] = {}
    for key in file.shapes:
        if not (label := _LABEL.match(key)):
            if not key.startswith(("lora_unet_", BUNDLED)) and _ON_AN_ENCODER.search(key):
                raise _unsupported(file, key)
            continue
        if not (named := _ROLE.search(key, label.end())):
            raise _unsupported(file, key)
        parameter, role = ("bias", "diff") if named["diff_b"] else ("weight", str(named.lastgroup))
        module = LoraModule(label[0], key[label.end() : named.start()], parameter)
        keys = modules.setdefault((module.label, module.flat_name), module).keys
        if keys.setdefault(role, key) != key or not form_with(*keys):
            raise two_loras(file, key)
    for module in modules.values():
        if lacking := [role for role in module.form.roles if role not in module.keys]:
            raise CheckpointError(
                f"{file.name} is incomplete: {next(iter(module.keys.values()))} has no {lacking[0]} weight beside it."
            )
    return [module for module in modules.values() if not module.flat_name.startswith(_NEVER_RUN)]


def other_family(file: TensorFile, modules: list[LoraModule], family: Family) -> str | None:
    """The title of the model that the LoRA was trained for, if its keys show that this is not `family`."""
    keys = "\n".join(key for key in file.shapes if not _LABEL.match(key)).replace(".", "_")
    marked = [names for mark, names in _DENOISERS.items() if re.search(mark, keys)]
    for names in marked:
        if (family.refines or family.name) not in names:
            return " or ".join(each.title for each in FAMILIES.values() if each.name in names)
    # kohya numbers the encoders of every model that has several.
    if not marked and len(family.slots) > 1 and any(module.label == "lora_te_" for module in modules):
        return "a model with one text encoder, such as Stable Diffusion 1.5"
    return None


def two_loras(file: TensorFile, key: str) -> CheckpointError:
    return CheckpointError(f"{file.name} holds two LoRAs for one layer ({key}). Save them as separate files.")


def _unsupported(file: TensorFile, key: str) -> CheckpointError:
    siblings = [other for other in file.shapes if other.startswith(key.partition(".")[0])]
    kinds = (kind for mark, kind in _UNSUPPORTED.items() if any(mark in other for other in siblings))
    return CheckpointError(
        f"{file.name} is {next(kinds, 'a kind of adapter')} that is not supported (it holds {key}). The supported "
        "kinds are LoRA, LoHa, LoKr, DoRA and weight differences. Merge it into the checkpoint with its trainer's "
        "tools."
    )
