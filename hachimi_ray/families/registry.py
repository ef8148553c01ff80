"""The table of families, and how stores and replies name one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.families import pipeline_kwargs
from hachimi_ray.families.family import POOLED, TEXT, Family, Layout, Slot
from hachimi_ray.text.clip_tokenizer import ROWS, WINDOW_TOKENS
from hachimi_ray.text.dialects.dialect import BASIC_PLAIN, clean_for_wan, or_empty
from hachimi_ray.text.dialects.kohya import BASIC_KOHYA
from hachimi_ray.text.dialects.registry import DIALECTS
from hachimi_ray.text.language import Template

_PADDED = Template(padding="attended")
_T5_MASK, _CLIP_MASK = "apply_t5_attn_mask", "apply_lg_attn_mask"
_USER, _ASSISTANT = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
_QWEN_IMAGE_SYSTEM = (  # the model was trained with exactly these words
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n"
)
_QWEN_IMAGE = Template(_QWEN_IMAGE_SYSTEM + _USER, _ASSISTANT, dropped=34)
_WITHOUT_THINKING = Template(_USER, _ASSISTANT + "<think>\n\n</think>\n\n", padding="masked")
_KREA_LAYERS = tuple(range(2, 36, 3))

SDXL = Family(
    name="sdxl",
    title="SDXL",
    slots=(
        Slot("clip_l", -2, prefix="conditioner.embedders.0.transformer."),
        Slot("clip_g", -2, pooled="projected", reads_prompt_2=True, number=2, prefix="conditioner.embedders.1.model."),
    ),
    is_recorded=False,
    pipelines=r"StableDiffusionXL\w*Pipeline",
    is_assumed=True,
    dialects=DIALECTS,
    pipeline="StableDiffusionXLPipeline",
    pipeline_kwargs=pipeline_kwargs.as_stored,
    default_negative=None,
)
_TABLE = (
    SDXL,
    replace(
        SDXL,
        name="sdxl-refiner",
        title="SDXL's refiner",
        slots=(Slot("clip_g", -2, pooled="projected", number=2, prefix="conditioner.embedders.0.model."),),
        refines="sdxl",
        pipeline="StableDiffusionXLImg2ImgPipeline",
        pipeline_kwargs=pipeline_kwargs.last_encoder,
        default_negative="",
    ),
    Family(
        name="sd15",
        title="Stable Diffusion 1.5",
        slots=(Slot("clip_l", normed=True, prefix="cond_stage_model.transformer."),),
        pipelines=r"StableDiffusion(ControlNet)?(PAG)?(Img2Img|Inpaint|InstructPix2Pix)?Pipeline",
        dialects=tuple(replace(each, negative=or_empty) for each in DIALECTS),  # no tool gives it zeros
        pipeline="StableDiffusionPipeline",
        pipeline_kwargs=pipeline_kwargs.as_stored,
    ),
    Family(
        name="sd3",
        title="Stable Diffusion 3",
        slots=(
            Slot("clip_l", -2, pooled="projected", mask_option=_CLIP_MASK),
            Slot("clip_g", -2, pooled="projected", mask_option=_CLIP_MASK, reads_prompt_2=True, number=2),
            Slot("t5", normed=True, template=_PADDED, mask_option=_T5_MASK, optional=True, number=3),
        ),
        max_length=256,
        pipelines=r"StableDiffusion3\w*Pipeline",
        mark="joint_blocks.",
        dialects=(BASIC_PLAIN, BASIC_KOHYA),
        pipeline="StableDiffusion3Pipeline",
        pipeline_kwargs=pipeline_kwargs.as_stored,
    ),
    Family(
        name="flux1",
        title="FLUX.1",
        slots=(
            Slot("clip_l", None, pooled="raw"),
            Slot("t5", normed=True, template=_PADDED, mask_option=_T5_MASK, reads_prompt_2=True, number=2),
        ),
        max_length=512,
        unguided_length=256,
        pipelines=r"Flux(Control|ControlNet|Fill|Kontext)?(Img2Img|Inpaint)?Pipeline",
        mark="double_blocks.",
        dialects=(BASIC_PLAIN, BASIC_KOHYA),
        pipeline="FluxPipeline",
        pipeline_kwargs=pipeline_kwargs.as_stored,
        needs_negative=False,
    ),
    Family(
        name="wan",
        title="Wan",
        slots=(Slot("umt5", normed=True, template=Template(clean=clean_for_wan)),),
        max_length=512,
        pipelines=r"Wan\w*Pipeline",
        mark="head.modulation",
        telling_file="models_t5_umt5-xxl-enc-bf16.pth",
        owns_encoder=True,
        dialects=(BASIC_PLAIN,),
        pipeline="WanPipeline",
        pipeline_kwargs=pipeline_kwargs.padded,
    ),
    Family(
        name="z-image",
        title="Z-Image",
        slots=(Slot("qwen3", -2, template=Template(_USER, _ASSISTANT)),),
        max_length=512,
        dtype="float32",  # no norm follows that layer, so nothing keeps its values within fp16's range
        pipelines=r"ZImage(ControlNet)?(Img2Img|Inpaint)?Pipeline|ZImageTransformer2DModel",
        mark="cap_pad_token",
        dialects=(BASIC_PLAIN,),
        pipeline="ZImagePipeline",
        pipeline_kwargs=pipeline_kwargs.listed,
        needs_chat_template=True,
    ),
    Family(
        name="qwen-image",
        title="Qwen-Image",
        slots=(Slot("qwen2_5_vl", normed=True, template=_QWEN_IMAGE),),
        max_length=512,
        longest=1024,
        pipelines=r"QwenImage(ControlNet)?(Img2Img|Inpaint)?Pipeline",
        mark="txt_norm.",
        owns_encoder=True,
        dialects=(BASIC_PLAIN,),
        pipeline="QwenImagePipeline",
        pipeline_kwargs=pipeline_kwargs.masked,
        needs_negative=False,
    ),
    Family(
        name="flux2-klein",
        title="FLUX.2 klein",
        slots=(Slot("qwen3", layers=(9, 18, 27), template=_WITHOUT_THINKING, widths=(2560, 4096)),),
        max_length=512,
        dtype="float32",
        pipelines=r"Flux2Klein\w*Pipeline|Flux2Transformer2DModel",
        mark="double_stream_modulation_img.",
        dialects=(BASIC_PLAIN,),
        pipeline="Flux2KleinPipeline",
        pipeline_kwargs=pipeline_kwargs.as_stored,
        needs_chat_template=True,
    ),
    Family(
        name="krea2",
        title="Krea 2",
        slots=(Slot("qwen3_vl", layers=_KREA_LAYERS, template=replace(_QWEN_IMAGE, keeps_after=True)),),
        max_length=512,
        dtype="float32",
        pipelines=r"Krea2\w+",
        mark="txtfusion.",
        layers_setting="text_encoder_select_layers",
        dialects=(BASIC_PLAIN,),
        pipeline="Krea2Pipeline",
        pipeline_kwargs=partial(pipeline_kwargs.by_layer, len(_KREA_LAYERS)),
    ),
    Family(
        name="anima",
        title="Anima",
        slots=(Slot("qwen3", normed=True, widths=(1024,)),),
        id_tokenizer=("t5", "t5_tokenizer"),
        max_length=512,
        pipelines="AnimaPipeline",
        mark="llm_adapter.",
        dialects=(BASIC_PLAIN, BASIC_KOHYA),
        pipeline="AnimaModularPipeline",
        pipeline_kwargs=pipeline_kwargs.with_token_ids,
    ),
    Family(
        name="chroma",
        title="Chroma",
        slots=(Slot("t5", normed=True, template=Template(kept_padding=1), mask_option=_T5_MASK),),
        max_length=512,
        pipelines=r"Chroma\w+",
        mark="distilled_guidance_layer.",
        dialects=(BASIC_PLAIN, BASIC_KOHYA),
        pipeline="ChromaPipeline",
        pipeline_kwargs=pipeline_kwargs.with_attention_mask,
    ),
)
FAMILIES = {family.name: family for family in _TABLE}
DEFAULT_FAMILY = SDXL  # that of the default model

# The fields of a layout that a record has only if they are set.
_OPTIONAL_FIELDS = ("max_length", "trimmed", "dtype", "kept_padding")


def family_named(name: str | None, *, refiner: bool = False) -> Family:
    """The family with this name, where None means the default one. With `refiner`, the family of its refiner."""
    if (name := name or DEFAULT_FAMILY.name) not in FAMILIES:
        raise HachimiError(f"This release does not know the model family {name!r}. Upgrade hachimi-ray.")
    if not refiner or FAMILIES[name].refines:
        return FAMILIES[name]
    for family in FAMILIES.values():
        if family.refines == name:
            return family
    raise InputError(f"A {name} model has no refiner. Leave refiner=True out.")


def unrecorded_family(encoders: int) -> Family:
    """The family of a store or a quantized folder that names none, by its number of encoders."""
    return family_named(None, refiner=encoders < len(DEFAULT_FAMILY.slots))


def recorded_name(family: Family) -> str | None:
    return family.name if family.is_recorded else None


def family_record(family: Family, layout: Layout) -> dict[str, Any] | None:
    """What a manifest says about the family, as JSON. It is enough to read the store without knowing the family."""
    if not family.is_recorded:
        return None
    outputs = [{"name": name, "shape": list(shape)} for name, shape in layout.outputs.items()]
    optional = {name: value for name in _OPTIONAL_FIELDS if (value := getattr(layout, name)) != getattr(Layout, name)}
    return {"name": family.name, "ids": list(layout.ids), "tokens": layout.tokens, "outputs": outputs} | optional


def read_family_record(
    record: Mapping[str, Any] | None, widths: Sequence[int], pooled_width: int
) -> tuple[str, Layout]:
    """The name of a store's family, and its layout."""
    if record is None:
        shapes = {TEXT: (ROWS, sum(widths)), POOLED: (pooled_width,)}
        return unrecorded_family(len(widths)).name, Layout((len(widths), ROWS), WINDOW_TOKENS, tuple(widths), shapes)
    outputs = {output["name"]: tuple(output["shape"]) for output in record["outputs"]}
    optional = {name: record[name] for name in _OPTIONAL_FIELDS if name in record}
    return record["name"], Layout(tuple(record["ids"]), record["tokens"], tuple(widths), outputs, **optional)
