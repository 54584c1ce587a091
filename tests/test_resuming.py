"""Resumable streams, over two front ends in this process. A resumed stream must equal one that was never broken."""

import asyncio
import json
import random
from contextlib import suppress

import numpy as np
import pytest

from lapstrake.resuming import DONE, ResumingReader
from shards.protocol.messages import Token
from tests.local_app import EOS, BlankShard, LocalApp
from tests.local_cluster import until

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
KEY, OTHER_KEY = "user-key", "admin-key"
RESUMABLE = {"stream": True, "resumable": True}
EVERYTHING = {"return_token_ids": True, "return_routed_experts": True, "stream_options": {"include_usage": True}}
ASK = {"messages": [{"role": "user", "content": "Héllo"}]}
CASES = {
    "choices with logprobs": (
        COMPLETIONS,
        {"prompt": "Héllo", "n": 3, "max_tokens": 9, "logprobs": 2, "echo": True} | EVERYTHING,
    ),
    "a stop string": (COMPLETIONS, {"prompt": "a", "max_tokens": 900, "stop": ["ab", "cc"]} | EVERYTHING),
    "a schema": (
        CHAT,
        ASK
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["port", "starboard"]}}}}
        | {"max_tokens": 900, "logprobs": True}
        | EVERYTHING,
    ),
    "generate": (
        GENERATE,
        {"input_ids": [[1], [2]], "return_routed_experts": True, "sampling_params": {"max_new_tokens": 8}},
    ),
}


class DrawingShard(BlankShard):
    """A token follows from the seed and the position, and from `drift`, which stands for a GPU's rounding."""

    drift = 0
    LETTERS = (64, 65, 66, 127, 102)  # "a", "b", "c" and the two bytes of "é"

    def __call__(self, step, previous):
        output = super().__call__(step, previous)
        for chunk, tokens in zip(step.chunks, output.sampled):
            choose = random.Random(f"{self.samplings[chunk.seq_slot].seed} {chunk.position + len(chunk.tokens)}")
            allowed = self.LETTERS
            if chunk.allowed is not None:
                allowed = np.flatnonzero(np.unpackbits(chunk.allowed.view(np.uint8), bitorder="little")).tolist()
                allowed = [EOS] if EOS in allowed else allowed
            drawn = allowed[(choose.randrange(len(allowed)) + self.drift) % len(allowed)]
            tokens[:] = [Token(drawn, -choose.random(), token.top) for token in tokens]
        return output


class Connection:
    """One HTTP request to an ASGI application, which the client may leave at any time."""

    def __init__(self, app, path, body, last_id="", key=KEY):
        self.status, self.text = None, b""
        self.left = asyncio.Event()
        self._body = [{"type": "http.request", "body": json.dumps(body).encode()}]
        headers = [(b"authorization", f"Bearer {key}".encode()), (b"last-event-id", last_id.encode())]
        scope = {"type": "http", "method": "POST", "path": path, "headers": headers, "query_string": b""}
        self.task = asyncio.create_task(app(scope, self._receive, self._send))

    async def _receive(self):
        if self._body:
            return self._body.pop()
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        self.status = message.get("status", self.status)
        self.text += message.get("body", b"")

    @property
    def events(self):
        """Pairs of an id and its data."""
        reader = ResumingReader()
        blocks = (reader.feed(block + b"\n\n") for block in self.text.split(b"\n\n")[:-1])
        return [(reader.last_id, json.loads(data)) for (data,) in blocks if data != DONE]

    async def whole(self):
        await self.task
        assert self.status == 200 and self.text.endswith(b"data: [DONE]\n\n"), self.text
        return self.events

    async def refusal(self):
        await self.task
        return self.status, json.loads(self.text)["error"]["message"]

    async def leave(self):
        self.left.set()
        with suppress(asyncio.CancelledError):
            await self.task


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    local = LocalApp(tmp_path_factory.mktemp("tokenizer"), {}, DrawingShard(), keys=(KEY, OTHER_KEY))
    local.second = local.runner.run(local.add_front_end())
    yield local
    local.close()


@pytest.fixture
def app(local):
    yield local
    local.cluster.workers[0].shard.drift = 0
    local.limit()
    for service in local.services:
        assert local.runner.run(service.engine.load()) == (0, 0) and not service.engine.outputs.num_requests


def by_choice(events):
    """Choices interleave as they happen to, and a latency is never the same."""
    lanes = {}
    for _, event in events:
        event = json.loads(json.dumps(event))
        if "meta_info" in event:
            del event["meta_info"]["e2e_latency"], event["meta_info"]["num_retractions"]
            lanes[event["index"]] = event  # they are cumulative
        else:
            event.pop("prompt_token_ids", None)
            lanes.setdefault(event["choices"][0]["index"] if event["choices"] else "closing", []).append(event)
    return lanes


