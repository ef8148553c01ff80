"""Makes a `Family` of a `Blueprint`. Every family but SDXL is one, and runs on the same readers and models.

The light distribution has this module but no checkpoint readers or models, so the functions import what they need.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hachimi_ray.families.family import POOLED, TEXT, Family, Layout, Outputs, PipelineKwargs, Tensors
from hachimi_ray.text.dialects.kohya import KOHYA_FOR_OTHERS
from hachimi_ray.text.dialects.plain import PLAIN_FOR_OTHERS

if TYPE_CHECKING:
    from torch import Tensor

    from hachimi_ray.checkpoint.blueprint import Blueprint, Encoded
    from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet
    from hachimi_ray.checkpoint.fetch.hub import Snapshot
    from hachimi_ray.checkpoint.fetch.locate import Fetched
    from hachimi_ray.options import ModelOptions
    from hachimi_ray.text.dialects.dialect import Dialect, Loras
    from hachimi_ray.text.windows import Windower


def family_from(
    name: str,
    blueprint: Blueprint,
    outputs: Callable[[EncoderSet], Outputs],
    pipeline_kwargs: PipelineKwargs,
    *,
    dtype: str = "float16",
    needs_negative: bool = True,
) -> Family:
    """`outputs` gives the shapes of what `blueprint.join` returns."""
    own = ("max_length", "quantize") if blueprint.language_kind else ("layer", "max_windows")
    has_clip = "clip_l" in blueprint.encoders  # the dialects differ in how CLIP's text is read
    return Family(
        name=name,
        encoders=blueprint.encoders,
        recognizes=partial(_recognizes, blueprint),
        open=partial(_open, blueprint),
        vet=partial(_vet, blueprint),
        layout=partial(_layout, outputs, dtype),
        windower=_windower,
        pipeline_kwargs=pipeline_kwargs,
        needs_negative=needs_negative,
        options=("tokenizer", "encoder_file", *own),
        dialects=("plain", "kohya") if has_clip else ("plain",),
        dialect_windower=_kohya_windower if has_clip else None,
    )


def language_alone(encoded: Encoded) -> tuple[Tensor]:
    """The `join` of a family whose only encoder is a language model."""
    assert encoded.language is not None
    return (encoded.language,)


def language_outputs(checkpoint: EncoderSet) -> Outputs:
    return {TEXT: (checkpoint.max_length, checkpoint.widths[-1])}


def both_sides(
    prompts: Tensors, negatives: Tensors | None, named: Callable[[Tensors], dict[str, Any]]
) -> dict[str, Any]:
    """diffusers names each argument for the negative prompts after that for the prompts."""
    return named(prompts) | {
        f"negative_{name}": value for name, value in (named(negatives) if negatives else {}).items()
    }


def kwargs_with_pooled(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    return both_sides(
        prompts, negatives, lambda side: {"prompt_embeds": side[TEXT], "pooled_prompt_embeds": side[POOLED]}
    )


def _recognizes(blueprint: Blueprint, model: Fetched) -> bool:
    from hachimi_ray.checkpoint.matching import recognizes

    return recognizes(blueprint, model)


def _vet(blueprint: Blueprint, model: Fetched, named_files: Sequence[str]) -> None:
    from hachimi_ray.checkpoint.matching import refuse_other_size

    refuse_other_size(blueprint, model, named_files)


def _open(blueprint: Blueprint, model: Fetched, options: ModelOptions, snapshots: Sequence[Snapshot]) -> EncoderSet:
    from hachimi_ray.checkpoint.encoders.encoder_set import open_encoder_set

    return open_encoder_set(blueprint, model, options, snapshots)


def _layout(outputs: Callable[[EncoderSet], Outputs], dtype: str, checkpoint: EncoderSet) -> Layout:
    from hachimi_ray.text.clip import ROWS, WINDOW_TOKENS
    from hachimi_ray.text.language_windows import window_shape

    blueprint, length, shapes = checkpoint.blueprint, checkpoint.max_length, outputs(checkpoint)
    if not blueprint.language_kind:
        return Layout((len(blueprint.encoders), ROWS), WINDOW_TOKENS, checkpoint.widths, shapes)
    template, tokenizer = blueprint.template, checkpoint.tokenizer
    return Layout(
        ids=window_shape(len(blueprint.encoders) - 1, template, length),
        tokens=length - tokenizer.overhead(template) if tokenizer else WINDOW_TOKENS,
        widths=checkpoint.widths,
        outputs=shapes,
        max_length=length,
        trimmed=not template.attends_to_padding,
        dtype=dtype,
    )


def _windower(checkpoint: EncoderSet, max_windows: int, dialect: Dialect = PLAIN_FOR_OTHERS) -> Windower:
    from hachimi_ray.text.clip_dialects import RepairingWindower
    from hachimi_ray.text.clip_windows import ClipWindower
    from hachimi_ray.text.language_windows import LanguageWindower

    blueprint, tokenizers = checkpoint.blueprint, checkpoint.clip.tokenizers if checkpoint.clip else ()
    clip = [
        RepairingWindower([data], dialect, max_windows) if dialect.repair else ClipWindower([data], max_windows)
        for data in tokenizers
    ]
    if not blueprint.language_kind:
        (windower,) = clip
        windower.dialect = dialect
        return windower
    second = blueprint.encoders.index(blueprint.second_prompt) if blueprint.second_prompt else None
    template = replace(blueprint.template, clean=dialect.t5_text or blueprint.template.clean)
    return LanguageWindower(clip, checkpoint.tokenizer, template, checkpoint.max_length, second, dialect)


def _kohya_windower(checkpoint: EncoderSet, dialect: Dialect, max_windows: int, loras: Loras) -> Windower:
    return _windower(checkpoint, max_windows, KOHYA_FOR_OTHERS)
