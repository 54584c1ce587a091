"""Chat completions, Responses and Messages over a scripted model. Their makers' SDKs read what comes back."""

import asyncio
import json
import re
from dataclasses import replace
from functools import wraps

import anthropic
import httpx2
import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from router.api.responses import store
from router.cluster import relay
from tests.local_app import CONTEXT
from tests.local_cluster import until
from tests.scripted import KEY, OTHER_KEY, call, scripted_app, tide_agent
from tests.test_resuming import Connection

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
QUESTION = "When is high tide?"
ASK = [{"role": "user", "content": QUESTION}]
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "high_tide", "description": "Tells the tide."}
ARGUMENTS = '{"port": "Tromsø"}'
# The same request in each API's words
BODIES = {
    CHAT: {"messages": ASK, "tools": [{"type": "function", "function": TIDE | {"parameters": PORT}}]},
    RESPONSES: {"input": QUESTION, "tools": [{"type": "function", **TIDE, "parameters": PORT, "strict": False}]},
    MESSAGES: {"messages": ASK, "tools": [TIDE | {"input_schema": PORT}], "max_tokens": 999},
}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
every_api = pytest.mark.parametrize("path", BODIES)
either_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    local = scripted_app(tmp_path_factory.mktemp("tokenizer"))
    local.second = local.runner.run(local.add_front_end())
    yield local
    local.close()


@pytest.fixture
def app(local, monkeypatch):
    monkeypatch.setattr(relay, "RELINK_SECONDS", 0)
    local.shard.script = tide_agent
    yield local
    for service in local.services:
        assert local.runner.run(service.engine.load()) == (0, 0) and not service.engine.outputs.num_requests


def on_its_loop(test):
    @wraps(test)
    def run(app, **arguments):
        app.runner.run(test(app, **arguments))

    return run


def sdk(client_class, front_end, url, key):
    http_client = httpx2.AsyncClient(transport=httpx2.ASGITransport(front_end))
    return client_class(base_url=url, api_key=key, http_client=http_client, max_retries=0)


def responses_of(front_end, key=KEY):
    return sdk(openai.AsyncOpenAI, front_end, "http://router/v1", key).responses


def messages_of(front_end, key=KEY):
    return sdk(anthropic.AsyncAnthropic, front_end, "http://router", key).messages


def says(app, text):
    app.shard.script = lambda prompt: text


def events_in(text):
    return [json.loads(data) for data in re.findall(r"^data: (\{.*)$", text, re.MULTILINE)]


async def respond(app, stream, **fields):
    """The SDK's types must admit every event and the response, which the SDK itself does not check."""
    if not stream:
        return Response.model_validate((await app.post(RESPONSES, fields)).json())
    async with responses_of(app.app).stream(model="m", **fields) as events:
        seen = [event async for event in events]
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    done = [event.item.id for event in seen if event.type == "response.output_item.done"]
    assert done == [item.id for item in seen[-1].response.output]
    return seen[-1].response


async def message(app, stream, **fields):
    fields = {"model": "m", "max_tokens": 999, "messages": ASK} | fields
    if not stream:
        answer = await messages_of(app.app).with_raw_response.create(**fields, timeout=60)
        return anthropic.types.Message.model_validate(answer.http_response.json())
    async with messages_of(app.app).stream(**fields) as events:
        return await events.get_final_message()


def text_of(path, answer):
    if path == CHAT:
        return answer["choices"][0]["message"]["content"]
    return (answer["output"][-1] if path == RESPONSES else answer)["content"][-1]["text"]


# All three


def test_a_conversation_is_the_prompt_that_transformers_renders_in_every_api(app):
    function = {"name": "high_tide", "arguments": ARGUMENTS}
    answer = {"role": "assistant", "content": "Let me look.", "reasoning": "Hm."}
    result = {"role": "tool", "tool_call_id": "a", "content": "noon"}
    system = {"role": "system", "content": "Be brief."}
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Let me look."}]},
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "noon"}]},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "any"},
        {"type": "text", "text": "Let me look."},
        {"type": "tool_use", "id": "a", "name": "high_tide", "input": {"port": "Tromsø"}},
    ]
    turns = [
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "noon"}]},
    ]
    later = {
        CHAT: {"messages": [system, *ASK, answer | {"tool_calls": [{"id": "a", "function": function}]}, result]},
        RESPONSES: {"instructions": "Be brief.", "input": ASK + items},
        MESSAGES: {"system": "Be brief.", "messages": ASK + turns} | THINKING,
    }
    calls = [{"function": function | {"arguments": {"port": "Tromsø"}}}]
    truth = app.tokenizer.apply_chat_template(
        [system, *ASK, answer | {"tool_calls": calls}, result], BODIES[CHAT]["tools"], add_generation_prompt=True
    )["input_ids"]
    for path, fields in later.items():
        assert text_of(path, app.call(path, BODIES[path] | fields)) == "High tide is at noon."
        assert app.added[0].tokens[: app.added[0].prompt_len] == truth
    for path, counter in ((RESPONSES, "input_tokens"), (MESSAGES, "count_tokens")):
        assert app.call(f"{path}/{counter}", BODIES[path] | later[path])["input_tokens"] == len(truth)


