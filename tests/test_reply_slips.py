"""Replies as models really write them give the call that was meant, or text. Never another call."""

import json

import pytest

from router.text.replies.markup import MINIMAX_PREFIX
from router.text.replies.parameters import Parameters
from router.text.replies.scanner import REACH, Scanner
from router.text.replies.values import dumps
from tests.conversations import tool
from tests.dialects import deltas_of, parse, streamed_calls, summary
from tests.reply_templates import TEMPLATES
from tests.turns import model_of

NOTE = {"properties": {"path": {"type": "string"}, "text": {"type": "string"}, "id": {"type": "integer"}}}
TOOLS = [tool("note", parameters=NOTE), tool("wipe")]
A = ("note", {"path": "a"})
JSON = '{"name": "note", "arguments": {"path": "a"}}'
QWEN = f"<tool_call>\n{JSON}\n</tool_call>"
PATH = "<parameter=path>\na\n</parameter>\n"
XML_FILE = '<job>\n  <parameter name="a">1</parameter>\n  <parameter name="b">2</parameter>\n</job>'
WIPE = "<tool_call>\n<function=wipe>\n</function>\n</tool_call>"


def xml(body):
    return f"<tool_call>\n<function=note>\n{body}</function>\n</tool_call>"


def parser(name, prompt="", stream_calls=False):
    return model_of(TEMPLATES[name], True).format.parser(prompt, TOOLS, stream_calls=stream_calls)


def read(name, text, prompt="", cut_off=False):
    blocking = parse(parser(name, prompt), [text], cut_off)
    streamed = deltas_of(parser(name, prompt, stream_calls=True), text, cut_off)
    assert summary(streamed) == blocking
    assert not blocking[2] or all(is_whole for _, _, is_whole in streamed_calls(streamed))
    return blocking


@pytest.mark.parametrize("name, call", [("qwen", QWEN), ("qwen-xml", xml(PATH))], ids=["json", "tags"])
class TestACallInAThought:
    def test_counts_if_nothing_follows(self, name, call):
        for ending in ("", "\n</think>\n\n"):
            assert read(name, f"So:\n{call}{ending}", "<think>\n") == ("So:\n", "", [A])

    def test_is_a_draft_if_the_model_goes_on(self, name, call):
        assert read(name, f"<think>{call} No.</think>Go.") == (f"{call} No.", "Go.", [])
        assert read(name, f"<think>{call}</think>Go.") == (call, "Go.", [])
        assert read(name, f"<think>{call}</think>{call}") == (call, "", [A])

    def test_is_a_draft_if_a_limit_ends_the_reply(self, name, call):
        assert read(name, f"<think>{call}", cut_off=True) == (call, "", [])

    def test_that_was_dropped_spares_the_real_one(self, name, call):
        begun = call[: call.index("a", call.index("path") + 4)].strip()
        assert read(name, f"<think>{begun}</think>{call}") == (begun, "", [A])


@pytest.mark.parametrize(
    "name, text",
    [
        # No opening marker.
        ("qwen", f"{JSON}\n</tool_call>"),
        ("qwen-xml", xml(PATH).removeprefix("<tool_call>\n")),
        ("qwen-xml", f"<function=note>\n{PATH}</function>"),
        ("glm 4.7", "note<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>"),
        ("minimax", '<invoke name="note">\n<parameter name="path">a</parameter>\n</invoke>'),
        ("granite", f"[{JSON}]"),
        ("mistral-v13", 'note[ARGS]{"path": "a"}'),
        ("llama", '{"name": "note", "parameters": {"path": "a"}}'),
        ("llama", '{"type": "function", "name": "note", "parameters": {"path": "a"}}'),
        ("lfm-2", "[note(path='a')]"),
        # No closing marker, or too much of one.
        ("qwen", f"<tool_call>{JSON}"),
        ("qwen", f"<tool_call>{JSON}}}</tool_call></tool_call>"),
        ("qwen-xml", xml("<parameter=path>\na\n")),
        ("qwen-xml", f"<tool_call>\n<function=note>\n{PATH}</tool_call>"),
        ("glm 4.7", "<tool_call>note<arg_key>path</arg_key><arg_value>a</tool_call>"),
        ("gemma-4", '<|tool_call>call:note{path:<|"|>a<|"|>}'),
        ("lfm-2", "<|tool_call_start|>note(path='a')<|tool_call_end|>"),
        # Another form than the template's.
        ("gemma-4", '<|turn>model\n<|tool_call>call:note{ "path": "a", }<tool_call|>'),
        ("lfm-2", f"<|tool_call_start|>[{JSON}]<|tool_call_end|>"),
        ("deepseek-v4", '<｜DSML｜function_calls><｜DSML｜invoke name="note">{"path": "a"}</｜DSML｜invoke>'),
        ("qwen", '<tool_call>{"name": "functions.note", "arguments": "{\\"path\\": \\"a\\"}"}</tool_call>'),
        ("qwen-xml", QWEN),
        (
            "deepseek-v3",
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>note<｜tool▁sep｜>{"path": "a"}<｜tool▁call▁end｜>',
        ),
        ("kimi-k2", '<|tool_call_begin|> note:7 <|tool_call_argument_begin|> {"path": "a"} <|tool_call_end|>'),
        ("harmony", '<|channel|>analysis to=functions.note code<|message|>{"path": "a"}<|call|>'),
        ("harmony", ' to=functions.note<|channel|>analysis code<|message|>{"path": "a"}<|call|>'),
        ("harmony", '<|channel|>commentary to=functions.note<|channel|>commentary json<|message|>{"path": "a"}'),
    ],
)
def test_a_slip_is_mended(name, text):
    assert read(name, text) == ("", "", [A])