async def forget(app):
    """As when a front end and the router die together."""
    app.cluster.replace_router()
    await app.services[1].engine.load()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_stream_goes_on_from_any_of_its_events_through_another_front_end(app, case, is_kept):
    path, body = CASES[case]
    body = body | RESUMABLE | {"cache_salt": f"{case} {is_kept}"}

    async def scene():
        calm = await Connection(app.app, path, body).whole()
        assert len({id for id, _ in calm}) == len(calm) >= 2
        cuts = range(1, len(calm) + 1) if is_kept else [1, len(calm) // 2, len(calm) - 1]
        for cut in cuts:
            if not is_kept:
                await forget(app)
            reordered = dict(reversed(body.items()))
            rest = await Connection(app.second, path, reordered, calm[cut - 1][0]).whole()
            assert by_choice(calm[:cut] + rest) == by_choice(calm)
            assert not rest or rest[-1][0] == calm[-1][0]

    app.runner.run(scene())


@pytest.mark.parametrize("fault", ["the client leaves", "it is not noticed", "the link breaks"])
def test_a_stream_under_way_goes_on_from_its_own_tokens_and_not_from_new_draws(app, fault):
    body = {"prompt": "a", "max_tokens": 40, "n": 2} | EVERYTHING | RESUMABLE
    worker = app.cluster.workers[0]

    async def scene():
        await app.engine.resume()  # waits for a new router to settle
        worker.step_seconds = 0.002
        first = Connection(app.app, COMPLETIONS, body)
        while len(first.events) < 10:
            await asyncio.sleep(0)
        await app.engine.pause("in_place")
        await until(lambda: len(first.events) == sum(len(each.output_tokens) for each in app.added))
        made = first.events
        if fault == "the client leaves":
            await first.leave()
        if fault == "the link breaks":
            app.cluster.replace_router()
            await until(lambda: app.cluster.router.status.num_waiting == 2)
        worker.shard.drift, worker.step_seconds = 1, 0
        second = Connection(app.second, COMPLETIONS, body, made[3][0])
        await until(lambda: len(second.events) == len(made) - 4)
        await app.engine.resume()
        whole = made[:4] + await second.whole()
        for index in range(2):
            assert by_choice(whole)[index][: len(by_choice(made)[index])] == by_choice(made)[index]
        assert whole[-1][1]["usage"]["completion_tokens"] == 80 == len(whole) - 2
        if fault != "the client leaves":
            assert "resumed on another connection" in (await first.whole())[-1][1]["error"]["message"]

    app.runner.run(scene())


def test_tokens_that_come_out_differently_are_refused_and_never_spliced(app):
    body = {"prompt": "a", "max_tokens": 9} | RESUMABLE

    async def scene():
        calm = await Connection(app.app, COMPLETIONS, body).whole()
        await forget(app)
        app.cluster.workers[0].shard.drift = 1
        status, message = await Connection(app.second, COMPLETIONS, body, calm[4][0]).refusal()
        assert status == 409 and "came out differently" in message

    app.runner.run(scene())


def test_what_may_not_resume(app):
    body = {"prompt": "a", "max_tokens": 3} | RESUMABLE

    async def scene():
        (id, _), *_ = await Connection(app.app, COMPLETIONS, body).whole()
        cases = [
            (body, id, OTHER_KEY, 403, "Only the key"),
            (body, id, "wrong", 401, "API key"),
            (body | {"prompt": "b"}, id, KEY, 400, "another request"),
            (body | {"resumable": False}, id, KEY, 400, "another request"),
            (body, "17", KEY, 400, "not the id"),
            (body, id + "-0", KEY, 400, "not the id"),
            (body | {"stream": False}, "", KEY, 400, "needs `stream`"),
            (body | {"prompt": ["a", "b"], "n": 65}, "", KEY, 400, "at most 128"),
        ]
        for fields, last_id, key, status, cause in cases:
            found, message = await Connection(app.second, COMPLETIONS, fields, last_id, key).refusal()
            assert found == status and cause in message
        return id

    async def too_late(id):
        status, message = await Connection(app.second, COMPLETIONS, body, id).refusal()
        assert status == 410 and "resume_timeout_s" in message

    id = app.runner.run(scene())
    app.limit(resume_timeout_s=0)
    app.runner.run(too_late(id))


def test_other_streams_have_no_ids_and_stop_when_their_client_leaves(app):
    async def scene():
        connection = Connection(app.app, COMPLETIONS, {"prompt": "a", "max_tokens": 100_000, "stream": True})
        await until(lambda: connection.events)
        await connection.leave()
        assert b"\nid:" not in b"\n" + connection.text and app.added[0].finish.reason == "abort"

    app.runner.run(scene())


def test_a_stream_interval_leaves_the_first_and_the_last_event(app):
    body = {"input_ids": [1], "stream": True, "sampling_params": {"max_new_tokens": 50, "stream_interval": 1000}}

    async def scene():
        first, last = await Connection(app.app, GENERATE, body).whole()
        assert not first[1]["meta_info"]["finish_reason"] and len(last[1]["output_ids"]) == 50

    app.runner.run(scene())


def test_the_reader_takes_any_pieces_and_forgets_an_event_that_was_cut_off():
    text = b": comment\r\n\r\nid: 1\r\ndata: a\r\n\r\nid: 2\ndata: b\ndata: c\n\nid: 3\ndata: cut"
    for size in range(1, len(text)):
        reader = ResumingReader()
        events = [data for at in range(0, len(text), size) for data in reader.feed(text[at : at + size])]
        assert events == [b"a", b"b\nc"] and reader.may_retry(was_connected=True)
        assert reader.headers == {"Last-Event-ID": "2"} and reader.feed(b"data: d\n\n") == [b"d"]
