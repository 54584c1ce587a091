"""Regexes, choices, grammars, custom tools and pydantic's schemas. Python's `re` and pydantic judge random walks."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest

from router.errors import RequestError
from router.text.prompts.messages import normalise
from router.text.replies.text_formats import TextFormat
from router.text.tools import ToolChoice, read_tool_choice, with_types_only
from tests import turns
from tests.cases import sample
from tests.conversations import ASK, tool, vocabulary_for
from tests.dialects import DIALECTS, TOOLS, deltas_of, detokenise, model, parse, streamed_calls, summary
from tests.reply_templates import TEMPLATES
from tests.templates import LENIENT
from tests.test_grammar import accepts, build, grammars, walk
from tests.turns import model_of

SUM = 'start: term ("+" term)?\nterm: DIGIT | "(" DIGIT ")"\n%import common.DIGIT'
SUM_PATTERN = r"(\d|\(\d\))(\+(\d|\(\d\)))?"
NO_CALL_TOKEN = ("deepseek-v3.2", "deepseek-v4")
FORMATS = {
    "regex": (lambda: TextFormat.of_regex(r"^[a-c]{2}/\d\n(x|å)$", "regex"), r"[a-c]{2}/\d\n(x|å)"),
    "choice": (lambda: TextFormat.of_choice(["ebb", "ebb.*", 'a "😀"\\', ""], "choice"), r'ebb|ebb\.\*|a "😀"\\|'),
    "lark": (lambda: TextFormat.of_grammar(SUM, "grammar"), SUM_PATTERN),
    # Its rules have the names of ours.
    "gbnf": (
        lambda: TextFormat.of_grammar('root ::= value "!"\nvalue ::= [xy] | "(" value ")"', "ebnf"),
        r"\(*[xy]\)*!",
    ),
}


def constrain(name, text_format, tail="", schema=None):
    request = dict(schema=schema, tools=None, tool_choice="auto", parallel=True, prompt_tail=tail)
    return grammars(name).compile(text_format=text_format, **request)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name, begun", [(None, ""), ("qwen", "<think>"), ("harmony", "")])
def test_the_answer_matches_after_any_thought(kind, name, begun):
    make, pattern = FORMATS[kind]
    tokenizer, format = model(name)
    tail = DIALECTS[name].turn + begun if name else ""
    constraint = constrain(name, make(), tail)
    texts = [detokenise(tokenizer, format, walk(constraint.copy(), tokenizer, seed)) for seed in range(8)]
    replies = [parse(format.parser(tail, None), [text]) for text in texts]
    assert all(re.fullmatch(pattern, content) for _, content, _ in replies), replies
    assert len({content for _, content, _ in replies}) > 1
    assert any(reasoning for reasoning, _, _ in replies) == bool(name)


@pytest.mark.parametrize(
    "make, given, cause",
    [
        (TextFormat.of_regex, "(a", "unclosed group"),
        (TextFormat.of_regex, "a(?=b)", "look-around"),
        (TextFormat.of_regex, "a" * 5000, "more than 4096 characters"),
        (TextFormat.of_choice, [], "is empty"),
        (TextFormat.of_choice, ["\ud800"], "surrogate"),
        (TextFormat.of_grammar, "start: missing", "missing"),
        (TextFormat.of_grammar, 'begin: "a"', "start"),
        (TextFormat.of_grammar, 'start: "a"\nb: (', "line 2"),
        (TextFormat.of_grammar, "root ::= missing", "missing"),
        (TextFormat.of_grammar, 'root ::= ("a"', "not valid EBNF"),
        (TextFormat.of_grammar, "root ::= " + "(" * 9999, "not valid EBNF"),
        (TextFormat.of_grammar, 'a ::= "a"\n' * 513, "more than 512 rules"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode() if not callable(value) else "",
)
def test_a_refusal_names_the_field_and_the_cause(make, given, cause):
    with pytest.raises(RequestError, match=f"^field .*{cause}") as caught:
        constrain(None, make(given, "field"))
    assert (caught.value.param, caught.value.status) == ("field", 400)


def test_a_text_format_cannot_go_with_a_schema():
    with pytest.raises(RequestError, match="only one"):
        constrain(None, TextFormat.of_regex("a", "regex"), schema={"type": "object"})


def custom(syntax, definition):
    format = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "add", "format": format}}


@pytest.mark.parametrize("name", sample(TEMPLATES, ["qwen", "qwen-xml", "gemma-4", "lfm-2"]))
@pytest.mark.parametrize("syntax, definition", [("lark", SUM), ("regex", f"^{SUM_PATTERN}$")], ids=["lark", "regex"])
def test_a_custom_tools_input_follows_its_grammar(name, syntax, definition):
    served = model_of(TEMPLATES[name], True)
    tools = [*TOOLS, custom(syntax, definition)]
    choice = {"type": "custom", "custom": {"name": "add"}}
    tail = served.format.thought.open
    constraint = build(served.grammars, tools=tools, tool_choice=choice, tail=tail)
    for token in served.tokenizer.encode(served.format.thought.close):
        constraint.advance(token)
    for seed in range(3):
        text = detokenise(served.tokenizer, served.format, walk(constraint.copy(), served.tokenizer, seed, served.eos))
        parser = served.format.parser(tail, tools, forced=True, stream_calls=True)
        ((called, given, is_whole),) = streamed_calls(deltas_of(parser, served.format.thought.close + text))
        assert (called, is_whole) == ("add", True)
        assert re.fullmatch(SUM_PATTERN, given)


@pytest.mark.parametrize("name", sample(TEMPLATES, ["qwen", "qwen-xml", "harmony", "gemma-4"]))
def test_a_reply_that_may_be_text_is_held_to_a_custom_tools_grammar(name):
    served = model_of(TEMPLATES[name], True)
    tools = [custom("lark", SUM), *map(with_types_only, turns.TOOLS)]
    prompt = turns.write(TEMPLATES[name], "call").prompt
    is_enforced = served.grammars.enforces_inputs(tools, ToolChoice(forced=False), prompt)
    assert is_enforced == (served.format.name not in NO_CALL_TOKEN)
    if not is_enforced:
        return
    choice = ToolChoice(forced=True, allows_text=True)

    def read(tail, offered, text):
        return deltas_of(served.format.parser(tail, offered, forced=True, allows_text=True, stream_calls=True), text)

    beside = [] if name == "harmony" else ["text and call"]
    for case in ["answer", "reasoned answer", "call", *beside]:
        tail, reply, _, turn = turns.write(TEMPLATES[name], case)
        constraint = build(served.grammars, tools=tools, tool_choice=choice, tail=tail)
        for token in [*served.tokenizer.encode(reply), served.eos[0]]:
            constraint.advance(token)
        reasoning, text, calls = summary(read(tail, tools, reply))
        assert turns.Turn(reasoning, text.strip(), tuple(calls)) == turn
    constraint = build(served.grammars, tools=tools[:1], tool_choice=choice, tail=prompt)
    walks = [walk(constraint.copy(), served.tokenizer, seed, served.eos) for seed in range(12)]
    texts = [detokenise(served.tokenizer, served.format, tokens) for tokens in walks]
    calls = [call for text in texts for call in streamed_calls(read(prompt, tools[:1], [text]))]
    assert calls and all(is_whole and re.fullmatch(SUM_PATTERN, given) for _, given, is_whole in calls)


def test_a_custom_tool_and_its_past_call_are_shown_as_a_function():
    vocabulary = vocabulary_for(LENIENT)
    call = {"id": "a", "type": "custom", "custom": {"name": "add", "input": "1+2"}}
    messages = [normalise(message, "m") for message in (ASK, {"role": "assistant", "tool_calls": [call]})]
    prompt = vocabulary.decode(vocabulary.encode_chat(messages, [custom("lark", SUM)]))
    assert json.dumps(SUM)[1:-1] in prompt
    assert '<tool_call>add {"input": "1+2"}</tool_call>' in prompt


def allowing(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(tool, names))}}


def test_allowed_tools_narrow_a_required_call():
    first, second = DIALECTS["qwen"].calls.split("</tool_call>\n")
    for text, expected in [(first + "</tool_call>", False), (second, True), (f"{second}\n{second}", True)]:
        constraint = build(grammars("qwen"), tools=TOOLS, tool_choice=allowing("required", "moor_status"))
        assert accepts(constraint, model("qwen")[0], text) == expected
    assert read_tool_choice(allowing("auto", "moor"), TOOLS)[:2] == (False, {"moor"})


@pytest.mark.parametrize("choice", [allowing("auto", "other"), allowing("always", "moor"), allowing("required")])
def test_allowed_tools_are_checked(choice):
    with pytest.raises(RequestError) as caught:
        read_tool_choice(choice, TOOLS)
    assert caught.value.param == "tool_choice"


class Side(enum.Enum):
    PORT = "port"
    STARBOARD = "starboard"


class Yacht(pydantic.BaseModel):
    kind: Literal["yacht"] = "yacht"


class Ferry(pydantic.BaseModel):
    kind: Literal["ferry"] = "ferry"


class Keywords(pydantic.BaseModel):
    """Its fields have the names of keywords."""

    format: Literal["knot"]
    uniqueItems: bool
    propertyNames: Literal[1]


Short = Annotated[str, pydantic.Field(min_length=1, max_length=3)]
OLD_DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
# Every walk is valid.
EXACT = [
    set[Side],
    frozenset[bool],
    pathlib.Path,
    bytes,
    pydantic.SecretStr,
    pydantic.UUID4,
    uuid.UUID,
    ipaddress.IPv4Address,
    dict[Literal["a", "b"], bool],
    dict[Side, Short],
    dict[Short, bool],
    tuple[bool, Short],
    Annotated[Yacht | Ferry, pydantic.Field(discriminator="kind")],
    Keywords,
]
# A value that pydantic writes is admitted.
ADMITTED = [
    (set[str], {"a"}),
    (decimal.Decimal, decimal.Decimal("1.5")),
    (datetime.datetime, datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC)),
    (datetime.timedelta, datetime.timedelta(hours=3)),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
    (pydantic.IPvAnyAddress, ipaddress.ip_address("::1")),
    (re.Pattern, re.compile("a+")),
    (complex, 1j),
    (dict[uuid.UUID, int], {uuid.UUID(int=1): 1}),
    (dict[datetime.date, Any], {datetime.date(2026, 1, 2): None}),
    (dict[int, str], {1: "a"}),
    (dict[pydantic.HttpUrl, int], {pydantic.HttpUrl("https://example.com/a"): 1}),
    (dict[Annotated[str, pydantic.Field(pattern="^a", max_length=3)], int], {"ab": 1}),
    (pydantic.JsonValue, [{}]),
    (
        Annotated[
            Annotated[Yacht, pydantic.Tag("yacht")] | Annotated[Ferry, pydantic.Tag("ferry")],
            pydantic.Discriminator(lambda vessel: vessel.kind),
        ],
        Ferry(),
    ),
]


@pytest.mark.parametrize("annotation", EXACT, ids=str)
def test_what_pydantics_schema_admits_is_valid(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    tokenizer = model(None)[0]
    constraint = build(grammars(None), adapter.json_schema())
    for seed in range(4):
        adapter.validate_json(tokenizer.decode(walk(constraint.copy(), tokenizer, seed)))


@pytest.mark.parametrize("annotation, value", ADMITTED, ids=[str(annotation)[:40] for annotation, _ in ADMITTED])
def test_what_pydantic_writes_is_admitted(annotation, value):
    adapter = pydantic.TypeAdapter(annotation)
    assert accepts(build(grammars(None), adapter.json_schema()), model(None)[0], adapter.dump_json(value).decode())


def test_maps_inside_maps_do_not_multiply():
    schema = {"type": "null"}
    for _ in range(12):
        schema = {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": schema}
    grammar = grammars(None).write(schema=schema, tools=None, tool_choice="auto", parallel=True, prompt_tail="")
    assert len(grammar.lark) < 4 * len(json.dumps(schema))
    assert accepts(build(grammars(None), schema), model(None)[0], '{"b": {"a": {}}}')


def test_an_older_pydantics_decimal_is_a_number():
    assert accepts(build(grammars(None), OLD_DECIMAL), model(None)[0], "1.5")


def test_a_path_is_forced_in_the_models_own_tags():
    served = model_of(TEMPLATES["qwen-xml"], True)
    tools = [tool("open", parameters=pydantic.create_model("Open", path=pathlib.Path).model_json_schema())]
    text = "<tool_call>\n<function=open>\n<parameter=path>\n/a\n</parameter>\n</function>\n</tool_call>"
    assert accepts(build(served.grammars, tools=tools, tool_choice="required"), served.tokenizer, text)
    assert parse(served.format.parser("", tools, forced=True), text) == ("", "", [("open", {"path": "/a"})])
