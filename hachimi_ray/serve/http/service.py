"""What each route does with a well-formed request. Knows nothing of Ray."""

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
from hachimi_ray.checkpoint.config import WINDOW_TOKENS
from hachimi_ray.encoder.request import Request, plan_request
from hachimi_ray.serve.batching.batcher import Answer, Batcher
from hachimi_ray.serve.batching.cache import Encoded
from hachimi_ray.serve.batching.tokenizing import TokenizerQueues
from hachimi_ray.serve.http.replies import Scattered, as_json, as_safetensors
from hachimi_ray.serve.http.schemas import Body, EmbeddingsRequest, EncodeRequest, TokenizeRequest
from hachimi_ray.serve.metrics import Metrics
from hachimi_ray.serve.options import MIB, ServeOptions
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.syntax import weighting_notice
from hachimi_ray.text.windows import Windower

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# Up to this much text is tokenized sooner than it is handed to a thread.
INLINE_CHARS = 2000


class Service:
    def __init__(self, actor: EncoderActor, options: ServeOptions, replica: str) -> None:
        self.options, self.replica, self.metrics = options, replica, Metrics()
        self._actor, self._spec, self._windower = actor, actor.spec, actor.engine.windower
        # On a GPU, one batch is copied out while the next computes.
        lanes = 2 if actor.engine.device.type == "cuda" else 1
        empty = self._windower.empty
        self.batcher = Batcher(actor.encode, empty, actor.engine.batch_size, lanes, options, self.metrics)
        self._zeros = Encoded(
            np.zeros((empty.shape[-1], sum(self._spec.widths)), np.float16),
            np.zeros(self._spec.pooled_width, np.float16),
        )
        self._tokenizers = TokenizerQueues(self._windower, options, self.metrics)
        # Tokenizing would be half the cost of a reply from the cache.
        self._remembered_plan = functools.lru_cache(1024)(plan_request)

    async def encode(self, body: EncodeRequest, wants_json: bool) -> Response:
        fields = [field and tuple(field) for field in (body.prompts, body.prompts_2, body.negative_prompts)]
        planner: Callable[..., Request] = self._remembered_plan if _chars(body) <= INLINE_CHARS else plan_request
        plan, notices = await self._prepare(body, lambda windower: planner(windower, *fields))
        both = body.outputs == "both"
        sides = {"": plan.places, "negative_": plan.negative_places}
        # The pooled vector comes from a prompt's first window alone.
        rows = {side: (at if both else at[:, :1]).tolist() for side, at in sides.items() if at is not None}
        places = [place for side in rows.values() for row in side for place in row]
        if len(places) > self.options.max_reply_windows:
            raise Refusal(
                413,
                "reply_too_large",
                f"Padded to its longest prompt, this request is {len(places)} windows; the limit is "
                f"{self.options.max_reply_windows}. Send fewer prompts at once.",
            )
        needed = sorted({place for place in places if place >= 0})  # a null negative has no window
        answer = await self.batcher.encode(plan.ids[needed])
        found = dict(zip(needed, answer.windows, strict=True))

        tensors = {"windows": Scattered(plan.windows.shape, [plan.windows.astype(np.int32)])}
        length, width = self._zeros.text.shape
        for side, side_rows in rows.items():
            windows = [[found.get(place, self._zeros) for place in row] for row in side_rows]
            if both:
                shape = (len(windows), length * len(windows[0]), width)
                tensors[f"{side}text_embeds"] = Scattered(shape, [window.text for row in windows for window in row])
            pooled = [row[0].pooled for row in windows]
            tensors[f"{side}pooled_text_embeds"] = Scattered((len(pooled), *pooled[0].shape), pooled)

        if plan.negatives_truncated:
            notices.append(f"A negative prompt was cut at {self._max_tokens} tokens, this server's limit.")
        facts, headers = self._describe(plan.truncated, notices, answer)
        wants_json = body.format == "json" if body.format else wants_json
        return (as_json if wants_json else as_safetensors)(tensors, facts, headers)

    async def embeddings(self, body: EmbeddingsRequest) -> Response:
        width = self._spec.pooled_width
        if body.dimensions not in (None, width):
            message = f"dimensions must be {width} or absent: CLIP's vectors cannot be shortened."
            raise Refusal(422, "invalid_request", message, param="dimensions")
        windows, notices = await self._prepare(body, lambda windower: windower(body.input))
        answer = await self.batcher.encode(windows.ids[np.cumsum(windows.counts) - windows.counts])
        facts, headers = self._describe(windows.truncated | (windows.counts > 1), notices, answer)

        def embedding(window: Encoded) -> str | list[float]:
            vector = window.pooled.astype("<f4")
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
        towers = ("clip_l", "clip_g")[-len(self._spec.widths) :]
        results = [
            {
                "tokens": int(windows.tokens[row]),
                "windows": len(ids),
                "truncated": bool(windows.truncated[row]),
                "lost_text": prompts[row][windows.cut[row] :] if windows.truncated[row] else "",
                "ids": {name: ids[:, tower].tolist() for tower, name in enumerate(towers)},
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
                "width": sum(spec.widths),
                "pooled_width": spec.pooled_width,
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
                "max_windows": spec.options.max_windows,
                "max_tokens": self._max_tokens,
                "max_reply_windows": options.max_reply_windows,
                "max_queue": options.max_queue,
                "max_wait_seconds": options.max_wait,
                "cache_bytes": options.cache_mb * MIB,
            },
        }

    @property
    def identity(self) -> str:
        return self._spec.identity

    @property
    def _max_tokens(self) -> int:
        return WINDOW_TOKENS * self._spec.options.max_windows

    async def _prepare(self, body: Body, tokenize: Callable[[Windower], Result]) -> tuple[Result, list[str]]:
        """Tokenize without holding up other requests, and look for syntax that is only text here."""
        texts = [text for _, field in body.texts() for text in field if text is not None]
        if self.options.log_prompts:
            logger.info("Prompts: %r", texts)

        def work(windower: Windower) -> tuple[Result, list[str]]:
            result, notice = tokenize(windower), weighting_notice(texts)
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
        return {"identity": self._spec.identity, "truncated": truncated, "notices": notices}, headers


def _chars(body: Body) -> int:
    """The text to tokenize. Even an empty prompt costs something, and a lone second prompt is repeated."""
    sizes = {name: sum(len(text or "") + 100 for text in field) for name, field in body.texts()}
    if isinstance(body, TokenizeRequest) and body.prompts_2 and len(body.prompts_2) == 1:
        sizes["prompts_2"] *= len(body.prompts)
    return sum(sizes.values())
