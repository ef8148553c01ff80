"""Which model, layer and LoRAs a request asks for, in its fields and in A1111's `<lora:name:scale>` tags."""

import asyncio

from hachimi_ray.serve.http.exchange import Exchange
from hachimi_ray.serve.http.schemas import MAX_LORAS, EmbeddingsRequest, EncodeRequest, TokenizeRequest
from hachimi_ray.serve.models.catalog import Catalog, Variant
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.dialects.a1111 import A1111, lora_tags

_INLINE_CHARS = 16_000  # more text could hold enough tags to stall the event loop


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
    if catalog.loras.folder and (dialect or model.windower.dialect.name) == A1111.name:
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
