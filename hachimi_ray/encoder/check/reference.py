"""diffusers' `encode_prompt` on transformers' own models, as the reference for our encoders."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.configs import is_t5
from hachimi_ray.checkpoint.formats.folder_layout import MODEL_INDEX, variant_of
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.families.family import KINDS, TOKEN_IDS
from hachimi_ray.quantization.int4 import import_bitsandbytes
from hachimi_ray.text.clip_tokenizer import ROWS
from hachimi_ray.text.windows import ABSENT

Embeddings = tuple[Tensor, ...]

_LANGUAGE_CLASSES = {  # the class for a diffusers folder, and that for the tensors of a loose file
    "t5": ("T5EncoderModel", "T5EncoderModel"),
    "umt5": ("UMT5EncoderModel", "UMT5EncoderModel"),
    "qwen3": ("Qwen3Model", "Qwen3Model"),
    "qwen3_vl": ("Qwen3VLModel", "Qwen3VLTextModel"),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", "Qwen2Model"),  # which is the same on text
}
_READ_BY_DIFFUSERS = "conditioner.embedders."  # the keys of the single files that it can read without a denoiser


class Reference:
    """A pipeline with only its text encoders.

    The libraries themselves read the tokenizers, the textual inversions, and the weights in a folder or a whole
    checkpoint. They are given the tensors of loose files, which they can't read, and those that LoRAs change, because
    diffusers' LoRA loader needs a denoiser and supports fewer formats.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device | str) -> None:
        self._checkpoint = checkpoint
        self.pipeline: Any = None
        self.to(dtype, device)

    @property
    def encoders(self) -> list[Any]:
        return [getattr(self.pipeline, stored.slot.folder()) for stored in self._checkpoint.encoders]

    def to(self, dtype: torch.dtype, device: torch.device | str) -> None:
        """Load the encoders again, since transformers keeps some layers in fp32 only while loading."""
        checkpoint, self.pipeline, self.device = self._checkpoint, None, torch.device(device)
        with loading_with_diffusers(checkpoint.source):
            self.pipeline = _load_pipeline(checkpoint, dtype)
            for stored, encoder in zip(checkpoint.encoders, self.encoders, strict=True):
                _copy_merged_weights(stored, encoder)
                _add_inversions(stored, encoder, self.pipeline)
                if stored.slot.mask_option in checkpoint.family.masks:
                    _mask_padding(encoder, getattr(self.pipeline, stored.slot.folder("tokenizer")))
                encoder.to(self.device)
                if stored.slot.is_clip and stored.slot.normed:  # clip_skip then needs transformers 4's name
                    vars(encoder).setdefault("text_model", encoder)
        if checkpoint.family.language and not checkpoint.language:  # the pipeline asks how to make its rows of zeros
            config = SimpleNamespace(joint_attention_dim=checkpoint.layout.width)
            self.pipeline.transformer = SimpleNamespace(config=config, dtype=dtype)

    @torch.inference_mode()
    def encode(self, prompts: Sequence[str]) -> Embeddings:
        """The family's outputs on the CPU. Trimmed ones are all prompts' real rows, one after another."""
        checkpoint, layout = self._checkpoint, self._checkpoint.layout
        offered = {
            "prompt_2": None,
            "prompt_3": None,
            "device": self.device,
            "num_images_per_prompt": 1,
            "do_classifier_free_guidance": False,
            "prepare_unconditional_embeds": False,
            "max_sequence_length": checkpoint.max_length,
            # It counts back from the pipeline's usual layer, so for SDXL, -1 gives the last one.
            "clip_skip": (checkpoint.family.slots[0].layer or 0) - (checkpoint.encoders[0].slot.layer or 0) or None,
        }
        taken = inspect.signature(self.encode_prompt).parameters
        results = self.encode_prompt(list(prompts), **{k: v for k, v in offered.items() if k in taken})
        text, *rest = (
            each for each in (results.values() if isinstance(results, dict) else results) if each is not None
        )
        if isinstance(text, list):
            text = torch.cat(text)
        elif layout.trimmed:
            masks = [each.bool() for each in rest if each.shape == text.shape[:2]]
            text = text.flatten(2)[masks[0] if masks else text.any(-1)]
        others = rest[: bool(layout.pooled_width)]
        if TOKEN_IDS in layout.outputs:
            ids, mask = rest[-2:]
            others.append(
                pad(ids.where(mask.bool(), ABSENT), (0, layout.max_length - ids.shape[1]), value=ABSENT).int()
            )
        return tuple(output.cpu() for output in (text, *others))

    @property
    def encode_prompt(self) -> Callable[..., Any]:
        """A modular pipeline has it in its text encoder step."""
        if hasattr(self.pipeline, "encode_prompt"):
            return self.pipeline.encode_prompt
        return partial(self.pipeline.blocks.sub_blocks["text_encoder"].encode_prompt, self.pipeline)


