"""Streams outlive shards, on a Ray cluster of several nodes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import jsonschema
import pytest
import ray
import torch
import yaml
from ray import serve

import lapstrake
from router.cluster.transport import MAX_SOCKET_TOKENS
from shards.protocol.fence import epoch_after
from shards.protocol.messages import NAMESPACE
from tests import oracle, workers
from tests.checkpoints import build, write_checkpoint
from tests.serving import ON_HEAD, Server, kill_router, rows_of, until

STAGES = ["0-3", "2-5", "5-7"]
GPU_SHARDS = {"head": "0-4", "tail": "3-7", "tail-spare": "4-7"}
SAMPLED = {"temperature": 1.0, "seed": 11, "presence_penalty": 0.5, "stop": ["never ever"], "ignore_eos": True}
EXTRA_FIELDS = {"logprobs": 0, "return_token_ids": True, "return_routed_experts": True}


def stream(server, body, events):
    """Fills `events` as they come, so that the test can watch."""
    for event in server.events("/v1/completions", body | EXTRA_FIELDS | {"stream_options": {"include_usage": True}}):
        events.append(event)
    *chunks, experts, usage = events
    choices = [chunk["choices"][0] for chunk in chunks]
    assert usage["usage"]["completion_tokens"] == len(choices)
    tokens = [choice["token_ids"][0] for choice in choices]
    logprobs = [choice["logprobs"]["token_logprobs"][0] for choice in choices]
    return tokens, logprobs, rows_of(experts["sglext"]), "".join(choice["text"] for choice in choices)


def assert_undisturbed(server, folder, body, found):
    tokens, logprobs, rows, text = found
    (calm,) = server.call("/v1/completions", body | EXTRA_FIELDS)["choices"]
    assert (tokens, text) == (calm["token_ids"], calm["text"])
    truth = oracle.Truth(tokens, *oracle.forward(oracle.load(str(folder)), body["prompt"] + tokens[:-1]))
    oracle.assert_matches(truth, tokens, logprobs, rows)


def busy(server, stage=""):
    """The shard of that stage that holds the request."""
    entries = until(lambda: [s for name, s in server.shards().items() if s["running"] and name.startswith(stage)])
    return entries[0]


class TestSpares:
    """A hybrid model in three stages, each on two nodes."""

    @pytest.fixture(scope="class")
    @classmethod
    def nodes(cls, site):
        nodes = [site.add_node(**{f"stage{stage}": 1}) for stage in range(3) for _ in range(2)]
        yield nodes
        for node in nodes:
            site.cluster.remove_node(node)

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, site, checkpoint, nodes):
        shards = [
            {"layers": layers, "name": f"stage{stage}", "replicas": 2, "resources": {f"stage{stage}": 1}}
            for stage, layers in enumerate(STAGES)
        ]
        yield site.start(
            "spares",
            checkpoint("qwen3_5_moe"),
            shards,
            workers.Faulty,
            max_num_batched_tokens=4,
            hang_timeout_s=3,
            router=ON_HEAD,
        )
        site.stop("spares")

    @pytest.mark.parametrize("stage", range(3))
    @pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP", "node"])
    def test_a_shard_is_lost_in_prefill_and_again_in_decode(self, site, checkpoint, nodes, server, how, stage):
        def strike():
            victim = busy(server, f"stage{stage}")
            if how != "node":
                return os.kill(victim["pid"], getattr(signal, how))
            (node,) = (node for node in nodes if node.node_id == victim["node_id"])
            node.kill_raylet()
            os.kill(victim["pid"], signal.SIGKILL)  # it would outlive its raylet by a second, which no machine's does
            site.cluster.remove_node(node, allow_graceful=False)
            nodes.remove(node)

        server.wait_for(6)
        body, events = {"prompt": oracle.prompt(240, stage), "max_tokens": 60, "cache_salt": how} | SAMPLED, []
        recoveries, steps = server.metric("recoveries_total"), server.metric("iteration_tokens_count")
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(stream, server, body, events)
            until(lambda: server.metric("iteration_tokens_count") > steps + 2)
            assert not events
            strike()
            until(lambda: len(events) > 2)
            strike()
            while len(nodes) < 6:
                nodes.append(site.add_node(**{f"stage{stage}": 1}))
            assert_undisturbed(server, checkpoint("qwen3_5_moe"), body | {"cache_salt": "calm"}, answer.result())
        assert server.metric("recoveries_total") >= recoveries + 2
        server.wait_until_idle()

    def test_copies_share_the_load(self, server):
        server.wait_for(6)
        assert not any(shard["linked"] for shard in server.shards().values())
        body = {"prompt": [[token] for token in range(24)], "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with server.open("/v1/completions", body):
            assert all(shard["running"] for shard in server.shards().values())
        server.wait_until_idle()

    def test_a_constraint_survives(self, server):
        schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 20, "maxItems": 20}
        format = {"type": "json_schema", "json_schema": {"schema": schema}}
        events = server.events("/v1/completions", {"prompt": "a", "max_tokens": 900, "response_format": format})
        text = "".join(next(events)["choices"][0]["text"] for _ in range(5))
        os.kill(busy(server, "stage2")["pid"], signal.SIGKILL)
        jsonschema.validate(json.loads(text + "".join(event["choices"][0]["text"] for event in events)), schema)


class TestNoSpare:
    """Two shards with full attention, and no second copy."""

    BODY = {"prompt": oracle.prompt(30), "max_tokens": 200} | SAMPLED

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, checkpoint):
        return checkpoint("granitemoe")

    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, site, folder):
        yield site.start("bare", folder, ["0-4", "3-7"], workers.Counting, hang_timeout_s=2, speculation=False)
        site.stop("bare")

    @pytest.fixture
    def server(self, service):
        service.wait_for(2)
        yield service
        service.wait_until_idle()

    def pids(self, server):
        return [shard["pid"] for shard in server.shards().values()]

    def actors(self):
        named = ray.util.list_named_actors(all_namespaces=True)
        return [ray.get_actor(each["name"], NAMESPACE) for each in named if each["name"].startswith("bare/")]

    def test_on_one_node_a_prompt_takes_ray_and_the_answer_takes_the_links(self, server, folder):
        actors = self.actors()
        body = self.BODY | {"prompt": oracle.prompt(MAX_SOCKET_TOKENS + 1), "max_tokens": 9}
        before, found = ray.get([actor.count.remote() for actor in actors]), stream(server, body, [])
        # The prompt is cut in two, since each shard has a core of its own.
        assert ray.get([actor.count.remote() for actor in actors]) == [before[0] + 2, before[1] + 2]
        assert all(shard["linked"] for shard in server.shards().values())
        assert_undisturbed(server, folder, body, found)

    def test_a_stream_waits_for_the_restart_and_health_names_the_layers(self, server, folder):
        events = []
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(stream, server, self.BODY, events)
            until(lambda: events)
            os.kill(self.pids(server)[1], signal.SIGKILL)
            server.wait_for(1)
            assert "layers 5-7" in server.call("/health", status=503)["error"]["message"]
            assert_undisturbed(server, folder, self.BODY, answer.result())

    def test_a_shard_that_wakes_up_serves_again_and_harms_nothing(self, server, folder):
        events, pids = [], self.pids(server)
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(stream, server, self.BODY, events)
            until(lambda: events)
            os.kill(pids[0], signal.SIGSTOP)
            until(lambda: server.shards("lost"))
            os.kill(pids[0], signal.SIGCONT)
            assert_undisturbed(server, folder, self.BODY, answer.result())
        assert self.pids(server) == pids

    def test_a_requests_own_trouble_is_no_recovery(self, server, folder):
        """An error, NaN, a step that takes longer than the hang timeout, and one that runs out of memory."""
        events, before = [], (self.pids(server), server.metric("recoveries_total"))
        step_tokens = server.metric("shard_max_step_tokens")
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(stream, server, self.BODY, events)
            until(lambda: events)
            assert "ValueError" in server.call("/v1/completions", {"prompt": [workers.RAISES]}, 500)["error"]["message"]
            for length in (1, 600):
                body = {"prompt": [workers.OVERFLOWS] * length, "logprobs": 1}
                assert "not finite" in server.call("/v1/completions", body, 500)["error"]["message"]
            for mark in (workers.SLOW, workers.HUNGRY):
                prompt = [mark, *oracle.prompt(12)]
                body = {"prompt": prompt, "temperature": 0, "max_tokens": 3, "return_token_ids": True}
                tokens = server.call("/v1/completions", body)["choices"][0]["token_ids"]
                assert tokens == oracle.greedy(folder, prompt, 3).tokens
            assert_undisturbed(server, folder, self.BODY, answer.result())
        assert (self.pids(server), server.metric("recoveries_total")) == before
        until(lambda: server.metric("shard_max_step_tokens") == step_tokens)

    def test_a_request_that_kills_shards_fails_alone(self, server, folder):
        events = []
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(stream, server, self.BODY, events)
            until(lambda: events)
            error = server.call("/v1/completions", {"prompt": [workers.KILLS]}, 500)["error"]
            assert "shards died" in error["message"]
            assert_undisturbed(server, folder, self.BODY, answer.result())

    def test_a_superseded_router_blames_no_request_and_is_replaced(self, server, folder):
        pids, actors = self.pids(server), self.actors()
        events = server.events("/v1/completions", self.BODY | {"max_tokens": 4000})
        next(events)
        epoch = epoch_after(ray.get(actors[0].ping.remote()).epoch)
        ray.get([actor.attach.remote(epoch) for actor in actors])
        with ThreadPoolExecutor() as pool:
            rest = pool.submit(list, events)
            until(lambda: ray.get([actor.ping.remote(router=epoch) for actor in actors]) and rest.done())
        assert "Another router has taken over" in rest.result()[-1]["error"]["message"]
        until(lambda: self.pids(server) == pids and server.metric("generation_tokens_total") == 0)
        assert_undisturbed(server, folder, self.BODY, stream(server, self.BODY, []))

    def test_a_new_router_finds_the_running_shards(self, server, folder):
        pids = self.pids(server)
        with server.open("/v1/completions", self.BODY | {"stream": True, "max_tokens": 4000}):
            kill_router("bare")
        until(lambda: self.pids(server) == pids and server.metric("generation_tokens_total") == 0)
        server.wait_until_idle()
        assert_undisturbed(server, folder, self.BODY, stream(server, self.BODY, []))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_stream_outlives_a_shard_on_a_gpu(site, checkpoint):
    folder, node = checkpoint("qwen3_moe"), site.cluster.add_node(num_cpus=0, num_gpus=1, object_store_memory=100 << 20)
    shards = [{"layers": layers, "name": name, "device": "cuda"} for name, layers in GPU_SHARDS.items()]
    server = site.start("gpu", folder, shards, workers.Faulty, speculation=False)
    assert [shard["backend"] for shard in server.shards().values()] == ["cuda"] * 3
    body, events = {"prompt": oracle.prompt(40), "max_tokens": 200} | SAMPLED, []
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(stream, server, body, events)
        until(lambda: len(events) > 5)
        os.kill(busy(server, "tail")["pid"], signal.SIGKILL)
        assert_undisturbed(server, folder, body, answer.result())
    assert server.metric("recoveries_total") == 1
    site.stop("gpu")
    site.cluster.remove_node(node)


def test_shards_join_and_leave_a_running_service(site, checkpoint, tmp_path):
    """As applications of their own. With nothing left, requests end with the reason."""
    folder, node = checkpoint("mixtral"), site.add_node(leaving=1)
    tail = {"layers": "4-7", "resources": {"leaving": 1}}
    server = site.start(
        "joins",
        folder,
        [{"layers": "0-3"} | ON_HEAD, tail],
        workers.Faulty,
        recovery_timeout_s=1,
        speculation=False,
        router=ON_HEAD,
    )
    pid = server.shards()["layers-0-3"]["pid"]
    config, tensors = build("mixtral")
    tensors["model.layers.6.input_layernorm.weight"] *= 2
    other = write_checkpoint(tmp_path / "other", config, tensors)

    def joining(name, model, dtype="float32"):
        shard = {"name": name, "layers": "3-7", "cache_gib": 0.02} | ON_HEAD
        args = {"service": "joins", "model": str(model), "dtype": dtype, "shards": [shard], "backend": "transformers"}
        return serve.RunTarget(lapstrake.build_shard(args), name, None)

    serve.run_many([joining("good", folder), joining("tuned", other), joining("coarse", folder, "bfloat16")])
    refused = until(lambda: len(found := server.shards("refused")) == 2 and found)
    assert "layer 6" in refused["tuned"]["reason"] and "precision" in refused["coarse"]["reason"]
    site.stop("tuned", "coarse")
    server.wait_for(3)

    bodies = [{"prompt": oracle.prompt(9, seed), "max_tokens": 300} | SAMPLED for seed in range(4)]
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(stream, server, body, []) for body in bodies]
        busy(server, "good")
        site.stop("good")
        for body, answer in zip(bodies[:2], answers):
            assert_undisturbed(server, folder, body, answer.result())
        assert all(len(answer.result()[0]) == 300 for answer in answers)
    assert server.metric("recoveries_total") > 0 and server.shards()["layers-0-3"]["pid"] == pid

    events = server.events("/v1/completions", bodies[0] | {"max_tokens": 4000})
    next(events)
    site.cluster.remove_node(node, allow_graceful=False)
    assert "layers 4-7" in list(events)[-1]["error"]["message"]
    assert "layers 4-7" in server.call("/v1/completions", bodies[0] | {"stream": True}, 503)["error"]["message"]
    site.stop("joins", wait=False)


def test_no_state_is_a_dead_end(site, checkpoint, tmp_path):
    """A shard never starts, a copy hangs in the first update while the checkpoint is gone, and hangs again."""
    folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "first")
    config, tensors = build("mixtral")
    for layer in (1, 6):
        tensors[f"model.layers.{layer}.input_layernorm.weight"] *= 2
    trained = write_checkpoint(tmp_path / "trained", config, tensors)
    shards = [
        {"name": "head", "layers": "0-4"},
        {"name": "wedged", "layers": "0-4"},
        {"name": "tail", "layers": "5-7", "resources": {"on no node": 1}},
    ]
    settings = {"backend": "transformers", "hang_timeout_s": 3}
    controls = {"open_controls": True, "weight_folders": [str(trained)]}
    server = site.start("ends", folder, shards, workers.Wedged, wait=False, **settings, **controls)
    spare = {"name": "spare", "layers": "3-7", "cache_gib": 0.02, "threads": 1}
    args = {"service": "ends", "model": str(folder), "dtype": "float32", "shards": [spare]} | settings
    serve.run(lapstrake.build_shard(args), name="spare", route_prefix=None)

    def assert_serves(weights):
        body = {"prompt": oracle.prompt(9), "temperature": 0, "max_tokens": 4, "ignore_eos": True} | EXTRA_FIELDS
        (choice,) = server.call("/v1/completions", body)["choices"]
        truth = oracle.greedy(weights, body["prompt"], 4)
        oracle.assert_matches(truth, choice["token_ids"], choice["logprobs"]["token_logprobs"])

    server.wait_for(3)
    assert_serves(folder)

    folder.rename(tmp_path / "gone")
    server.call("/update_weights_from_disk", {"model_path": str(trained), "weight_version": "1"})
    assert server.shards().keys() == {"head", "spare"}
    assert_serves(trained)
    (tmp_path / "gone").rename(folder)

    until(lambda: server.shards().keys() == {"head", "wedged", "spare"}, 240)
    assert (tmp_path / "hung-at-start").exists()
    os.kill(server.shards()["head"]["pid"], signal.SIGKILL)
    assert_serves(trained)
    site.stop("spare", "ends", wait=False)


def test_num_replicas_in_a_config_applies_in_place(site, checkpoint, tmp_path):
    folder, server = checkpoint("mixtral"), Server(f"http://127.0.0.1:{site.port}/copies")
    shard = {"name": "whole", "layers": "0-7", "cache_gib": 0.02, "threads": 1}
    args = {"model": str(folder), "dtype": "float32", "backend": "transformers", "shards": [shard]}
    app = {"name": "copies", "route_prefix": "/copies", "import_path": "lapstrake:build", "args": args}

    def deploy(count):
        apps = [app | {"deployments": [{"name": "whole", "num_replicas": count}]}]
        config = tmp_path / "config.yaml"
        config.write_text(yaml.safe_dump({"proxy_location": "HeadOnly", "http_options": http, "applications": apps}))
        command = ["run", config, "--non-blocking", "--address", site.cluster.address]
        subprocess.run([Path(sys.executable).with_name("serve"), *command], check=True)
        server.wait_for(count)
        return {shard["pid"] for shard in server.shards().values()}

    http = {"host": "127.0.0.1", "port": site.port}
    first = deploy(1)
    server.call("/v1/completions", {"prompt": [1], "max_tokens": 2, "ignore_eos": True})
    assert deploy(2) > first and server.metric("generation_tokens_total") == 2, "something restarted"
    site.stop("copies", wait=False)


def test_a_draining_node_hands_over_and_demand_scales_a_shard(site, checkpoint):
    folder, nodes = checkpoint("mixtral"), [site.add_node(scaling=2)]
    scaling = {"max": 2, "target_requests": 2, "upscale_delay_s": 0, "downscale_delay_s": 0}
    shard = {"layers": "0-7", "replicas": scaling, "resources": {"scaling": 1}}
    server = site.start("scales", folder, [shard], workers.Faulty, speculation=False, router=ON_HEAD)
    (first,) = server.shards().values()
    body = {"prompt": [1], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    nodes.append(site.add_node(scaling=2))

    events = server.events("/v1/completions", body | {"return_token_ids": True, "temperature": 0})
    tokens = next(events)["choices"][0]["token_ids"]
    drain = ["drain-node", "--address", site.cluster.address, "--node-id", first["node_id"], "--reason-message", "test"]
    subprocess.run(
        [Path(sys.executable).with_name("ray"), *drain, "--reason", "DRAIN_NODE_REASON_PREEMPTION"], check=True
    )
    until(lambda: [s for s in server.shards().values() if s["running"] and s["node_id"] != first["node_id"]])
    beyond = int(server.metric("generation_tokens_total")) + 20
    tokens += [event["choices"][0]["token_ids"][0] for event in islice(events, beyond)]
    events.close()
    logprobs, _ = oracle.forward(oracle.load(str(folder)), [1, *tokens[:-1]])
    assert len(tokens) > beyond and (logprobs.max(-1) - logprobs[range(len(tokens)), tokens]).max() < 1e-3

    until(lambda: len(server.call("/v1/shards")["shards"]) == 1)
    with server.open("/v1/completions", body | {"n": 8}):
        server.wait_for(2)
    server.wait_for(1)
    site.stop("scales")
    for node in nodes:
        site.cluster.remove_node(node)
