"""How each model family writes reasoning and tool calls, as fields of transformers' response templates.

No pattern may end in an optional part: the parser would commit to the shorter match before the rest arrives.
"""

from collections.abc import Container
from typing import Any, NamedTuple

Field = dict[str, Any]


class Spelling(NamedTuple):
    """The literal text around calls that a grammar forces. Their arguments are always JSON."""

    begin: str
    before_name: str
    after_name: str
    after_arguments: str
    between: str | None  # None: one call per reply
    end: str


class Thought(NamedTuple):
    """The literal text around reasoning, for a grammar."""

    open: str = "<think>"
    close: str = "</think>"
    resume: str = ""  # starts the message after it
    answer: str = ""  # stands before an answer


class Family(NamedTuple):
    name: str | None
    fields: dict[str, Field]  # those whose name starts with "tool_calls" hold calls
    spelling: Spelling
    thought: Thought = Thought()


NAME = r"""[^\s<>{}\[\]"\\]{1,128}"""
# Bounded, so that text which only looks like the start of a marker is not held back for long.
GAP = r"\s{0,8}"
NAMED = f"(?P<name>{NAME})"
CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
# One list for all, since a fine-tune may mix one family's turns with another's calls.
TURN_STARTS = [
    "<|im_start|>assistant\n",
    "<|end_of_role|>",
    "<｜Assistant｜>",
    "<｜tool▁output▁end｜>",
    "<｜tool▁outputs▁end｜>",
    "<|assistant|>",
    "<|start|>assistant",
    "[/INST]",
    "[/TOOL_RESULTS]",
    "<|im_middle|>",
    "]~b]ai\n",
]
# Only at the start of a reply: later on, the tag is something the model talks about.
THINK = {"reasoning_content": {"open_pattern": rf"\A{GAP}<think>", "close": ["\n</think>", "</think>"]}}