@every_api
def test_our_sampling_fields_work_in_every_api(app, path):
    fields = {"temperature": 0.5, "top_k": 3, "min_p": 0.1, "seed": 7, "presence_penalty": 1, "min_tokens": 2}
    more = {"logit_bias": {"5": 2}, "repeat_penalty": 1.5, "bad_words": ["ab"], "allowed_token_ids": [0, 9]}
    app.call(path, BODIES[path] | fields | more | {"top_k": 3.0, "stop_token_ids": [7.0]})
    sampling = app.added[0].sampling
    assert {name: getattr(sampling, name) for name in fields} == fields
    assert (sampling.logit_bias, sampling.repetition_penalty, 7 in sampling.stop_ids) == ({5: 2}, 1.5, True)
    assert sampling.bad_words == tuple(tuple(app.tokenizer.encode(word)) for word in ("ab", " ab"))
    assert int.from_bytes(sampling.allowed_ids, "little") == 1 | 1 << 9


@every_api
@pytest.mark.parametrize(("setting", "field"), [(False, None), (False, True), (True, None), (True, False)])
def test_arguments_come_in_pieces_unless_they_are_wanted_whole(app, monkeypatch, path, setting, field):
    monkeypatch.setattr(app.services[0], "model", replace(app.model, tool_stream=setting))
    in_pieces = (setting or path != CHAT) if field is None else field
    fields = {"stream": True} if field is None else {"stream": True, "tool_stream": field}
    text = app.runner.run(app.post(path, BODIES[path] | fields)).text
    pattern = {
        CHAT: r'"function":\{"arguments":("(?:[^"\\]|\\.)*")',
        RESPONSES: r'function_call_arguments.delta",.*"delta":(".*")',
        MESSAGES: r'"partial_json":(".*")',
    }
    pieces = [json.loads(piece) for piece in re.findall(pattern[path], text)]
    assert "".join(pieces) == ARGUMENTS and (len(pieces) > len("Tromsø") if in_pieces else len(pieces) == 1)
    if path == RESPONSES:
        pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events_in(text))
    if path == MESSAGES:
        pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events_in(text))


@pytest.mark.parametrize(
    ("path", "sign"),
    [(CHAT, b": keep-alive\n\n"), (RESPONSES, b"event: response.in_progress"), (MESSAGES, b"event: ping")],
)
@on_its_loop
async def test_a_stream_that_waits_is_kept_alive(app, path, sign, monkeypatch):
    monkeypatch.setattr(app.service, "keep_alive_seconds", 0.01)
    says(app, "Ebb.")
    await app.engine.pause("in_place")
    connection = Connection(app.app, path, BODIES[path] | {"stream": True})
    await until(lambda: connection.text.count(sign) >= 3)
    await app.engine.resume()
    await connection.task
    assert connection.status == 200 and b'"b"' in connection.text and b'"error":{' not in connection.text


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@on_its_loop
async def test_a_stream_whose_client_leaves_stops(app, path):
    body = BODIES[path] | {"stream": True, "ignore_eos": True, "max_tokens": CONTEXT if path == MESSAGES else None}
    connection = Connection(app.app, path, body)
    await until(lambda: connection.text)
    await connection.leave()
    assert app.added[0].finish.reason == "abort"


