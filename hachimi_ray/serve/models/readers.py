"""Reading files for requests without blocking the event loop."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from hachimi_ray.serve.refusal import Refusal

Value = TypeVar("Value")


class Readers(Generic[Value]):
    """Threads that read files. Requests for the same key share one reading, and recent results are remembered."""

    def __init__(self, most_waiting: int, remembered: int) -> None:
        self._most_waiting, self._remembered = most_waiting, remembered
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="reader")
        self._running: dict[Hashable, asyncio.Future[Value]] = {}
        self._results: OrderedDict[Hashable, Value] = OrderedDict()
        self._waiting = 0

    async def get(self, key: Hashable, read: Callable[[], Value]) -> Value:
        if (result := self._results.get(key)) is not None:
            self._results.move_to_end(key)
            return result
        if max(self._waiting, len(self._running)) >= self._most_waiting:
            message = "Too many requests are waiting for models or LoRAs to be read. Retry in 1 s."
            raise Refusal(503, "overloaded", message, headers={"Retry-After": "1"})
        if key not in self._running:
            self._running[key] = asyncio.get_running_loop().run_in_executor(self._threads, read)
            self._running[key].add_done_callback(lambda _: self._finish(key))
        self._waiting += 1
        try:
            return await asyncio.shield(self._running[key])
        finally:
            self._waiting -= 1

    async def fresh(self, key: Hashable, read: Callable[[], Value]) -> Value:
        """The result of a reading that begins after this call, and so sees every earlier change."""
        if earlier := self._running.get(key):
            await asyncio.wait([earlier])
        return await self.get(key, read)

    def _finish(self, key: Hashable) -> None:
        if (done := self._running.pop(key)).exception() is None:
            self._results[key] = done.result()
            if len(self._results) > self._remembered:
                self._results.popitem(last=False)
