"""What happens on a Ray cluster of several nodes when shards, routers and clients come and go.

The workers run the toy model, whose answer changes with any misplaced block. tests/test_outliving.py has real ones.
"""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from urllib.parse import urlsplit

import pytest
import ray
from ray import serve

from router.cluster.transport import MAX_SOCKET_TOKENS
from shards.protocol.fence import epoch_after
from tests import oracle, quick_start, toy, workers
from tests.cases import sample
from tests.serving import ON_HEAD, rows_of, stopped_replica, until, workers_of, write_toy_model

COMPLETIONS = "/v1/completions"
PROMPT = oracle.prompt(30)
ENDLESS = {"prompt": PROMPT, "max_tokens": workers.ENDLESS, "return_token_ids": True}
TOY = {"worker_class": workers.Toy, "speculation": False, "router": ON_HEAD}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_toy_model(tmp_path_factory.mktemp("toy"))


def assert_answers(server, prompt=PROMPT, count=9, **fields):
    """Returns the answer."""
    fields |= {"return_token_ids": True, "return_routed_experts": True, "logprobs": 0}
    answer = server.call(COMPLETIONS, {"prompt": prompt, "max_tokens": count} | fields)
    tokens, rows = toy.answer(prompt, count)
    assert answer["choices"][0]["token_ids"] == tokens
    assert rows_of(answer["sglext"]).tolist() == rows.tolist()
    return answer


def assert_goes_ahead(server, prompt):
    before = server.metric("async_steps_total")
    assert_answers(server, prompt, 12)
    assert server.metric("async_steps_total") >= before + 8


@contextmanager
def undisturbed_stream(server):
    """A stream that is under way throughout the block. It must go on after it, with every token right."""
    before = server.metric("generation_tokens_total")
    with closing(server.events(COMPLETIONS, ENDLESS)) as events:
        received = [next(events)]
        yield
        received += islice(events, int(server.metric("generation_tokens_total") - before) + 3)
    tokens = [event["choices"][0]["token_ids"][0] for event in received]
    assert tokens == toy.answer(PROMPT, len(tokens))[0]


def unanswered(server, body):
    """Sends a request and reads nothing. Closing the socket leaves, as an impatient client does."""
    url = urlsplit(server.url + COMPLETIONS)
    data = json.dumps(body)
    head = f"POST {url.path} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(data)}\r\n\r\n"
    connection = socket.create_connection((url.hostname, url.port))
    connection.sendall((head + data).encode())
    return connection


def busy(server, stage=""):
    """The shard of that stage that holds the request."""
    entries = until(lambda: [s for name, s in server.shards().items() if s["running"] and name.startswith(stage)])
    return entries[0]


def pids(server):
    return {name: shard["pid"] for name, shard in server.shards().items()}


class TestSpares:
    """Three stages with two copies each. Each copy of the middle stage has a node to itself."""

    @pytest.fixture(scope="class")
    @classmethod
    def nodes(cls, site):
        nodes = [site.add_node(middle=1) for _ in range(2)]
        yield nodes
        for node in nodes:
            site.cluster.remove_node(node)

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, site, folder, nodes):
        shards = [
            {"name": "first", "layers": "0-3", "replicas": 2} | ON_HEAD,
            {"name": "middle", "layers": "2-5", "replicas": 2, "resources": {"middle": 1}},
            {"name": "last", "layers": "5-7", "replicas": 2} | ON_HEAD,
        ]
        yield site.start("spares", folder, shards, max_num_batched_tokens=4, hang_timeout_s=3, **TOY)
        site.stop("spares", wait=False)

    def test_copies_share_the_load(self, server):
        server.wait_for(6)
        assert not any(shard["linked"] for name, shard in server.shards().items() if name.startswith("middle"))
        with server.open(COMPLETIONS, ENDLESS | {"prompt": [[token] for token in range(24)], "stream": True}):
            until(lambda: all(shard["running"] for shard in server.shards().values()))
        server.wait_until_idle()

    def test_steps_follow_each_other_through_ray(self, server):
        assert_goes_ahead(server, PROMPT)

    CHOSEN = (("SIGKILL", "first"), ("SIGSTOP", "last"), ("node", "middle"))  # last: the node stays away
    OTHERS = (("SIGKILL", "middle"), ("SIGKILL", "last"), ("SIGSTOP", "first"), ("SIGSTOP", "middle"))

    @pytest.mark.parametrize(("how", "stage"), sample(OTHERS + CHOSEN, CHOSEN))
    def test_a_shard_is_lost_in_prefill_and_again_in_decode(self, site, folder, nodes, server, how, stage):
        def strike(how):
            victim = busy(server, stage)
            if how == "node":
                (node,) = (node for node in nodes if node.node_id == victim["node_id"])
                node.kill_raylet()
                os.kill(victim["pid"], signal.SIGKILL)  # it would outlive its raylet by a second; no machine's does
                site.cluster.remove_node(node, allow_graceful=False)
                nodes.remove(node)
            else:
                os.kill(victim["pid"], getattr(signal, how))
            until(lambda: victim["pid"] not in pids(server).values())

        server.wait_for(6)
        prompt = oracle.prompt(40)
        recoveries = server.metric("recoveries_total")
        steps = server.metric("iteration_tokens_count")
        tokens = server.metric("generation_tokens_total")
        with ThreadPoolExecutor() as pool, workers.held_at(folder, 16) as move_hold:
            answer = pool.submit(assert_answers, server, prompt, 12, cache_salt=f"{how} {stage}")
            until(lambda: server.metric("iteration_tokens_count") > steps + 1)
            strike(how)
            move_hold(len(prompt) + 5)
            until(lambda: server.metric("generation_tokens_total") == tokens + 6)
            strike("SIGKILL" if how == "node" else how)
            move_hold(workers.TOY_CONTEXT)
            answer.result()
        assert server.metric("recoveries_total") >= recoveries + 2
        server.wait_until_idle()


