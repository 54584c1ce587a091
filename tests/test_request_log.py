"""A call's log line and trace, from a front end in this process. checks/ has a real receiver and Serve's proxy."""

import json
import logging
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lapstrake.settings import Settings
from router.api.traces import MAX_CHOICES, Tracer
from shards.protocol.errors import SetupError
from tests.local_cluster import until
from tests.test_access import COMPLETIONS, ENDLESS, Keyed, streaming
from tests.test_resuming import Connection

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SECRET = "mermaid"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    app = Keyed(tmp_path_factory.mktemp("logged"))
    yield app
    app.close()


@pytest.fixture
def lines(caplog):
    """Returns those written since it was last called."""

    def take():
        found = [record.getMessage() for record in caplog.records if record.name == "lapstrake.requests"]
        caplog.clear()
        assert not any(SECRET in line or "\n" in line for line in found)
        return list(map(json.loads, found))

    caplog.set_level(logging.INFO, "lapstrake")
    return take


@pytest.fixture
def spans(app):
    """Returns those that have reached an OTLP endpoint since it was last called."""
    received = []

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                received.append(body)
            self.send_response(200)
            self.end_headers()

    def take():
        app.recorders[0].tracer.flush()
        assert not any(SECRET.encode() in body for body in received)
        batches = [ExportTraceServiceRequest.FromString(body) for body in received]
        received.clear()
        return [span for batch in batches for span in batch.resource_spans[0].scope_spans[0].spans]

    with HTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        app.recorders[0].tracer = Tracer(f"http://127.0.0.1:{server.server_port}", "m")
        yield take
        app.recorders[0].tracer = None
        server.shutdown()


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def test_a_line_says_what_the_client_was_told(app, lines):
    body = {"messages": [{"role": "user", "content": SECRET * 9}], "n": 2, "max_tokens": 5}
    app.send("/v1/chat/completions", body, "b")
    answer = app.send("/v1/chat/completions", body, "b", x_request_id='a"\t\\n' + "x" * 500).json()
    app.send("/v1/models", key="b")
    _, line = lines()
    usage = answer["usage"]
    expected = {
        "request_id": 'a"\t\\n' + "x" * 123,
        "id": answer["id"],
        "key": "bob",
        "status": 200,
        "end": "length",
        "choices": 2,
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "completion_tokens": 10,
        "routes": ["blank[0-7]"],
        "recoveries": 0,
        "trace_id": None,
    }
    assert {name: line[name] for name in expected} == expected and line["cached_tokens"] > 0
    assert 0 < line["prepare_s"] <= line["first_token_s"] <= line["total_s"]


@pytest.mark.parametrize(
    ("body", "key", "expected"),
    [
        ({"prompt": SECRET, "stop": "aa", "stream": True}, "user", ("LAPSTRAKE_API_KEY", 200, "stop")),
        ({"prompt": SECRET}, SECRET, (None, 401, "refused")),
        ({"prompt": SECRET, "n": SECRET}, "b", ("bob", 400, "refused")),
        ({"prompt": SECRET, "n": 2}, "one", ("one at a time", 400, "refused")),
    ],
)
def test_every_call_gets_one_line(app, lines, body, key, expected):
    app.send(COMPLETIONS, body, key)
    (line,) = lines()
    assert (line["key"], line["status"], line["end"]) == expected
    assert (line["prompt_tokens"] > 0) == (line["error"] is None) == (line["status"] == 200)


ASK = [{"role": "user", "content": SECRET * 9}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": SECRET * 9, "sampling_params": {"max_new_tokens": 3}}),
        ("/v1/messages", {"model": "m", "messages": ASK, "max_tokens": 3, "stream": True}),
        ("/v1/responses", {"input": ASK, "max_output_tokens": 3}),
        ("/v1/responses", {"input": ASK, "max_output_tokens": 3, "background": True}),
    ],
)
def test_every_api_has_its_line_and_its_keys_own_cache(app, lines, path, body):
    app.runner.run(app.engine.flush_cache())
    written = []
    for key in ("b", "b", "a-new"):
        assert app.send(path, body, key).status_code == 200
        written += app.runner.run(until(lines))
    assert [(line["key"], line["cached_tokens"] > 0) for line in written] == [
        ("bob", False),
        ("bob", True),
        ("alice", False),
    ]
    assert {(line["path"], line["end"], line["completion_tokens"]) for line in written} == {(path, "length", 3)}