@on_its_loop
async def test_a_failure_in_a_stream_is_raised_by_each_sdk(app, monkeypatch):
    def fail(reply, text, finish=None):
        raise MemoryError

    monkeypatch.setattr("router.api.reply.Reply.read", fail)
    with pytest.raises(openai.APIError, match="MemoryError"):
        await respond(app, stream=True, input="a")
    with pytest.raises(anthropic.APIStatusError, match=r"MemoryError.*api_error"):
        await message(app, stream=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "(ebb|flood)"},
        {"guided_regex": "(ebb|flood)"},
        {"ebnf": 'root ::= "ebb" | "flood"'},
        {"guided_grammar": 'start: "ebb" | "flood"'},
        {"guided_choice": ["ebb", "flood"]},
        {"structured_outputs": {"choice": ["ebb", "flood"], "json": None, "disable_fallback": False}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_format_overrules_the_model_on_every_route(app, fields):
    says(app, "No.")
    for path, body in BODIES.items():
        assert text_of(path, app.call(path, body | fields | {"tools": []})) in ("ebb", "flood")
    assert app.call("/v1/completions", {"prompt": "a"} | fields)["choices"][0]["text"] in ("ebb", "flood")
    if fields.keys() & {"regex", "ebnf"}:
        assert app.call("/generate", {"text": "a", "sampling_params": fields})["text"] in ("ebb", "flood")


SEVEN = {"const": 7}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"guided_json": SEVEN}),
        (CHAT, {"structured_outputs": {"json": json.dumps(SEVEN)}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "n", "schema": SEVEN}}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SEVEN}}}),
    ],
)
def test_a_schema_overrules_the_model(app, path, fields):
    says(app, "No.")
    assert text_of(path, app.call(path, BODIES[path] | fields | {"tools": []})) == "7"


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {"data": "secret"}}]}]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"regex": "a", "guided_choice": ["b"]}, "`regex` and `guided_choice` both"),
        (CHAT, {"guided_json": {"type": "no"}}, "guided_json"),
        (CHAT, {"regex": "a", "allowed_token_ids": [1]}, "allowed_token_ids"),
        (CHAT, {"allowed_token_ids": [999]}, "allowed_token_ids"),
        (CHAT, {"repeat_penalty": 2, "repetition_penalty": 3}, "differ"),
        (CHAT, {"top_k": 2.5}, "top_k"),
        (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools.0"),
        (RESPONSES, {"input": []}, "`input` must hold"),
        (RESPONSES, {"input": IMAGE}, "input.0.content.0"),
        (RESPONSES, {"input": [{"role": ["secret"], "content": ""}]}, "input.0.role"),
        (RESPONSES, {"input": [{"type": "function_call", "call_id": "a"}]}, "input.0.name"),
        (RESPONSES, {"input": "secret" * CONTEXT}, "context_length_exceeded"),
        (RESPONSES, {"conversation": "secret"}, "conversation"),
        (RESPONSES, {"max_tokens": 5}, "max_tokens"),
        (RESPONSES, {"n": 2}, "`n`"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"background": True, "store": False}, "background"),
        (MESSAGES, {"messages": IMAGE}, "messages.0.content.0"),
        (MESSAGES, {"messages": []}, "at least one"),
        (MESSAGES, {"system": "secret" * CONTEXT}, "prompt is too long"),
        (MESSAGES, {"tools": [{"name": 3}]}, "tools.0.name"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(app, path, fields, cause):
    error = app.refusal(path, BODIES[path] | fields)
    assert cause in error["message"] and "secret" not in error["message"] and error["type"] == "invalid_request_error"


def mutations(value):
    """Copies with one value replaced by one of another type."""
    yield from (other for other in (None, 3, "x", [], [[]], {"type": []}) if type(other) is not type(value))
    if isinstance(value, dict):
        yield from (value | {key: changed} for key in value for changed in mutations(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:at], new, *value[at + 1 :]] for at in range(len(value)) for new in mutations(value[at]))


def test_no_value_of_a_wrong_type_is_a_server_error(app):
    named = {"name": "f", "namespace": "n", "call_id": "a"}
    part = {"type": "text", "text": "a"}
    bodies = {
        f"{RESPONSES}/input_tokens": {
            "input": [
                {"role": "user", "content": [part]},
                {"type": "reasoning", "summary": [part], "encrypted_content": "lapstrake:é"},
                {"type": "function_call", **named, "arguments": "{}"},
                {"type": "function_call_output", "output": [part]},
            ],
            "tools": [
                {
                    "type": "namespace",
                    "name": "n",
                    "tools": [{"type": "custom", "name": "f", "format": {"type": "text"}}],
                }
            ],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", **named}]},
        },
        f"{MESSAGES}/count_tokens": {
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [part]}]},
                {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]},
            ]
        },
    }
    for path, body in bodies.items():
        app.call(path, body)
        assert {app.runner.run(app.post(path, json.dumps(each))).status_code for each in mutations(body)} == {200, 400}


