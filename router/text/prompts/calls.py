"""Past tool calls and their results, in the form that a template takes."""

import hashlib
import json
import re
from collections.abc import Iterator

from router.json_types import Json
from router.text.prompts import deepseek
from router.text.prompts.messages import REASONING_FIELDS, reasoning_of
from router.text.prompts.template import Template

# Ends gpt-oss's analysis message, and opens the one in which it tells the user of a call.
HARMONY_PREAMBLE = "<|end|><|start|>assistant<|channel|>commentary<|message|>"


def fit_calls(messages: list[Json], template: Template) -> list[Json]:
    """Gives each call the id and the form of arguments that the template expects, and each result its call's id."""
    fitted = []
    count = 0
    ids: dict[str, str] = {}  # our id of each call, by the client's id
    unanswered: list[tuple[object, str]] = []  # the client's id and ours, for the latest calls
    for message in messages:
        if "tool_calls" in message:
            calls = []
            unanswered = []
            for index, call in enumerate(message["tool_calls"]):
                id = _fit_id(call, template, in_message=index, in_conversation=count)
                function = call["function"] | {"arguments": _fit_arguments(call, template)}
                others = {key: value for key, value in call.items() if key != "arguments_text"}
                calls.append(others | {"id": id, "function": function})
                unanswered.append((call.get("id"), id))
                if isinstance(call.get("id"), str):
                    ids[call["id"]] = id
                count += 1
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            call_id = _answered_call_id(message.get("tool_call_id"), unanswered, ids)
            if call_id:
                message = message | {"tool_call_id": call_id}
        fitted.append(message)
    return fitted


def _answered_call_id(given: object, unanswered: list[tuple[object, str]], ids: dict[str, str]) -> str | None:
    """Our id of the call that a result answers. Some clients repeat ids or send none: then the order decides."""
    for index, (theirs, _) in enumerate(unanswered):
        if theirs == given:
            return unanswered.pop(index)[1]
    if isinstance(given, str) and given in ids:  # a call of an earlier message
        return ids[given]
    return unanswered.pop(0)[1] if unanswered else None


def _fit_id(call: Json, template: Template, in_message: int, in_conversation: int) -> str:
    """The same history always gets the same ids, so its prefix stays cached."""
    given = call.get("id")
    if template.is_kimi:
        number = in_message if template.numbers_calls_by_message else in_conversation
        return f"functions.{call['function']['name']}:{number}"
    if isinstance(given, str) and (re.fullmatch("[a-zA-Z0-9]{9}", given) or not template.needs_nine_character_ids):
        return given
    return hashlib.sha256(str(in_conversation).encode()).hexdigest()[:9]


def _fit_arguments(call: Json, template: Template) -> Json | str:
    arguments = call["function"]["arguments"]
    if arguments is not None and not template.needs_text_arguments:
        return arguments
    if template.takes_text_arguments or not template.shows_calls:
        return call["arguments_text"]
    return {"arguments": call["arguments_text"]}  # the template walks over keys, and this text has none


def write_calls_as_text(messages: list[Json], template: Template | None) -> list[Json]:
    """For a template that does not show calls: they go into `content`, as the model would have written them."""
    written = []
    for message in messages:
        message = dict(message)
        calls = message.pop("tool_calls", None)
        if calls:
            message["content"] += _format_calls(calls, template)
        elif message["role"] == "tool" and template and template.is_kimi and "tool_call_id" in message:
            message["content"] = f"## Return of {message['tool_call_id']}\n{message['content']}"
        written.append(message)
    return written


def _format_calls(calls: list[Json], template: Template | None) -> str:
    named = [(call["function"]["name"], _arguments_text(call)) for call in calls]
    if template and template.is_deepseek:
        return deepseek.spell_calls(named, template.fences_arguments)
    if template and template.is_kimi:
        formatted = [
            f"<|tool_call_begin|>{call['id']}<|tool_call_argument_begin|>{_arguments_text(call)}<|tool_call_end|>"
            for call in calls
        ]
        return f"<|tool_calls_section_begin|>{''.join(formatted)}<|tool_calls_section_end|>"
    if template and template.is_lfm:
        formatted = [f"{name}({_keywords(call)})" for call, (name, _) in zip(calls, named)]
        return f"<|tool_call_start|>[{', '.join(formatted)}]<|tool_call_end|>"
    objects = [f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {text}}}' for name, text in named]
    source = template.source if template else ""
    if "<tool_call>" in source:
        return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
    marker = "<|tool_call|>" if "<|tool_call|>" in source else ""  # Granite 3
    return f"{marker}[{', '.join(objects)}]"


def _keywords(call: Json) -> str:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, dict):
        return _arguments_text(call)
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())


def _arguments_text(call: Json) -> str:
    arguments = call["function"]["arguments"]
    if arguments is None:
        return call["arguments_text"]
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def one_call_per_message(messages: list[Json]) -> Iterator[Json]:
    """Each call is followed by its result, since such templates credit a result to the latest call."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        calls = list(message["tool_calls"])
        answered = []
        while calls and index < len(messages) and messages[index]["role"] == "tool":
            result = messages[index]
            call = next((call for call in calls if call["id"] == result["tool_call_id"]), calls[0])
            calls.remove(call)
            answered.append((call, [result]))
            index += 1
        for call, results in answered + [(call, []) for call in calls]:
            yield message | {"tool_calls": [call]}
            yield from results
            message = {"role": "assistant", "content": ""}  # the text and the reasoning go with the first


def separate_preambles(messages: list[Json], template: Template) -> Iterator[Json]:
    """For a template that drops the text beside a call: the text becomes a message before it."""
    answers = [index for index, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each]
    last_answer = max(answers, default=-1)
    for index, message in enumerate(messages):
        if "tool_calls" not in message:
            yield message
        elif not message["content"].strip():
            yield message | {"content": ""}
        elif template.is_harmony and index > last_answer:
            # A message of its own would be a final answer, and would erase the reasoning of the turn so far.
            yield _with_harmony_preamble(message)
        else:
            yield {key: value for key, value in message.items() if key != "tool_calls"}
            yield {key: value for key, value in message.items() if key not in REASONING_FIELDS} | {"content": ""}


def _with_harmony_preamble(message: Json) -> Json:
    reasoning = reasoning_of(message)
    if reasoning:
        return message | {"content": "", "thinking": reasoning + HARMONY_PREAMBLE + message["content"]}
    return message
