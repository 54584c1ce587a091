"""A deployment changes under load, by Ray's own commands: a new config, a node that drains, and autoscaling."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from tests import toy
from tests.serving import Server, until, write_toy_model
from tests.test_recovery import COMPLETIONS, ENDLESS, PROMPT, TOY, assert_answers, pids, undisturbed_stream


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_toy_model(tmp_path_factory.mktemp("toy"))


def serve_run(site, tmp_path, app):
    http = {"host": "127.0.0.1", "port": site.port}
    config = {"proxy_location": "HeadOnly", "http_options": http, "applications": [app]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = ["run", tmp_path / "config.yaml", "--non-blocking", "--address", site.cluster.address]
    subprocess.run([Path(sys.executable).with_name("serve"), *command], check=True)


def test_a_config_rolls_under_load(site, folder, tmp_path):
    """Limits change in place, a wrong one changes nothing, and new `args` replace every process under a stream."""
    server = Server(f"http://127.0.0.1:{site.port}/rolls")
    args = {"model": str(folder), "shards": [{"layers": "0-7", "device": "cpu"}]}
    args |= {"speculation": False, "recovery_timeout_s": 900, "open_controls": True}
    app = {"name": "rolls", "route_prefix": "/rolls", "import_path": "tests.quick_start:build", "args": args}

    def deploy(**changes):
        serve_run(site, tmp_path, app | changes)

    def all_pids():
        status = server.status() or {"front_ends": [], "shards": [], "router": {"pid": 0}}
        return {each["pid"] for each in (status["router"], *status["front_ends"], *status["shards"])}

    deploy()
    server.wait_for(1)
    first = all_pids()
    with closing(server.events(COMPLETIONS, ENDLESS)) as events:
        received = [next(events)]
        user_configs = {"api": {"max_answer_mib": 1}, "router": {"max_queued_request": 3}}
        deploy(deployments=[{"name": name, "user_config": each} for name, each in user_configs.items()])
        until(lambda: server.status()["limits"]["max_answer_mib"] == 1 and server.status()["config_errors"])
        assert "`max_queued_request`" in server.status()["config_errors"][0]
        wordy = {"prompt": PROMPT, "max_tokens": 900, "logprobs": 100, "ignore_eos": True}
        assert "1 MiB" in server.call(COMPLETIONS, wordy, 400)["error"]["message"]
        assert all_pids() == first

        deploy(args=args | {"shards": [{"layers": layers, "device": "cpu"} for layers in ("0-3", "4-7")]})
        until(lambda: len(all_pids() & first) == 1 and len(server.shards()) == 2)  # the front end with the stream
        assert_answers(server, count=3)
        until(lambda: server.metric("recovery_pause_seconds_count"))
        server.call("/abort_request", {"abort_all": True})
        received += events
    tokens = [token for event in received for token in event["choices"][0]["token_ids"]]
    assert tokens == toy.answer(PROMPT, len(tokens))[0]
    until(lambda: all_pids().isdisjoint(first))
    site.stop("rolls", wait=False)


@pytest.mark.exhaustive  # the next test scales a shard too
def test_num_replicas_in_a_config_applies_in_place(site, folder, tmp_path):
    server = Server(f"http://127.0.0.1:{site.port}/copies")
    args = {"model": str(folder), "shards": [{"name": "whole", "layers": "0-7", "device": "cpu"}]}
    app = {"name": "copies", "route_prefix": "/copies", "import_path": "tests.quick_start:build", "args": args}

    def deploy(count):
        serve_run(site, tmp_path, app | {"deployments": [{"name": "whole", "num_replicas": count}]})
        server.wait_for(count)
        return set(pids(server).values())

    first = deploy(1)
    assert_answers(server, count=2)
    assert deploy(2) > first and server.metric("generation_tokens_total") == 2, "something restarted"
    site.stop("copies", wait=False)


def test_a_draining_node_hands_over_and_demand_scales_a_shard(site, folder):
    nodes = [site.add_node(scaling=2)]
    scaling = {"max": 2, "target_requests": 2, "upscale_delay_s": 0, "downscale_delay_s": 0}
    shard = {"layers": "0-7", "replicas": scaling, "resources": {"scaling": 1}}
    server = site.start("scales", folder, [shard], **TOY)
    (first,) = server.shards().values()
    nodes.append(site.add_node(scaling=2))

    with undisturbed_stream(server):
        drain = ["drain-node", "--address", site.cluster.address, "--node-id", first["node_id"]]
        reason = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "test"]
        subprocess.run([Path(sys.executable).with_name("ray"), *drain, *reason], check=True)
        until(lambda: [s for s in server.shards().values() if s["running"] and s["node_id"] != first["node_id"]])

    until(lambda: len(server.call("/v1/shards")["shards"]) == 1)
    with server.open(COMPLETIONS, ENDLESS | {"stream": True, "n": 8}):
        server.wait_for(2)
    server.wait_for(1)
    site.stop("scales", wait=False)
    for node in nodes:
        site.cluster.remove_node(node)