class TestNoSpare:
    """Two shards, and no second copy."""

    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, site, folder):
        shards = [{"layers": layers} | ON_HEAD for layers in ("0-4", "3-7")]
        yield site.start("bare", folder, shards, hang_timeout_s=2, max_num_seqs=4, max_queued_requests=6, **TOY)
        site.stop("bare", wait=False)

    @pytest.fixture
    def server(self, service):
        service.wait_for(2)
        yield service
        service.wait_until_idle()

    def test_on_one_node_a_prompt_takes_ray_and_the_answer_takes_the_sockets(self, server):
        actors = workers_of("bare")
        before = ray.get([actor.count.remote() for actor in actors])
        assert_answers(server, oracle.prompt(MAX_SOCKET_TOKENS + 1))
        # The prompt is cut in two, since each shard has a core of its own.
        assert ray.get([actor.count.remote() for actor in actors]) == [before[0] + 2, before[1] + 2]
        assert all(shard["linked"] for shard in server.shards().values())

    def test_steps_follow_each_other_on_the_sockets_and_between_them_and_ray(self, server):
        with undisturbed_stream(server):
            assert_goes_ahead(server, oracle.prompt(6 * MAX_SOCKET_TOKENS, seed=5))

    def test_a_full_queue_says_429_and_clients_that_leave_free_everything(self, server):
        before = server.metric("request_success_total", finished_reason="abort")
        with ExitStack() as running:
            for _ in range(4):  # as calls of their own, since one large call would yield slots to a newcomer
                running.enter_context(unanswered(server, ENDLESS | {"stream": True}))
            until(lambda: server.metric("num_requests_running") == 4)
            with unanswered(server, ENDLESS | {"n": 3}), unanswered(server, ENDLESS | {"n": 3, "stream": True}):
                until(lambda: server.metric("num_requests_waiting") == 6)
                with server.open(COMPLETIONS, ENDLESS) as refusal:
                    assert refusal.status == 429 and refusal.headers["Retry-After"]
            until(lambda: server.metric("num_requests_waiting") == 0)
            assert [shard["running"] for shard in server.shards().values()] == [4, 4]
        server.wait_until_idle()
        with unanswered(server, ENDLESS):
            busy(server)
        server.wait_until_idle()
        assert server.metric("request_success_total", finished_reason="abort") == before + 11

    def test_neither_a_huge_prompt_nor_a_client_that_stops_reading_holds_others_up(self, server):
        wordy = {"prompt": PROMPT, "max_tokens": 200, "n": 3, "logprobs": 128, "stream": True}
        with server.open(COMPLETIONS, wordy) as unread:
            refusal = server.call(COMPLETIONS, {"prompt": "word " * 600_000}, 400)
            assert "maximum context length" in refusal["error"]["message"]
            assert_answers(server)
            server.wait_until_idle()
            assert unread.read().count(b"data: {") == 600

    def test_a_stream_waits_for_the_restart_and_health_names_the_layers(self, server):
        with undisturbed_stream(server), stopped_replica("bare", "layers-3-7"):
            os.kill(pids(server)["layers-3-7"], signal.SIGKILL)
            server.wait_for(1)
            assert "layers 5-7" in server.call("/health", status=503)["error"]["message"]

    def test_a_shard_that_wakes_up_serves_again_and_harms_nothing(self, server):
        before = pids(server)
        with undisturbed_stream(server), stopped_replica("bare", "layers-0-4"):
            os.kill(before["layers-0-4"], signal.SIGSTOP)
            until(lambda: server.shards("lost"))
            os.kill(before["layers-0-4"], signal.SIGCONT)
        assert pids(server) == before

    def test_a_requests_own_trouble_is_no_recovery(self, server):
        """An error, NaN, a step that takes longer than the hang timeout, and one that runs out of memory."""
        before = pids(server), server.metric("recoveries_total")
        step_tokens = server.metric("shard_max_step_tokens")
        with undisturbed_stream(server):
            assert "ValueError" in server.call(COMPLETIONS, {"prompt": [workers.RAISES]}, 500)["error"]["message"]
            assert "not finite" in server.call(COMPLETIONS, {"prompt": [workers.OVERFLOWS]}, 500)["error"]["message"]
            for mark in (workers.SLOW, workers.HUNGRY):
                assert_answers(server, [mark, *oracle.prompt(12)], 3)
            until(lambda: server.metric("shard_max_step_tokens") == step_tokens)
        assert (pids(server), server.metric("recoveries_total")) == before

    def test_a_request_that_kills_shards_fails_alone(self, server):
        with undisturbed_stream(server):
            assert "shards died" in server.call(COMPLETIONS, {"prompt": [workers.KILLS]}, 500)["error"]["message"]

    @pytest.mark.exhaustive  # tests/test_front_ends.py has a router that resigns, without Ray
    def test_a_superseded_router_loses_no_stream_and_leads_again_when_it_may(self, server):
        before = pids(server)
        actors = workers_of("bare")
        with closing(server.events(COMPLETIONS, ENDLESS)) as events:
            received = [next(events)]
            epoch = epoch_after(ray.get(actors[0].ping.remote()).epoch)
            ray.get([actor.attach.remote(epoch) for actor in actors])
            until(lambda: ray.get([actor.ping.remote(router=epoch) for actor in actors]) and is_routerless(server))
            received += islice(events, 300)
        assert [event["choices"][0]["token_ids"][0] for event in received] == toy.answer(PROMPT, 301)[0]
        assert pids(server) == before


