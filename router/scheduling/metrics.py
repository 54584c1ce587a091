"""What the scheduler counts. Names follow vLLM's where it has a counterpart."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.registry import Collector

from router.scheduling.request import Request
from router.scheduling.routes import Route
from shards.protocol.messages import HopReport

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.075, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
TOKENS = tuple(4**power for power in range(10))
RECENT_SECONDS = 60.0  # the imbalance looks back between one and two of these


class Snapshot(Collector):
    """Metrics that were collected on the event loop, which owns their sources, for a thread to format."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families

    def text(self) -> bytes:
        return generate_latest(self)


class Metrics:
    def __init__(self, model_name: str, num_layers: int, num_experts: int) -> None:
        disable_created_metrics()  # or each counter and histogram gets a series that nothing reads
        self.model_name = model_name
        self.registry = CollectorRegistry()

        def family(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            return kind(f"lapstrake_{name}", text, ["model_name", *labels], registry=self.registry, **options)

        def counter(name: str, text: str) -> Counter:
            return family(Counter, name, text).labels(model_name)

        def histogram(name: str, text: str, buckets: Sequence[float] = SECONDS) -> Histogram:
            return family(Histogram, name, text, buckets=buckets).labels(model_name)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of started requests")
        self.generation_tokens = counter("generation_tokens", "Generated tokens")
        self.cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache")
        self.store_hits = counter("prefix_store_hits", "Tokens loaded from the prefix store")
        self.preemptions = counter("num_preemptions", "Requests sent back to the queue for lack of cache")
        self.rejections = counter("admission_rejections", "Calls answered with 429 for a full queue")
        self.recoveries = counter("recoveries", "Requests moved off a lost or stopping shard, or a lost router")
        self.drafted = counter("spec_decode_num_draft_tokens", "Drafted tokens that were verified")
        self.accepted = counter("spec_decode_num_accepted_tokens", "Drafted tokens that were accepted")
        self.steps_ahead = counter("async_steps", "Steps sent before the tokens of the step before were back")
        self.expert_bytes_sent = counter("routed_experts_sent_bytes", "Routed experts returned, before base64")
        self.expert_bytes_saved = counter("routed_experts_saved_bytes", "Routed experts that an offset left out")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token")
        self.between_tokens = histogram("inter_token_latency_seconds", "From one step's tokens to the next's")
        self.queue_time = histogram("request_queue_time_seconds", "From arrival to admission")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the end")
        self.pauses = histogram(
            "recovery_pause_seconds", "From losing a shard or the router to the request's next token"
        )
        self.prompt_lengths = histogram("request_prompt_tokens", "Prompt length", TOKENS)
        self.answer_lengths = histogram("request_generation_tokens", "Answer length", TOKENS)
        self.step_tokens = histogram("iteration_tokens", "Tokens in a step", TOKENS)
        self.trip = histogram("step_seconds", "From sending a step to its result")
        self.config_errors = family(Gauge, "config_errors", "Changes that were refused").labels(model_name)
        self._finishes = family(Counter, "request_success", "Ended requests", "finished_reason")
        for reason in ("stop", "length", "abort", "error"):
            self._finishes.labels(model_name, reason)
        # Outside the registry: see `of_shards`.
        self._by_shard = (
            family(Histogram, "shard_step_seconds", "A shard's computing time for a step", "shard", buckets=SECONDS),
            family(
                Histogram,
                "hop_transfer_seconds",
                "From a step's input being ready to the shard taking it up",
                "shard",
                buckets=SECONDS,
            ),
            family(Counter, "hop_sent_bytes", "Activations that a shard passed on", "shard"),
        )
        for each in self._by_shard:
            self.registry.unregister(each)
        self._shards: dict[str, list[Any]] = {}
        self.expert_tokens = np.zeros((num_layers, num_experts), np.int64)  # rows of dense layers mean nothing
        self._offsets = np.arange(num_layers)[:, None] * num_experts
        self._marks = [(time.monotonic(), self.expert_tokens.copy())] * 2

    def started(self, request: Request, now: float) -> None:
        self.queue_time.observe(now - request.arrived_at)
        self.prompt_tokens.inc(request.prompt_len)
        self.cache_queries.inc(request.prompt_len)
        self.cache_hits.inc(request.cached_tokens or 0)

    def stepped_request(self, request: Request, count: int, now: float) -> None:
        """It has `count` new tokens. Its front end counts those, since it drops any past a stop string."""
        if len(request.output_tokens) == count:
            self.first_token.observe(now - request.arrived_at)
        else:
            self.between_tokens.observe(now - request.token_at)
        if request.interrupted_at is not None:
            self.pauses.observe(now - request.interrupted_at)
        request.token_at = now
        request.interrupted_at = None

    def finished(self, request: Request, now: float) -> None:
        assert request.finish
        self._finishes.labels(self.model_name, request.finish.reason).inc()
        self.latency.observe(now - request.arrived_at)
        self.prompt_lengths.observe(request.prompt_len)
        self.answer_lengths.observe(len(request.output_tokens))

    def stepped(self, route: Route, hops: list[HopReport], rows: np.ndarray | None, tokens: int, trip: float) -> None:
        self.step_tokens.observe(tokens)
        self.trip.observe(trip)
        for (shard, _), report in zip(route, hops):
            computing, transfer, sent = self._of_shard(shard.name)
            computing.observe(report.layer_seconds + report.head_seconds)
            transfer.observe(report.transfer_seconds)
            sent.inc(report.sent_bytes)
        if rows is not None:
            np.add.at(self.expert_tokens.reshape(-1), (rows + self._offsets).reshape(-1), 1)

    def snapshot(self) -> Snapshot:
        return Snapshot(list(self.registry.collect()))

    def _of_shard(self, name: str) -> list[Any]:
        if name not in self._shards:
            self._shards[name] = [family.labels(self.model_name, name) for family in self._by_shard]
        return self._shards[name]

    def of_shards(self, names: Collection[str]) -> list[Metric]:
        """Shards that have left lose their series. New ones start at 0, so that a rate sees their first steps."""
        for name in self._shards.keys() - names:
            del self._shards[name]
            for family in self._by_shard:
                family.remove(self.model_name, name)
        for name in names:
            self._of_shard(name)
        return [metric for family in self._by_shard for metric in family.collect()]

    def imbalance(self, layers: Sequence[int]) -> dict[int, float]:
        """Per layer, its busiest expert's recent tokens over the mean. 1 is even; a layer with none is left out."""
        if time.monotonic() - self._marks[1][0] > RECENT_SECONDS:
            self._marks = [self._marks[1], (time.monotonic(), self.expert_tokens.copy())]
        recent = self.expert_tokens - self._marks[0][1]
        return {at: float(recent[at].max() / recent[at].mean()) for at in layers if recent[at].any()}
