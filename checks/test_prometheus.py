"""A real Prometheus and a real OTLP receiver watch a live server under traffic, and a shard is killed."""

import json
import math
import os
import shutil
import signal
from urllib.parse import urlencode

import pytest
import yaml

from checks.otlp import receiver
from checks.programs import ROOT, program, run, running
from tests import workers
from tests.ports import free_port
from tests.serving import Server, stopped_replica, until, write_toy_model

KEY, FOLDER = "key-of-the-check", ROOT / "dashboards"
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
BOARD = json.loads((FOLDER / "lapstrake.json").read_text())
PANELS = {panel["title"]: panel for panel in BOARD["panels"] if panel["type"] != "row"}
# What Grafana would fill in. The windows reach back to before the traffic.
VARIABLES = {"$model": "watched", "$layer": "003", "$__rate_interval": "15m", "$__range": "15m"}


class Prometheus(Server):
    def query(self, expression):
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        result = self.call("/api/v1/query?" + urlencode({"query": expression}))["data"]["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def panel(self, title):
        return [self.query(target["expr"]) for target in PANELS[title]["targets"]]

    def wait_for_series(self, expression):
        until(lambda: self.query(expression))


def answers(prometheus):
    try:
        with prometheus.open("/-/ready") as response:
            return response.status == 200
    except OSError:
        return False


def write_config(folder, port):
    """The shipped one, with the server's port and a quicker pace. A second target stands for an upgrade's cluster."""
    config = yaml.safe_load((FOLDER / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [f"127.0.0.1:{port}"], "labels": {"instance": cluster}} for cluster in ("old", "new")
    ]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (folder / "api_key").write_text(KEY)
    shutil.copy(FOLDER / "alerts.yaml", folder)


def traffic_with_a_kill(server, prometheus):
    """Returns the name of the shard that was killed under a stream."""
    body = {"prompt": "The planks of the hull overlap. " * 3, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    for _ in range(3):
        server.call("/v1/completions", body | {"return_routed_experts": True, "routed_experts_start_len": 40})
    headers = {"X-Request-Id": "killed", "traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01", "x-api-key": "a"}
    stream = server.open("/v1/completions", body | {"max_tokens": workers.ENDLESS, "stream": True}, "", headers)
    next(stream)
    (victim,) = [shard for shard in server.shards().values() if shard["running"] and shard["layers"] == [3, 7]]
    with stopped_replica("watched", victim["shard"]):  # or the shard might be back before a scrape
        os.kill(victim["pid"], signal.SIGKILL)
        until(lambda: next(stream) and server.metric("recovery_pause_seconds_count"))
        stream.close()
        prometheus.wait_for_series('ALERTS{alertname="LapstrakeShardDown"}')
    return victim["shard"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prometheus")


@pytest.fixture(scope="module")
def traces():
    with receiver() as found:
        yield found


@pytest.fixture(scope="module")
def watched(site, folder, traces):
    binary, port = program("prometheus"), free_port()
    command = binary, "--config.file=prometheus.yaml", f"--web.listen-address=127.0.0.1:{port}"
    (folder / "keys.yaml").write_text("alice: {key: a}")
    # Only the traces that a caller asks for.
    node = site.add_node({"LAPSTRAKE_API_KEY": KEY, "OTEL_TRACES_SAMPLER": "parentbased_always_off"}, watched=1)
    server = site.start(
        "watched",
        write_toy_model(folder / "model"),
        ["0-4", "3-7", {"layers": "3-7", "name": "spare"}],
        workers.Toy,
        prefix="/",
        key=KEY,
        router={"resources": {"watched": 1}},
        keys_file=str(folder / "keys.yaml"),
        request_log_file=str(folder / "requests.jsonl"),
        otlp_traces_endpoint=f"grpc://127.0.0.1:{traces.grpc_port}",
    )
    write_config(folder, site.port)
    with running(folder / "prometheus.log", *command) as lives:
        prometheus = Prometheus(f"http://127.0.0.1:{port}")
        until(lambda: lives() and answers(prometheus))
        prometheus.wait_for_series("sum(lapstrake_shard_up) == 6")
        victim = traffic_with_a_kill(server, prometheus)
        prometheus.wait_for_series('count(lapstrake_key_calls_total{status="499"}) == 2')
        yield server, prometheus, victim
    site.stop("watched", wait=False)
    site.cluster.remove_node(node)


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_the_panel_returns_numbers(watched, title):
    results = watched[1].panel(title)
    assert results and all(any(math.isfinite(value) for _, value in result) for result in results), results


@pytest.mark.parametrize(
    "title",
    [
        "Throughput",
        "Prefix cache",
        "Step time",
        "Transfer bytes",
        "Recoveries",
        "Recovery pauses",
        "Routed experts",
        "Tokens by key",
    ],
)
def test_the_panel_shows_the_traffic(watched, title):
    assert all(any(value > 0 for _, value in result) for result in watched[1].panel(title))


def test_the_heatmap_has_a_cell_for_each_layer_and_expert(watched):
    (result,) = watched[1].panel("Expert heatmap")
    matrix = PANELS["Expert heatmap"]["transformations"][-1]["options"]
    cells = {(int(labels[matrix["rowField"]]), int(labels[matrix["columnField"]])): value for labels, value in result}
    assert cells.keys() == {(layer, expert) for layer in range(8) for expert in range(8)}
    assert sum(cells[3, expert] for expert in range(8)) == pytest.approx(8) and max(cells.values()) > 1


def test_sums_count_one_of_two_clusters(watched):
    server, prometheus, _ = watched
    server.wait_for(3)
    prometheus.wait_for_series("sum(lapstrake_shard_up) == 6")
    assert prometheus.panel("Shards up") == [[({}, 3)]]
    ((_, moved),) = prometheus.panel("Recoveries")[0]
    assert 1 <= moved < 1.9  # Prometheus extrapolates


def test_the_killed_request_has_a_log_line_and_a_trace(watched, folder, traces):
    lines = map(json.loads, (folder / "requests.jsonl").read_text().splitlines())
    (line,) = [line for line in lines if line["request_id"] == "killed"]
    assert (line["key"], line["end"], line["recoveries"], line["trace_id"]) == ("alice", "cancelled", 1, TRACE_ID)
    assert [watched[2] + "[" in route for route in line["routes"]] == [True, False]
    assert traces.spans_of_first_trace(TRACE_ID) == ["prepare", "queue", "prefill", "decode", "recovery", "decode"]


def test_a_request_id_is_returned_once_and_is_in_the_log(watched, folder):
    for given, key in (({"X-Request-Id": "mine"}, None), ({}, None), ({}, "wrong")):
        with watched[0].open("/v1/completions", {"prompt": "a", "max_tokens": 1}, key, given) as response:
            (returned,) = response.headers.get_all("X-Request-Id")
        assert returned == given.get("X-Request-Id", returned)
        until(lambda id=returned: f'"request_id": "{id}"' in (folder / "requests.jsonl").read_text())


def test_the_keys_file_is_read_again_and_a_wrong_one_reaches_the_alerts(watched, folder):
    server, prometheus, _ = watched
    (folder / "keys.yaml").write_text("bob: {key: b}")
    prometheus.wait_for_series('lapstrake_key_prompt_tokens_total{key="bob"} == 0')
    server.call("/v1/models", key="a", status=401)
    (folder / "keys.yaml").write_text("bob: b")
    prometheus.wait_for_series('ALERTS{alertname="LapstrakeConfigRefused"}')
    server.call("/v1/models", key="b")


def test_the_dashboards_choices_are_offered(watched):
    for variable in BOARD["templating"]["list"][1:]:
        series, label = variable["query"].removeprefix("label_values(").removesuffix(")").rsplit(", ", 1)
        assert VARIABLES[f"${variable['name']}"] in {labels[label] for labels, _ in watched[1].query(series)}


def test_the_kill_reaches_the_alerts(watched):
    _, prometheus, victim = watched
    prometheus.wait_for_series(f'max_over_time(ALERTS{{alertname="LapstrakeShardDown", shard="{victim}"}}[15m])')
    assert prometheus.query('ALERTS{alertname="LapstrakeNoSpareRoute"}')
    assert not prometheus.query("max_over_time(lapstrake_layers_uncovered[15m]) > 0")


def test_the_metrics_need_the_key_and_pass_promtool(watched):
    server = watched[0]
    server.call("/metrics", status=401, key="")
    run(program("promtool"), "check", "metrics", input=server.call("/metrics"))
