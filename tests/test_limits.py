"""What the routes accept and refuse, and that a costly request harms no other. No Ray: see tests/local_app.py."""

import asyncio
import base64
import io
import json
import threading

import numpy as np
import pytest

from router.api import controls, preparer, schemas, uploads
from router.api.helpers.pool import Lane
from router.api.helpers.server import Job
from router.api.schemas import BaseSchema
from router.scheduling.scheduler import Scheduler
from router.text.replies.formats import ReplyParser
from tests import helper_jobs
from tests.local_app import CONTEXT, KEPT, LocalApp, rows_at

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
HELLO = {"messages": [{"role": "user", "content": "Héllo"}], "max_tokens": 2}
DEFAULTS = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.05, "max_tokens": 3}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    app = LocalApp(tmp_path_factory.mktemp("tokenizer"), DEFAULTS)
    yield app
    app.close()


@pytest.fixture
def app(local):
    yield local
    local.limit()
    assert local.runner.run(local.engine.load()) == (0, 0) and not local.engine.outputs.num_requests


@pytest.fixture
def no_helpers(app, monkeypatch):
    """After this is called, a request that needs a helper gets a 500."""
    return lambda: monkeypatch.setattr(app.service.preparer.fork_server, "submit", None)


def with_schema(schema):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_what_miles_router_adds_is_served(app):
    names = ["background", "no_logs", "return_bytes", "return_entropy", "return_prompt_token_ids", "require_reasoning"]
    assert app.call(GENERATE, {"input_ids": [1]} | dict.fromkeys(names, False))["output_ids"]
    assert app.call(CHAT, HELLO | {"return_cached_tokens_details": False})["choices"]


@pytest.mark.parametrize("blank", [None, False, "", [], {}, [None, ""], {"inner": False}])
def test_a_blank_unknown_field_is_served_at_any_depth(app, blank):
    novel = {"novel": blank}
    app.call(GENERATE, {"input_ids": [1], "sampling_params": {"custom_params": novel, **novel}, **novel})
    app.call(CHAT, HELLO | {"stream_options": novel, "response_format": {"type": "text", **novel}})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("novel", True),
        ("novel", [False, 1]),
        ("random_seed", 0),
        ("length_penalty", 0),
        ("do_sample", False),
        ("think", False),
        ("separate_reasoning", False),
        ("extra_body", {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_an_unknown_field_that_asks_for_something_is_refused(app, name, value):
    assert app.refusal(CHAT, HELLO | {name: value})["param"] == name


def test_generate_samples_with_sglangs_defaults_and_the_others_with_the_checkpoints(app):
    def used():
        (request,) = app.added
        return {name: getattr(request if name == "max_tokens" else request.sampling, name) for name in DEFAULTS}

    app.call(GENERATE, {"input_ids": [1]})
    assert used() == {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "max_tokens": 128}
    app.call(COMPLETIONS, {"prompt": [1]})
    assert used() == DEFAULTS


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "x" * CONTEXT}]}),
        (CHAT, HELLO | {"max_tokens": CONTEXT}),
        (COMPLETIONS, {"prompt": [1] * CONTEXT}),
        (COMPLETIONS, {"prompt": "word " * 400_000}),
        (GENERATE, {"input_ids": [1] * (CONTEXT + 1)}),
    ],
)
def test_an_overlong_prompt_has_the_phrases_that_litellm_and_langchain_look_for(app, path, body):
    message = app.refusal(path, body)["message"]
    # As litellm 1.114 (`is_error_str_context_window_exceeded`) and langchain-openai 1.8 match them.
    assert "this model's maximum context length is" in message.lower() and "context_length_exceeded" in message


BROWSER = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"User-Agent": "Mozilla/5.0 PowerShell/7.4"}, 200),
        (BROWSER | {"Origin": "http://router:8000"}, 200),
        (BROWSER | {"Sec-Fetch-Site": "none"}, 200),
        (BROWSER | {"Sec-Fetch-Site": "same-origin", "Origin": "https://gateway.example"}, 200),
        (BROWSER | {"Sec-Fetch-Site": "cross-site"}, 403),
        (BROWSER | {"Sec-Fetch-Site": "same-site"}, 403),
        (BROWSER | {"Origin": "http://router:8001"}, 403),
        ({"Origin": "null"}, 403),
        (BROWSER, 403),
    ],
)
def test_controls_refuse_another_origin(app, headers, status):
    assert app.runner.run(app.client.get("/flush_cache", headers=headers)).status_code == status
    assert app.runner.run(app.client.post("/abort_request", json={"rid": "r"}, headers=headers)).status_code == status
    assert app.runner.run(app.client.get("/v1/models", headers=headers)).status_code == 200


