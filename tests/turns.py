"""Lets a chat template write an assistant's turn, and checks that the turn is read back as it was given."""

import json
import random
import re
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from jinja2.exceptions import SecurityError, TemplateError

from router.text.replies.formats import ReplyFormat
from router.text.replies.grammar import Grammars
from tests.conversations import prompt_of, tool, vocabulary_for
from tests.dialects import byte_tokenizer, deltas_of, detokenise, streamed_calls, summary

BERTH = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "Where."},
        "pier": {"type": "string"},
        "hull": {"type": "integer"},
        "draught": {"type": "number"},
        "power": {"type": "boolean"},
        "side": {"enum": ["port", "starboard", "1"]},
        "crew": {"type": "array", "items": {"$ref": "#/$defs/sailor"}},
        "pilot": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "extras": {"description": "Anything."},
    },
    "required": ["port"],
    "$defs": {"sailor": {"type": "object", "properties": {"name": {"type": "string"}, "cook": {"type": "boolean"}}}},
}
TOOLS = [
    tool("book_berth", description="Books a berth.", parameters=BERTH),
    tool("read-tide", description="Tells the tide.", parameters={"type": "object", "properties": {}}),
]
SIMPLE = ("book_berth", {"port": "Tromsø"})
BARE = ("read-tide", {})
RICH = (
    "book_berth",
    {
        "port": 'The "old" quay,\n  a < b \\ 上海',
        "pier": "12",
        "hull": 9007199254740993,
        "draught": -2.5,
        "power": True,
        "side": "1",
        "crew": [{"name": "O'Neil", "cook": False}],
        "pilot": None,
        "extras": {"ropes": [1, 2]},
    },
)
QUOTING = ("book_berth", {"port": "End a call with </tool_call> or </invoke>, then ```.", "pier": "true"})
REASONING = "The tide is low.\nSo I ask."
TEXT = "Let me look."


class Turn(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()


TURNS = {
    "answer": Turn(text=TEXT),
    "reasoned answer": Turn(REASONING, TEXT),
    "call": Turn(calls=(SIMPLE,)),
    "call without arguments": Turn(calls=(BARE,)),
    "reasoned call of every type": Turn(REASONING, calls=(RICH,)),
    "text and call": Turn(text=TEXT, calls=(SIMPLE,)),
    "reasoning, text and two calls": Turn(REASONING, TEXT, (RICH, BARE)),
    "two calls": Turn(calls=(BARE, SIMPLE)),
    "markup in a string": Turn(calls=(QUOTING,)),
}
# A grammar admits no text beside calls, and markup in a string only in ordinary tokens.
FORCED_TURNS = ["call", "call without arguments", "reasoned call of every type", "two calls"]

ASK = {"role": "user", "content": "Moor us."}
# What the publishers' vocabularies have as single tokens.
TOKEN = re.compile(
    r"<\|(?:role|message)_sep\|>\n+|<[|｜][^<>\s]+[|｜]>|\[/?[A-Z_]{4,}\]|\[e~\[|</s>"
    r"|</?(?:think|(?:minimax:)?tool_calls?|tool_sep|arg_key|arg_value|TOOLCALL)(?::\w+)?>"
    r"|<\|(?:turn|channel|tool_call)>|<(?:channel|tool_call)\|>|\]<\]minimax\[>\[|</?mm:think>|｜DSML｜"
)
END_OF_TURN = re.compile(
    r"<\|(?:im_end|end_of_text|eot_id|call|calls|return)\|>|<｜end▁of▁sentence｜>|<｜hy_eos[:\w]*｜>|\[e~\[|</s>"
    r"|<turn\|>|<\|tool_response>|</assistant>|<\|role_end\|>|<\|message_sep\|>\n\n\Z"
)


class Written(NamedTuple):
    prompt: str
    reply: str
    end: str  # the token that ends it, if the template writes one
    turn: Turn  # what the template had a place for


_vocabulary = cache(vocabulary_for)


def _render(source, messages, add_generation_prompt):
    vocabulary = _vocabulary(source)
    options = dict(tools=TOOLS, add_generation_prompt=add_generation_prompt)
    try:
        return vocabulary.tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except SecurityError:  # it changes a list, which only the router's rendering allows
        return prompt_of(vocabulary, [_with_json_arguments(message) for message in messages], **options)
    except TypeError:  # it joins the arguments as a string
        messages = [_with_json_arguments(message) for message in messages]
        return vocabulary.tokenizer.apply_chat_template(messages, tokenize=False, **options)


def _with_json_arguments(message):
    def spell(call):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(spell, message["tool_calls"]))} if "tool_calls" in message else message


