"""How each model family writes reasoning and tool calls, and how to tell the family.

Patterns spell each special token out in one piece: that is how the detokeniser learns to keep it.
"""

import re
from collections.abc import Collection

from router.text.replies.markup import (
    GAP,
    ID,
    KEY,
    MINIMAX_PREFIX,
    NAME,
    NAMED,
    REPLY_END,
    CallSyntax,
    Delimiters,
    Markup,
    Spelling,
    Tags,
    TagSpelling,
    Thought,
)

__all__ = ["KIMI", "NAME", "SOLAR", "TURN_STARTS", "recognise"]

# One list for all, since a fine-tune may mix one family's turns with another's calls.
TURN_STARTS = [
    "<|im_start|>assistant\n",
    "<|end_of_role|>",
    "<｜Assistant｜>",
    "<｜tool▁output▁end｜>",
    "<｜tool▁outputs▁end｜>",
    "</function_results>",
    "<|assistant|>",
    "<|start|>assistant",
    "<|begin|>assistant",
    "[/INST]",
    "[/TOOL_RESULTS]",
    "<|im_middle|>",
    "]~b]ai\n",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "assistant<|role_sep|>\n",
    "<｜hy_Assistant｜>",
    "<｜hy_Assistant:opensource｜>",
    "<|response|>",
    "<|turn>model\n",
    "<tool_response|>",
    "<turn|>\n",  # Gemma 4's template opens no new turn after a result whose call had text beside it
]


def _reasoning(thought: Thought) -> Delimiters:
    """A reply that starts with the closing tag has an empty thought."""
    closing = re.escape(thought.close)
    return Delimiters(open=f"{re.escape(thought.open)}|(?={closing})", close=rf"\n?{closing}")


def _family(name: str, calls: list[CallSyntax], spelling: Spelling, thought: Thought | None = None) -> Markup:
    thought = thought or Thought()
    return Markup(name=name, calls=tuple(calls), spelling=spelling, thought=thought, reasoning=_reasoning(thought))


def _listed(marker: str, end: str = "") -> Spelling:
    return Spelling(
        begin=marker + "[",
        before_name='{"name": "',
        after_name='", "arguments": ',
        after_arguments="}",
        between=", ",
        end="]" + end,
    )


def _either_or_both(first: str, second: str) -> str:
    """Two markers in a row, of which models drop one at times."""
    return f"(?:{first}(?:{GAP}{second})?|{second})"


PLAIN = Markup(name=None, calls=(), spelling=_listed(""))
THINKER = _family("think", [], PLAIN.spelling)

# Calls that are JSON objects with a name and arguments.

_JSON_FOLLOWS = rf"(?={GAP}[\[{{])"
_OBJECT = rf'\{{{GAP}(?:"type":{GAP}"function",{GAP})?"name"{GAP}:{GAP}"(?P<hint>{NAME})"'
_BARE_LIST = CallSyntax(rf"(?=\[{GAP}{_OBJECT})", anywhere=False)
_QWEN_END = f"</tool_call>(?:{GAP}</tool_call>)?"
_QWEN_CALLS = [
    CallSyntax(f"(?P<sure><tool_call>){_JSON_FOLLOWS}", _QWEN_END),
    CallSyntax(f"(?={_OBJECT})", _QWEN_END, needs_foot=True),
]
QWEN = _family(
    "qwen",
    _QWEN_CALLS,
    Spelling(
        begin="",
        before_name='<tool_call>\n{"name": "',
        after_name='", "arguments": ',
        after_arguments="}\n</tool_call>",
        between="\n",
        end="",
    ),
)

GRANITE = _family(
    "granite",
    # Granite 3.1 also spells its marker out, without the bars.
    [CallSyntax(rf"(?P<sure><\|tool_call\|>){_JSON_FOLLOWS}"), _QWEN_CALLS[0], _BARE_LIST],
    _listed("<|tool_call|>"),
)._replace(answer=Delimiters("<response>", f"</response>(?={GAP}{REPLY_END})"))

LLAMA = _family(
    "llama",
    [CallSyntax(rf"(?P<sure><\|python_tag\|>){_JSON_FOLLOWS}", ";"), CallSyntax(f"(?={_OBJECT})", ";", anywhere=False)],
    # The tag tells a forced call from an answer in JSON. The template takes one call per message.
    Spelling(
        begin="<|python_tag|>",
        before_name='{"name": "',
        after_name='", "parameters": ',
        after_arguments="}",
        between=None,
        end="",
    ),
)._replace(noise=r"<\|python_tag\|>")