def collections_in(schema):
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            yield schema
        schema = list(schema.values())
    for inner in schema if isinstance(schema, list | tuple) else ():
        yield from collections_in(inner)


def test_every_list_and_dict_stops_at_its_first_wrong_entry():
    bodies = [each for module in (schemas, controls) for each in vars(module).values() if isinstance(each, type)]
    found = [
        each
        for body in bodies
        if issubclass(body, BaseSchema)
        for each in collections_in(body.__pydantic_core_schema__)
    ]
    assert len(found) > 10
    for schema in found:
        assert schema.get("fail_fast") or schema.get("values_schema") == {"type": "any"}, schema


def test_a_large_request_gets_what_a_small_one_would(app):
    messages = [{"role": role, "content": f"Turn {at}: héllo"} for at in range(300) for role in ("user", "assistant")]
    truth = app.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = app.call(CHAT, {"messages": messages, "return_token_ids": True, "n": 2})
    assert answer["prompt_token_ids"] == truth == app.call("/tokenize", {"messages": messages})["tokens"]
    assert app.call("/detokenize", {"tokens": truth * 3})["prompt"] == app.tokenizer.decode(truth * 3)
    assert app.refusal(COMPLETIONS, {"prompt": [1] * 100_000 + ["x"]})["param"] == "prompt.100000"


def test_small_requests_and_known_schemas_need_no_helper(app, no_helpers):
    known = with_schema({"const": 7})
    app.call(CHAT, known)
    no_helpers()
    assert app.call(CHAT, known)["choices"][0]["message"]["content"] == "7"
    app.call(CHAT, HELLO | {"response_format": {"type": "json_object"}})
    app.call("/tokenize", {"prompt": "a"})
    app.call(CHAT, with_schema({"const": 8}), 500)


def test_a_small_request_passes_large_ones_that_hold_every_helper(app, monkeypatch):
    fork_server = app.service.preparer.fork_server
    submit, held, released = fork_server.submit, threading.Event(), threading.Event()

    def slow_submit(*sockets):
        held.set()
        released.wait()
        submit(*sockets)

    async def scene():
        large = asyncio.gather(*(app.post(COMPLETIONS, {"prompt": "a", "user": "u" * 100_000}) for _ in range(9)))
        try:
            await asyncio.to_thread(held.wait)
            assert (await asyncio.wait_for(app.post(CHAT, HELLO), 60)).status_code == 200 and not large.done()
        finally:
            released.set()
        assert {each.status_code for each in await large} == {200}

    monkeypatch.setattr(fork_server, "submit", slow_submit)
    app.runner.run(scene())


def test_a_schema_that_crashes_llguidance_fails_alone(app):
    chain = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(3000)} | {"d3000": {"const": 7}}
    error = app.refusal(CHAT, with_schema({"$defs": chain, "$ref": "#/$defs/d0"}))
    assert error["param"] == "response_format" and "nested too deeply" in error["message"]
    shallow = app.call(CHAT, with_schema({"$defs": chain, "$ref": "#/$defs/d2700"}))
    assert shallow["choices"][0]["message"]["content"] == "7"


@pytest.mark.parametrize("schema", [{"pattern": "a?" * 20_000}, {"patternProperties": {"a?" * 20_000: {}}}])
def test_a_long_pattern_is_refused_unread(app, no_helpers, schema):
    no_helpers()
    assert "4096 characters" in app.refusal(CHAT, with_schema({"properties": {"later": schema}}))["message"]