def is_routerless(server):
    with server.open("/health") as response:
        return b"router is not running" in response.read()


def joining(service, name, model, layers="3-7", **settings):
    """One more shard, as an application of its own."""
    shard = {"name": name, "layers": layers, "device": "cpu"} | ON_HEAD
    args = {"service": service, "model": str(model), "dtype": "float32", "shards": [shard]} | settings
    return serve.RunTarget(quick_start.build_shard(args), name, None)


def test_shards_join_and_leave_a_running_service(site, folder, tmp_path):
    """With nothing left, requests end with the reason."""
    node = site.add_node(leaving=1)
    shards = [{"layers": "0-3"} | ON_HEAD, {"layers": "4-7", "resources": {"leaving": 1}}]
    server = site.start("joins", folder, shards, recovery_timeout_s=1, **TOY)
    first = pids(server)["layers-0-3"]

    serve.run_many([joining("joins", "good", folder), joining("joins", "tuned", write_toy_model(tmp_path, number=2))])
    assert "weights differ" in until(lambda: server.shards("refused"))["tuned"]["reason"]
    site.stop("tuned", wait=False)
    server.wait_for(3)

    with ThreadPoolExecutor() as pool, workers.held_at(folder, 9 + 5) as move_hold:
        prompts = [oracle.prompt(9, seed) for seed in range(4)]
        answers = [pool.submit(assert_answers, server, prompt, 12) for prompt in prompts]
        busy(server, "good")
        site.stop("good", wait=False)
        until(lambda: "good" not in server.shards())
        move_hold(workers.TOY_CONTEXT)
        for answer in answers:
            answer.result()
    server.wait_for(2)
    assert server.metric("recoveries_total") > 0 and pids(server)["layers-0-3"] == first

    events = server.events(COMPLETIONS, ENDLESS)
    next(events)
    site.cluster.remove_node(node, allow_graceful=False)
    assert "layers 4-7" in list(events)[-1]["error"]["message"]
    assert "layers 4-7" in server.call(COMPLETIONS, ENDLESS | {"stream": True}, 503)["error"]["message"]
    site.stop("joins", wait=False)


@pytest.mark.exhaustive  # tests/test_engine.py has refused shards that recover, without Ray
def test_no_state_is_a_dead_end(site, tmp_path):
    """A shard never starts, a copy hangs in the first update while the checkpoint is gone, and hangs again."""
    folder = write_toy_model(tmp_path / "first")
    trained = write_toy_model(tmp_path / "trained", number=2)
    shards = [
        {"name": "head", "layers": "0-4"},
        {"name": "wedged", "layers": "0-4"},
        {"name": "tail", "layers": "5-7", "resources": {"on no node": 1}},
    ]
    controls = {"open_controls": True, "weight_folders": [str(trained)]}
    server = site.start("ends", folder, shards, workers.Wedged, wait=False, hang_timeout_s=3, **controls)
    serve.run_many([joining("ends", "spare", folder, hang_timeout_s=3)])

    def weights_served():
        return -assert_answers(server)["choices"][0]["logprobs"]["token_logprobs"][0]

    server.wait_for(3)
    assert weights_served() == 1

    folder.rename(tmp_path / "gone")
    server.call("/update_weights_from_disk", {"model_path": str(trained), "weight_version": "1"})
    assert server.shards().keys() == {"head", "spare"}
    assert weights_served() == 2
    (tmp_path / "gone").rename(folder)

    until(lambda: server.shards().keys() == {"head", "wedged", "spare"})
    assert (tmp_path / "hung-at-start").exists()
    os.kill(pids(server)["head"], signal.SIGKILL)
    assert weights_served() == 2
    site.stop("spare", "ends", wait=False)
