"""Streams outlive the router, a front end and a shard, on real Ray and with a real hybrid model."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import jsonschema
import pytest

from lapstrake.client import AsyncConversation, Conversation
from tests import oracle, workers
from tests.cases import sample
from tests.serving import kill_router_replica, rows_of, until

COMPLETIONS = "/v1/completions"
PROMPT = oracle.prompt(40)
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 5, "maxItems": 5}
BODY = {
    "prompt": PROMPT,
    "max_tokens": 900,
    "seed": 11,
    "presence_penalty": 0.5,
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "logprobs": 0,
    "return_token_ids": True,
    "return_routed_experts": True,
    "stream_options": {"include_usage": True},
}


class TestKills:
    """Two front ends, of which one is on another node than the router."""

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, checkpoint):
        return checkpoint("qwen3_5_moe")

    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, site, folder):
        nodes = [site.add_node(front=1, core=1), site.add_node(front=1)]
        yield site.start(
            "outlives",
            folder,
            ["0-4", "3-7"],
            workers.Holding,
            api={"replicas": 2, "resources": {"front": 1}},
            router={"resources": {"core": 1}},
            backend="transformers",
            max_num_batched_tokens=16,
            open_controls=True,
        )
        site.stop("outlives", wait=False)
        for node in nodes:
            site.cluster.remove_node(node)

    @pytest.fixture
    def server(self, service):
        service.wait_for(2)
        yield service
        service.wait_until_idle()

    def strike(self, server, victims, release):
        """Once a request runs. A held worker answers no new router, so `release` follows the kills at once."""

        def busy():
            status = server.status()
            return status and status["running"] and status

        status = until(busy)
        pids = {
            "router": status["router"]["pid"],
            "front end": next(each["pid"] for each in status["front_ends"] if each["requests"]),
            "shard": status["shards"][-1]["pid"],
        }
        for victim in victims:
            if victim == "replica":
                kill_router_replica("outlives")
            else:
                os.kill(pids[victim.removeprefix("hung ")], signal.SIGSTOP if "hung" in victim else signal.SIGKILL)
        release()
        gone = {pids["router" if victim == "replica" else victim.removeprefix("hung ")] for victim in victims}

        def has_noticed():
            status = server.status()
            return status and gone.isdisjoint(
                each["pid"] for each in (status["router"], *status["front_ends"], *status["shards"])
            )

        until(has_noticed)

    @pytest.mark.exhaustive
    def test_a_background_response_outlives_the_router_and_any_front_end_has_it(self, server, folder):
        responses = server.openai.responses
        fields = dict(model="outlives", input="Héllo " * 5, max_output_tokens=12, temperature=0)
        with workers.held_at(folder, 16) as move_hold:
            made = responses.create(background=True, **fields)
            self.strike(server, ["router"], release=lambda: move_hold(4000))
        *_, last = responses.retrieve(made.id, stream=True, starting_after=1)
        calm = server.openai.chat.completions.create(
            model="outlives", messages=[{"role": "user", "content": fields["input"]}], max_tokens=12, temperature=0
        )
        assert last.response.output_text == calm.choices[0].message.content
        assert {responses.retrieve(made.id).output_text for _ in range(12)} == {last.response.output_text}

    CHOSEN = (("front end", "router+shard"), ("", "router+front end"))
    OTHERS = (
        ("router", "front end"),
        ("shard", "router"),
        ("router+shard", "shard"),
        ("router+front end", "front end+shard"),
        ("front end+shard", ""),
        ("replica", "hung router"),
    )

    @pytest.mark.parametrize(("in_prefill", "in_decode"), sample(CHOSEN + OTHERS, CHOSEN))
    def test_a_stream_equals_a_calm_one(self, server, folder, in_prefill, in_decode):
        """It is sampled with a penalty, under a schema. Only a dead front end needs the client to resume."""
        body = BODY | {"cache_salt": f"{in_prefill} {in_decode}", "resumable": "front end" in in_prefill + in_decode}
        events = server.resumed_events(COMPLETIONS, body) if body["resumable"] else server.events(COMPLETIONS, body)
        with ThreadPoolExecutor() as pool, workers.held_at(folder, 16) as move_hold:
            early = pool.submit(lambda: list(islice(events, 5)))
            if in_prefill:
                self.strike(server, in_prefill.split("+"), release=lambda: move_hold(len(PROMPT) + 8))
            move_hold(len(PROMPT) + 8)
            received = early.result()
            rest = pool.submit(list, events)
            if in_decode:
                self.strike(server, in_decode.split("+"), release=lambda: move_hold(workers.TOY_CONTEXT))
            move_hold(workers.TOY_CONTEXT)
            *chunks, closing, usage = received + rest.result()

        choices = [chunk["choices"][0] for chunk in chunks]
        tokens = [choice["token_ids"][0] for choice in choices]
        logprobs = [choice["logprobs"]["token_logprobs"][0] for choice in choices]
        text = "".join(choice["text"] for choice in choices)
        calm = server.call(COMPLETIONS, BODY)
        assert (tokens, text) == (calm["choices"][0]["token_ids"], calm["choices"][0]["text"])
        assert usage["usage"]["total_tokens"] == calm["usage"]["total_tokens"]
        assert len({chunk["id"] for chunk in chunks}) == 1
        jsonschema.validate(json.loads(text), SCHEMA)
        truth = oracle.Truth(tokens, *oracle.forward(oracle.load(str(folder)), PROMPT + tokens[:-1]))
        oracle.assert_matches(truth, tokens, logprobs, rows_of(closing["sglext"]))

    def test_both_front_ends_tell_the_same(self, server):
        def counts():
            return server.metric("generation_tokens_total"), json.dumps(server.status()["front_ends"])

        until(lambda: len(server.status()["front_ends"]) == 2)
        before, front_ends = counts()
        with ThreadPoolExecutor(8) as pool:
            body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True}
            list(pool.map(lambda _: server.call(COMPLETIONS, body), range(8)))
            until(lambda: server.metric("generation_tokens_total") == before + 24)
            assert set(pool.map(lambda _: counts(), range(8))) == {(before + 24, front_ends)}
        assert len({each["node_id"] for each in json.loads(front_ends)}) == 2

    @pytest.mark.parametrize("client", sample(["blocking", "async", "chat"], ["blocking"]))
    def test_lapstrakes_own_clients_resume_by_themselves(self, server, folder, client):
        def talk():
            if client == "chat":  # in a process of its own, since Ray prints the service's log in this one
                command = ["chat", server.url, "--max-tokens", "40", "--temperature", "0"]
                return subprocess.check_output([sys.executable, "-m", "lapstrake.cli", *command], input=b"Hello\n")
            conversation = (Conversation if client == "blocking" else AsyncConversation)(server.url)
            turn = conversation.generate(PROMPT, max_new_tokens=20, temperature=0, ignore_eos=True)
            turn = turn if client == "blocking" else asyncio.run(turn)
            return turn.tokens, conversation.routed_experts.tolist()

        before = server.metric("generation_tokens_total")
        with ThreadPoolExecutor() as pool, workers.held_at(folder, len(PROMPT) + 8) as move_hold:
            answer = pool.submit(talk)
            until(lambda: server.metric("generation_tokens_total") > before + 3)
            self.strike(server, ["front end"], release=lambda: move_hold(workers.TOY_CONTEXT))
            assert answer.result() == talk()