def test_gpt_oss_calls_from_its_analysis_channel_after_a_thought():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        '<|channel|>analysis to=functions.note code<|message|>{"path": "a"}<|call|>'
    )
    assert read("harmony", text) == ("Hm.", "", [A])


@pytest.mark.parametrize(
    "body", ["<parameter=path>\na\n<parameter=id>\n7\n</parameter>\n", "<parameter=path>\na\n<parameter=id>\n7\n"]
)
def test_a_missing_closing_tag_swallows_no_argument(body):
    assert read("qwen-xml", f"{xml(body)}\n{WIPE}") == ("", "", [("note", {"path": "a", "id": 7}), ("wipe", {})])


@pytest.mark.parametrize(
    "value", [XML_FILE, "</tool_call>", "a </parameter> b", "</function>\n</tool_call>\nmore", "<think>", WIPE, QWEN]
)
def test_markup_in_a_string_is_the_strings_own(value):
    expected = ("", "", [("note", {"text": value, "path": "a"})])
    arguments = json.dumps(expected[2][0][1])
    assert read("qwen", f'<tool_call>{{"name": "note", "arguments": {arguments}}}</tool_call>') == expected
    assert read("qwen-xml", xml(f"<parameter=text>\n{value}\n</parameter>\n{PATH}")) == expected


