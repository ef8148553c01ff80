"""A replica's Prometheus metrics: merged with the other replicas' into one page, and copied to Ray's exporter."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
WINDOWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_COPY_SECONDS = 2

Labels = tuple[tuple[str, str], ...]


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
class _Collected:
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
    return generate_latest(_Collected(merged.values()))


class RayMetrics:
    """Copies metrics to Ray's exporter at intervals, so that a request does not pay for recording each twice.

    Create it in a replica: Serve then adds the labels `application`, `deployment` and `replica`.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._metrics: dict[str, Any] = {}
        self._copied: dict[tuple[str, Labels, float], float] = defaultdict(float)

    def update_forever(self) -> None:
        while True:
            self.update()
            time.sleep(_COPY_SECONDS)

    def update(self) -> None:
        from ray.serve import metrics as ray_metrics

        for family in self._registry.collect():
            if family.type == "histogram":
                self._copy_histogram(ray_metrics.Histogram, family)
                continue
            for sample in family.samples:
                if family.type == "gauge":
                    self._metric(ray_metrics.Gauge, family, sample.labels).set(sample.value, sample.labels)
                elif sample.name.endswith("_total") and (added := self._added(family, sample.labels, sample.value)):
                    self._metric(ray_metrics.Counter, family, sample.labels).inc(added, sample.labels)

    def _copy_histogram(self, kind: Any, family: Metric) -> None:
        series: dict[Labels, list[Sample]] = defaultdict(list)
        for sample in family.samples:
            if sample.name.endswith("_bucket"):
                series[tuple(item for item in sample.labels.items() if item[0] != "le")].append(sample)
        for items, buckets in series.items():
            labels, bounds = dict(items), [float(bucket.labels["le"]) for bucket in buckets[:-1]]
            histogram = self._metric(kind, family, labels, boundaries=bounds)
            # Ray takes only single observations, and keeps only which bucket each fell in.
            lower, below = 0.0, 0.0
            for upper, bucket in zip([*bounds, 2 * bounds[-1]], buckets, strict=True):
                for _ in range(int(self._added(family, labels, bucket.value - below, upper))):
                    histogram.observe((lower + upper) / 2, labels)
                lower, below = upper, bucket.value

    def _metric(self, kind: Any, family: Metric, labels: dict[str, str], **arguments: Any) -> Any:
        if family.name not in self._metrics:
            self._metrics[family.name] = kind(family.name, family.documentation, tag_keys=tuple(labels), **arguments)
        return self._metrics[family.name]

    def _added(self, family: Metric, labels: dict[str, str], total: float, bucket: float = 0) -> float:
        """How much a count has grown since it was last copied."""
        key = family.name, tuple(labels.items()), bucket
        added, self._copied[key] = total - self._copied[key], total
        return added