def _message(source, turn):
    message = {"role": "assistant", "content": turn.text}
    if turn.reasoning:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    if turn.calls and "<|channel|>" in source:
        message["content"] = ""  # gpt-oss would show it as reasoning
    call_id = ReplyFormat.of(_vocabulary(source).tokenizer, "").call_id
    for index, (name, arguments) in enumerate(turn.calls):
        call = {"id": call_id(name, index), "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)
    return message


@cache
def write(source, case):
    turn = TURNS[case]
    prompt = _render(source, [ASK], add_generation_prompt=True)
    try:
        whole = _render(source, [ASK, _message(source, turn)], add_generation_prompt=False)
    except TemplateError as error:
        assert "single" in str(error)
        whole = _render(source, [ASK, _message(source, turn._replace(calls=turn.calls[:1]))], False)
    if not whole.startswith(prompt):  # only the prompt has a thought, or has an empty one
        prompt = prompt[: max(prompt.rfind(opening) for opening in ("<think", "<|channel>"))]
    if whole.startswith(prompt + "</think>") and not prompt.endswith("<think>"):  # as with thinking turned off
        prompt += "</think>"
    assert whole.startswith(prompt)
    reply = whole[len(prompt) :]
    end = END_OF_TURN.search(reply)
    reply = reply[: end.start()] if end else reply
    shown = Turn(
        reasoning=turn.reasoning if turn.reasoning in reply else "",
        text=turn.text if turn.text in reply else "",
        calls=tuple((name, _as_shown(arguments, reply)) for name, arguments in turn.calls if name in reply),
    )
    return Written(prompt, reply, end.group() if end else "", shown)


def _as_shown(arguments, reply):
    """MiniMax M3's template leaves out an argument that is null."""
    return {key: value for key, value in arguments.items() if value is not None or key in reply}


def containers_as_json(reply):
    """MiniMax M3 writes lists and objects as elements, and its grammar forces JSON for them."""
    for key in ("crew", "extras"):
        inside = rf"(?<=\[<{key}>).*(?=\]<\]minimax\[>\[</{key}>)"
        reply = re.sub(inside, json.dumps(RICH[1][key]), reply)
    return reply


class Model:
    """A template with a vocabulary in which its markup is special tokens or, for a fine-tune, ordinary text."""

    def __init__(self, source, has_tokens):
        self.source = source
        turns = [write(source, case) for case in TURNS]
        tokens = {token for each in turns for token in TOKEN.findall(each.prompt[-60:] + each.reply)}
        ends = {each.end for each in turns} - {""}
        self.tokenizer = byte_tokenizer(sorted(ends | tokens if has_tokens else ends), source)
        self.format = ReplyFormat.of(self.tokenizer, "")
        self.eos = self.tokenizer.convert_tokens_to_ids(["<|stop|>", *sorted(ends - tokens)])
        self.grammars = Grammars(self.tokenizer, len(self.tokenizer), self.eos, self.format)

    def check_reading(self, case):
        prompt, reply, end, turn = write(self.source, case)
        if case != "markup in a string":  # which the model writes in ordinary tokens
            reply = detokenise(self.tokenizer, self.format, self.tokenizer.encode(reply + end))
        self._check(prompt, reply, turn, forced=False)

    def check_forcing(self, case, respell=str):
        """respell: from how the template shows a past call to how the model writes one."""
        prompt, reply, _, turn = write(self.source, case)
        tokens = self.tokenizer.encode(respell(reply))
        named = {"type": "function", "function": {"name": turn.calls[0][0]}}
        for choice in ["required", named] if len(turn.calls) == 1 else ["required"]:
            constraint = self.grammars.compile(
                schema=None, tools=TOOLS, tool_choice=choice, parallel=True, prompt_tail=prompt[-200:]
            )
            for at, token in enumerate([*tokens, self.eos[0]]):
                assert constraint.mask()[token // 32] >> token % 32 & 1, self.tokenizer.decode(tokens[: at + 1])
                constraint.advance(token)
        self._check(prompt, detokenise(self.tokenizer, self.format, tokens), turn, forced=True)

    def _check(self, prompt, reply, turn, forced):
        draw = random.Random(0)
        cuts = [0, *sorted(draw.randrange(len(reply) + 1) for _ in range(len(reply) // 4)), len(reply)]
        blocking = deltas_of(self.format.parser(prompt[-200:], TOOLS, forced), [reply])
        reasoning, text, calls = summary(blocking)
        assert (reasoning, text.strip()) == (turn.reasoning, turn.text)
        assert json.dumps(calls, sort_keys=True) == json.dumps(turn.calls, sort_keys=True)  # in Python, True equals 1
        for pieces in (reply, [reply[start:end] for start, end in pairwise(cuts)]):
            streamed = deltas_of(self.format.parser(prompt[-200:], TOOLS, forced, stream_calls=True), pieces)
            assert summary(streamed) == (reasoning, text, calls)
            assert streamed_calls(streamed) == [(*delta.call, True) for delta in blocking if delta.call]


model_of = cache(Model)
