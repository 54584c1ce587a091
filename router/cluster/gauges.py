"""The metrics that are read from the router's state when Prometheus asks."""

from collections.abc import Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.cluster.membership import Membership
from shards.protocol.messages import cdiv

MAX_BANDS = 16  # the columns of the dashboard's table


class Gauges(Collector):
    def __init__(self, membership: Membership, max_expert_series: int) -> None:
        self.membership = membership
        self.max_expert_series = max_expert_series
        self.scheduler = membership.scheduler
        self.admission = membership.admission
        self.metrics = membership.scheduler.metrics

    def _gauge(self, name: str, text: str, values: dict[tuple, float], *labels: str) -> Metric:
        family = GaugeMetricFamily(f"lapstrake_{name}", text, labels=["model_name", *labels])
        for key, value in values.items():
            family.add_metric([self.metrics.model_name, *map(str, key)], value)
        return family

    def collect(self) -> Iterator[Metric]:
        admission = self.admission
        shards = self.admission.shards
        whole = {
            "num_requests_running": ("Requests that were admitted", len(admission.running)),
            "num_requests_waiting": ("Requests in the queue", len(admission.waiting)),
            "kv_cache_usage_perc": (
                "The fullest shard's cache, 0 to 1",
                max((each.cache_used for each in shards), default=0),
            ),
            "layers_uncovered": ("Layers that no shard serves", sum(len(s.layers) for s in admission.missing())),
            "layers_without_spare": ("Layers with no second copy", sum(len(s.layers) for s in admission.missing(2))),
            "links_broken": ("Links between shards that no route takes", sum(len(each.unreachable) for each in shards)),
            "paused": ("1 while generation is paused", self.scheduler.paused),
        }
        for name, (text, value) in whole.items():
            yield self._gauge(name, text, {(): float(value)})
        yield from self._shards()
        yield from self._experts()

    def _shards(self) -> Iterator[Metric]:
        membership = self.membership
        shards = self.admission.shards
        ready = {shard.name for shard in self.admission.ready}
        ranges = membership.ranges
        by_shard: dict[str, tuple[str, dict[str, float]]] = {
            "up": ("1 while the shard serves", {name: name in ready for name in ranges}),
            "first_layer": ("The start of its range", {name: span.first for name, span in ranges.items()}),
            "last_layer": ("The end of its range", {name: span.last for name, span in ranges.items()}),
            "cache_usage_perc": (
                "Cache held by running requests, 0 to 1",
                {each.name: each.cache_used for each in shards},
            ),
            "requests_running": ("Requests that run on it", {each.name: each.running for each in shards}),
            "weight_bytes": ("Its weights", {each.name: each.info.weight_bytes for each in shards}),
            "slowness": ("Its time for a layer, against the others'", {each.name: each.slowness for each in shards}),
            "max_step_tokens": (
                "The largest step that it is sent",
                {each.name: each.step_limit.tokens for each in shards},
            ),
            "kernels_lost": (
                "1 where it fell back from its kernels to the transformers backend",
                {each.name: each.info.lost_kernels for each in shards},
            ),
            "fallbacks": (
                "Kinds of block for which it has no kernel",
                {each.name: len(each.info.fallbacks) for each in shards},
            ),
            "link_seconds": ("Half a ping", {each.name: each.link_seconds for each in shards}),
        }
        running_by_route = sorted(self.admission.running_by_route.items(), key=lambda on_route: len(on_route[1]))
        routes = [self.admission.next_route() or (), *dict(running_by_route)]  # the busiest comes last, and wins
        spans = {shard.name: span for route in routes for shard, span in route}
        by_shard["start_layer"] = "Where its busiest route enters", {name: s.first for name, s in spans.items()}
        by_shard["end_layer"] = "Where its busiest route hands over", {name: s.last for name, s in spans.items()}
        for name, (text, values) in by_shard.items():
            yield self._gauge(f"shard_{name}", text, {(label,): float(v) for label, v in values.items()}, "shard")
        yield from self.metrics.of_shards(ranges.keys() | {shard.name for shard in shards})

    def _experts(self) -> Iterator[Metric]:
        """Past the limit on series, neighbouring experts share one. A band is a run of whole series."""
        layers = self.membership.expert_layers()
        tokens = self.metrics.expert_tokens
        family = CounterMetricFamily(
            "lapstrake_expert_tokens", "Tokens routed to an expert", labels=["model_name", "layer", "expert", "band"]
        )
        if layers:
            count = tokens.shape[1]
            width = cdiv(count, max(1, self.max_expert_series // len(layers)))
            firsts = range(0, count, width)
            band_width = width * cdiv(len(firsts), MAX_BANDS)
            names = [(_run_name(at, width, count), _run_name(at, band_width, count)) for at in firsts]
            for layer, sums in zip(layers, np.add.reduceat(tokens[layers], list(firsts), 1).tolist()):
                for (name, band), total in zip(names, sums):
                    family.add_metric([self.metrics.model_name, f"{layer:03d}", name, band], total)
        yield family
        imbalance = {(f"{layer:03d}",): value for layer, value in self.metrics.imbalance(layers).items()}
        yield self._gauge("expert_imbalance", "The busiest expert's recent tokens over the mean", imbalance, "layer")


def _run_name(expert: int, width: int, num_experts: int) -> str:
    """Of the run of `width` experts that holds this one. Numbers are padded, so labels sort."""
    first = expert // width * width
    return f"{first:03d}" if width == 1 else f"{first:03d}-{min(first + width, num_experts) - 1:03d}"
