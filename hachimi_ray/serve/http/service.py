"""What each route does with a valid request. It does not depend on Ray."""

import asyncio
import base64
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from pydantic_core import to_json
from starlette.responses import Response

from hachimi_ray.conditioning import Scattered, numbered
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.encoder.request import Request, plan_request, plan_windows
from hachimi_ray.families.family import POOLED, TEXT
from hachimi_ray.families.registry import recorded_name
from hachimi_ray.serve.batching.batcher import Answer, Batcher
from hachimi_ray.serve.batching.queue import Encoded
from hachimi_ray.serve.batching.tokenizing import TokenizerQueues
from hachimi_ray.serve.http.bodies import (
    Body,
    CompareRequest,
    EmbeddingsRequest,
    EncodeRequest,
    TokenizeRequest,
    given_windows,
    requested_variant,
)
from hachimi_ray.serve.http.gate import Exchange, RequestMemory
from hachimi_ray.serve.http.replies import Streamed, as_json, as_safetensors, buffered_bytes
from hachimi_ray.serve.metrics import Metrics
from hachimi_ray.serve.models import weights
from hachimi_ray.serve.models.catalog import Catalog, Variant
from hachimi_ray.serve.models.loaded import Load, LoadedModels
from hachimi_ray.serve.options import MIB, ServeOptions
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.windows import ABSENT, Windower, Windows

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# Tokenizing up to this many characters takes less time than handing them to a thread.
INLINE_CHARS = 2000
# The same goes for applying weights to this many windows.
INLINE_WINDOWS = 4


