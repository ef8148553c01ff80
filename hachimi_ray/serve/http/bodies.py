"""The request bodies: their schemas, the variant and the token ids that they ask for, and the errors in them."""

import asyncio
import difflib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hachimi_ray.options import DIALECTS
from hachimi_ray.serve.http.gate import Exchange
from hachimi_ray.serve.models.catalog import Catalog, Variant
from hachimi_ray.serve.models.weights import MOST_VALUES
from hachimi_ray.serve.options import ServeOptions
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.dialects.a1111 import A1111, A1111_NO_NORM, lora_tags
from hachimi_ray.text.windows import ABSENT, MASKED, Windower, Windows

MAX_LORAS = 16
_MOST_TENSORS = 4096
_TEXT_FIELDS = ("prompts", "prompts_2", "negative_prompts", "input")
_SHAPES = {
    "input_ids": "Token ids are nested by prompt, encoder and window.",
    "tensors": 'Give an object such as {"KEY": {"shape": [768], "values": [0.5, 1.25]}}.',
    "loras": 'Give a list such as [{"name": "ink", "scale": 0.8}].',
}
_STRUCTURE_CAUSES = {
    "missing": "is missing",
    "extra_forbidden": "is not a field",
    "too_short": "is empty",
    "too_long": "holds too many items",
}
_INLINE_CHARS = 16_000  # more text could hold enough tags to stall the event loop


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_SOME = Field(min_length=1, fail_fast=True)
Texts = Annotated[list[str], _SOME, BeforeValidator(_listed, json_schema_input_type=str | list[str])]
OptionalTexts = Annotated[
    list[str | None], _SOME, BeforeValidator(_listed, json_schema_input_type=str | list[str | None])
]
Name = Annotated[str, Field(max_length=1024)]
_Window = Annotated[list[Annotated[int, Field(ge=MASKED, lt=2**31)]], Field(fail_fast=True)]
InputIds = Annotated[list[Annotated[list[Annotated[list[_Window], _SOME]], _SOME]], _SOME]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    def texts(self) -> Iterator[tuple[str, list[str | None]]]:
        """Each field that holds prompts, with its name."""
        return ((name, value) for name in _TEXT_FIELDS if (value := vars(self).get(name)))


class Lora(BaseModel):
    model_config = Body.model_config

    name: Name = Field(description="The name of a file in --lora-dir, without its extension.")
    scale: float = Field(1.0, allow_inf_nan=False)


class VariantRequest(Body):
    """The fields that choose the encoder, and how text is read."""

    model: Name | None = Field(None, description="A name from /v1/models.", examples=[None])
    dialect: Literal[DIALECTS] | None = Field(  # type: ignore[valid-type]
        None, description="Whose prompt syntax to read. By default, the server's --dialect.", examples=[None]
    )
    layer: int | None = Field(
        None, le=-1, description="The hidden layer to return. By default, the server's --layer.", examples=[None]
    )
    loras: Annotated[list[Lora], Field(max_length=MAX_LORAS, fail_fast=True)] | None = Field(
        None, description="LoRAs to add to the model.", examples=[None]
    )


_PROMPTS_2 = Field(
    None, description='For the second encoder, one for each prompt. null or "" means the prompt.', examples=[None]
)


class TokenizeRequest(VariantRequest):
    prompts: Texts = Field(examples=[["a red fox in the snow"]])
    prompts_2: OptionalTexts | None = _PROMPTS_2


class EncodeRequest(VariantRequest):
    prompts: Texts | None = Field(
        None, description="Required, unless there are input_ids.", examples=[["a red fox in the snow"]]
    )
    prompts_2: OptionalTexts | None = _PROMPTS_2
    input_ids: InputIds | None = Field(
        None, description="Token ids in place of prompts, nested by prompt, encoder and window.", examples=[None]
    )
    negative_prompts: OptionalTexts | None = Field(
        None,
        description='One for all prompts, or one for each. For plain SDXL, null gives zeros and "" is encoded.',
        examples=[["blurry"]],
    )
    outputs: Literal["both", "pooled"] = Field("both", description="pooled leaves out the hidden states.")
    padding: Literal["longest", "own"] = Field(
        "longest", description="own returns each prompt as if it had been sent alone: text_embeds.0, text_embeds.1, ..."
    )
    format: Literal["safetensors", "json"] | None = Field(
        None, description="By default safetensors, or JSON if the Accept header asks for application/json."
    )


