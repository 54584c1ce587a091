"""Each way of naming an endpoint reaches a real OTLP receiver. test_prometheus.py traces a served request."""

import pytest
from starlette.requests import Request

from checks.otlp import receiver
from router.api.records import CallRecord
from router.api.traces import Tracer


@pytest.mark.parametrize(
    ("endpoint", "protocol"),
    [
        ("http://127.0.0.1:{http}", ""),
        pytest.param("http://127.0.0.1:{http}/v1/traces", "http/protobuf", marks=pytest.mark.exhaustive),
        pytest.param("http://127.0.0.1:{grpc}", "grpc", marks=pytest.mark.exhaustive),
    ],
)
def test_a_trace_arrives(endpoint, protocol, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    calls = []
    CallRecord(Request({"type": "http", "path": "/generate", "headers": []}), None, float, calls.append).responded()
    with receiver() as found:
        tracer = Tracer(endpoint.format(http=found.http_port, grpc=found.grpc_port), "m")
        trace_id = tracer.trace(*calls)
        tracer.flush()
        assert "POST/generate" in found.wait_for(f"lapstrake ({trace_id})")
