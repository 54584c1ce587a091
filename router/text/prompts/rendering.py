"""Renders a conversation so that nothing in it is lost.

The template gets the conversation as it is. If it fails or drops something, it gets one that is adapted to what the
probes found. If that loses something too, the request is refused.
"""

import json
import re
from contextlib import suppress

from router.errors import RequestError
from router.json_types import Json
from router.text.prompts import calls, deepseek, roles
from router.text.prompts.control import MARK
from router.text.prompts.template import Template


def render(template: Template, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
    if any(message["role"] == "developer" for message in messages) and not template.knows_developer:
        messages = roles.change_role(messages, "developer", "system")
    messages = calls.fit_calls(messages, template)
    with suppress(RequestError):
        return _render_losslessly(template, messages, tools, variables)

    messages = _adapt_messages(messages, template)
    if tools and template.shows_tools:
        tools = [_adapt_tool(tool, template) for tool in tools]
    elif tools and template.is_deepseek:
        messages = deepseek.declare_tools(messages, tools, template.fences_arguments)
        tools = None
    prompt = _render_losslessly(template, messages, tools, variables)
    return deepseek.open_every_result_section(prompt) if template.fences_arguments else prompt


def _adapt_messages(messages: list[Json], template: Template) -> list[Json]:
    messages = roles.place_instructions(messages, template)
    # The templates of DeepSeek V3 and R1 garble every round of calls but the first.
    if not template.shows_calls or template.fences_arguments:
        messages = calls.write_calls_as_text(messages, template)
    if not template.keeps_parallel_calls:
        messages = list(calls.one_call_per_message(messages))
    if not template.keeps_preamble:
        messages = list(calls.separate_preambles(messages, template))
    if not template.shows_results:
        messages = roles.change_role(messages, "tool", "user")
    if template.needs_alternation:
        messages = roles.alternate(messages)
    return messages


def _adapt_tool(tool: Json, template: Template) -> Json:
    function = dict(tool["function"])
    if template.needs_description:
        function.setdefault("description", "")
    if template.needs_parameters:
        function.setdefault("parameters", {"type": "object", "properties": {}})
    properties = function.get("parameters", {}).get("properties")
    if template.needs_text_defaults and isinstance(properties, dict):
        properties = {name: _with_text_default(schema) for name, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def _with_text_default(schema: object) -> object:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    if schema.get("enum") or schema.get("oneOf"):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def _render_losslessly(template: Template, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
    """Refuses if the template drops anything. A trial rendering, with a numbered tag in place of each text, shows that.

    Searching the real prompt would not do: templates trim and escape text, and a short text is found anywhere.
    """
    tagged: list[str] = []  # what each tag stands for

    def tag(what: str) -> str:
        tagged.append(what)
        return f"{MARK}x{len(tagged) - 1}x"

    def with_tagged_name(entry: Json, name: str) -> Json:
        id = {"id": name} if template.is_kimi and "id" in entry else {}  # Kimi shows the name only as part of the id
        return entry | id | {"function": entry["function"] | {"name": name}}

    outline = []
    for message in messages:
        message = dict(message)
        if message["content"].strip():
            message["content"] = tag(f"the text of one of the {message['role']} messages")
        if calls.HARMONY_PREAMBLE in str(message.get("thinking")):
            message["thinking"] = tag("the text beside a tool call")
        if "tool_calls" in message:
            message["tool_calls"] = [with_tagged_name(call, tag("a past tool call")) for call in message["tool_calls"]]
        outline.append(message)
    # One tag for all tools: a template may hold back those that are marked to be loaded later.
    tool_tag = tag("`tools`") if tools else ""
    outline_tools = [with_tagged_name(tool, tool_tag) for tool in tools] if tools else None

    shown = set(re.findall(rf"{MARK}x(\d+)x", template.render(outline, outline_tools, variables)))
    for number, what in enumerate(tagged):
        if str(number) not in shown:
            param = "tools" if what == "`tools`" else "messages"
            raise RequestError(f"The model's chat template has no place for {what}.", param)
    return template.render(messages, tools, variables)