def test_openapi_describes_every_route(app):
    document = app.runner.run(app.client.get("/openapi.json")).json()
    served = {(route.path_format, method.lower()) for route in app.app.routes for method in route.methods - {"HEAD"}}
    operations = {
        (path, method): each for path, methods in document["paths"].items() for method, each in methods.items()
    }
    assert operations.keys() == served
    assert [place for place, operation in operations.items() if not operation["summary"]] == []
    assert len({operation["operationId"] for operation in operations.values()}) == len(served)
    for path, body in BODIES.items():
        schema = operations[path, "post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        assert validator.is_valid(body) and not validator.is_valid(body | {"temperature": "hot"})


# Chat completions and completions


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, True),
        ({"enable_thinking": False}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"effort": "high"}, "verbosity": "low", "prompt_cache_options": {"ttl": "30m"}}, True),
    ],
)
def test_other_servers_switches_for_reasoning(app, fields, thinks):
    assert ("reasoning" in app.call(CHAT, BODIES[CHAT] | fields)["choices"][0]["message"]) == thinks


def test_reasoning_can_be_hidden_and_documents_reach_the_template(app):
    fields = {"include_reasoning": False, "documents": [{"text": "Almanac"}]}
    answer = app.call(CHAT, BODIES[CHAT] | fields)["choices"][0]["message"]
    assert "reasoning" not in answer and "[Almanac]" in app.shard.prompts[-1] and answer["content"] == "Let me look."


def test_a_custom_tool_and_allowed_tools_in_chat(app):
    says(app, call("high_tide", port="Oslo") + call("patch", input='- "a"\n+ b'))
    patch = {"type": "custom", "custom": {"name": "patch"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [patch]}}
    body = {"messages": ASK, "tools": [*BODIES[CHAT]["tools"], patch], "tool_choice": choice}
    (made,) = openai.types.chat.ChatCompletion.model_validate(app.call(CHAT, body)).choices[0].message.tool_calls
    assert (made.custom.name, made.custom.input) == ("patch", '- "a"\n+ b')


def test_a_prompt_is_truncated_and_an_answer_may_fill_the_context(app):
    says(app, "x" * 20)
    for fields, prompt in [({}, "ef"), ({"truncation_side": "right"}, "ab")]:
        answer = app.call(
            "/v1/completions", {"prompt": "abcdef", "truncate_prompt_tokens": 2, "max_tokens": -1} | fields
        )
        assert (app.shard.prompts[-1], answer["choices"][0]["text"]) == (prompt, "x" * 20)
    app.call(CHAT, {"messages": ASK, "truncate_prompt_tokens": -1, "max_tokens": CONTEXT - 10})
    assert app.shard.prompts[-1] == "assistant\n"


# Responses


@either_way
@on_its_loop
async def test_a_response_has_reasoning_text_and_a_call_and_another_front_end_goes_on_from_it(app, stream):
    first = await respond(app, stream, **BODIES[RESPONSES], instructions="Only once.")
    thought, text, made = first.output
    assert (thought.content[0].text, text.content[0].text) == ("Tides turn.", "Let me look.")
    assert (made.name, made.arguments, first.status) == ("high_tide", ARGUMENTS, "completed")
    assert len("Tides turn.") < first.usage.output_tokens_details.reasoning_tokens <= len("Tides turn.") + 3

    other = responses_of(app.second)
    assert (await other.retrieve(first.id)).output_text == "Let me look."
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "noon"}
    fields = {"model": "m", "tools": BODIES[RESPONSES]["tools"]}
    second = await other.create(input=[result], previous_response_id=first.id, **fields)
    chained = app.shard.prompts[-1]
    assert second.output_text == "High tide is at noon." and second.usage.input_tokens_details.cached_tokens > 0
    assert "Only once." not in chained and "Tides turn." in chained
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for items in (references, [item.to_dict() for item in first.output]):
        await other.create(input=[*ASK, *items, result], **fields)
        assert app.shard.prompts[-1] == chained
    await responses_of(app.app).create(input="Thanks.", previous_response_id=second.id, **fields)
    assert app.shard.prompts[-1].startswith(chained)