@pytest.mark.parametrize(
    "name, text",
    [
        # Talk about a call.
        ("qwen", JSON),
        ("qwen", f"Write {JSON}</tool_call> to take a note."),
        ("qwen-xml", "Write <function=wipe></function> to wipe it."),
        ("qwen-xml", "A call starts with <tool_call> and <function=wipe>."),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", '{"name": "note", "colour": "red"}'),
        ("llama", '{"name": "wipe", "parameters": {}} would wipe it.'),
        ("glm 4.7", "note that the tide is low"),
        ("lfm-2", "[wipe()] would wipe it."),
        # More than one reading.
        ("lfm-2", "<|tool_call_start|>[note('a')]<|tool_call_end|>"),
        ("lfm-2", "<|tool_call_start|>[note(path=open('a').read())]<|tool_call_end|>"),
        ("lfm-2", "<|tool_call_start|>[note(path='a'), text='b')]<|tool_call_end|>"),
        ("lfm-2", "<|tool_call_start|>[note(path='\\ud800')]<|tool_call_end|>"),
        ("gemma-4", '<|tool_call>call:note{path:<|"|>a,text:<|"|>b<|"|>}<tool_call|>'),
        ("gemma-4", "<|tool_call>call:note{id:1,id:2}<tool_call|>"),
        ("gemma-4", "<|tool_call>call:note{id:" + "[" * 2000),
        ("minimax-m3", '#<tool_call>#<invoke name="note">#<path>a#</text>#</invoke>'.replace("#", MINIMAX_PREFIX)),
        ("qwen", '<tool_call>{"name": "note", "arguments": {"path": "a"}, "text": "b"}</tool_call>'),
        ("qwen", '<tool_call>{"name": "note", "arguments": {"path": "a", "path": "b"}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "note", "arguments": {"text": "<tool_call>{"name": "wipe"}</tool_call>"}}'),
        ("granite", f'<|tool_call|>{JSON}, "text": "b"}}'),
        ("qwen-xml", xml("<parameter=path>\na\n</param>\n")),
        ("qwen-xml", xml(f"{PATH}<parameter text>\nb\n</parameter>\n")),
        ("qwen-xml", xml("<parameter=path>\na\n<parameter=id>\n7\n</parameter>\n</parameter>\n")),
        ("qwen-xml", f"<tool_call>\n<function=note>\n<parameter=text>\nTry this:\n{WIPE}"),
        ("kimi-k2", '<|tool_call_begin|>call_3fa9<|tool_call_argument_begin|>{"path": "a"}<|tool_call_end|>'),
        ("harmony", "<|channel|>analysis to=python code<|message|>print(1)<|call|>"),
    ],
)
def test_what_is_in_doubt_is_text(name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize("value", ["a'b\"c\\d\n\t", "\x00\x85\u2028\U000e0001", [{"a": None}, True, -1e-07, []]])
def test_pythons_values_are_read_as_python_prints_them(value):
    text = f"<|tool_call_start|>[note(more={value!r})]<|tool_call_end|>"
    assert read("lfm-2", text) == ("", "", [("note", {"more": value})])


def test_the_schema_gives_nested_elements_their_types():
    row = {"type": "object", "properties": {"item": {"type": "string"}, "tags": {"type": "array"}}}
    schema = {"properties": {"rows": {"type": "array", "items": {"$ref": "#/$defs/row"}}}, "$defs": {"row": row}}
    body = "#<rows>#<item>#<item>12#</item>#<tags>#</tags>#</item>\n#<item>#</item>#</rows>"
    text = f'#<tool_call>\n#<invoke name="note">{body}#</invoke>\n#</tool_call>'.replace("#", MINIMAX_PREFIX)
    reply = model_of(TEMPLATES["minimax-m3"], True).format.parser("", [tool("note", parameters=schema)])
    assert parse(reply, text) == ("", "", [("note", {"rows": [{"item": "12", "tags": []}, {}]})])


@pytest.mark.parametrize("number", ["9007199254740993", "0.10000000000000001", "1e400", "9" * 5000], ids=len)
def test_numbers_keep_their_digits(number):
    for name, text in [
        ("qwen", f'<tool_call>{{"name": "note", "arguments": {{"id": {number}}}}}</tool_call>'),
        ("qwen-xml", xml(f"<parameter=id>\n{number}\n</parameter>\n")),
        ("gemma-4", f"<|tool_call>call:note{{id:{number}}}<tool_call|>"),
    ]:
        reply = parser(name)
        (delta,) = reply.feed(text) + reply.finish()
        assert delta.call.arguments == f'{{"id": {number}}}'


@pytest.mark.parametrize(
    "schema, text, expected",
    [
        ({}, '{"a": [1]}', '{"a": [1]}'),
        ({}, "12", "12"),
        ({}, "007", '"007"'),
        ({}, '"quoted"', '"\\"quoted\\""'),
        ({"enum": [1, 2]}, "1", "1"),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"const": True}, "True", "true"),
        ({"pattern": "^[0-9]+$"}, "12", '"12"'),
        ({"items": {}}, "['a', None]", '["a", null]'),
        ({"$ref": "#/$defs/a~1b"}, "12", '"12"'),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "true", '"true"'),
        ({"$ref": "#/properties/x"}, "12", "12"),
        ({"anyOf": [{"enum": ["auto", "1"]}, {"type": "integer"}]}, "1", '"1"'),
        ({"anyOf": [{"enum": ["auto", "1"]}, {"type": "integer"}]}, "2", "2"),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"type": ["string", "null"]}, "12", '"12"'),
        ({"type": ["string", "integer"]}, "1.10", '"1.10"'),
        ({"type": "string"}, "null", '"null"'),
        ({"type": "integer"}, "3.0", "3"),
        ({"type": "integer"}, "three", '"three"'),
        ({"type": "number"}, "+.5", "0.5"),
        ({"type": "boolean"}, "FALSE", "false"),
        ({"type": 5, "anyOf": "x", "enum": {}, "$ref": []}, "12", "12"),
    ],
)
def test_text_gets_the_type_that_its_schema_means(schema, text, expected):
    parameters = Parameters({"properties": {"x": schema}, "$defs": {"a/b": {"type": "string"}}})
    assert dumps(parameters.cast("x", text)) == expected


def test_a_schema_that_doubles_at_every_reference_is_read_once():
    levels = {f"l{at}": {"anyOf": [{"$ref": f"#/$defs/l{at + 1}"} for _ in range(4)]} for at in range(25)}
    schema = {"properties": {"x": {"$ref": "#/$defs/l0"}}, "$defs": levels | {"l25": {"type": "string"}}}
    assert Parameters(schema).cast("x", "12") == "12"


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_is_kept_to_be_searched_again(name, monkeypatch):
    """What keeps a stream's cost linear: each piece is searched with a bounded rest of those before it."""
    held = []
    add = Scanner.add
    monkeypatch.setattr(Scanner, "add", lambda self, text: (add(self, text), held.append(len(self._text))))
    format = model_of(TEMPLATES[name], True).format
    head = format.spelling.begin + format.spelling.before_name + "note" + format.spelling.after_name.replace("\0", "0")
    tags = format.spelling.tags
    value = head + (tags.before_key + "text" + tags.after_key if tags else '{"text": "')
    for opening in ("", format.thought.open, head, value):
        for filler in (" ", "a", "<", "{", head):
            reply = parser(name, stream_calls=True)
            for piece in [opening] + [(filler * 256)[:256]] * 8:
                reply.feed(piece)
    assert max(held) <= REACH + 256
