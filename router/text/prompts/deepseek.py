"""Tools for DeepSeek V3, R1 and V3.1, whose templates leave them to the caller.

The wording is the format that V3.1's model card gives, since the model was trained on it. V3 and R1 have no published
one, and get the same with their own form of a call.
"""

import json

from router.json_types import Json

RULES = (
    "Where:\n"
    "- `tool_call_name` must be an exact match to one of the available tools\n"
    "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n"
    "- For multiple tool calls, "
)


def declare_tools(messages: list[Json], tools: list[Json], fenced: bool) -> list[Json]:
    """Appends the tools to the system prompt."""
    num_system = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    *earlier, last = messages[:num_system] or [{"role": "system", "content": ""}]
    content = f"{last['content']}\n\n{_describe(tools, fenced)}"
    return [*earlier, last | {"content": content}, *messages[num_system:]]


def _describe(tools: list[Json], fenced: bool) -> str:
    sections = ["## Tools\nYou have access to the following tools:"]
    for tool in tools:
        function = tool["function"]
        sections.append(f"### {function['name']}\nDescription: {function.get('description', '')}")
        sections.append(f"Parameters: {json.dumps(function.get('parameters', {}), ensure_ascii=False)}")
    example = _section(_call("tool_call_name", "tool_call_arguments", fenced) + "{additional_tool_calls}")
    sections.append(f"IMPORTANT: ALWAYS adhere to this exact format for tool use:\n{example}")
    chaining = "start each on a new line" if fenced else "chain them directly without separators or spaces"
    sections.append(RULES + chaining)
    return "\n\n".join(sections)


def spell_calls(calls: list[tuple[str, str]], fenced: bool) -> str:
    between = "\n" if fenced else ""
    return _section(between.join(_call(name, arguments, fenced) for name, arguments in calls))


def open_every_result_section(prompt: str) -> str:
    """The templates of V3 and R1 close each round of results, but open only the first."""
    end = "<｜end▁of▁sentence｜>"
    result = "<｜tool▁output▁begin｜>"
    for gap in ("", "\n"):
        prompt = prompt.replace(end + gap + result, f"{end}<｜tool▁outputs▁begin｜>{result}")
    return prompt


def _section(calls: str) -> str:
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


def _call(name: str, arguments: str, fenced: bool) -> str:
    body = f"function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```" if fenced else f"{name}<｜tool▁sep｜>{arguments}"
    return f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>"