def test_a_body_that_overruns_its_helper_is_told_the_limit(app, monkeypatch):
    body = {"prompt": "a", "metadata": {str(key): "" for key in range(500_000)}}
    app.call(COMPLETIONS, body)
    monkeypatch.setattr(preparer, "BODY_MEMORY", 24 << 20)
    monkeypatch.setattr(preparer, "BODY_MEMORY_PER_TOKEN", 0)
    assert "24 MiB of memory" in app.refusal(COMPLETIONS, body)["message"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, b'{"prompt":[' + b"1," * 5_000_000 + b'"x"]}', "commas"),
        (COMPLETIONS, b'{"metadata":[' + b"[]," * 1_100_000 + b"0]}", "brackets"),
        (COMPLETIONS, {"prompt": [[1] * 70_000] * 2, "n": 128}, "times `n`"),
        (COMPLETIONS, {"prompt": ["a"] * 8, "n": 128, "logit_bias": dict.fromkeys(range(260), 1)}, "logit_bias"),
        (GENERATE, {"text": "a", "sampling_params": {"json_schema": '{"a":' * 70 + "1" + "}" * 70}}, "nested"),
        ("/detokenize", {"tokens": [1] * 2_100_000}, "more than"),
        (
            CHAT,
            HELLO
            | {
                "tools": [{"type": "function", "function": {"name": "f", "x": [0] * 300_000}}],
                "tool_choice": "required",
            },
            "JSON values",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sizes_that_are_refused_before_the_work(app, path, body, cause):
    assert cause in app.refusal(path, body)["message"]


async def stalled(size, sent=None):
    yield b" " * size
    if sent:
        sent.set()
    await asyncio.Event().wait()


def test_a_body_that_is_too_large_or_too_slow(app, monkeypatch):
    async def dripping():
        while True:
            yield b" "
            await asyncio.sleep(0.001)

    app.refusal(COMPLETIONS, stalled(33 << 20), 413)
    app.refusal("/abort_request", b" " * 100_000, 413)
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0.05)
    app.refusal(COMPLETIONS, dripping(), 408)
    monkeypatch.undo()
    monkeypatch.setattr(uploads, "SILENT_SECONDS", 0.05)
    app.refusal(COMPLETIONS, stalled(1), 408)


def test_unfinished_uploads_give_way_to_a_new_one(app, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_SPOOLED_BYTES", 3 << 20)

    async def scene():
        hogs = []
        for _ in range(3):
            sent = asyncio.Event()
            hogs.append(asyncio.create_task(app.post(COMPLETIONS, stalled(1 << 20, sent))))
            await sent.wait()
        honest = await app.post(COMPLETIONS, {"prompt": "a", "user": "u" * 100_000})
        assert (honest.status_code, (await hogs[0]).status_code) == (200, 429)
        assert all(hog.cancel() for hog in hogs[1:])
        await asyncio.wait(hogs)

    app.runner.run(scene())
    app.call(COMPLETIONS, {"prompt": "a", "user": "u" * 3_000_000})  # all room is free again


@pytest.mark.parametrize("declared", [True, False])
def test_few_heavy_bodies_arrive_at_once(app, declared):
    async def scene():
        hogs = []
        for _ in range(5):
            sent = asyncio.Event()
            body = stalled(1 if declared else 3 << 20, sent)
            headers = {"Content-Length": str(30 << 20)} if declared else {}
            hogs.append(asyncio.create_task(app.client.post(COMPLETIONS, content=body, headers=headers)))
            await sent.wait()
        assert (await hogs[0]).status_code == 429
        assert (await app.post(COMPLETIONS, {"prompt": "a", "user": "u" * (1 << 20)})).status_code == 200
        assert all(hog.cancel() for hog in hogs[1:])
        await asyncio.wait(hogs)

    app.runner.run(scene())


KEEP = {"custom_params": {"return_top_p_token_ids": True}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": [1] * 5000, "echo": True, "logprobs": 128, "n": 4}),
        (COMPLETIONS, {"prompt": [1], "logprobs": 128, "max_tokens": 30_000, "ignore_eos": True}),
        (COMPLETIONS, {"prompt": [1] * 100_000, "n": 64, "return_routed_experts": True}),
        (GENERATE, {"input_ids": [1], "sampling_params": KEEP | {"n": 16, "max_new_tokens": 20_000}}),
    ],
)
def test_an_answer_that_must_be_too_large_is_refused_before_it_runs(app, path, body):
    app.added = []
    assert "max_answer_mib" in app.refusal(path, body)["message"]
    assert not app.added


