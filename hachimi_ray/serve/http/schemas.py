"""The request bodies, and the error messages for invalid ones."""

import difflib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hachimi_ray.serve.options import ServeOptions
from hachimi_ray.serve.refusal import Refusal


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_SOME = Field(min_length=1, fail_fast=True)
Texts = Annotated[list[str], _SOME, BeforeValidator(_listed, json_schema_input_type=str | list[str])]
OptionalTexts = Annotated[
    list[str | None], _SOME, BeforeValidator(_listed, json_schema_input_type=str | list[str | None])
]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    def texts(self) -> Iterator[tuple[str, list[str | None]]]:
        """Each field that holds prompts, with its name."""
        return ((name, value) for name, value in self if isinstance(value, list))


class TokenizeRequest(Body):
    prompts: Texts = Field(examples=[["a red fox in the snow"]])
    prompts_2: OptionalTexts | None = Field(
        None, description='For the second encoder, one for each prompt. null or "" means the prompt.', examples=[None]
    )


class EncodeRequest(TokenizeRequest):
    negative_prompts: OptionalTexts | None = Field(
        None,
        description='One for all prompts, or one for each. An item that is null gives zeros; "" is encoded.',
        examples=[["blurry"]],
    )
    outputs: Literal["both", "pooled"] = Field("both", description="pooled leaves out the hidden states.")
    format: Literal["safetensors", "json"] | None = Field(
        None, description="By default safetensors, or JSON if the Accept header asks for application/json."
    )


class EmbeddingsRequest(Body):
    input: Texts = Field(description="Text. Token ids are not accepted.", examples=[["a red fox in the snow"]])
    model: str | None = Field(None, max_length=1024, description="Ignored: a server has one encoder.")
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = Field(None, description="If given, the pooled vector's width.", examples=[None])
    user: str | None = Field(None, description="Accepted for compatibility, and not kept.")


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(schema: type[AnyBody], body: bytes, limits: ServeOptions) -> AnyBody:
    try:
        request = schema.model_validate_json(body)
    except ValidationError as error:
        raise _explain(schema, error) from None
    for name, texts in request.texts():
        if len(texts) > limits.max_prompts:
            message = f"{name} holds {len(texts)} prompts; the limit is {limits.max_prompts}. Send several requests."
            raise Refusal(413, "too_many_prompts", message, param=name)
        for index, text in enumerate(texts):
            if text is not None and len(text) > limits.max_prompt_chars:
                message = f"{name}[{index}] has {len(text)} characters; the limit is {limits.max_prompt_chars}."
                raise Refusal(413, "prompt_too_long", message, param=name)
    return request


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
        return Refusal(422, "invalid_request", f'The body must be a JSON object, such as {{"{fields[0]}": ["a fox"]}}.')
    name = str(problem["loc"][0])[:64]
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name, fields, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The fields are: {', '.join(fields)}."
        return Refusal(422, "unknown_field", f"There is no field {name!r}. {hint}", param=name)
    place = name + "".join(f"[{index}]" for index in problem["loc"][1:])
    cause = {
        "missing": "is missing",
        "too_short": "is empty: give at least one prompt",
        "list_type": "must be a string or a list of strings",
        "string_type": "must be a string" + (" (token ids are not accepted)" if name == "input" else ""),
    }.get(problem["type"], problem["msg"].removeprefix("Input "))
    return Refusal(422, "invalid_request", f"{place} {cause}.", param=name)