def _json_call(opening: str, closing: str) -> Field:
    return {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": CALL}


def _tagged_call(opening: str, closing: str, argument: str) -> Field:
    return _json_call(opening, closing) | {"content": "xml-inline", "content_args": {"tag_pattern": argument}}


def _in_section(section: tuple[str, str], begin: str, head: str, end: str) -> tuple[str, str]:
    """The delimiters of a call in a section: the first call takes the section's start, and the last its end."""
    return f"(?:{section[0]}{GAP})?{begin}{head}", rf"{end}{GAP}(?:{section[1]}|(?={begin})|\Z)"


def _listed(marker: str) -> Spelling:
    return Spelling(marker + "[", '{"name": "', '", "arguments": ', "}", ", ", "]")


PLAIN = Family(None, {}, _listed(""))
THINKER = Family("think", THINK, PLAIN.spelling)

QWEN = Family(
    "qwen",
    THINK | {"tool_calls": {"open_pattern": rf"<tool_call>(?={GAP}\{{)", "close": "</tool_call>", "content": "json"}},
    Spelling("", '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n", ""),
)


def _tagged_family(name: str, call: Field) -> Family:
    """A schema cannot be enforced on tagged arguments, so these families are forced into Qwen's JSON, and read both."""
    return Family(name, QWEN.fields | {"tool_calls_tagged": call}, QWEN.spelling)


QWEN_XML = _tagged_family(
    "qwen-xml",
    _tagged_call(
        f"<tool_call>{GAP}<function={NAMED}>",
        f"</function>{GAP}</tool_call>",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",  # further whitespace is the value's own
    ),
)
GLM = _tagged_family(
    "glm",
    _tagged_call(
        f"<tool_call>{GAP}{NAMED}(?={GAP}(?:<arg_key>|</tool_call>))",
        "</tool_call>",
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
)
MINIMAX = _tagged_family(
    "minimax",
    _tagged_call(
        *_in_section(("<minimax:tool_call>", "</minimax:tool_call>"), "<invoke name=", f'"{NAMED}">', "</invoke>"),
        r'<parameter name="(?P<key>[^"]+)">(?P<value>.*?)</parameter>',
    ),
)

# Granite 3.1 also spells its marker out, without the bars.
GRANITE = Family(
    "granite",
    THINK
    | {
        "tool_calls": {"open_pattern": rf"<\|tool_call\|>|<tool_call>(?={GAP}\[)", "content": "json"},
        "response": {"open_pattern": rf"(?<=</think>{GAP})<response>", "close": "</response>"},
    },
    _listed("<|tool_call|>"),
)
MISTRAL = Family(
    "mistral", THINK | {"tool_calls": {"open": "[TOOL_CALLS]", "content": "json"}}, _listed("[TOOL_CALLS] ")
)


def _deepseek(name: str, before_name: str, after_name: str, after_arguments: str, between: str) -> Family:
    section, begin, end = (
        ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        "<｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜>",
    )
    head, foot = before_name + NAMED + after_name, after_arguments.strip() + GAP + end
    spelling = Spelling(section[0], begin + before_name, after_name, after_arguments + end, between, section[1])
    return Family(name, THINK | {"tool_calls": _json_call(*_in_section(section, begin, head, foot))}, spelling)


DEEPSEEK_V3 = _deepseek("deepseek-v3", "function<｜tool▁sep｜>", "\n```json\n", "\n```", "\n")
DEEPSEEK_V31 = _deepseek("deepseek-v3.1", "", "<｜tool▁sep｜>", "", "")

_KIMI_CALL = _in_section(
    (r"<\|tool_calls_section_begin\|>", r"<\|tool_calls_section_end\|>"),
    r"<\|tool_call_begin\|>",
    rf"{GAP}(?:functions\.)?{NAMED}:\d{{1,6}}{GAP}<\|tool_call_argument_begin\|>",
    r"<\|tool_call_end\|>",
)
KIMI = Family(
    "kimi-k2",
    THINK | {"tool_calls": _json_call(*_KIMI_CALL)},
    Spelling(
        begin="<|tool_calls_section_begin|>",
        before_name="<|tool_call_begin|>functions.",
        after_name=":0<|tool_call_argument_begin|>",
        after_arguments="<|tool_call_end|>",
        between="",
        end="<|tool_calls_section_end|>",
    ),
)

_START = r"(?:<\|start\|>assistant)?"
_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
_RECIPIENT = rf" to=functions\.{NAMED}"  # stands before or after the channel
_MESSAGE = r" ?(?:<\|constrain\|> ?)?(?:json)?<\|message\|>"
_PREAMBLE = r"commentary<\|message\|>"  # with no recipient, commentary is meant for the user
_END = r"<\|end\|>|<\|return\|>|<\|call\|>"
HARMONY = Family(
    "harmony",
    {
        "reasoning_content": {"open_pattern": rf"{_START}<\|channel\|>analysis<\|message\|>", "close_pattern": _END},
        "final": {"open_pattern": rf"{_START}<\|channel\|>(?:final{_MESSAGE}|{_PREAMBLE})", "close_pattern": _END},
        "tool_calls": _json_call(f"{_START}(?:{_CHANNEL}{_RECIPIENT}|{_RECIPIENT}{_CHANNEL}){_MESSAGE}", _END),
    },
    Spelling("", "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "", None, ""),
    Thought("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"),
)

# The first sign found decides, so the more specific ones come first.
SIGNS = [
    ("<|channel|>", HARMONY),
    ("<｜tool▁calls▁begin｜>", DEEPSEEK_V31),
    ("<|tool_calls_section_begin|>", KIMI),
    ("<minimax:tool_call>", MINIMAX),
    ("<arg_key>", GLM),
    ("<function=", QWEN_XML),
    ("<|tool_call|>", GRANITE),
    ("[TOOL_CALLS]", MISTRAL),
    ("<tool_call>", QWEN),
]


def recognise(chat_template: str, added_tokens: Container[str], model_type: str) -> Family:
    """The chat template outranks the vocabulary and the model type, which a fine-tune inherits from its base."""
    for sign, family in SIGNS:
        if sign in chat_template and (family is not QWEN_XML or "<tool_call>" in chat_template):
            return DEEPSEEK_V3 if family is DEEPSEEK_V31 and "```json" in chat_template else family
    for sign, family in SIGNS:
        if sign in added_tokens:
            return QWEN_XML if family is QWEN and model_type.startswith("qwen3_5") else family
    return THINKER if "</think>" in chat_template or "</think>" in added_tokens else PLAIN