class Service:
    def __init__(
        self, specs: Mapping[str, EncoderSpec], load: Load, options: ServeOptions, replica: str, deployed: float = 0
    ) -> None:
        """`specs` has the models by name, as of the time `deployed`. The first is the default, and is loaded now."""
        self.options, self.replica, self.metrics = options, replica, Metrics()
        self.catalog = Catalog(specs, options, deployed)
        self.loaded = LoadedModels(self.catalog.first, load, options, self.metrics)
        self.batcher = Batcher(self.loaded, options, self.metrics)
        self._tokenizers = TokenizerQueues(options, self.metrics)
        self.memory = RequestMemory(options.requests_mb * MIB)
        self.metrics.request_bytes.set_function(lambda: self.memory.size)
        self._one_weighting_at_a_time = asyncio.Lock()
        # Without this, tokenizing would take half the time of a reply from the cache.
        self._remembered_plan = functools.lru_cache(1024)(plan_request)

    async def require_ready(self) -> None:
        """Refuse unless the default model can be served. Whoever asks needs no key, and so is not told the cause."""
        if self.batcher.failure:
            raise Refusal(503, "device_failed", "This replica is being replaced.", headers={"Retry-After": "1"})
        try:
            if not self.loaded.has_worked(model := await self.catalog.model(None)):
                await self.batcher.try_out(model)
        except Refusal as refusal:
            message = "The default model can't be served. A request for it is told why."
            raise Refusal(503, refusal.code, message, headers={"Retry-After": "1"}) from None

    async def encode(self, body: EncodeRequest, exchange: Exchange, wants_json: bool) -> Response:
        variant = await requested_variant(self.catalog, body, exchange)
        spec, zeros = variant.model.spec, variant.model.zeros
        plan, notices = await self._plan(body, variant)
        if pooled_only := body.outputs == "pooled":
            _require_pooled(spec, param="outputs")
            plan, zeros = plan.first_windows(), {POOLED: zeros[POOLED]}
        separate = body.padding == "own"
        size = len(plan.sides) * (sum(plan.lengths()) if separate else plan.longest * len(plan.windows))
        _limit_windows(size, self.options.max_reply_windows, padded=not separate)
        weighted = len(plan.weights)
        copies = weighted * variant.model.zeros[TEXT].nbytes
        buffers = buffered_bytes(size * sum(output.nbytes for output in zeros.values()))
        # Cached windows count too, because this reply keeps them alive after the cache has let them go.
        exchange.hold(variant.model.encoded_bytes(plan.ids, pooled_only=pooled_only) + copies + buffers)
        answer = await self.batcher.encode(variant, plan.ids, pooled_only=pooled_only)
        if plan.negatives_truncated:
            limit = spec.layout.tokens * variant.windower.dialect.window_limit(spec.options.max_windows)
            clip = " (75 for its CLIP)" if spec.layout.max_length and spec.layout.pooled_width else ""
            notices.append(f"A negative prompt was cut at {limit} tokens{clip}, this server's limit.")
        facts, headers = self._describe(variant, plan.truncated, notices, answer)
        wants_json = body.format == "json" if body.format else wants_json

        def reply() -> Streamed:
            tensors = {"windows": Scattered(plan.windows.shape, [plan.windows.astype(np.int32)])}
            encoded = answer.windows
            tensors |= numbered(plan.answer_each(encoded, zeros)) if separate else plan.answer(encoded, zeros)
            return (as_json if wants_json else as_safetensors)(tensors, facts, headers)

        if weighted <= INLINE_WINDOWS:
            return reply()
        async with self._one_weighting_at_a_time:
            return await asyncio.to_thread(reply)

    async def embeddings(self, body: EmbeddingsRequest, exchange: Exchange) -> Response:
        variant = await requested_variant(self.catalog, body, exchange)
        _require_pooled(variant.model.spec)
        width = variant.model.spec.layout.pooled_width
        if body.dimensions not in (None, width):
            message = f"dimensions must be {width} or absent: CLIP's vectors cannot be shortened."
            raise Refusal(422, "invalid_request", message, param="dimensions")
        windows, notices = await self._prepare(body, variant, lambda windower: windower(body.input))
        cut = windows.truncated | (windows.counts > 1)
        if cut.any() and not body.truncate:
            message = (
                f"input[{cut.argmax()}] is longer than the pooled vector covers, which is at most 75 tokens. "
                'Shorten it, or send "truncate": true to use only its beginning.'
            )
            raise Refusal(400, "context_length_exceeded", message, param="input")
        firsts = windows.ids[np.cumsum(windows.counts) - windows.counts]
        exchange.hold(variant.model.encoded_bytes(firsts, pooled_only=True))
        answer = await self.batcher.encode(variant, firsts, pooled_only=True)
        facts, headers = self._describe(variant, cut, notices, answer)

        def embedding(window: Encoded) -> str | list[float]:
            vector = window[POOLED].astype("<f4")
            return base64.b64encode(vector.data).decode() if body.encoding_format == "base64" else vector.tolist()

        tokens = int(windows.tokens.sum())
        reply = {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": embedding(window)}
                for index, window in enumerate(answer.windows)
            ],
            "model": self.catalog.public_id(variant.model.name),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return _json_reply(reply | facts, headers, exchange)

    async def tokenize(self, body: TokenizeRequest, exchange: Exchange) -> Response:
        variant = await requested_variant(self.catalog, body, exchange)
        spec, prompts, seconds = variant.model.spec, body.prompts, body.prompts_2
        if seconds is not None:
            if len(seconds) not in (1, len(prompts)):
                message = (
                    f"prompts_2 has {len(seconds)} items for {len(prompts)} prompts: give one for all, or one each."
                )
                raise Refusal(422, "invalid_request", message, param="prompts_2")
            seconds = seconds * (len(prompts) // len(seconds))
        windows, notices = await self._prepare(body, variant, lambda windower: windower(prompts, seconds))
        # Any request may choose a dialect that keeps every window, so only --max-windows itself lifts the limit.
        limit = max(self.options.max_reply_windows, len(prompts) * (spec.options.max_windows or 1))
        _limit_windows(len(windows.ids), limit, padded=False)
        results = _tokenized(prompts, windows, spec.family.id_rows)
        reply = {"identity": variant.identity, "prompts": results, "notices": notices}
        return _json_reply(reply, {}, exchange)

    async def compare(self, body: CompareRequest, exchange: Exchange) -> dict[str, Any]:
        exchange.model = self.catalog.known(body.model)
        model = await self.catalog.model(exchange.model)
        return {"identity": model.spec.identity, "difference": await weights.difference(model, body.tensors)}

    async def sentencepiece(self, name: str | None, exchange: Exchange) -> Response:
        exchange.model = self.catalog.known(name)
        content = await weights.sentencepiece(await self.catalog.model(exchange.model))
        exchange.hold(buffered_bytes(len(content)))  # all replies share the content itself
        return Streamed([content], len(content), "application/octet-stream", {})

    async def _plan(self, body: EncodeRequest, variant: Variant) -> tuple[Request, list[str]]:
        if ids := body.input_ids:
            negatives = body.negative_prompts
            return await self._prepare(body, variant, lambda w: plan_windows(w, given_windows(ids, variant), negatives))
        fields = [field and tuple(field) for field in (body.prompts, body.prompts_2, body.negative_prompts)]
        planner: Callable[..., Request] = self._remembered_plan if _chars(body) <= INLINE_CHARS else plan_request
        return await self._prepare(body, variant, lambda windower: planner(windower, *fields))

    async def _prepare(
        self, body: Body, variant: Variant, tokenize: Callable[[Windower], Result]
    ) -> tuple[Result, list[str]]:
        """Tokenize without blocking other requests, and warn about prompt syntax that is treated as plain text."""
        texts = [text for _, field in body.texts() for text in field if text is not None]
        if self.options.log_prompts:
            logger.info("Prompts: %r", texts)

        def work(windower: Windower) -> tuple[Result, list[str]]:
            result, notice = tokenize(windower), windower.dialect.notice(texts)
            return result, [notice] if notice else []

        windower, chars = variant.windower, _chars(body)
        return work(windower) if chars <= INLINE_CHARS else await self._tokenizers.run(work, windower, chars)

    def _describe(
        self, variant: Variant, cut: np.ndarray, notices: list[str], answer: Answer
    ) -> tuple[dict[str, Any], dict[str, str]]:
        truncated = np.flatnonzero(cut).tolist()
        self.metrics.truncated.inc(len(truncated))
        headers = {
            "X-Encoder-Identity": variant.identity,
            "X-Model-Identity": variant.model.spec.identity,
            "X-Truncated": ",".join(map(str, truncated)),
            "X-Cached-Windows": str(answer.cached),
            "X-Queue-Ms": f"{1000 * answer.queue_seconds:.2f}",
            "X-Compute-Ms": f"{1000 * answer.compute_seconds:.2f}",
            "X-Replica": self.replica,
        }
        facts: dict[str, Any] = {"identity": variant.identity, "truncated": truncated, "notices": notices}
        if family := recorded_name(variant.model.spec.family):
            facts["family"] = family
        if max_length := variant.model.spec.layout.max_length:
            facts["max_length"] = max_length
        return facts, headers


def _json_reply(reply: dict[str, Any], headers: Mapping[str, str], exchange: Exchange) -> Streamed:
    """Streamed, because one that is sent whole would wait for its reader in a buffer that nothing counts."""
    content = to_json(reply)
    exchange.hold(len(content) + buffered_bytes(len(content)))
    return Streamed([content], len(content), "application/json", headers)


def _require_pooled(spec: EncoderSpec, param: str | None = None) -> None:
    if POOLED not in spec.layout.outputs:
        message = (
            f"This server's {spec.family.name} model has no pooled vector. "
            "Get text_embeds from /v1/encode, without `outputs`."
        )
        raise Refusal(422, "invalid_request", message, param=param)


def _limit_windows(windows: int, limit: int, *, padded: bool) -> None:
    if windows > limit:
        request = "Padded to its longest prompt, this request" if padded else "This request"
        message = f"{request} is {windows} windows; the limit is {limit}. Send fewer prompts at once."
        raise Refusal(413, "reply_too_large", message)


def _tokenized(prompts: list[str], windows: Windows, encoders: tuple[str, ...]) -> list[dict[str, Any]]:
    def by_encoder(values: np.ndarray) -> dict[str, Any]:  # [windows, encoders, length]
        return dict(zip(encoders, values.swapaxes(0, 1).tolist(), strict=True))

    def given_ids(ids: np.ndarray) -> dict[str, Any]:
        return {name: [window[window != ABSENT].tolist() for window in ids[:, n]] for n, name in enumerate(encoders)}

    results = []
    for row, end in enumerate(np.cumsum(windows.counts)):
        own, truncated = slice(end - windows.counts[row], end), bool(windows.cut[row] >= 0)
        result = {
            "tokens": int(windows.tokens[row]),
            "windows": int(windows.counts[row]),
            "truncated": truncated,
            "lost_text": prompts[row][windows.cut[row] :] if truncated else "",
            "ids": given_ids(windows.ids[own]),
        }
        if windows.weights is not None and (windows.weights[own] != 1).any():
            result["weights"] = by_encoder(windows.weights[own])
        results.append(result)
    return results


def _chars(body: Body) -> int:
    """The work of tokenizing, in characters. Each prompt has an overhead, and a single second prompt is repeated."""
    sizes = {name: sum(len(text or "") + 100 for text in field) for name, field in body.texts()}
    if isinstance(body, EncodeRequest | TokenizeRequest) and body.prompts_2 and len(body.prompts_2) == 1:
        sizes["prompts_2"] *= len(body.prompts or ())
    if isinstance(body, EncodeRequest) and body.input_ids:
        sizes["input_ids"] = 100 * sum(len(prompt[0]) for prompt in body.input_ids)
    return sum(sizes.values())