@on_its_loop
async def test_only_its_own_key_reaches_a_stored_response(app):
    ours, theirs = responses_of(app.second), responses_of(app.second, OTHER_KEY)
    made = await respond(app, False, input="a")
    unstored = await respond(app, False, input="a", store=False)
    for attempt in (
        theirs.retrieve(made.id),
        theirs.delete(made.id),
        theirs.cancel(made.id),
        theirs.create(model="m", input="b", previous_response_id=made.id),
        theirs.create(model="m", input=[{"id": made.output[0].id}]),
        ours.retrieve(unstored.id),
        ours.retrieve("resp_other"),
    ):
        with pytest.raises(openai.NotFoundError, match="not found"):
            await attempt
    for attempt in (ours.cancel(made.id), ours.retrieve(made.id, stream=True)):
        with pytest.raises(openai.BadRequestError, match="background"):
            await attempt
    await ours.delete(made.id)
    with pytest.raises(openai.NotFoundError):
        await ours.retrieve(made.id)


@on_its_loop
async def test_the_store_forgets_what_was_used_least_and_what_is_old(app, monkeypatch):
    async def is_stored(response):
        return (await app.client.get(f"{RESPONSES}/{response.id}")).status_code == 200

    says(app, "Ebb.")
    monkeypatch.setattr(store, "MAX_BYTES", 35_000)
    first, second, third = [await respond(app, False, input="a" * 8000) for _ in range(3)]
    assert await is_stored(first)
    fourth = await respond(app, False, input="a" * 8000)
    assert [await is_stored(each) for each in (first, second, third, fourth)] == [True, False, True, True]
    assert (await app.post(RESPONSES, {"input": "a" * 20_000, "background": True})).status_code == 429
    monkeypatch.setattr(store, "KEEP_SECONDS", 0)
    assert not await is_stored(fourth)


@on_its_loop
async def test_a_background_stream_goes_on_from_any_event_through_another_front_end(app):
    says(app, "Ebb.")
    await app.engine.pause("in_place")
    connection = Connection(app.app, RESPONSES, {"input": "a", "background": True, "stream": True})
    await until(lambda: connection.text)
    await connection.leave()
    response_id = events_in(connection.text.decode())[0]["response"]["id"]
    other = responses_of(app.second)

    async def events_after(number):
        return [
            event.to_dict() async for event in await other.retrieve(response_id, stream=True, starting_after=number)
        ]

    assert (await other.retrieve(response_id)).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        await other.create(model="m", input="b", previous_response_id=response_id)
    following = asyncio.create_task(events_after(-1))
    await app.engine.resume()
    whole = await following
    assert whole[-1]["type"] == "response.completed" and (await other.retrieve(response_id)).output_text == "Ebb."
    for event in whole:
        assert await events_after(event["sequence_number"]) == whole[event["sequence_number"] + 1 :]


@on_its_loop
async def test_a_background_response_outlives_the_router_until_it_is_cancelled(app):
    other = responses_of(app.second)
    made = await responses_of(app.app).create(model="m", input="a", background=True, extra_body={"ignore_eos": True})
    (request,) = app.added
    await until(lambda: len(request.output_tokens) > 20)
    app.cluster.replace_router()
    await until(lambda: request.restarts)
    assert (await other.retrieve(made.id)).status == "in_progress"
    for _ in range(2):
        cancelled = await other.cancel(made.id)
        assert (cancelled.status, cancelled.output[0].content[0].text) == ("cancelled", "Tides turn.")
    *_, last = [event async for event in await other.retrieve(made.id, stream=True)]
    assert last.response.status == "cancelled" and request.finish.reason == "abort"


