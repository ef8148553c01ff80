"""A replica's Prometheus metrics, and merging the metrics of several replicas into one page."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
WINDOWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        self.requests = Counter("hachimi_requests", "Requests answered.", ["route", "status", "model"], registry=own)
        self.request_seconds = Histogram(
            "hachimi_request_seconds",
            "Time from a request's arrival to its reply.",
            ["route", "model"],
            buckets=SECONDS,
            registry=own,
        )
        self.queue_seconds = Histogram(
            "hachimi_queue_seconds", "Time that a window waits for its batch.", buckets=SECONDS, registry=own
        )
        self.compute_seconds = Histogram(
            "hachimi_compute_seconds", "Time to encode a batch.", buckets=SECONDS, registry=own
        )
        self.batch_windows = Histogram("hachimi_batch_windows", "Windows per batch.", buckets=WINDOWS, registry=own)
        self.cache_hits = Counter("hachimi_cache_hits", "Windows found in the cache.", registry=own)
        self.cache_shared = Counter("hachimi_cache_shared", "Windows that another request had queued.", registry=own)
        self.cache_misses = Counter("hachimi_cache_misses", "Windows queued for the encoder.", registry=own)
        self.cache_bytes = Gauge("hachimi_cache_bytes", "The size of the cache.", registry=own)
        self.request_bytes = Gauge(
            "hachimi_request_bytes", "The memory that open requests and unread replies hold.", registry=own
        )
        self.queued_requests = Gauge("hachimi_queued_requests", "Requests waiting for the encoder.", registry=own)
        self.tokenizing_requests = Gauge(
            "hachimi_tokenizing_requests", "Requests being tokenized, or waiting for that.", registry=own
        )
        self.model_bytes = Gauge("hachimi_model_bytes", "The memory that the loaded models take.", registry=own)
        self.model_loads = Counter("hachimi_model_loads", "Times that a model was loaded.", ["model"], registry=own)
        self.truncated = Counter("hachimi_truncated_prompts", "Prompts that were truncated.", registry=own)

    def text(self) -> str:
        return generate_latest(self.registry).decode()


@dataclass
class _Families:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def merge(pages: Mapping[str, str]) -> bytes:
    """Merge the replicas' pages, and label each sample with its replica's name."""
    merged: dict[str, Metric] = {}
    for replica, page in sorted(pages.items()):
        for family in text_string_to_metric_families(page):
            if not family.name.endswith("_created"):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    # To Prometheus, an empty label is the same as none.
                    labels = {name: value for name, value in sample.labels.items() if value}
                    into.add_sample(sample.name, {**labels, "replica": replica}, sample.value)
    return generate_latest(_Families(merged.values()))
