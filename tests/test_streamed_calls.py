"""Arguments come out while they are written. test_reply_formats.py checks that the pieces make up the blocking call."""

import json

import pytest

from router.text.replies.formats import Delta, ToolCall
from tests.dialects import deltas_of, streamed_calls, summary
from tests.reply_templates import TEMPLATES
from tests.turns import RICH, TOOLS, containers_as_json, model_of, write

PATCH = {"type": "custom", "custom": {"name": "patch"}}
HEAD = '<tool_call>\n{"name": "book_berth", "arguments": '


def parser(name, tools=TOOLS, prompt="", **options):
    return model_of(TEMPLATES[name], True).format.parser(prompt, tools, stream_calls=True, **options)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("forced", [False, True])
def test_a_value_is_sent_before_it_ends(name, forced):
    prompt, reply, _, _ = write(TEMPLATES[name], "reasoned call of every type")
    reply = containers_as_json(reply) if forced else reply
    # In a string, and in a list of objects. MiniMax M3's JSON in an element comes whole.
    for written in ["上海"] if (name, forced) == ("minimax-m3", True) else ["上海", "Neil"]:
        deltas = parser(name, prompt=prompt, forced=forced).feed(reply[: reply.index(written) + len(written)])
        assert [delta.call_name for delta in deltas if delta.call_name] == [RICH[0]]
        assert deltas[-1].arguments.endswith(written)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("forced", [False, True])
def test_a_call_that_is_cut_off_breaks_and_spares_the_one_before(name, forced):
    prompt, reply, _, turn = write(TEMPLATES[name], "two calls")
    if len(turn.calls) == 1:
        prompt, reply, _, turn = write(TEMPLATES[name], "call")
    deltas = deltas_of(parser(name, prompt=prompt, forced=forced), reply[: reply.index("msø")], cut_off=True)
    *whole, (last, _, is_whole) = streamed_calls(deltas)
    assert whole == [("read-tide", "{}", True)] * (len(turn.calls) - 1)
    assert (last, is_whole) == ("book_berth", False)
    assert summary(deltas)[1].endswith("Tro")


def test_escapes_are_sent_as_the_blocking_call_has_them():
    arguments = r'{"port":"\u00e5\ud83d\ude00\/\u0001' + '\n"  ,"crew":[ 1e5,{ } ]}'
    ((_, sent, _),) = streamed_calls(deltas_of(parser("qwen"), f"{HEAD}{arguments}}}</tool_call>"))
    assert sent == '{"port": "å😀/\\u0001\\n", "crew": [1e5, {}]}'
    assert json.loads(sent) == json.loads(arguments, strict=False)


def test_a_list_that_turns_out_to_be_text_is_sent_again():
    text = "<tool_call>\n<function=book_berth>\n<parameter=crew>\n[Ada]\n</parameter>\n</function>\n</tool_call>"
    calls = streamed_calls(deltas_of(parser("qwen-xml"), text))
    assert calls == [("book_berth", '{"crew": [', False), ("book_berth", '{"crew": "[Ada]"}', True)]


@pytest.mark.parametrize(
    "prompt, text",
    [
        ("<think>", HEAD + '{"port": "Oslo"}}</tool_call>'),
        ("<|im_start|>assistant\n" + HEAD + '{"po', 'rt": "Oslo"}}</tool_call>'),
        ("", '<tool_call>{"arguments": {"port": "Oslo"}, "name": "book_berth"}</tool_call>'),
    ],
    ids=["in a thought", "begun by the prompt", "named last"],
)
def test_a_call_that_cannot_stream_comes_whole_in_the_same_form(prompt, text):
    call = ToolCall("book_berth", '{"port": "Oslo"}')
    expected = [Delta(call_name=call.name), Delta(arguments=call.arguments), Delta(call=call)]
    assert deltas_of(parser("qwen", prompt=prompt), text) == expected


@pytest.mark.parametrize(
    "name, text",
    [
        ("qwen", r'<tool_call>{"name": "patch", "arguments": {"input": "- \"old\"\n+ new"}}</tool_call>'),
        ("glm 4.7", '<tool_call>patch<arg_key>input</arg_key><arg_value>- "old"\n+ new</arg_value></tool_call>'),
        ("gemma-4", '<|tool_call>call:patch{input:<|"|>- "old"\n+ new<|"|>}<tool_call|>'),
    ],
)
def test_a_custom_tools_input_is_plain_text(name, text):
    assert parser(name, [PATCH]).feed(text[: text.index("ew")])[1:] == [Delta(arguments='- "old"\n+ n')]
    for renamed in (text, text.replace("input", "patch")):
        assert streamed_calls(deltas_of(parser(name, [PATCH]), renamed)) == [("patch", '- "old"\n+ new', True)]


@pytest.mark.parametrize("name", ["qwen", "qwen-xml", "gemma-4"])
def test_a_call_of_a_tool_that_is_not_allowed_is_text(name):
    deltas = deltas_of(parser(name, allowed={"read-tide"}), write(TEMPLATES[name], "two calls").reply)
    assert streamed_calls(deltas) == [("read-tide", "{}", True)]
    assert "Tromsø" in summary(deltas)[1]
