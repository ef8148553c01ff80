"""Loads the same files with diffusers' own code, as the reference for our encoder."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hachimi_ray.checkpoint.clip import ClipCheckpoint
from hachimi_ray.checkpoint.configs import TowerConfig
from hachimi_ray.checkpoint.formats.folder_layout import ENCODER_FOLDERS, MODEL_INDEX, TOKENIZER_FOLDERS
from hachimi_ray.checkpoint.formats.loose_files import holds_loose_files, read_loose_files
from hachimi_ray.checkpoint.keys import Naming
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.registry import open_checkpoint
from hachimi_ray.location import redact
from hachimi_ray.options import ModelOptions
from hachimi_ray.quantization.int4 import import_bitsandbytes

_CLASSES = {"clip_l": "CLIPTextModel", "clip_g": "CLIPTextModelWithProjection"}


class DiffusersReference:
    """An SDXL pipeline without the UNet and the VAE.

    diffusers loads the model, the tokenizers and the textual inversions itself. LoRAs are the exception: we copy in
    the merged weights, because diffusers' LoRA loader needs a UNet and supports fewer file formats.
    """

    def __init__(self, options: ModelOptions, dtype: torch.dtype, device: torch.device | str) -> None:
        checkpoint = open_checkpoint(options)
        bare = open_checkpoint(replace(options, embedding=(), lora=())) if options.embedding else checkpoint
        assert isinstance(checkpoint, ClipCheckpoint) and isinstance(bare, ClipCheckpoint)
        # diffusers takes layer -(clip_skip + 2), so a clip_skip of -1 gives the last one.
        self._clip_skip = -checkpoint.layer - 2 or None
        with loading_with_diffusers(redact(options.model)):
            self.pipeline = _load_pipeline(bare, dtype)
            self.encoders = [getattr(self.pipeline, name) for name in ENCODER_FOLDERS[-len(checkpoint.towers) :]]
            if checkpoint.lora_files:
                self._copy_weights(checkpoint)
            self._add_inversions(checkpoint)
        self.to(dtype, device)

    def to(self, dtype: torch.dtype, device: torch.device | str) -> None:
        self.device = torch.device(device)
        for encoder in self.encoders:
            encoder.to(device=device, dtype=dtype)

    @torch.inference_mode()
    def encode(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """`encode_prompt`'s text [B, 77, D] and pooled [B, P], on the CPU."""
        text, _, pooled, _ = self.pipeline.encode_prompt(
            list(prompts), device=self.device, do_classifier_free_guidance=False, clip_skip=self._clip_skip
        )
        return text.cpu(), pooled.cpu()

    def _add_inversions(self, checkpoint: ClipCheckpoint) -> None:
        towers = checkpoint.towers
        for inversion in checkpoint.inversions:
            for tower, encoder, name in zip(towers, self.encoders, TOKENIZER_FOLDERS[-len(towers) :], strict=True):
                tokenizer = getattr(self.pipeline, name)
                parts = inversion.read(tower.name).chunk(len(inversion.tokens))
                for token, vectors in zip(inversion.tokens, parts, strict=True):
                    # diffusers finds a token's later vectors only if the token is lower case, here and in the prompt.
                    self.pipeline.load_textual_inversion(vectors, token.lower(), tokenizer, encoder)
                # Otherwise transformers pools at the highest id, which is now the new token's.
                getattr(encoder, "text_model", encoder).eos_token_id = tokenizer.eos_token_id

    @torch.no_grad()
    def _copy_weights(self, checkpoint: ClipCheckpoint) -> None:
        for i, encoder in enumerate(self.encoders):
            naming = Naming("transformers", "text_model." * hasattr(encoder, "text_model"), "text_projection.weight")
            weights = checkpoint.weights(i)
            for name in weights:
                keys = naming.file_keys(name)
                for key, part in zip(keys, weights[name].chunk(len(keys)), strict=True):
                    # Replace the tensor instead of copying into it, since it may be memory-mapped from the file.
                    parameter = encoder.get_parameter(key)
                    parameter.data = part[: len(parameter)].to(parameter.dtype, copy=True)  # without inversions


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


def _load_pipeline(checkpoint: ClipCheckpoint, dtype: torch.dtype) -> Any:
    import diffusers
    import transformers

    model, tokenizers, towers = checkpoint.source, checkpoint.tokenizer_source, checkpoint.towers
    kind = diffusers.StableDiffusionXLPipeline if len(towers) == 2 else diffusers.StableDiffusionXLImg2ImgPipeline
    parts: dict[str, Any] = {"unet": None, "vae": None, "scheduler": diffusers.EulerDiscreteScheduler()}
    if len(towers) == 1:
        parts |= {"text_encoder": None, "tokenizer": None}
    for name in TOKENIZER_FOLDERS[-len(towers) :]:
        parts[name] = transformers.CLIPTokenizer.from_pretrained(_part(tokenizers, name), model_max_length=77)

    with tempfile.TemporaryDirectory() as config:
        _write_config(Path(config), kind.__name__, towers)
        if not model.is_dir():
            return kind.from_single_file(str(model), config=config, torch_dtype=dtype, local_files_only=True, **parts)
        if holds_loose_files(model):
            model = _link_loose_files(model, Path(config))
        for name, tower in zip(ENCODER_FOLDERS[-len(towers) :], towers, strict=True):
            loader = getattr(transformers, _CLASSES[tower.name])
            parts[name] = loader.from_pretrained(_part(model, name), variant=checkpoint.variant, dtype=dtype)
        return kind(**parts)


def _link_loose_files(model: Path, folder: Path) -> Path:
    """Put the files where a diffusers folder has them."""
    for name, tower in zip(ENCODER_FOLDERS, read_loose_files(model, str(model)), strict=True):
        # transformers would fill the tensors that it can't find with random values.
        if tower.naming.dialect != "transformers" or (tower.config.projection and "." not in tower.naming.projection):
            raise ValueError(f"{tower.origin} has OpenCLIP's key names")
        (folder / name / "model.safetensors").symlink_to(tower.origin)
    return folder


def _part(root: Path, name: str) -> Path:
    # Some refiner folders store their only encoder without the "_2" suffix.
    return root / name if (root / name).exists() else root / name.removesuffix("_2")


def _write_config(folder: Path, pipeline: str, towers: Sequence[TowerConfig]) -> None:
    """Write the configs that a single file lacks. Without them, diffusers would request them from the hub."""
    index: dict[str, object] = {"_class_name": pipeline}
    for name, tower in zip(ENCODER_FOLDERS[-len(towers) :], towers, strict=True):
        index[name] = ["transformers", _CLASSES[tower.name]]
        clip_config(tower).save_pretrained(folder / name)
    (folder / MODEL_INDEX).write_text(json.dumps(index))


def clip_config(tower: TowerConfig) -> Any:
    from transformers import CLIPTextConfig

    return CLIPTextConfig(
        vocab_size=tower.vocab,
        hidden_size=tower.width,
        intermediate_size=tower.mlp_width,
        num_hidden_layers=tower.layers,
        num_attention_heads=tower.heads,
        hidden_act=tower.activation,
        projection_dim=tower.projection or tower.width,
        bos_token_id=0,  # as in SDXL's own configs
        eos_token_id=2,
    )