NEMOTRON = _family(
    "nemotron",
    [CallSyntax(f"(?P<sure><TOOLCALL>){_JSON_FOLLOWS}", "</TOOLCALL>"), _BARE_LIST._replace(foot="</TOOLCALL>")],
    _listed("<TOOLCALL>", "</TOOLCALL>"),
)


def _gigachat(name: str, begin: str) -> Markup:
    role = r"function call<\|role_sep\|>"
    calls = [
        CallSyntax(rf"(?P<sure><\|function_call\|>|<\|message_sep\|>{GAP}{role})"),
        CallSyntax(f"(?P<sure>{role})", anywhere=False),
    ]
    spelling = Spelling(
        begin=begin, before_name='{"name": "', after_name='", "arguments": ', after_arguments="}", between=None, end=""
    )
    return _family(name, calls, spelling)._replace(noise=r"<\|message_sep\|>\n{0,2}")


GIGACHAT_3 = _gigachat("gigachat-3", "<|message_sep|>\n\nfunction call<|role_sep|>\n")
GIGACHAT_31 = _gigachat("gigachat-3.1", "<|function_call|>")

# Calls whose name stands in the markup, before arguments in JSON.

_MISTRAL_ID = r"(?:\[CALL_ID\]\w{0,32})?"
_MISTRAL_CALLS = [
    CallSyntax(rf"(?P<sure>\[TOOL_CALLS\]){GAP}{NAMED}{_MISTRAL_ID}{GAP}(?:\[ARGS\]|(?=\{{))"),
    CallSyntax(rf"(?P<sure>\[TOOL_CALLS\]){_JSON_FOLLOWS}"),
    CallSyntax(rf"{NAMED}{_MISTRAL_ID}\[ARGS\]", anywhere=False),
    _BARE_LIST,
]
MISTRAL = _family("mistral", _MISTRAL_CALLS, _listed("[TOOL_CALLS] "))
MISTRAL_V11 = _family(
    "mistral-v11",
    _MISTRAL_CALLS,
    Spelling(
        begin="",
        before_name="[TOOL_CALLS]",
        after_name=f"[CALL_ID]{ID}[ARGS]",
        after_arguments="",
        between="",
        end="",
        id_pattern="[A-Za-z0-9]{9}",
    ),
)
MISTRAL_V13 = _family(
    "mistral-v13",
    _MISTRAL_CALLS,
    Spelling(begin="", before_name="[TOOL_CALLS]", after_name="[ARGS]", after_arguments="", between="", end=""),
)
_MAGISTRAL_THOUGHT = Thought("[THINK]", "[/THINK]")


def _deepseek(name: str, before_name: str, after_name: str, after_arguments: str, between: str) -> Markup:
    """V3 and V3.1 share their tokens, and each is read in both forms."""
    section = "<｜tool▁calls▁begin｜>"
    begin = "<｜tool▁call▁begin｜>"
    end = "<｜tool▁call▁end｜>"
    section_end = "<｜tool▁calls▁end｜>"
    named = f"(?:function<｜tool▁sep｜>{NAMED}|{NAMED}{GAP}<｜tool▁sep｜>)"
    call = CallSyntax(
        head=f"(?P<sure>{_either_or_both(section, begin)}){GAP}{named}(?:{GAP}```(?:json)?)?",
        foot=f"(?:```{GAP})?{_either_or_both(end, section_end)}|```(?={GAP}{REPLY_END})",
    )
    spelling = Spelling(
        begin=section,
        before_name=begin + before_name,
        after_name=after_name,
        after_arguments=after_arguments + end,
        between=between,
        end=section_end,
    )
    return _family(name, [call], spelling)


DEEPSEEK_V3 = _deepseek(
    name="deepseek-v3",
    before_name="function<｜tool▁sep｜>",
    after_name="\n```json\n",
    after_arguments="\n```",
    between="\n",
)
DEEPSEEK_V31 = _deepseek(
    name="deepseek-v3.1", before_name="", after_name="<｜tool▁sep｜>", after_arguments="", between=""
)