@either_way
@on_its_loop
async def test_namespaces_and_custom_tools_work_and_hosted_tools_are_skipped(app, stream):
    says(app, call("mcp__port__high_tide", port="Oslo") + call("patch", input="+ a\n"))
    space = {"type": "namespace", "name": "mcp__port__", "description": "A port.", "tools": BODIES[RESPONSES]["tools"]}
    tools = [{"type": "web_search"}, space, {"type": "custom", "name": "patch"}]
    function, custom = (await respond(app, stream, input="a", tools=tools)).output
    assert (function.namespace, function.name, custom.name, custom.input) == (
        "mcp__port__",
        "high_tide",
        "patch",
        "+ a\n",
    )
    shot = {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": "x"}]}
    items = [*ASK, function.to_dict(), custom.to_dict(), shot]
    answer = await app.post(RESPONSES, {"input": items, "tools": tools, "novel\n": True, "stream": stream})
    assert answer.headers["Lapstrake-Ignored"] == "novel_, web_search"
    assert app.shard.prompts[-1].count("mcp__port__high_tide") == 2 and "[image omitted" in app.shard.prompts[-1]


@on_its_loop
async def test_a_custom_tools_grammar_holds_when_the_model_chooses_to_call_it(app):
    says(app, "Patching.\n" + call("patch", input="wrong"))
    format = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" "a"'}
    response = await respond(
        app, True, input="a", tools=[{"type": "custom", "name": "patch", "format": format}], parallel_tool_calls=False
    )
    assert (response.output_text, response.output[-1].input) == ("Patching.", "+a")


@on_its_loop
async def test_reasoning_comes_back_from_its_encrypted_content(app):
    thought = (await respond(app, False, input="a", include=["reasoning.encrypted_content"])).output[0]
    carried = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    await respond(app, False, input=[*ASK, carried, {"role": "assistant", "content": "b"}, *ASK])
    assert "<think>Tides turn.</think>b" in app.shard.prompts[-1]


@either_way
@on_its_loop
async def test_a_call_that_is_cut_off_is_never_complete(app, stream):
    says(app, call("high_tide", port="Tromsø" * 9))
    response = await respond(app, stream, **BODIES[RESPONSES], max_output_tokens=60)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output if item.type == "function_call"] == ["incomplete"] * stream
    assert (await message(app, stream, **BODIES[MESSAGES] | {"max_tokens": 60})).stop_reason == "max_tokens"


def test_truncation_drops_the_oldest_turns(app):
    turns = [{"role": "user", "content": letter * (CONTEXT // 3)} for letter in "abc"]
    body = {"instructions": "Stay.", "input": turns, "truncation": "auto"}
    kept = [{"role": "system", "content": "Stay."}, *turns[1:]]
    truth = app.tokenizer.apply_chat_template(kept, add_generation_prompt=True)["input_ids"]
    assert app.call(f"{RESPONSES}/input_tokens", body)["input_tokens"] == len(truth)


# Messages


@either_way
@on_its_loop
async def test_a_message_has_thinking_only_on_request(app, stream):
    answer = await message(app, stream, **BODIES[MESSAGES], **THINKING)
    thought, text, use = answer.content
    assert (thought.thinking, bool(thought.signature), text.text) == ("Tides turn.", True, "Let me look.")
    assert (use.name, use.input, answer.stop_reason) == ("high_tide", {"port": "Tromsø"}, "tool_use")
    usage, (request,) = answer.usage, app.added
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == len(request.tokens)
    assert [block.type for block in (await message(app, stream, **BODIES[MESSAGES])).content] == ["text", "tool_use"]


@either_way
@on_its_loop
async def test_stop_reasons_and_a_prefilled_answer(app, stream):
    says(app, "Ebb, then flood.")
    stopped = await message(app, stream, stop_sequences=["then"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Ebb, ", "stop_sequence", "then")
    ended = await message(app, stream, messages=[*ASK, {"role": "assistant", "content": "It is:"}], max_tokens=10**6)
    assert ended.stop_reason == "end_turn" and app.shard.prompts[-1].endswith("assistant\nIt is:")


def test_a_request_as_claude_code_sends_it_hits_the_cache_whatever_its_billing_header(app):
    def ask(checksum):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={checksum};"},
            {"type": "text", "text": "You help. " * 20, "cache_control": {"type": "ephemeral"}},
        ]
        fields = {
            "system": system,
            "messages": [*ASK, {"role": "system", "content": "A reminder."}],
            "tools": [*BODIES[MESSAGES]["tools"], {"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "u"},
        }
        return app.call(f"{MESSAGES}?beta=true", BODIES[MESSAGES] | fields)["usage"]

    assert ask("1f")["input_tokens"] > 200 and ask("2e")["input_tokens"] <= 16


@on_its_loop
async def test_a_malformed_call_cannot_be_run_with_part_of_its_input(app):
    says(app, '<tool_call>\n{"name": "high_tide", "arguments": {"port": "Oslo", "port": "Bergen"}}\n</tool_call>')
    assert [block.type for block in (await message(app, False, **BODIES[MESSAGES])).content] == ["text"]
    with pytest.raises(ValueError):
        await message(app, True, **BODIES[MESSAGES])


@on_its_loop
async def test_a_wrong_key_gets_anthropics_error(app):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        await messages_of(app.app, "wrong").count_tokens(model="m", messages=ASK)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