def test_a_client_that_gives_up_in_the_queue_leaves_a_line(app, lines):
    async def scenario():
        await app.engine.pause("in_place")
        connection = Connection(app.app, COMPLETIONS, {"prompt": SECRET}, key="b")
        await until(lambda: app.cluster.router.status.num_waiting)
        connection.task.cancel()  # as Serve does
        await connection.leave()
        await app.engine.resume()

    app.runner.run(scenario())
    (line,) = lines()
    assert (line["status"], line["end"], line["first_token_s"], line["routes"]) == (499, "cancelled", None, [])
    assert line["queue_s"] > 0 and line["prompt_tokens"] == 0


def test_a_stream_that_outgrows_its_limit_is_no_cancelled_one(app, lines):
    app.limit(max_answer_mib=1)
    assert app.send(COMPLETIONS, ENDLESS | {"logprobs": 100}, "b").status_code == 200
    app.limit()
    assert [(line["status"], line["end"]) for line in lines()] == [(400, "refused")]


def test_a_failure_in_a_stream_is_in_its_line_its_trace_and_the_status(app, lines, spans, monkeypatch):
    def fail(step, previous):
        raise MemoryError(SECRET)

    stream = app.runner.run(streaming(app.app, "b"))
    monkeypatch.setattr(app.cluster.workers[0], "shard", fail)
    app.runner.run(stream.whole())
    (line,) = lines()
    assert (line["status"], line["end"]) == (500, "error") and "MemoryError" in line["error"]
    assert spans()[-1].status.message == line["error"]
    texts = [each["text"] for each in app.send("/v1/status", key="b").json()["incidents"]]
    assert texts[-2:] == ["A step failed with MemoryError on blank.", f"A request failed. {line['error']}"]


def test_a_recovery_is_in_the_line_and_has_a_span(app, lines, spans):
    async def scenario():
        stream = await streaming(app.app, "b", ENDLESS | {"prompt": SECRET})
        (request,) = app.added
        app.cluster.replace_router()
        await until(lambda: request.restarts)
        await stream.leave()

    app.runner.run(scenario())
    (line,) = lines()
    assert (line["end"], line["recoveries"]) == ("cancelled", 1)
    *children, root = spans()
    assert [span.name for span in children] == ["prepare", "queue", "prefill", "decode", "recovery", "decode"]
    assert {(span.trace_id.hex(), span.parent_span_id) for span in children} == {(line["trace_id"], root.span_id)}
    assert all(earlier.end_time_unix_nano == later.start_time_unix_nano for earlier, later in pairwise(children))
    recovery = children[4]
    assert (recovery.end_time_unix_nano - recovery.start_time_unix_nano) / 1e9 == pytest.approx(
        line["recovery_s"], abs=1e-3
    )
    assert attributes(recovery)["lapstrake.cause"] == "The router was lost."
    assert attributes(root)["gen_ai.usage.output_tokens"] == line["completion_tokens"]


def test_traceparent_is_honoured(app, lines, spans):
    def trace(traceparent, **fields):
        assert app.send(COMPLETIONS, {"prompt": SECRET} | fields, "b", traceparent=traceparent).status_code == 200
        return spans()

    root = trace(f"00-{TRACE_ID}-{PARENT_ID}-01")[-1]
    assert (root.name, root.trace_id.hex(), root.parent_span_id.hex()) == ("POST /v1/completions", TRACE_ID, PARENT_ID)
    assert trace(f"00-{TRACE_ID}-{PARENT_ID}-00") == [], "its caller does not sample it"
    of_many = trace("nonsense", n=100)
    assert len(of_many) == 2 + 3 * MAX_CHOICES and not of_many[-1].parent_span_id
    assert [line["trace_id"] for line in lines()] == [TRACE_ID, None, of_many[-1].trace_id.hex()]


def test_a_front_end_without_an_endpoint_loads_no_opentelemetry():
    code = "import sys, router.api.recorder, router.api.resumption; print('opentelemetry' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("endpoint", ["collector:4317", "http://", "ftp://collector", "http://collector:port"])
def test_an_endpoint_that_names_no_protocol_or_host_is_refused(endpoint):
    with pytest.raises(SetupError, match="otlp_traces_endpoint"):
        Settings.read({"model": "m", "otlp_traces_endpoint": endpoint})
