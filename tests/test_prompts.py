"""From a conversation to its prompt, on small templates. checks/test_published_templates.py has the real ones."""

import re
from functools import cache

import pytest

from router.errors import RequestError
from tests import templates
from tests.conversations import (
    ASK,
    CASES,
    TOOLS,
    call,
    calling,
    check_case,
    prompt_of,
    result,
    say,
    vocabulary_for,
)

vocabulary = cache(vocabulary_for)
USERS_ONLY = "{% for m in messages if m.role == 'user' %}{{ m.content }};{% endfor %}"


def refusal(template, messages, **fields):
    with pytest.raises(RequestError) as caught:
        prompt_of(vocabulary(template), messages, **fields)
    return caught.value


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", templates.TEMPLATES)
def test_every_text_reaches_the_prompt(name, case):
    check_case(vocabulary(templates.TEMPLATES[name]), CASES[case])


def test_what_a_template_cannot_show_is_refused():
    assert "assistant" in refusal(USERS_ONLY, CASES["two turns"]["messages"]).message
    assert refusal(USERS_ONLY, [ASK], tools=TOOLS).param == "tools"
    assert refusal(None, [ASK], tools=TOOLS).param == "tools"
    assert "Not on Sundays." in refusal("{{ raise_exception('Not on Sundays.') }}", [ASK]).message


def test_a_dropped_text_is_noticed_even_if_another_message_says_the_same():
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    assert "assistant" in refusal(USERS_ONLY, messages).message


@pytest.mark.parametrize(
    "message, param",
    [
        ({"role": "user"}, "messages.0.content"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "messages.0.content"),
        ({"role": "user", "content": [{"type": "text", "content": "Hello"}]}, "messages.0.content"),
        ({"role": "user", "content": "\ud800"}, "messages"),
        (calling({"function": {"arguments": "{}"}}), "messages.0.tool_calls.0"),
        (say("user", 1, tool_calls=[call(2)]), "messages.0.tool_calls"),
    ],
)
def test_a_malformed_message_is_told_its_field(message, param):
    assert refusal(templates.LENIENT, [message]).param == param


def test_a_role_that_the_template_merely_prints_is_not_taken_for_known():
    assert prompt_of(vocabulary(templates.LENIENT), **CASES["developer"]).startswith("<|im_start|>system ")
    knowing = "{% for m in messages %}{{ 'Rules' if m.role == 'developer' else m.role }}: {{ m.content }}{% endfor %}"
    assert prompt_of(vocabulary(knowing), **CASES["developer"]).startswith("Rules: ")


def test_instructions_are_merged_at_the_start_and_stay_in_place_later():
    roles = ("system", "developer", "user", "system")
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcd")]
    assert prompt_of(vocabulary(templates.TAGGED), messages) == (
        "<|im_start|>system a\n\nb<|im_end|><|im_start|>user c<|im_end|><|im_start|>user d<|im_end|>"
        "<|im_start|>assistant<think>"
    )


def test_calls_that_a_template_does_not_show_are_written_as_the_model_writes_them():
    written = '<|tool_call|>[{"name": "high_tide", "arguments": {"port": "said11"}}]<|im_end|>'
    assert written in prompt_of(vocabulary(templates.CALL_BLIND), **CASES["call and result"])
    older = {"role": "assistant", "function_call": call(11)["function"]}
    assert written in prompt_of(vocabulary(templates.CALL_BLIND), [ASK, older])
    assert "said11" in prompt_of(vocabulary(None), [ASK, older])


def test_deepseek_is_told_of_its_tools_after_the_system_prompt():
    tools = [{"type": "function", "function": {"name": "moor", "description": "Moors.", "parameters": {"a": 1}}}]
    messages = [{"role": "system", "content": "Be brief."}, ASK]
    prompt = prompt_of(vocabulary(templates.JOINING), messages, tools=tools)
    assert prompt.startswith(
        "Be brief.\n\n## Tools\nYou have access to the following tools:\n\n"
        '### moor\nDescription: Moors.\n\nParameters: {"a": 1}\n\nIMPORTANT: '
    )
    assert "<｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments<｜tool▁call▁end｜>" in prompt
    assert "separators or spaces<｜User｜>" in prompt
    prompt = prompt_of(vocabulary(templates.FENCING), messages, tools=tools)
    assert "function<｜tool▁sep｜>tool_call_name\n```json\ntool_call_arguments\n```" in prompt


def test_a_harmony_reply_comes_back_as_the_model_wrote_it():
    prompt = prompt_of(vocabulary(templates.CHANNELS), **CASES["own replies"])
    for preamble in ("I look, said11.", "I book, said14."):
        assert (
            "<|start|>assistant<|channel|>analysis<|message|>Tides turn.<|end|>"
            f"<|start|>assistant<|channel|>commentary<|message|>{preamble}<|end|><|start|>assistant to="
        ) in prompt


def test_a_result_stays_with_its_call_when_calls_are_split():
    prompt = prompt_of(vocabulary(templates.CHANNELS), **CASES["two calls, answered backwards"])
    results = re.findall(r"<\|start\|>(\w+)<\|message\|>The tool (said\d+)", prompt)
    assert results == [("moor", "said13"), ("high_tide", "said14")]


