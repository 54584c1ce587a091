"""The metrics by key. Front ends report each call as it ends, so no recovery counts a token twice."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.link.messages import Report
from router.sessions.quotas import Quotas

TOKEN_KINDS = {
    "prompt": "Prompt tokens of a key's ended calls",
    "cached": "Those of its prompt tokens that were cached",
    "generation": "Generated tokens of a key's ended calls",
}


class KeyUsage(Collector):
    def __init__(self, model_name: str, quotas: Quotas) -> None:
        self._model_name = model_name
        self._quotas = quotas
        self._calls = Counter[tuple[str, int]]()  # by key and status
        self._tokens = Counter[tuple[str, str]]()  # by key and kind

    def expect(self, keys: Iterable[str]) -> None:
        """Their series start at 0, so that a rate sees their first calls."""
        self._calls.update({(key, status): 0 for key in keys for status in (200, 429)})

    def add(self, report: Report) -> None:
        self._calls.update(report.calls)
        self._tokens.update(report.tokens)

    def collect(self) -> Iterator[Metric]:
        model = self._model_name
        labels = ["model_name", "key"]
        running = self._quotas.running()
        keys = sorted({key for key, _ in self._calls} | running.keys())

        calls = CounterMetricFamily("lapstrake_key_calls", "A key's ended calls", labels=[*labels, "status"])
        for (key, status), count in self._calls.items():
            calls.add_metric([model, key, str(status)], count)
        yield calls

        for kind, text in TOKEN_KINDS.items():
            tokens = CounterMetricFamily(f"lapstrake_key_{kind}_tokens", text, labels=labels)
            for key in keys:
                tokens.add_metric([model, key], self._tokens[key, kind])
            yield tokens

        gauge = GaugeMetricFamily("lapstrake_key_requests_running", "A key's requests that run or wait", labels=labels)
        for key in keys:
            gauge.add_metric([model, key], running.get(key, 0))
        yield gauge