def reference_bytes(checkpoint: Checkpoint) -> int:
    """The size of the reference's weights in fp32. They include layers that we never load, such as a vision model."""
    with loading_with_diffusers(checkpoint.source):
        described = [_class_and_config(stored) for stored in checkpoint.encoders]
        with torch.device("meta"):
            return sum(4 * kind(config).num_parameters() for kind, config in described)


def require_chat_template(checkpoint: Checkpoint) -> None:
    """Our templates are built in, but a pipeline may take its own from the tokenizer."""
    language = checkpoint.encoders[-1]
    with loading_with_diffusers(checkpoint.source):
        if (
            checkpoint.family.needs_chat_template
            and not _tokenizer(language.slot.kind, language.tokenizer_folder).chat_template
        ):
            raise InputError(
                f"diffusers needs the tokenizer's chat template, and {language.tokenizer_folder} has none. Copy "
                "chat_template.jinja there from the original model, or give that model as --tokenizer."
            )


@contextlib.contextmanager
def loading_with_diffusers(model: str | Path) -> Iterator[None]:
    _silence_libraries()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except HachimiError:
        raise
    except Exception as error:  # three libraries raise many types of error here
        raise HachimiError(f"diffusers can't load {model}, so there is nothing to compare with: {error}") from error


def _silence_libraries() -> None:
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # otherwise loading may wait for the hub
    with contextlib.suppress(ImportError):
        import_bitsandbytes()  # diffusers' own import would let it request a kernel from the hub
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()


def _load_pipeline(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    import diffusers

    kind, encoders = getattr(diffusers, checkpoint.family.pipeline), checkpoint.encoders
    parts = {each.slot.folder("tokenizer"): _tokenizer(each.slot.kind, each.tokenizer_folder) for each in encoders}
    if id_tokenizer := checkpoint.family.id_tokenizer:
        parts[id_tokenizer[1]] = _tokenizer(id_tokenizer[0], checkpoint.id_tokenizer_folder)
    if issubclass(kind, diffusers.ModularPipeline):
        pipeline = kind()
        pipeline.update_components(**parts, **{stored.slot.folder(): _encoder(stored, dtype) for stored in encoders})
        return pipeline
    parameters = inspect.signature(kind).parameters
    parts = {name: None for name, each in parameters.items() if each.default is each.empty} | parts
    if not all(stored.table.prefix.startswith(_READ_BY_DIFFUSERS) for stored in encoders) or checkpoint.source.is_dir():
        return kind(**parts | {stored.slot.folder(): _encoder(stored, dtype) for stored in encoders})
    # Without the configs that a single file lacks, diffusers would request them from the hub.
    with tempfile.TemporaryDirectory() as configs:
        index: dict[str, object] = {"_class_name": kind.__name__}
        for stored in encoders:
            model, config = _class_and_config(stored)
            config.save_pretrained(Path(configs, name := stored.slot.folder()))
            index[name] = ["transformers", model.__name__]
            del parts[name]
        Path(configs, MODEL_INDEX).write_text(json.dumps(index))
        parts["scheduler"] = diffusers.EulerDiscreteScheduler()
        return kind.from_single_file(
            str(checkpoint.source), config=configs, torch_dtype=dtype, local_files_only=True, **parts
        )


def _tokenizer(kind: str, folder: Path | None) -> Any:
    import tokenizers
    import transformers

    if KINDS[kind].architecture == "clip":
        return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=ROWS)
    if not is_t5(kind):
        return transformers.Qwen2Tokenizer.from_pretrained(folder)
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder)
    # transformers 5 gives every unknown character id 2, which in umT5 is <s> and not <unk>.
    tokenizer.backend_tokenizer.model = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").model
    return tokenizer


