"""A request from its arrival until its reply has been read, and the bound on the memory that all such requests hold."""

import math
from dataclasses import dataclass

from hachimi_ray.serve.options import MIB
from hachimi_ray.serve.refusal import Refusal

_SPARED_SHARE = 1 / 8  # of the budget: the most that a request must leave free


@dataclass
class RequestMemory:
    """For use from one event loop."""

    budget: int
    size: int = 0

    @property
    def largest(self) -> int:
        """The most that one request may hold."""
        return int(self.budget * (1 - _SPARED_SHARE))

    def grow(self, held: int, more: int) -> None:
        """A request must leave as much free as it takes, so that large ones never shut out smaller ones."""
        if (total := held + more) > self.largest:
            message = (
                f"This request and its reply take {math.ceil(total / MIB)} MiB; the limit is {self.largest // MIB}. "
                "Send fewer prompts at once, or raise the server's --requests-mb."
            )
            raise Refusal(413, "reply_too_large", message)
        if self.size + more + min(total, self.budget * _SPARED_SHARE) > self.budget:
            message = (
                f"Other requests, and replies that are waiting to be read, hold {self.size // MIB} of "
                f"{self.budget // MIB} MiB. Retry in 1 s, or send fewer prompts at once."
            )
            raise Refusal(503, "overloaded", message, headers={"Retry-After": "1"})
        self.size += more


@dataclass
class Exchange:
    """What the gate needs to know about a request once it has ended."""

    memory: RequestMemory
    held: int = 0
    model: str = ""  # only ever one of the server's own names, since it becomes a label of metrics
    error: str = ""  # the code of the refusal

    def hold(self, size: int) -> None:
        """Count these bytes until `release`, or refuse the request."""
        self.memory.grow(self.held, size)
        self.held += size

    def release(self) -> None:
        self.memory.size -= self.held
        self.held = 0