def test_an_answer_that_grows_too_large_is_stopped(app):
    app.limit(max_answer_mib=1)
    body = {"input_ids": [1], "sampling_params": KEEP | {"top_p": 0.9, "max_new_tokens": 20_000}}
    assert "max_answer_mib" in app.refusal(GENERATE, body)["message"]
    assert len(app.added[0].output_tokens) < 1000
    first, *_, last = app.events(CHAT, HELLO | {"max_tokens": 20_000, "logprobs": True, "top_logprobs": 20})
    assert first["choices"] and "max_answer_mib" in last["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_one_choices_routed_experts_come_whole_at_any_size(app, stream):
    app.limit(max_answer_mib=1)
    body = {"prompt": [2] * 30_000, "return_routed_experts": True, "routed_experts_prompt_start": 5}
    ending, closing = app.events(COMPLETIONS, body)[-2:] if stream else [app.call(COMPLETIONS, body)] * 2
    rows = np.frombuffer(base64.b64decode(closing["sglext"]["routed_experts"], validate=True), "<i4")
    np.testing.assert_array_equal(rows.reshape(closing["sglext"]["routed_experts_shape"]), rows_at(range(30_002)))
    compact = np.load(io.BytesIO(base64.b64decode(ending["choices"][0]["routed_experts"], validate=True)))
    np.testing.assert_array_equal(compact, rows_at(range(5, 30_002)))


def test_long_logprobs_and_kept_ids_come_whole_and_in_order(app):
    text = "abc" * 3000
    body = {"prompt": text, "echo": True, "logprobs": 5, "n": 2}
    blocking = [choice["logprobs"] for choice in app.call(COMPLETIONS, body)["choices"]]
    chunks = [event["choices"][0] for event in app.events(COMPLETIONS, body)]
    streamed = {key: [entry for c in chunks if c["index"] == 1 for entry in c["logprobs"][key]] for key in blocking[0]}
    assert blocking == [streamed] * 2
    assert "".join(streamed["tokens"]).startswith(text) and streamed["text_offset"] == list(range(9003))

    body = {"input_ids": [1], "return_logprob": True, "sampling_params": KEEP | {"max_new_tokens": 1100}}
    *earlier, last = app.events(GENERATE, body)
    assert all(len(each["meta_info"]["output_token_logprobs"]) == len(each["output_ids"]) for each in earlier)
    kept = np.frombuffer(base64.b64decode(last["meta_info"]["top_p_token_ids"], validate=True), "<i4")
    np.testing.assert_array_equal(kept, np.tile(np.arange(KEPT), 1100))


def test_the_choices_of_a_request_are_one_call_and_hash_their_prompts_once(app, monkeypatch):
    calls, add = [], Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda scheduler, call: calls.append(call) or add(scheduler, call))
    app.call(COMPLETIONS, {"prompt": [[1] * 40, [2] * 40], "n": 2})
    for first, second, third, fourth in (app.added, *calls):
        assert first.digest(1) is second.digest(1) != third.digest(1) is fourth.digest(1)


@pytest.mark.parametrize(
    ("fields", "cut_off"),
    [({}, True), ({"stop": "a"}, True), ({"stop_token_ids": [64]}, False)],  # the shard draws 64, which is "a"
)
def test_the_reply_parser_learns_whether_a_limit_ended_the_reply(app, monkeypatch, fields, cut_off):
    finish, told = ReplyParser.finish, []
    monkeypatch.setattr(ReplyParser, "finish", lambda parser, cut_off: told.append(cut_off) or finish(parser, cut_off))
    app.call(CHAT, HELLO | fields)
    app.events(CHAT, HELLO | fields)
    assert told == [cut_off] * 2


def test_a_calls_id_counts_the_conversations_earlier_calls(app, monkeypatch):
    monkeypatch.setattr(app.service.replies, "call_id", lambda name, index: f"{name}:{index}")
    call = {"id": "f:0", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    body = {
        "messages": [{"role": "assistant", "tool_calls": [call, call]}],
        "input_ids": app.tokenizer.encode("<|im_start|>assistant\n<think></think>"),
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "max_tokens": 100,
    }
    (made,) = app.call(CHAT, body)["choices"][0]["message"]["tool_calls"]
    assert (made["id"], json.loads(made["function"]["arguments"])) == ("f:2", {})


def test_helpers_start_with_the_routes_loaded_and_neither_torch_nor_ray(app):
    lane = Lane(app.service.preparer.fork_server, width=1)
    modules = app.runner.run(lane.run(Job(helper_jobs.modules, (), 60, 64 << 20), "Looking"))
    assert {"router.api.chat", "router.api.preparer"} <= modules and not {"torch", "ray"} & modules
