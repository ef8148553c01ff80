"""Copies a replica's metrics to Ray's exporter, which can be scraped without sending the server a request.

They are copied at intervals, so that a request does not pay for recording each metric twice.
"""

import time
from collections import defaultdict
from typing import Any

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.samples import Sample
from ray.serve import metrics as ray_metrics

Labels = tuple[tuple[str, str], ...]

_UPDATE_SECONDS = 2


class RayMetrics:
    """Create it in a replica: Serve then adds the labels `application`, `deployment` and `replica`."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._metrics: dict[str, Any] = {}
        self._copied: dict[tuple[str, Labels, float], float] = defaultdict(float)

    def update_forever(self) -> None:
        while True:
            self.update()
            time.sleep(_UPDATE_SECONDS)

    def update(self) -> None:
        for family in self._registry.collect():
            if family.type == "histogram":
                self._copy_histogram(family)
                continue
            for sample in family.samples:
                if family.type == "gauge":
                    self._metric(ray_metrics.Gauge, family, sample.labels).set(sample.value, sample.labels)
                elif sample.name.endswith("_total") and (added := self._added(family, sample.labels, sample.value)):
                    self._metric(ray_metrics.Counter, family, sample.labels).inc(added, sample.labels)

    def _copy_histogram(self, family: Metric) -> None:
        series: dict[Labels, list[Sample]] = defaultdict(list)
        for sample in family.samples:
            if sample.name.endswith("_bucket"):
                series[tuple(item for item in sample.labels.items() if item[0] != "le")].append(sample)
        for items, buckets in series.items():
            labels, bounds = dict(items), [float(bucket.labels["le"]) for bucket in buckets[:-1]]
            histogram = self._metric(ray_metrics.Histogram, family, labels, boundaries=bounds)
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
