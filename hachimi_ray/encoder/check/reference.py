"""diffusers' `encode_prompt` on transformers' own models, as the reference for every family but SDXL."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hachimi_ray.checkpoint.blueprint import Blueprint
from hachimi_ray.checkpoint.configs import tensor_shapes
from hachimi_ray.checkpoint.encoders.config import T5_KINDS
from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet
from hachimi_ray.checkpoint.stored import LanguageKeys, StoredLanguageModel
from hachimi_ray.checkpoint.formats.folder_layout import variant_of
from hachimi_ray.checkpoint.formats.stored_tower import StoredTower
from hachimi_ray.checkpoint.keys import Naming
from hachimi_ray.encoder.check.diffusers_reference import clip_config, loading_with_diffusers
from hachimi_ray.errors import InputError

Embeddings = tuple[Tensor, ...]
_Stored = StoredTower | StoredLanguageModel


def _sd15(pipeline: Any, prompts: list[str], device: torch.device, checkpoint: EncoderSet) -> Embeddings:
    skip = -checkpoint.identity_parts["layer"] - 1 or None
    vars(pipeline.text_encoder).setdefault("text_model", pipeline.text_encoder)  # clip_skip needs transformers 4's name
    return pipeline.encode_prompt(prompts, device, 1, False, clip_skip=skip)[:1]


def _sd3(pipeline: Any, prompts: list[str], device: torch.device, checkpoint: EncoderSet) -> Embeddings:
    arguments = {"do_classifier_free_guidance": False, "max_sequence_length": checkpoint.max_length}
    return pipeline.encode_prompt(prompts, None, None, device, **arguments)[::2]


def _flux1(pipeline: Any, prompts: list[str], device: torch.device, checkpoint: EncoderSet) -> Embeddings:
    return pipeline.encode_prompt(prompts, None, device, max_sequence_length=checkpoint.max_length)[:2]


def _wan(pipeline: Any, prompts: list[str], device: torch.device, checkpoint: EncoderSet) -> Embeddings:
    text, _ = pipeline.encode_prompt(prompts, None, False, max_sequence_length=checkpoint.max_length, device=device)
    return (text[text.any(-1)],)


def _z_image(pipeline: Any, prompts: list[str], device: torch.device, checkpoint: EncoderSet) -> Embeddings:
    return (torch.cat(pipeline.encode_prompt(prompts, device, False, max_sequence_length=checkpoint.max_length)[0]),)


def _qwen_image(pipeline: Any, prompts: list[str], device: torch.device, checkpoint: EncoderSet) -> Embeddings:
    text, mask = pipeline.encode_prompt(prompts, device, max_sequence_length=checkpoint.max_length)
    return (text.flatten(0, 1) if mask is None else text[mask.bool()],)


class _Pipeline(NamedTuple):
    name: str
    encode: Callable[[Any, list[str], torch.device, EncoderSet], Embeddings]
    unused: tuple[str, ...] = ("transformer",)  # beside the VAE and the scheduler
    needs_chat_template: bool = False


_PIPELINES = {
    "sd15": _Pipeline("StableDiffusionPipeline", _sd15, ("unet", "safety_checker", "feature_extractor")),
    "sd3": _Pipeline("StableDiffusion3Pipeline", _sd3),
    "flux1": _Pipeline("FluxPipeline", _flux1),
    "wan": _Pipeline("WanPipeline", _wan),
    "z-image": _Pipeline("ZImagePipeline", _z_image, needs_chat_template=True),
    "qwen-image": _Pipeline("QwenImagePipeline", _qwen_image),
}
_MODELS = {  # the class for a diffusers folder, and that for the tensors of a loose file
    "t5": ("T5EncoderModel", "T5EncoderModel"),
    "umt5": ("UMT5EncoderModel", "UMT5EncoderModel"),
    "qwen3": ("Qwen3Model", "Qwen3Model"),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", "Qwen2Model"),  # which is the same on text
}


class FamilyReference:
    """A pipeline with only its text encoders.

    transformers reads a diffusers folder itself. It can't read loose files, so it is given their tensors.
    """

    def __init__(self, checkpoint: EncoderSet, dtype: torch.dtype, device: torch.device | str) -> None:
        self._checkpoint, self._recipe = checkpoint, _PIPELINES[checkpoint.family or ""]
        self.pipeline: Any = None
        self.to(dtype, device)

    def to(self, dtype: torch.dtype, device: torch.device | str) -> None:
        """Load the encoders again, since transformers keeps some layers in fp32 only while loading."""
        self.pipeline, self.device = None, torch.device(device)
        with loading_with_diffusers(self._checkpoint.source):
            import diffusers

            parts = dict.fromkeys(("vae", "scheduler", *self._recipe.unused)) | _components(self._checkpoint, dtype)
            self.pipeline = getattr(diffusers, self._recipe.name)(**parts)
        if self._checkpoint.blueprint.language_kind and not self._checkpoint.language:
            self.pipeline.transformer = _WithoutT5(dtype)
        self.pipeline.to(self.device)

    @torch.inference_mode()
    def encode(self, prompts: Sequence[str]) -> Embeddings:
        """The family's outputs on the CPU. Trimmed ones are all prompts' real rows, one after another."""
        outputs = self._recipe.encode(self.pipeline, list(prompts), self.device, self._checkpoint)
        return tuple(output.cpu() for output in outputs)


class _WithoutT5:
    """SD3's pipeline asks its transformer for the width of the zeros."""

    class config:
        joint_attention_dim = 4096

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype


def reference_bytes(checkpoint: EncoderSet) -> int:
    """The size of the reference's weights in fp32. They include layers that we never load, such as a vision model."""
    with loading_with_diffusers(checkpoint.source):
        described = [_class_and_config(stored, checkpoint.blueprint) for stored in checkpoint.stored.values()]
        with torch.device("meta"):
            return sum(4 * kind(config).num_parameters() for kind, config in described)


def require_chat_template(checkpoint: EncoderSet) -> None:
    """Our templates are built in, but a pipeline may take its own from the tokenizer."""
    if not _PIPELINES[checkpoint.family or ""].needs_chat_template:
        return
    ((kind, folder),) = checkpoint.tokenizer_folders.items()
    with loading_with_diffusers(checkpoint.source):
        if not _language_tokenizer(kind, folder).chat_template:
            raise InputError(
                f"diffusers needs the tokenizer's chat template, and {folder} has none. Copy chat_template.jinja "
                "there from the original model, or give that model as --tokenizer."
            )


def _components(checkpoint: EncoderSet, dtype: torch.dtype) -> dict[str, Any]:
    import transformers

    blueprint = checkpoint.blueprint
    parts: dict[str, Any] = {}
    for kind in blueprint.encoders:
        encoder = tokenizer = None
        if isinstance(stored := checkpoint.stored.get(kind), StoredTower):
            encoder = _encoder(stored, blueprint, dtype)
            tokenizer = transformers.CLIPTokenizer.from_pretrained(
                checkpoint.tokenizer_folders[kind], model_max_length=77
            )
        elif stored:
            encoder = _encoder(stored, blueprint, dtype)
            tokenizer = _language_tokenizer(kind, checkpoint.tokenizer_folders[kind])
        parts |= {blueprint.folder(kind): encoder, blueprint.folder(kind, "tokenizer"): tokenizer}
    return parts


def _language_tokenizer(kind: str, folder: Path) -> Any:
    import tokenizers
    import transformers

    if kind not in T5_KINDS:
        return transformers.Qwen2Tokenizer.from_pretrained(folder)
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder)
    # transformers 5 gives every unknown character id 2, which in umT5 is <s> and not <unk>.
    tokenizer.backend_tokenizer.model = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model
    return tokenizer


def _file_in_folder(stored: _Stored) -> Path | None:
    """One of the encoder's files, or None if its tensors are not those of a diffusers folder."""
    if any(stored.origin == each.name for each in stored.files.values()):
        return None
    return next(iter(stored.files.values())).path


def _class_and_config(stored: _Stored, blueprint: Blueprint) -> tuple[Any, Any]:
    import transformers

    file = _file_in_folder(stored)
    if isinstance(stored, StoredTower):
        kind = transformers.CLIPTextModelWithProjection if blueprint.clip_projected else transformers.CLIPTextModel
        return kind, kind.config_class.from_pretrained(file.parent) if file else clip_config(stored.config)
    for_folder, for_tensors = (getattr(transformers, name) for name in _MODELS[stored.config.kind])
    if file:
        return for_folder, for_folder.config_class.from_pretrained(file.parent)
    return for_tensors, for_tensors.config_class(**stored.config.as_transformers())


def _encoder(stored: _Stored, blueprint: Blueprint, dtype: torch.dtype) -> Any:
    kind, config = _class_and_config(stored, blueprint)
    if file := _file_in_folder(stored):
        return kind.from_pretrained(file.parent, variant=variant_of(file.name), dtype=dtype)
    state: dict[str, Tensor] = {}
    if isinstance(stored, StoredTower):
        naming = Naming("transformers", "text_model.", "text_projection.weight")
        for own in tensor_shapes(stored.config, stored.config.layers):
            keys = naming.file_keys(own)
            state |= zip(keys, stored.read(own).chunk(len(keys)), strict=True)
    else:
        names = LanguageKeys("t5" if stored.config.kind in T5_KINDS else "qwen", "", {})
        state = {names.key(name): stored.read(name) for name in stored.config.tensor_shapes(blueprint.penultimate)}
    return kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype)
