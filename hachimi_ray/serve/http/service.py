"""What each route does with a valid request. It does not depend on Ray."""

import base64
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from pydantic_core import to_json
from starlette.responses import Response

import hachimi_ray
from hachimi_ray.actor import EncoderActor
from hachimi_ray.conditioning import Scattered
from hachimi_ray.encoder.request import Request, plan_request
from hachimi_ray.families.family import POOLED
from hachimi_ray.families.registry import recorded_name
from hachimi_ray.serve.batching.batcher import Answer, Batcher
from hachimi_ray.serve.batching.cache import Encoded
from hachimi_ray.serve.batching.tokenizing import TokenizerQueues
from hachimi_ray.serve.http.replies import as_json, as_safetensors
from hachimi_ray.serve.http.schemas import Body, EmbeddingsRequest, EncodeRequest, TokenizeRequest
from hachimi_ray.serve.metrics import Metrics
from hachimi_ray.serve.options import MIB, ServeOptions
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.windows import Windower

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# Tokenizing up to this many characters takes less time than handing them to a thread.
INLINE_CHARS = 2000


class Service:
    def __init__(self, actor: EncoderActor, options: ServeOptions, replica: str) -> None:
        self.options, self.replica, self.metrics = options, replica, Metrics()
        self._actor, self._spec, self._windower = actor, actor.spec, actor.engine.windower
        # On a GPU, one batch is copied out while the next computes.
        lanes = 2 if actor.engine.device.type == "cuda" else 1
        empty = self._windower.empty
        self.batcher = Batcher(actor.encode, empty, actor.engine.batch_size, lanes, options, self.metrics)
        self._zeros = {name: np.zeros(shape, np.float16) for name, shape in self._spec.layout.outputs.items()}
        self._family = {"family": name} if (name := recorded_name(self._spec.family)) else {}
        self._tokenizers = TokenizerQueues(self._windower, options, self.metrics)
        # Without this, tokenizing would take half the time of a reply from the cache.
        self._remembered_plan = functools.lru_cache(1024)(plan_request)

    async def encode(self, body: EncodeRequest, wants_json: bool) -> Response:
        fields = [field and tuple(field) for field in (body.prompts, body.prompts_2, body.negative_prompts)]
        planner: Callable[..., Request] = self._remembered_plan if _chars(body) <= INLINE_CHARS else plan_request
        plan, notices = await self._prepare(body, lambda windower: planner(windower, *fields))
        zeros = self._zeros
        if body.outputs == "pooled":
            self._require_pooled(param="outputs")
            plan, zeros = plan.first_windows(), {POOLED: zeros[POOLED]}
        padded = plan.longest * sum(map(len, plan.sides.values()))
        if padded > self.options.max_reply_windows:
            raise Refusal(
                413,
                "reply_too_large",
                f"Padded to its longest prompt, this request is {padded} windows; the limit is "
                f"{self.options.max_reply_windows}. Send fewer prompts at once.",
            )
        answer = await self.batcher.encode(plan.ids)
        tensors = {"windows": Scattered(plan.windows.shape, [plan.windows.astype(np.int32)])}
        tensors |= plan.answer(answer.windows, zeros)
        if plan.negatives_truncated:
            notices.append(f"A negative prompt was cut at {self._spec.max_tokens} tokens, this server's limit.")
        facts, headers = self._describe(plan.truncated, notices, answer)
        wants_json = body.format == "json" if body.format else wants_json
        return (as_json if wants_json else as_safetensors)(tensors, facts, headers)

    async def embeddings(self, body: EmbeddingsRequest) -> Response:
        self._require_pooled()
        width = self._spec.layout.pooled_width
        if body.dimensions not in (None, width):
            message = f"dimensions must be {width} or absent: CLIP's vectors cannot be shortened."
            raise Refusal(422, "invalid_request", message, param="dimensions")
        windows, notices = await self._prepare(body, lambda windower: windower(body.input))
        answer = await self.batcher.encode(windows.ids[np.cumsum(windows.counts) - windows.counts])
        facts, headers = self._describe(windows.truncated | (windows.counts > 1), notices, answer)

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
            "model": self._spec.identity,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return Response(to_json(reply | facts), headers=headers, media_type="application/json")

    async def tokenize(self, body: TokenizeRequest) -> Response:
        prompts, seconds = body.prompts, body.prompts_2
        if seconds is not None:
            if len(seconds) not in (1, len(prompts)):
                message = (
                    f"prompts_2 has {len(seconds)} items for {len(prompts)} prompts: give one for all, or one each."
                )
                raise Refusal(422, "invalid_request", message, param="prompts_2")
            seconds = seconds * (len(prompts) // len(seconds))
        windows, notices = await self._prepare(body, lambda windower: windower(prompts, seconds))
        results = [
            {
                "tokens": int(windows.tokens[row]),
                "windows": len(ids),
                "truncated": bool(windows.truncated[row]),
                "lost_text": prompts[row][windows.cut[row] :] if windows.truncated[row] else "",
                "ids": {name: ids[:, i].tolist() for i, name in enumerate(self._spec.family.encoders)},
            }
            for row, ids in enumerate(np.split(windows.ids, np.cumsum(windows.counts)[:-1]))
        ]
        reply = {"identity": self._spec.identity, "prompts": results, "notices": notices}
        return Response(to_json(reply), media_type="application/json")

    def info(self) -> dict[str, Any]:
        spec, engine, options = self._spec, self._actor.engine, self.options
        return {
            "version": hachimi_ray.__version__,
            "identity": spec.identity,
            "replica": self.replica,
            "encoder": {
                "model": spec.options.model,
                "parts": spec.parts,
                "random_weights": spec.random_weights,
                **self._family,
                "width": spec.layout.width,
                "pooled_width": spec.layout.pooled_width,
                "precision": engine.precision,
                "backend": spec.backend,
                "quantize": spec.method,
                "fidelity": spec.fidelity,
            },
            "hardware": dataclasses.asdict(self._actor.profile)
            | {"device": str(engine.device), "batch_size": engine.batch_size},
            "limits": {
                "max_body_bytes": options.max_body_mb * MIB,
                "max_prompts": options.max_prompts,
                "max_prompt_chars": options.max_prompt_chars,
                "max_windows": spec.max_windows,
                "max_tokens": self._spec.max_tokens,
                "max_reply_windows": options.max_reply_windows,
                "max_queue": options.max_queue,
                "max_wait_seconds": options.max_wait,
                "cache_bytes": options.cache_mb * MIB,
            },
        }

    @property
    def identity(self) -> str:
        return self._spec.identity

    def _require_pooled(self, param: str | None = None) -> None:
        if POOLED not in self._zeros:
            message = (
                f"This server's {self._spec.family.name} model has no pooled vector. "
                "Get text_embeds from /v1/encode, without `outputs`."
            )
            raise Refusal(422, "invalid_request", message, param=param)

    async def _prepare(self, body: Body, tokenize: Callable[[Windower], Result]) -> tuple[Result, list[str]]:
        """Tokenize without blocking other requests, and warn about prompt syntax that is treated as plain text."""
        texts = [text for _, field in body.texts() for text in field if text is not None]
        if self.options.log_prompts:
            logger.info("Prompts: %r", texts)

        def work(windower: Windower) -> tuple[Result, list[str]]:
            result, notice = tokenize(windower), windower.dialect.notice(texts)
            return result, [notice] if notice else []

        chars = _chars(body)
        return work(self._windower) if chars <= INLINE_CHARS else await self._tokenizers.run(work, chars)

    def _describe(self, cut: np.ndarray, notices: list[str], answer: Answer) -> tuple[dict[str, Any], dict[str, str]]:
        truncated = np.flatnonzero(cut).tolist()
        self.metrics.truncated.inc(len(truncated))
        headers = {
            "X-Encoder-Identity": self._spec.identity,
            "X-Truncated": ",".join(map(str, truncated)),
            "X-Cached-Windows": str(answer.cached),
            "X-Queue-Ms": f"{1000 * answer.queue_seconds:.2f}",
            "X-Compute-Ms": f"{1000 * answer.compute_seconds:.2f}",
            "X-Replica": self.replica,
        }
        return {"identity": self._spec.identity, "truncated": truncated, "notices": notices, **self._family}, headers


def _chars(body: Body) -> int:
    """The work of tokenizing, in characters. Each prompt has an overhead, and a single second prompt is repeated."""
    sizes = {name: sum(len(text or "") + 100 for text in field) for name, field in body.texts()}
    if isinstance(body, TokenizeRequest) and body.prompts_2 and len(body.prompts_2) == 1:
        sizes["prompts_2"] *= len(body.prompts)
    return sum(sizes.values())
