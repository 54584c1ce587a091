"""What /metrics says, from a real scheduler and no Ray."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from lapstrake.settings import Settings
from router.cluster.gauges import Gauges
from router.scheduling import metrics
from router.scheduling.request import Request
from shards.protocol.messages import Sampling, Span
from tests.driver import Driver
from tests.toy import ToyShard, answer

PROMPT = [1, 2, 3, 4] * 10
LIMIT = Settings.model_fields["max_expert_series"].default


class Watched(Driver):
    def __init__(self, ranges, num_layers=8, num_experts=8, dense=0, limit=LIMIT):
        super().__init__(num_layers, num_experts, move_hand_overs=False)
        self.ranges = {name: Span(*layers) for name, layers in ranges.items()}
        toys = {name: ToyShard(layers, name=name) for name, layers in self.ranges.items()}
        self.shards = {name: self.join(toy.info, toy, name=name) for name, toy in toys.items()}
        membership = SimpleNamespace(
            scheduler=self.scheduler,
            admission=self.admission,
            ranges=self.ranges,
            expert_layers=lambda: list(range(dense, num_layers)) if num_experts else [],
        )
        self.metrics.registry.register(Gauges(membership, limit))

    def ask(self, count):
        request = Request(list(PROMPT), Sampling(), count)
        self.add([request])
        return request

    def finish(self):
        while self.turn():
            self.now += 1

    def samples(self):
        text = generate_latest(self.metrics.registry).decode()
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def read(self, name, *labels):
        """A value, or values by label."""
        found = [sample for sample in self.samples() if sample.name == f"lapstrake_{name}"]
        if not labels:
            (sample,) = found
            return sample.value
        return {" ".join(sample.labels[label] for label in labels): sample.value for sample in found}


def test_requests_are_counted():
    watched = Watched({"a": (0, 4), "b": (3, 7)})
    for _ in range(2):
        watched.ask(5)
        watched.finish()
    expected = {
        "prompt_tokens_total": 80, "generation_tokens_total": 10, "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32, "time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 8,
        "request_queue_time_seconds_count": 2, "e2e_request_latency_seconds_sum": watched.now - 2,
        "iteration_tokens_sum": 80 - 32 + 8, "num_requests_running": 0,
    }  # fmt: skip
    assert {name: watched.read(name) for name in expected} == expected
    assert watched.read("request_success_total", "finished_reason") == dict(stop=0, length=2, abort=0, error=0)
    assert not [sample.name for sample in watched.samples() if sample.name.endswith("_created")]


def test_shards_show_their_ranges_and_hand_overs():
    watched = Watched({"a": (0, 4), "b": (3, 7)})
    watched.ask(3)
    assert watched.read("shard_requests_running", "shard") == {"a": 1, "b": 1}
    assert watched.read("kv_cache_usage_perc") == 3 / 64
    watched.finish()
    edges = [watched.read(f"shard_{edge}_layer", "shard") for edge in ("first", "start", "end", "last")]
    assert [edge["b"] for edge in edges] == [3, 5, 7, 7] and [edge["a"] for edge in edges] == [0, 0, 4, 4]
    assert watched.read("layers_without_spare") == 6
    steps = len(watched.sent)
    assert watched.read("shard_step_seconds_sum", "shard") == pytest.approx({"a": steps * 0.005, "b": steps * 0.003})


def test_a_lost_shard_shows_and_so_does_the_recovery():
    watched = Watched({"a": (0, 7), "b": (0, 7)})
    request = watched.ask(10)
    while len(request.output_tokens) < 3:
        watched.turn()
    ((lost, _),) = watched.admission.running[request].route
    watched.kill(lost)
    watched.finish()
    assert watched.read("shard_up", "shard") == {name: name != lost.name for name in "ab"}
    names = "recoveries_total", "recovery_pause_seconds_count", "layers_uncovered", "layers_without_spare"
    assert [watched.read(name) for name in names] == [1, 1, 0, 8]
    assert watched.read("prompt_tokens_total") == len(PROMPT)
    watched.kill(*watched.admission.shards)
    watched.ask(1)
    assert [watched.read("layers_uncovered"), watched.read("num_requests_waiting")] == [8, 1]


def test_a_shard_that_left_in_order_leaves_no_series():
    watched = Watched({"a": (0, 7)})
    watched.ask(2)
    watched.finish()
    assert any("shard" in sample.labels for sample in watched.samples())
    watched.kill(watched.shards["a"])
    del watched.ranges["a"]
    assert not any("shard" in sample.labels for sample in watched.samples())


def test_experts_are_counted_by_layer_and_dense_layers_are_left_out():
    watched = Watched({"a": (0, 4), "b": (3, 7)}, dense=1)
    watched.ask(5)
    watched.finish()
    rows = answer(PROMPT, 5)[1]
    counts = {layer: np.bincount(rows[:, layer, 0], minlength=8) for layer in range(1, 8)}
    expected = {f"{layer:03d} {at:03d}": n for layer, row in counts.items() for at, n in enumerate(row)}
    assert watched.read("expert_tokens_total", "layer", "expert") == expected
    imbalance = {f"{layer:03d}": row.max() / row.mean() for layer, row in counts.items()}
    assert watched.read("expert_imbalance", "layer") == pytest.approx(imbalance)


def test_the_imbalance_forgets(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: now[0]))
    counted, seen = metrics.Metrics("test", 1, 4), []
    for experts in ([0, 0, 0, 0], [0, 1, 2, 3], []):
        counted.stepped((), [], np.array(experts, np.uint8).reshape(-1, 1, 1), len(experts), 0.0)
        now[0] += metrics.RECENT_SECONDS + 1
        seen.append(counted.imbalance([0]))
    assert seen == [{0: 4.0}, {0: 1.0}, {}]


def test_a_dense_model_has_no_expert_series():
    watched = Watched({"a": (0, 7)}, num_experts=0)
    assert watched.read("expert_tokens_total", "layer") == watched.read("expert_imbalance", "layer") == {}


@pytest.mark.parametrize(
    ("limit", "last"),
    [
        (LIMIT, "381-383"),
        (1, "000-383"),
        pytest.param(61 * 384, "383", marks=pytest.mark.exhaustive),
        pytest.param(5000, "380-383", marks=pytest.mark.exhaustive),
    ],
)
def test_series_stay_bounded_for_61_layers_of_384_experts(limit, last):
    watched = Watched({f"s{at}": (at, min(60, at + 10)) for at in range(0, 61, 8)}, 61, 384, limit=limit)
    rows = np.random.default_rng(0).integers(0, 384, (500, 61, 8), np.uint16)
    watched.metrics.stepped((), [], rows, 500, 0.0)
    series = watched.read("expert_tokens_total", "layer", "expert")
    assert len(series) <= max(limit, 61) and len(watched.samples()) < len(series) + 1000
    assert sum(series.values()) == rows.size
    assert series[f"060 {last}"] == (rows[:, 60] >= int(last[:3])).sum()


@pytest.mark.parametrize(("num_experts", "limit"), [(8, LIMIT), (60, LIMIT), (256, LIMIT), (384, 50)])
def test_the_dashboards_table_has_at_most_16_bands_of_whole_series(num_experts, limit):
    def numbers(label):
        return range(int(label[:3]), int(label[-3:]) + 1)

    series = Watched({"a": (0, 0)}, 1, num_experts, limit=limit).read("expert_tokens_total", "expert", "band")
    pairs = [key.split() for key in series]
    bands = sorted({band for _, band in pairs})
    assert 8 <= len(bands) <= 16 and [at for band in bands for at in numbers(band)] == list(range(num_experts))
    assert all(set(numbers(expert)) <= set(numbers(band)) for expert, band in pairs)


def test_a_shard_that_fell_back_shows():
    watched = Watched({"a": (0, 7), "b": (0, 7)})
    watched.shards["a"].info = replace(watched.shards["a"].info, lost_kernels=True)
    watched.shards["b"].info = replace(watched.shards["b"].info, fallbacks=("Layers 0 run", "The logits"))
    assert watched.read("shard_kernels_lost", "shard") == {"a": 1, "b": 0}
    assert watched.read("shard_fallbacks", "shard") == {"a": 0, "b": 2}