_KIMI_BEGIN = _either_or_both(
    r"(?:<\|tool_calls_section_begin\|>|<\|tool_call_section_begin\|>)", r"<\|tool_call_begin\|>"
)
_KIMI_END = _either_or_both(r"<\|tool_call_end\|>", r"(?:<\|tool_calls_section_end\|>|<\|tool_call_section_end\|>)")
# The name is part of the id. An id of another form, copied from a client's history, may hold no name at all.
_KIMI_ID = rf"(?P<sure>functions\.)?(?P<name>{NAME}?)(?P<sure>:\d{{1,6}})?"
KIMI = _family(
    "kimi-k2",
    [CallSyntax(rf"{_KIMI_BEGIN}{GAP}{_KIMI_ID}{GAP}<\|tool_call_argument_begin\|>", _KIMI_END)],
    Spelling(
        begin="<|tool_calls_section_begin|>",
        before_name="<|tool_call_begin|>functions.",
        after_name=f":{ID}<|tool_call_argument_begin|>",
        after_arguments="<|tool_call_end|>",
        between="",
        end="<|tool_calls_section_end|>",
        id_pattern="[0-9]{1,6}",
    ),
)

# Calls whose arguments are text in tags. JSON in their place is read too.


def _tagged(opening: str, named: str, foot: str, tags: Tags) -> CallSyntax:
    """A head counts only before arguments or the foot, so a mere mention of it is text."""
    argument = tags.open.partition("(?P<key>")[0]
    return CallSyntax(rf"{opening}{named}(?={GAP}(?:{argument}|{foot}|\{{))", foot, tags)


_KEY = r"""(?P<key>[^<>\n"]{1,128})"""

QWEN_XML = _family(
    "qwen-xml",
    [
        _tagged(
            opening=f"(?P<sure><tool_call>{GAP})?",
            named=f"<function={NAMED}>",
            foot=_either_or_both("</function>", _QWEN_END),
            tags=Tags(
                open=f"<parameter={_KEY}>",
                close="</parameter>",
                next_call="<tool_call>|<function=",
                padded=True,
                python=True,
            ),
        ),
        *_QWEN_CALLS,
    ],
    Spelling(
        begin="",
        before_name="<tool_call>\n<function=",
        after_name=">\n",
        after_arguments="</function>\n</tool_call>",
        between="\n",
        end="",
        tags=TagSpelling(before_key="<parameter=", after_key=">\n", close="\n</parameter>", after="\n", python=True),
    ),
)


def _glm(gap: str) -> Markup:
    """GLM 4.5 and 4.6 start a new line after each tag, and later ones do not. Each is read in both forms."""
    tags = Tags(open=f"<arg_key>{_KEY}</arg_key>{GAP}<arg_value>", close="</arg_value>", next_call="<tool_call>")
    calls = [
        _tagged(opening=f"(?P<sure><tool_call>){GAP}", named=NAMED, foot=_QWEN_END, tags=tags),
        _tagged(opening="", named=NAMED, foot=_QWEN_END, tags=tags)._replace(anywhere=False),
        *_QWEN_CALLS,
    ]
    argument = TagSpelling(
        before_key="<arg_key>", after_key=f"</arg_key>{gap}<arg_value>", close="</arg_value>", after=gap
    )
    return _family(
        "glm",
        calls,
        Spelling(
            begin="",
            before_name="<tool_call>",
            after_name=gap,
            after_arguments="</tool_call>",
            between=gap,
            end="",
            tags=argument,
        ),
    )


GLM_45 = _glm("\n")
GLM_47 = _glm("")

MINIMAX = _family(
    "minimax",
    [
        _tagged(
            opening=f"(?P<sure><minimax:tool_call>{GAP})?",
            named=f'<invoke name="?{NAMED}"?>',
            foot=_either_or_both("</invoke>", "</minimax:tool_call>"),
            tags=Tags(
                open=f'<parameter name="?{_KEY}"?>', close="</parameter>", next_call="<minimax:tool_call>|<invoke "
            ),
        ),
        *_QWEN_CALLS,
    ],
    Spelling(
        begin="<minimax:tool_call>\n",
        before_name='<invoke name="',
        after_name='">\n',
        after_arguments="</invoke>\n",
        between="",
        end="</minimax:tool_call>",
        tags=TagSpelling(before_key='<parameter name="', after_key='">', close="</parameter>", after="\n"),
    ),
)