class EmbeddingsRequest(Body):
    input: Texts = Field(description="Text. Token ids are not accepted.", examples=[["a red fox in the snow"]])
    model: Name | None = Field(None, description="A name from /v1/models. A server with one model accepts any.")
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = Field(None, description="If given, the pooled vector's width.", examples=[None])
    truncate: bool = Field(False, description="Cut an input that is too long for the vector, instead of refusing it.")
    user: str | None = Field(None, description="Accepted for compatibility, and not kept.")


class TensorStart(BaseModel):
    model_config = Body.model_config

    shape: list[int] = Field(min_length=1, max_length=8)
    values: list[Annotated[float, Field(ge=-1e38, le=1e38)]] = Field(
        min_length=1, max_length=MOST_VALUES, description="The tensor's first values, in row-major order."
    )
    quantized: bool = Field(False, description="Whether they were decoded from codes and scales.")


class CompareRequest(Body):
    model: Name | None = Field(None, description="A name from /v1/models.", examples=[None])
    tensors: dict[Name, TensorStart] = Field(max_length=_MOST_TENSORS, description="By their keys in a checkpoint.")


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(schema: type[AnyBody], body: bytes, limits: ServeOptions) -> AnyBody:
    try:
        request = schema.model_validate_json(body)
    except ValidationError as error:
        raise _explain(schema, error) from None
    if isinstance(request, EncodeRequest):
        _require_prompts_or_ids(request)
        _limit_prompts("input_ids", len(request.input_ids or ()), limits)
    for name, texts in request.texts():
        _limit_prompts(name, len(texts), limits)
        for index, text in enumerate(texts):
            if text is not None and len(text) > limits.max_prompt_chars:
                message = f"{name}[{index}] has {len(text)} characters; the limit is {limits.max_prompt_chars}."
                raise Refusal(413, "prompt_too_long", message, param=name)
    return request


def _require_prompts_or_ids(request: EncodeRequest) -> None:
    if request.input_ids is None and request.prompts is None:
        cause = "must be a string or a list of strings" if "prompts" in request.model_fields_set else "is missing"
        raise Refusal(422, "invalid_request", f"prompts {cause}.", param="prompts")
    if request.input_ids is not None and (request.prompts or request.prompts_2):
        message = "input_ids replaces prompts and prompts_2: send either text or ids."
        raise Refusal(422, "invalid_request", message, param="input_ids")


def _limit_prompts(name: str, count: int, limits: ServeOptions) -> None:
    if count > limits.max_prompts:
        message = f"{name} holds {count} prompts; the limit is {limits.max_prompts}. Send several requests."
        raise Refusal(413, "too_many_prompts", message, param=name)


def _explain(schema: type[Body], error: ValidationError) -> Refusal:
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    # A misspelt field is reported as both unknown and missing. The first is the real cause.
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    if problem["type"] == "json_invalid":
        cause = problem["msg"].removeprefix("Invalid JSON: ")
        if "recursion" in cause:
            cause = "it is nested too deeply"
        elif "hex escape" in cause:
            cause = f"invalid Unicode ({cause})"
        return Refusal(400, "invalid_json", f"The body is not valid JSON in UTF-8: {cause}.")
    fields = list(schema.model_fields)
    if not problem["loc"]:
        example = "".join([f', such as {{"{name}": ["a fox"]}}' for name in _TEXT_FIELDS if name in fields][:1])
        return Refusal(422, "invalid_request", f"The body must be a JSON object{example}.")
    name = str(problem["loc"][0])[:64]
    place = name + "".join(f"[{at}]" if isinstance(at, int) else f".{at[:64]}" for at in problem["loc"][1:])
    if name in _SHAPES and name in fields:
        causes = _STRUCTURE_CAUSES | ({"too_long": f"holds more than {MAX_LORAS} LoRAs"} if name == "loras" else {})
        cause = causes.get(problem["type"], problem["msg"].removeprefix("Input "))
        return Refusal(422, "invalid_request", f"{place} {cause}. {_SHAPES[name]}", param=name)
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name, fields, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The fields are: {', '.join(fields)}."
        return Refusal(422, "unknown_field", f"There is no field {name!r}. {hint}", param=name)
    cause = {
        "missing": "is missing",
        "too_short": "is empty: give at least one prompt",
        "list_type": "must be a string or a list of strings",
        "string_type": "must be a string" + (" (token ids are not accepted)" if name == "input" else ""),
    }.get(problem["type"], problem["msg"].removeprefix("Input "))
    return Refusal(422, "invalid_request", f"{place} {cause}.", param=name)


