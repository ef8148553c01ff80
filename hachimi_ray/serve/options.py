"""The options of a server, beside the model's."""

import math
from dataclasses import dataclass

from hachimi_ray.errors import InputError
from hachimi_ray.options import Options, option

MIB = 2**20

# How long a stopping replica may take over the requests that it has accepted.
DRAIN_SECONDS = 600

# For each of a replica's tokenizer queues, the characters of the largest request that it takes.
TOKENIZER_QUEUE_CHARS = (16_000, 128_000, math.inf)


@dataclass(frozen=True)
class ServeOptions(Options):
    """How many replicas run, and what each accepts."""

    min_replicas: int = option(1, "The fewest replicas. With 0, an idle server frees its hardware.", least=0)
    max_replicas: int | None = option(None, "The most replicas. By default, as many as the GPUs hold.", least=1)
    gpus_per_replica: float | None = option(
        None, "A replica's share of a GPU, or 0 for the CPU. By default 1 where there are GPUs.", least=0, most=1
    )
    target_requests: int | None = option(
        None, "Add replicas above this many open requests for each. By default 32 on a GPU, 4 on a CPU.", least=1
    )
    upscale_delay: float = option(5.0, "Seconds of high load before a replica is added.", least=0)
    downscale_delay: float = option(300.0, "Seconds of low load before a replica is removed.", least=0)
    cache_mb: int = option(512, "MiB of embeddings that each replica remembers.", least=0)
    max_queue: int = option(
        512, "Requests that may wait in a replica's queue, for its encoder or a tokenizer.", least=1
    )
    max_wait: float = option(240.0, "Refuse a request that would wait more seconds than this.", least=0)
    # The indices of truncated prompts must fit in a header.
    max_prompts: int = option(256, "Prompts a request.", least=1, most=2048)
    max_prompt_chars: int = option(20_000, "Characters a prompt.", least=1, most=1_000_000)
    max_body_mb: int = option(2, "MiB a request's body.", least=1)
    log_prompts: bool = option(False, "Write each request's prompts to the replica's log.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_replicas is not None and self.min_replicas > self.max_replicas:
            raise InputError(f"--min-replicas {self.min_replicas} is more than --max-replicas {self.max_replicas}.")

    @property
    def max_reply_windows(self) -> int:
        """Padding can multiply a request's size by --max-windows, so replies have a bound of their own."""
        return max(1024, 2 * self.max_prompts)

    @property
    def max_queued_windows(self) -> int:
        return 16 * self.max_queue

    @property
    def max_queued_chars(self) -> int:
        """Bounds the memory of a tokenizer queue, and its wait before any request has shown its speed."""
        return 32_000 * self.max_queue