def test_ids_suit_the_template():
    kimi = prompt_of(vocabulary(templates.NAMED_BY_ID), **CASES["two calls, answered backwards"])
    assert re.findall(r"functions\.(\w+:\d)", kimi) == ["high_tide:0", "moor:1", "moor:1", "high_tide:0"]

    mistral = prompt_of(vocabulary(templates.ALTERNATING), **CASES["OpenAI's ids"])
    calls = re.findall(r"\[TOOL_CALLS\]([a-zA-Z0-9]{9}) ", mistral)
    assert calls == re.findall(r"\[RESULT\](\S+) ", mistral) and len(set(calls)) == 2
    shorter = CASES["OpenAI's ids"]["messages"][:3]
    assert mistral.startswith(prompt_of(vocabulary(templates.ALTERNATING), shorter, tools=TOOLS))


def test_a_result_finds_its_call_in_an_earlier_message_or_by_its_place():
    def credited(*messages):
        return re.findall(r"From functions\.(\S+):", prompt_of(vocabulary(templates.NAMED_BY_ID), [ASK, *messages]))

    first = call(11)
    second = call(12, "moor")
    assert credited(calling(first), calling(second), result(13, 11), result(14, 12)) == ["high_tide:0", "moor:1"]
    same_id = second | {"id": first["id"]}
    assert credited(calling(first, same_id), result(13, 11), result(14, 11)) == ["high_tide:0", "moor:1"]
    assert credited(calling(first), result(13, 11), calling(same_id), result(14, 11)) == ["high_tide:0", "moor:1"]


def test_a_final_message_is_continued():
    for template in (templates.LENIENT, templates.TAGGED):
        messages = [say("system", 1), say("system", 2), ASK, {"role": "assistant", "content": "High tide is at"}]
        assert prompt_of(vocabulary(template), messages, continue_final_message=True).endswith("High tide is at")


def test_the_template_for_tools_is_used_where_a_tokenizer_has_several():
    several = vocabulary_for({"default": USERS_ONLY, "tool_use": templates.LENIENT})
    assert prompt_of(several, [ASK]) == ASK["content"] + ";"
    assert "<tool_call>moor" in prompt_of(several, [ASK, calling(call(11, "moor")), result(12, 11)], tools=TOOLS)


ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}|"
TWO_LEVELS = ECHO + (
    "{% if enable_thinking is false %}off{% else %}{{ 'high' if reasoning_effort == 'high' else 'max' }}{% endif %}"
)
OWN_NAMES = ECHO + (
    "{% set effort = reasoning_effort or 'no_think' %}"
    "{{ effort if effort in ['no_think', 'low', 'high', 'deep'] else raise_exception('Unknown.') }}"
)
LOW_IS_OFF = ECHO + "{{ '<|think|><|end|>' if reasoning_effort == 'low' else 'thinking' }}"
CUTS_THOUGHTS = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}|"
DEFAULT_SYSTEM_ONLY = ECHO + "{{ 'Think.' if thinking and messages[0].role != 'system' }}"


@pytest.mark.parametrize(
    "template, effort, sign",
    [
        (templates.LENIENT, "none", "assistant<think></think>$"),
        (templates.LENIENT, "low", "assistant$"),
        (templates.JOINING, "none", "｜></think>$"),
        (templates.JOINING, " High", "｜><think>$"),
        (templates.CHANNELS, "minimal", "Effort: low"),
        (templates.CHANNELS, "medium", "Effort: medium"),
        (templates.CHANNELS, "xhigh", "Effort: high"),
        (templates.TAGGED, "high", "<think>$"),
        (templates.ALTERNATING, "none", r"\[/INST\]$"),
        (TWO_LEVELS, "none", "off$"),
        (TWO_LEVELS, "low", "high$"),
        (TWO_LEVELS, "xhigh", "max$"),
        (OWN_NAMES, "none", "no_think$"),
        (OWN_NAMES, "minimal", "low$"),
        (OWN_NAMES, "medium", "high$"),
        (LOW_IS_OFF, "none", r"<\|end\|>$"),
        (LOW_IS_OFF, "medium", "thinking$"),
        (DEFAULT_SYSTEM_ONLY, "high", "Think.$"),
        (OWN_NAMES, "deep", "deep$"),
        (OWN_NAMES, "default", "no_think$"),
    ],
    ids=lambda value: value[:12],
)
def test_reasoning_effort_is_honoured(template, effort, sign):
    assert re.search(sign, prompt_of(vocabulary(template), [ASK], reasoning_effort=effort))


@pytest.mark.parametrize(
    "template, effort, fields, cause",
    [
        (templates.TAGGED, "none", {}, "always reasons"),
        (templates.TAGGED, "low", {}, "always reasons in full"),
        (templates.CHANNELS, "none", {}, "always reasons"),
        (CUTS_THOUGHTS, "none", {}, "always reasons"),
        (templates.ALTERNATING, "high", {}, "does not reason"),
        (None, "high", {}, "no chat template"),
        (templates.LENIENT, "hard", {}, "must be one of"),
        (TWO_LEVELS, "never", {}, "must be one of"),
        (DEFAULT_SYSTEM_ONLY, "high", {"messages": [say("system", 1), ASK]}, "beside a system message"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_reasoning_effort_is_never_ignored(template, effort, fields, cause):
    error = refusal(template, **{"messages": [ASK]} | fields, reasoning_effort=effort)
    assert error.param == "reasoning_effort" and cause in error.message


def test_the_templates_own_switch_outranks_reasoning_effort():
    fields = {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}
    assert prompt_of(vocabulary(templates.LENIENT), [ASK], **fields).endswith("<think></think>")