async def requested_variant(
    catalog: Catalog, body: EncodeRequest | TokenizeRequest | EmbeddingsRequest, exchange: Exchange
) -> Variant:
    if isinstance(body, EmbeddingsRequest):
        # OpenAI's clients must send some model's name.
        name, prompts = body.model if len(catalog.names) > 1 else None, body.input
        dialect, layer, loras = None, None, []
    else:
        name, prompts = body.model, body.prompts or []
        dialect, layer, loras = body.dialect, body.layer, [(lora.name, lora.scale) for lora in body.loras or ()]
    exchange.model = catalog.known(name)
    model = await catalog.model(exchange.model)
    if catalog.loras.folder and (dialect or model.windower.dialect.name) in (A1111.name, A1111_NO_NORM.name):
        arguments = prompts, {*model.checkpoint.lora_scales, *dict(loras)}
        is_short = sum(map(len, prompts)) <= _INLINE_CHARS
        loras += _tagged(*arguments) if is_short else await asyncio.to_thread(_tagged, *arguments)
        if len(loras) > MAX_LORAS:
            message = f"This request asks for {len(loras)} LoRAs; the limit is {MAX_LORAS}."
            raise Refusal(422, "invalid_request", message, param="loras")
    return await catalog.variant(model, dialect, layer, loras)


def _tagged(prompts: list[str], loaded: set[str]) -> list[tuple[str, float]]:
    """The LoRAs that tags name and that are not loaded anyway."""
    first = None
    for index, prompt in enumerate(prompts):
        tags = sorted(tag for tag in lora_tags(prompt) if tag[0] not in loaded)
        if first is not None and tags != first:
            raise Refusal(
                422,
                "invalid_request",
                f"Prompts 0 and {index} have different <lora:...> tags, but LoRAs apply to a whole request. "
                "Send them in separate requests.",
                param="prompts",
            )
        first = tags
        if len(tags) > MAX_LORAS:
            break
    return first or []


def given_windows(input_ids: list[list[list[list[int]]]], variant: Variant) -> Windows:
    """`input_ids` is nested by prompt, encoder and window."""
    spec, windower = variant.model.spec, variant.windower
    encoders = spec.family.id_rows
    prompts = []
    for row, prompt in enumerate(input_ids):
        if len(prompt) != len(encoders):
            names = ", ".join(encoders)
            raise _invalid_ids(
                f"[{row}] has ids for {len(prompt)} encoder(s), but the model has {len(encoders)}: {names}"
            )
        if len(counts := {len(windows) for windows in prompt}) > 1:
            raise _invalid_ids(
                f"[{row}] has {min(counts)} window(s) for one encoder and {max(counts)} for another. "
                "Add empty windows to the shorter one"
            )
        if spec.layout.max_length and counts != {1}:
            raise _invalid_ids(f"[{row}] has {max(counts)} windows, but a prompt of a {spec.family.name} model has one")
        ids = np.full((len(prompt[0]), *windower.empty.shape), ABSENT, np.int32)  # [windows, encoders, length]
        for encoder, windows in enumerate(prompt):
            for number, window in enumerate(windows):
                if problem := _fault(windower, encoder, window):
                    raise _invalid_ids(f"[{row}][{encoder}][{number}] {problem}")
                ids[number, encoder, : len(window)] = window
        prompts.append(ids)
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    # Padding is not told apart from text, so `tokens` is the most that the windows can hold.
    return Windows(np.concatenate(prompts), lengths, lengths * spec.layout.tokens, np.full_like(lengths, -1))


def _fault(windower: Windower, encoder: int, ids: list[int]) -> str | None:
    padding = ids[next((n for n, id_ in enumerate(ids) if id_ < 0), len(ids)) :]
    if padding and (MASKED not in windower.empty[encoder] or set(padding) != {MASKED} or padding == ids):
        return f"has a negative id. Only an encoder that masks its padding takes {MASKED}, after the prompt's ids"
    return windower.fault(encoder, ids)


def _invalid_ids(problem: str) -> Refusal:
    return Refusal(422, "invalid_request", f"input_ids{problem}.", param="input_ids")
