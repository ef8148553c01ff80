"""Tokenizing in threads with bounded queues, so that it does not block the event loop.

Text can take seconds per megabyte to tokenize, and a request must be tokenized even to find out that the cache holds
it. Each size class of request therefore has its own queue and thread, so that none waits for a much larger one.
"""

import asyncio
import bisect
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from hachimi_ray.serve.metrics import Metrics
from hachimi_ray.serve.options import TOKENIZER_QUEUE_CHARS, ServeOptions
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.windows import Windower

Result = TypeVar("Result")

# Cancellation is checked after about this many characters, or after one prompt if that is longer.
STEP_CHARS = 16_000


class TokenizerQueues:
    """One queue per size class. Use it from a single event loop."""

    def __init__(self, options: ServeOptions, metrics: Metrics) -> None:
        self._queues = [_Queue(options) for _ in TOKENIZER_QUEUE_CHARS]
        metrics.tokenizing_requests.set_function(lambda: sum(queue.requests for queue in self._queues))

    async def run(self, work: Callable[[Windower], Result], windower: Windower, chars: int) -> Result:
        """`work` tokenizes `chars` characters with the windower that it is given. Cancelling this call stops it."""
        return await self._queues[bisect.bisect_left(TOKENIZER_QUEUE_CHARS, chars)].run(work, windower, chars)


class _Queue:
    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tokenizer")
        self.requests = self._chars = 0  # waiting or running
        self._recent_seconds = self._recent_chars = 0.0  # decaying sums

    async def run(self, work: Callable[[Windower], Result], windower: Windower, chars: int) -> Result:
        self._admit()
        abandoned = threading.Event()

        def check() -> None:
            if abandoned.is_set():
                raise CancelledError

        def timed() -> tuple[Result, float]:
            started = time.monotonic()
            return work(windower.in_steps(STEP_CHARS, check)), time.monotonic() - started

        self.requests += 1
        self._chars += chars
        try:
            result, seconds = await asyncio.get_running_loop().run_in_executor(self._thread, timed)
        finally:
            abandoned.set()
            self.requests -= 1
            self._chars -= chars
        self._recent_seconds = 0.75 * self._recent_seconds + seconds
        self._recent_chars = 0.75 * self._recent_chars + chars
        return result

    def _admit(self) -> None:
        limits = self._options
        wait = self._chars * self._recent_seconds / max(self._recent_chars, 1)
        if self.requests >= limits.max_queue or self._chars >= limits.max_queued_chars or wait > limits.max_wait:
            retry = str(min(60, max(1, math.ceil(wait / self.requests))))  # room appears when a request ends
            message = (
                f"The tokenizer's queue is full ({self.requests} requests, {self._chars:,} characters). "
                f"Retry in {retry} s, or send less text per request."
            )
            raise Refusal(503, "overloaded", message, headers={"Retry-After": retry})