def _dsml(name: str, section: str) -> Markup:
    """DeepSeek V3.2 and V4 differ in the name of the section, and each is read in both forms."""
    any_section = "｜DSML｜(?:function_calls|tool_calls)>"
    call = _tagged(
        opening=f"(?P<sure><{any_section}{GAP})?",
        named=f'<｜DSML｜invoke name="{NAMED}">',
        foot=_either_or_both("</｜DSML｜invoke>", f"</{any_section}"),
        tags=Tags(
            open=f'<｜DSML｜parameter name="{_KEY}"(?: string="(?P<string>true|false)")?>',
            close="</｜DSML｜parameter>",
            next_call=f"<{any_section}|<｜DSML｜invoke",
        ),
    )
    argument = TagSpelling(
        before_key='<｜DSML｜parameter name="',
        after_key='" string="true">',
        after_json_key='" string="false">',
        close="</｜DSML｜parameter>",
        after="\n",
    )
    spelling = Spelling(
        begin=f"<｜DSML｜{section}>\n",
        before_name='<｜DSML｜invoke name="',
        after_name='">\n',
        after_arguments="</｜DSML｜invoke>\n",
        between="",
        end=f"</｜DSML｜{section}>",
        tags=argument,
    )
    return _family(name, [call], spelling)


DEEPSEEK_V32 = _dsml("deepseek-v3.2", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek-v4", "tool_calls")


def _hy3(suffix: str) -> Markup:
    """A release of Hy3 may put a suffix in every tag, as in `<think:opensource>`."""
    section = f"<tool_calls{suffix}>"
    begin = f"<tool_call{suffix}>"
    separator = f"<tool_sep{suffix}>"
    end = f"</tool_call{suffix}>"
    section_end = f"</tool_calls{suffix}>"
    call = _tagged(
        opening=f"(?P<sure>{_either_or_both(section, begin)}){GAP}",
        named=f"{NAMED}(?:{GAP}{separator})?",
        foot=_either_or_both(end, section_end),
        tags=Tags(
            open=f"<arg_key{suffix}>{_KEY}</arg_key{suffix}>{GAP}<arg_value{suffix}>",
            close=f"</arg_value{suffix}>",
            next_call=f"{section}|{begin}",
        ),
    )
    argument = TagSpelling(
        before_key=f"<arg_key{suffix}>",
        after_key=f"</arg_key{suffix}>\n<arg_value{suffix}>",
        close=f"</arg_value{suffix}>",
        after="\n",
    )
    spelling = Spelling(
        begin=section + "\n",
        before_name=begin,
        after_name=separator + "\n",
        after_arguments=end + "\n",
        between="",
        end=section_end,
        tags=argument,
    )
    return _family("hy3", [call], spelling, Thought(f"<think{suffix}>", f"</think{suffix}>"))


# Calls whose arguments have a notation of their own.

_GEMMA_TURN = r"<\|turn>model\n"
GEMMA_4 = Markup(
    name="gemma-4",
    calls=(
        CallSyntax(
            head=rf"(?P<sure><\|tool_call>){GAP}(?:call:)?{NAMED}(?={GAP}\{{)",
            foot=rf"<tool_call\|>|(?=<\|tool_call>)|{REPLY_END}",
            notation="object",
        ),
    ),
    spelling=Spelling(
        begin="",
        before_name="<|tool_call>call:",
        after_name="",
        after_arguments="<tool_call|>",
        between="",
        end="",
        notation="object",
    ),
    thought=Thought(open="<|channel>thought\n", close="<channel|>"),
    reasoning=Delimiters(open=rf"(?:{_GEMMA_TURN})?<\|channel>thought\n?|(?=<channel\|>)", close=r"\n?<channel\|>"),
    noise=_GEMMA_TURN,
)

_LFM_START = r"(?P<sure><\|tool_call_start\|>)"
_LFM_END = r"<\|tool_call_end\|>"
_LFM_NAME = r"[\w.:/-]{1,128}"
_LFM_NAMED = rf"(?P<name>{_LFM_NAME})(?=\()"
_LFM_FOOT = rf"(?:\]{GAP})?{_LFM_END}|\](?={GAP}{REPLY_END})|(?=,{GAP}{_LFM_NAME}\()"
LFM_2 = _family(
    "lfm-2",
    [
        CallSyntax(rf"{_LFM_START}{GAP}(?:\[{GAP})?{_LFM_NAMED}", _LFM_FOOT, notation="keywords"),
        CallSyntax(rf"[\[,]{GAP}{_LFM_NAMED}", _LFM_FOOT, anywhere=False, notation="keywords"),
        CallSyntax(rf"{_LFM_START}(?={GAP}(?:\[{GAP})?\{{)", _LFM_END),  # a system prompt may ask for JSON
    ],
    Spelling(
        begin="<|tool_call_start|>[",
        before_name="",
        after_name="",
        after_arguments="",
        between=", ",
        end="]<|tool_call_end|>",
        notation="keywords",
    ),
)

_M3 = re.escape(MINIMAX_PREFIX)
MINIMAX_M3 = _family(
    "minimax-m3",
    [
        CallSyntax(
            head=f'(?P<sure>{_M3}<tool_call>{GAP})?{_M3}<invoke name="{NAMED}">',
            foot=_either_or_both(f"{_M3}</invoke>", f"{_M3}</tool_call>"),
            notation="elements",
        )
    ],
    Spelling(
        begin=f"{MINIMAX_PREFIX}<tool_call>\n",
        before_name=f'{MINIMAX_PREFIX}<invoke name="',
        after_name='">',
        after_arguments=f"{MINIMAX_PREFIX}</invoke>\n",
        between="",
        end=f"{MINIMAX_PREFIX}</tool_call>",
        tags=TagSpelling(before_key=f"{MINIMAX_PREFIX}<", after_key=">", close=MINIMAX_PREFIX, after=f"</{KEY}>"),
        notation="elements",
    ),
    Thought("<mm:think>", "</mm:think>", skipped_by_close=True),
)

# Replies that are a series of messages, each with a header.

_START = r"<\|start\|>assistant"
_CHANNEL = r"<\|channel\|>"
_END = r"(?:<\|end\|>|<\|return\|>|<\|call\|>)"
# gpt-oss varies its headers: it repeats the channel, and names a content type with or without <|constrain|>.
_WORDS = r"[^<\n=]{0,40}(?:=(?:assistant|user) ?)?"
_MORE = rf"{_WORDS}(?:(?:{_CHANNEL}|<\|constrain\|>){_WORDS}){{0,3}}"
_MESSAGE = rf"{_MORE}<\|message\|>"
_RECIPIENT = rf"to=(?P<sure>functions\.)?(?!(?:assistant|user)[ <]){NAMED}"  # before or after the channel
HARMONY = Markup(
    name="harmony",
    calls=(CallSyntax(f"(?:{_START})?(?:{_CHANNEL}{_MORE}| ?){_RECIPIENT}(?=[ <]){_MESSAGE}", _END),),
    spelling=Spelling(
        begin="",
        before_name="<|channel|>commentary to=functions.",
        after_name=" <|constrain|>json<|message|>",
        after_arguments="",
        between=None,
        end="",
    ),
    thought=Thought(
        open="<|channel|>analysis<|message|>",
        close="<|end|>",
        resume="<|start|>assistant",
        answer="<|channel|>final<|message|>",
    ),
    reasoning=Delimiters(
        open=f"(?:{_START})?(?:{_CHANNEL}{_WORDS})?{_CHANNEL}analysis{_MESSAGE}",
        close=f"{_END}|(?={_START}|{_CHANNEL}(?:final|commentary))",
        anywhere=True,
    ),
    # With no recipient, commentary is meant for the user too.
    answer=Delimiters(
        open=f"(?:{_START}|{_CHANNEL}){_MESSAGE}",
        close=rf"{_END}(?={GAP}(?:<\|start\|>|{_CHANNEL}|{REPLY_END}))|(?={_START}(?:{_CHANNEL}| to=))",
        anywhere=True,
    ),
    noise=rf"<\|start\|>(?:assistant(?:{_CHANNEL}\w{{0,16}})?)?{GAP}{REPLY_END}",  # a header that a limit cut off
)

_BEGIN = r"<\|begin\|>assistant"
_SOLAR_CALL = _either_or_both(r"<\|tool_calls\|>", r"<\|tool_call:begin\|>")
SOLAR = Markup(
    name="solar",
    calls=(
        CallSyntax(
            head=rf"(?:{_BEGIN})?(?P<sure>{_SOLAR_CALL})[^<]{{0,64}}<\|tool_call:name\|>{NAMED}<\|tool_call:args\|>",
            foot=_either_or_both(r"<\|tool_call:end\|>", r"(?:<\|calls\|>|<\|end\|>)"),
        ),
    ),
    spelling=Spelling(
        begin="<|tool_calls|>",
        before_name=f"<|tool_call:begin|>{ID}<|tool_call:name|>",
        after_name="<|tool_call:args|>",
        after_arguments="<|tool_call:end|>",
        between="",
        end="",
        id_pattern="[a-z0-9]{10}",
    ),
    thought=Thought(open="<|think|>", close="<|end|>", resume="<|begin|>assistant", answer="<|content|>"),
    reasoning=Delimiters(rf"(?:{_BEGIN})?<\|think\|>", rf"<\|end\|>|(?={_BEGIN}|<\|content\|>)", anywhere=True),
    answer=Delimiters(
        open=rf"(?:{_BEGIN})?<\|content\|>",
        close=rf"<\|end\|>(?={GAP}(?:<\|begin\|>|{REPLY_END}))|(?=(?:{_BEGIN})?<\|tool_calls\|><\|tool_call:begin\|>)",
        anywhere=True,
    ),
    noise=rf"<\|begin\|>(?:assistant)?{GAP}{REPLY_END}",
)

# The first signature found decides, so the more specific ones come first.
SIGNATURES = [
    ("<|channel|>", HARMONY),
    ("<|tool_call:begin|>", SOLAR),
    ("｜DSML｜", DEEPSEEK_V32),
    ("<｜tool▁calls▁begin｜>", DEEPSEEK_V31),
    ("<|tool_calls_section_begin|>", KIMI),
    ("<|tool_call>", GEMMA_4),
    ("<|tool_call_start|>", LFM_2),
    (MINIMAX_PREFIX, MINIMAX_M3),
    ("<minimax:tool_call>", MINIMAX),
    ("</arg_key><arg_value>", GLM_47),
    ('"</arg_key>"', GLM_47),  # Laguna
    ("<arg_key>", GLM_45),
    ("<function=", QWEN_XML),
    ("<|tool_call|>", GRANITE),
    ("[TOOL_CALLS]", MISTRAL),
    ("<tool_call>", QWEN),
    ("<TOOLCALL>", NEMOTRON),
    ("<|function_call|>", GIGACHAT_31),
    ("<|role_sep|>", GIGACHAT_3),
    ("<|python_tag|>", LLAMA),
    ("<|start_header_id|>ipython", LLAMA),
]


def recognise(chat_template: str, added_tokens: Collection[str], model_type: str) -> Markup:
    """The chat template outranks the vocabulary and the model type, which a fine-tune inherits from its base."""
    family = _by_signature(chat_template)
    if family:
        return family
    family = _by_signature(" ".join(added_tokens))
    if family is QWEN and model_type.startswith(("qwen3_5", "qwen4")):
        return QWEN_XML
    if family is DEEPSEEK_V32 and model_type in ("deepseek_v4", "deepseek_ref"):
        return DEEPSEEK_V4
    if family:
        return family
    return THINKER if "</think>" in chat_template or "</think>" in added_tokens else PLAIN


def _by_signature(text: str) -> Markup | None:
    """The family whose markers stand in a chat template or a vocabulary."""
    if "<tool_sep" in text:
        # The template puts its tags together from a variable.
        suffix = re.search(r"""(?:<tool_sep|HYTK = ['"])(:\w{1,32})""", text)
        return _hy3(suffix[1] if suffix else "")
    for signature, family in SIGNATURES:
        if signature not in text or (family is QWEN_XML and "<tool_call>" not in text):
            continue
        if family is DEEPSEEK_V31 and "```json" in text:
            return DEEPSEEK_V3
        if family is DEEPSEEK_V32 and "tool_calls>" in text and "function_calls>" not in text:
            return DEEPSEEK_V4
        return _mistral(text) if family is MISTRAL else family
    return None


def _mistral(text: str) -> Markup:
    """By the version of Mistral's tokenizer that brought each form."""
    family = MISTRAL
    if "[TOOL_CALLS][" in text:  # only SentencePiece vocabularies have a space there
        family = MISTRAL._replace(spelling=_listed("[TOOL_CALLS]"))
    if "[ARGS]" in text:
        family = MISTRAL_V11 if "[CALL_ID]" in text else MISTRAL_V13
    if _MAGISTRAL_THOUGHT.open in text:
        return family._replace(thought=_MAGISTRAL_THOUGHT, reasoning=_reasoning(_MAGISTRAL_THOUGHT))
    return family
