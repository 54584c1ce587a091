"""Forced calls in the formats that write arguments as text in tags. jsonschema judges what is read back."""

from functools import cache

import jsonschema
import pytest

from router.text.replies.grammar import Grammars
from tests.cases import sample
from tests.conversations import tool
from tests.dialects import detokenise, granite, parse
from tests.reply_templates import TEMPLATES
from tests.test_grammar import accepts, walk
from tests.turns import model_of, write

each_format = pytest.mark.parametrize("name", ["qwen-xml", "glm 4.5", "glm 4.7", "minimax", "hy3"])
NEWER = ["deepseek-v4", "minimax-m3", "gemma-4", "lfm-2"]
SHORT = {"type": "string", "minLength": 1, "maxLength": 3}
DEFINITIONS = {"short": SHORT, "pair": {"type": "array", "items": {"$ref": "#/$defs/short"}, "maxItems": 2}}
IN_TAGS = {
    "short": {"$ref": "#/$defs/short", "description": "A word."},
    "maybe": {"type": ["string", "null"], "maxLength": 2},
    "side": {"type": ["string", "null"], "enum": ["port", "1", "null"]},
    "mixed": {"enum": ["nullable", 2, None, "True"]},
    "count": {"anyOf": [{"type": "integer", "minimum": 5, "maximum": 7}, {"const": "all"}]},
    "flag": {"type": ["boolean", "null"]},
    "pair": {"$ref": "#/$defs/pair"},
}


def schema_of(properties, **more):
    return {"properties": properties, "additionalProperties": False, "$defs": DEFINITIONS, **more}


def constraint_for(model, tools):
    tail = "<|assistant|><think></think>"
    return model.grammars.compile(schema=None, tools=tools, tool_choice="required", parallel=False, prompt_tail=tail)


def walks(name, schema, count, has_tokens=True):
    """The text and the arguments of random calls."""
    model = model_of(TEMPLATES[name], has_tokens)
    tools = [tool("moor", parameters=schema)]
    constraint = constraint_for(model, tools)
    for seed in range(count):
        text = detokenise(model.tokenizer, model.format, walk(constraint.copy(), model.tokenizer, seed, model.eos))
        _, content, calls = parse(model.format.parser("", tools, forced=True), [text])
        assert (content, len(calls)) == ("", 1)
        jsonschema.validate(calls[0][1], schema)
        assert parse(model.format.parser("", tools), [text]) == ("", "", calls)  # as beside a response_format
        yield text, calls[0][1]


@each_format
@pytest.mark.parametrize("has_tokens", [True, False])
def test_arguments_in_tags_fit_their_schema(name, has_tokens):
    required = [key for key in IN_TAGS if key != "pair"]
    for text, _ in walks(name, schema_of(IN_TAGS, required=required), 4, has_tokens):
        assert model_of(TEMPLATES[name], True).format.spelling.tags.before_key in text


@each_format
@pytest.mark.parametrize(
    "schema",
    [
        schema_of({"x": {"type": "string", "pattern": "^[a-c]{2}$"}}, required=["x"]),
        schema_of({"x": {"anyOf": [SHORT, {"type": "integer", "minimum": 5, "maximum": 7}]}}, required=["x"]),
        schema_of({"x": SHORT, "y": {"type": "array", "items": {"$ref": "#/properties/x"}, "maxItems": 1}}),
        schema_of({"a b": SHORT}, required=["a b"]),
        schema_of({"x": {"enum": ["", "</parameter>", "</arg_value>"]}}, required=["x"]),
    ],
    ids=["pattern", "union", "reference", "key", "words"],
)
def test_what_tags_cannot_enforce_is_forced_as_json(name, schema):
    for text, _ in walks(name, schema, 3):
        assert model_of(TEMPLATES[name], True).format.spelling.tags.before_key not in text


@pytest.mark.parametrize("name", NEWER)
@pytest.mark.parametrize("has_tokens", sample([True, False], [True]))
def test_other_notations_fit_their_schema(name, has_tokens):
    row = {"type": "object", "properties": {"b": SHORT, "a": {"type": "null"}}, "additionalProperties": False}
    nested = {"rows": {"type": "array", "items": row, "minItems": 1, "maxItems": 2}}
    for text, _ in walks(name, schema_of(IN_TAGS | nested, required=["rows", "short"]), 6, has_tokens):
        assert '"short":' not in text
    for schema in ({"x": {"type": "string", "pattern": "^[a-c]{2}$"}}, {"x": SHORT, "a b": SHORT}):
        assert list(walks(name, schema_of(schema, required=["x"]), 2, has_tokens))


def test_a_forced_value_may_hold_markup_but_not_its_own_end():
    model = model_of(TEMPLATES["qwen-xml"], False)
    tools = [tool("moor", parameters={"properties": {"text": {"type": "string"}, "more": {"type": "array"}}})]

    def call(text):
        more = '<parameter=more>\n["</parameter>"]\n</parameter>\n'
        return f"<tool_call>\n<function=moor>\n<parameter=text>\n{text}\n</parameter>\n{more}</function>\n</tool_call>"

    for text in ("", "a</parameter>", "\n<parameter=more>\n</function>\n</tool_call>\n"):
        assert accepts(constraint_for(model, tools), model.tokenizer, call(text))
        _, _, calls = parse(model.format.parser("", tools, forced=True), [call(text)])
        assert calls == [("moor", {"text": text, "more": ["</parameter>"]})]
    assert not accepts(constraint_for(model, tools), model.tokenizer, call("a\n</parameter>b"))


@pytest.mark.parametrize("name", ["qwen-xml", "minimax"])
@pytest.mark.parametrize("least, most", [(0, 255), (5, 100_000), (64, None)])
def test_long_strings_with_a_real_vocabulary(name, least, most):
    """Only with many tokens does llguidance reach its limits."""
    source = TEMPLATES[name]
    tokenizer, grammars = with_granites_vocabulary(source)
    text = {"type": "string", "minLength": least} | ({"maxLength": most} if most else {})
    tools = [tool("book_berth", parameters={"properties": {"port": text}})]
    constraint = grammars.compile(schema=None, tools=tools, tool_choice="required", parallel=False, prompt_tail="")
    value = "<p>a < b</p>\n</param </arg_valu \n</parameter and so on, to the length that is needed."
    for token in tokenizer.encode(write(source, "call").reply.replace("Tromsø", value)):
        assert constraint.mask()[token // 32] >> token % 32 & 1
        constraint.advance(token)


@cache
def with_granites_vocabulary(source):
    tokenizer = granite()[0]
    format = model_of(source, False).format
    return tokenizer, Grammars(tokenizer, len(tokenizer), [tokenizer.eos_token_id], format)
