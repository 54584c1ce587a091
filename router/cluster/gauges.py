"""The metrics that are read off the router's books when Prometheus asks."""

from collections.abc import Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.cluster.membership import Fleet


class Gauges(Collector):
    def __init__(self, fleet: Fleet, max_expert_series: int) -> None:
        self.fleet, self.max_expert_series = fleet, max_expert_series
        self.scheduler, self.seating = fleet.engine.scheduler, fleet.seating
        self.metrics = self.scheduler.metrics

    def expert_layers(self) -> list[int]:
        layers, experts = self.metrics.expert_tokens.shape
        return [layer for layer in range(layers) if experts and self.fleet.has_experts.get(layer)]

    def _gauge(self, name: str, text: str, values: dict[tuple, float], *labels: str) -> Metric:
        family = GaugeMetricFamily(f"lapstrake_{name}", text, labels=["model_name", *labels])
        for key, value in values.items():
            family.add_metric([self.metrics.model_name, *map(str, key)], value)
        return family

    def collect(self) -> Iterator[Metric]:
        seating, peers = self.seating, self.seating.peers
        whole = {
            "num_requests_running": ("Requests with a seat", len(seating.running)),
            "num_requests_waiting": ("Requests in the queue", len(seating.waiting)),
            "kv_cache_usage_perc": ("The fullest shard's cache, 0 to 1", max((p.cache_used for p in peers), default=0)),
            "layers_uncovered": ("Layers that no shard serves", sum(len(s.layers) for s in seating.missing())),
            "layers_without_spare": ("Layers with no second copy", sum(len(s.layers) for s in seating.missing(2))),
            "links_broken": ("Links between shards that no route takes", sum(len(p.unreachable) for p in peers)),
            "paused": ("1 while generation is paused", self.scheduler.paused),
        }
        for name, (text, value) in whole.items():
            yield self._gauge(name, text, {(): float(value)})
        yield from self._shards()
        yield from self._experts()

    def _shards(self) -> Iterator[Metric]:
        fleet, peers = self.fleet, self.seating.peers
        ready, ranges = {peer.name for peer in self.seating.ready}, fleet.ranges
        by_shard: dict[str, tuple[str, dict[str, float]]] = {
            "up": ("1 while the shard serves", {name: name in ready for name in ranges}),
            "first_layer": ("The start of its range", {name: span.first for name, span in ranges.items()}),
            "last_layer": ("The end of its range", {name: span.last for name, span in ranges.items()}),
            "cache_usage_perc": ("Cache held by running requests, 0 to 1", {p.name: p.cache_used for p in peers}),
            "requests_running": ("Requests with a seat on it", {p.name: p.running for p in peers}),
            "weight_bytes": ("Its weights", {p.name: p.info.weight_bytes for p in peers}),
            "slowness": ("Its time for a layer, against the others'", {p.name: p.slowness for p in peers}),
            "max_step_tokens": ("The largest step that it is sent", {p.name: p.step_limit.tokens for p in peers}),
            "link_seconds": ("Half a ping", {p.name: p.link_seconds for p in peers}),
        }
        lanes = sorted(self.seating.lanes.items(), key=lambda lane: len(lane[1]))
        routes = [self.seating.next_route() or (), *dict(lanes)]  # the busiest comes last, and wins
        spans = {peer.name: span for route in routes for peer, span in route}
        by_shard["start_layer"] = "Where its busiest route enters", {name: s.first for name, s in spans.items()}
        by_shard["end_layer"] = "Where its busiest route hands over", {name: s.last for name, s in spans.items()}
        for name, (text, values) in by_shard.items():
            yield self._gauge(f"shard_{name}", text, {(shard,): float(v) for shard, v in values.items()}, "shard")
        yield from self.metrics.of_shards(ranges.keys() | {peer.name for peer in peers})

    def _experts(self) -> Iterator[Metric]:
        """Past the limit on series, neighbouring experts share one. Numbers are padded, so labels sort."""
        layers, tokens = self.expert_layers(), self.metrics.expert_tokens
        family = CounterMetricFamily(
            "lapstrake_expert_tokens", "Tokens routed to an expert", labels=["model_name", "layer", "expert"]
        )
        if layers:
            count = tokens.shape[1]
            width = -(-count // max(1, self.max_expert_series // len(layers)))
            firsts = range(0, count, width)
            names = [f"{at:03d}" if width == 1 else f"{at:03d}-{min(at + width, count) - 1:03d}" for at in firsts]
            for layer, sums in zip(layers, np.add.reduceat(tokens[layers], list(firsts), 1).tolist()):
                for name, total in zip(names, sums):
                    family.add_metric([self.metrics.model_name, f"{layer:03d}", name], total)
        yield family
        imbalance = {(f"{layer:03d}",): value for layer, value in self.metrics.imbalance(layers).items()}
        yield self._gauge("expert_imbalance", "The busiest expert's recent tokens over the mean", imbalance, "layer")