def _mask_padding(encoder: Any, tokenizer: Any) -> None:
    """diffusers gives these encoders no mask, so it is added as kohya passes it."""

    def add_mask(module: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        is_token, positions = arguments[0] != tokenizer.pad_token_id, torch.arange(arguments[0].shape[1])
        last = (is_token.cpu() * positions).amax(1, keepdim=True) + (tokenizer.pad_token_id == tokenizer.eos_token_id)
        return arguments, keywords | {"attention_mask": (positions <= last).long().to(is_token.device)}

    encoder.register_forward_pre_hook(add_mask, with_kwargs=True)


def _some_file(stored: StoredEncoder) -> Path:
    return next(iter(stored.table.files.values())).path


def _class_and_config(stored: StoredEncoder) -> tuple[Any, Any]:
    import transformers

    if stored.slot.is_clip:
        name = "CLIPTextModelWithProjection" if stored.slot.pooled == "projected" else "CLIPTextModel"
    else:
        name = _LANGUAGE_CLASSES[stored.slot.kind][not stored.is_in_folder]
    kind = getattr(transformers, name)
    if stored.is_in_folder:
        return kind, kind.config_class.from_pretrained(_some_file(stored).parent)
    return kind, kind.config_class(**stored.config.as_transformers())


def _encoder(stored: StoredEncoder, dtype: torch.dtype) -> Any:
    (kind, config), file = _class_and_config(stored), _some_file(stored)
    if stored.is_in_folder:
        return kind.from_pretrained(file.parent, variant=variant_of(file.name), dtype=dtype)
    table, state = KeyTable(stored.table.architecture, "text_model." * stored.slot.is_clip), dict[str, Tensor]()
    for name in stored.shapes:
        state |= zip(keys := table.keys(name), stored.read_bare(name).chunk(len(keys)), strict=True)
    if stored.slot.pooled == "projected":
        state.setdefault("text_projection.weight", torch.eye(stored.config.width))
    return kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype)


@torch.no_grad()
def _copy_merged_weights(stored: StoredEncoder, encoder: Any) -> None:
    table = KeyTable(stored.table.architecture, "text_model." * hasattr(encoder, "text_model"))
    if not stored.slot.is_clip:
        encoder = getattr(encoder.base_model, "language_model", encoder.base_model)  # without any vision model
    for name in {name for lora in stored.loras for kind, name in lora.updates if kind == stored.slot.kind}:
        for key, part in zip(keys := table.keys(name), stored.read(name).chunk(len(keys)), strict=True):
            # Replace the tensor instead of copying into it, since it may be memory-mapped from the file.
            parameter = encoder.get_parameter(key)
            parameter.data = part[: len(parameter)].to(parameter.dtype, copy=True)  # without inversions


def _add_inversions(stored: StoredEncoder, encoder: Any, pipeline: Any) -> None:
    from diffusers.loaders import TextualInversionLoaderMixin

    tokenizer, loader = getattr(pipeline, stored.slot.folder("tokenizer")), pipeline
    if stored.inversions and not isinstance(pipeline, TextualInversionLoaderMixin):  # as SD3's is not
        loader, embed = TextualInversionLoaderMixin(), partial(type(pipeline)._get_clip_prompt_embeds, pipeline)
        loader.components, loader.hf_device_map = {}, None
        pipeline._get_clip_prompt_embeds = lambda prompt, **rest: embed(
            loader.maybe_convert_prompt(prompt, tokenizer), **rest
        )
    for inversion in stored.inversions:
        parts = inversion.read(stored.slot.kind).chunk(len(inversion.tokens))
        for token, vectors in zip(inversion.tokens, parts, strict=True):
            # diffusers finds a token's later vectors only if the token is lower case, here and in the prompt.
            loader.load_textual_inversion(vectors, token.lower(), tokenizer, encoder)
        # Otherwise transformers pools at the highest id, which is now the new token's.
        getattr(encoder, "text_model", encoder).eos_token_id = tokenizer.eos_token_id
