"""A request's `tools` and `tool_choice`, in the shapes of OpenAI's chat completions.

Models know only functions. So a custom tool, whose input is free text, becomes a function with one string argument.
"""

from typing import Literal, NamedTuple

from router.errors import RequestError
from router.json_types import Json, JsonValue

INPUT = "input"  # the argument that holds a custom tool's text


class InputGrammar(NamedTuple):
    syntax: Literal["lark", "regex"]
    definition: str


class ToolChoice(NamedTuple):
    forced: bool  # the reply must be calls
    allowed: frozenset[str] | None = None  # the tools that may be called; None: any
    single: bool = False  # exactly one call
    allows_text: bool = False  # with `forced`: any calls are enforced, but text may precede or replace them


def is_custom(tool: Json) -> bool:
    return tool.get("type") == "custom"


def name_of(tool: JsonValue) -> str | None:
    """The name of a tool, or of the tool that a choice refers to."""
    fields = tool.get("custom" if is_custom(tool) else "function", tool) if isinstance(tool, dict) else None
    name = fields.get("name") if isinstance(fields, dict) else None
    return name if isinstance(name, str) else None


def as_function(tool: Json) -> Json:
    """The tool as the model is told of it."""
    if not is_custom(tool):
        return tool
    name = name_of(tool)
    if name is None:
        raise RequestError("Every custom tool needs a name.", "tools")
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    grammar = input_grammar(tool)
    if grammar:
        kind = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
        text["description"] += f" It must match this {kind}:\n{grammar.definition}"
    function = {
        "name": name,
        "description": tool.get("custom", tool).get("description") or "",
        "parameters": {"type": "object", "properties": {INPUT: text}, "required": [INPUT]},
    }
    return {"type": "function", "function": function}


def input_grammar(tool: Json) -> InputGrammar | None:
    """Chat completions nest the syntax and the definition under `grammar`, and the Responses API does not."""
    format = tool.get("custom", tool).get("format") if is_custom(tool) else None
    if format is None or format == {"type": "text"}:
        return None
    fields = format.get("grammar", format) if isinstance(format, dict) else None
    if not (
        isinstance(fields, dict)
        and fields.get("syntax") in ("lark", "regex")
        and isinstance(fields.get("definition"), str)
    ):
        message = "A custom tool's `format` is text, or a grammar with a `definition` and the `syntax` lark or regex."
        raise RequestError(message, "tools")
    return InputGrammar(fields["syntax"], fields["definition"])


def with_types_only(tool: Json) -> Json:
    """The function with only the names and the types of its arguments, which a grammar can always enforce."""
    parameters = tool.get("function", {}).get("parameters")
    if not isinstance(parameters, dict):
        return tool
    loose: Json = {"type": "object"}
    properties = parameters.get("properties")
    if isinstance(properties, dict) and not parameters.get("additionalProperties"):
        required = parameters.get("required")
        loose["properties"] = {key: _type_of(schema) for key, schema in properties.items()}
        loose["required"] = [key for key in properties if isinstance(required, list) and key in required]
    return tool | {"function": tool["function"] | {"parameters": loose}}


def _type_of(schema: JsonValue) -> Json:
    if not isinstance(schema, dict):
        return {}
    if keyword := next((each for each in ("enum", "const", "type") if each in schema), None):
        return {keyword: schema[keyword]}
    types = list(map(_type_of, schema["anyOf"])) if isinstance(schema.get("anyOf"), list) else []
    return {"anyOf": types} if types and all(types) else {}


def read_tool_choice(choice: str | Json, tools: list[Json] | None) -> ToolChoice:
    offered = {name_of(tool) for tool in tools or ()}
    if choice == "none":
        return ToolChoice(forced=False, allowed=frozenset())
    if choice == "auto":
        return ToolChoice(forced=False)
    if choice == "required":
        result = ToolChoice(forced=True)
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        result = _allowed_tools(choice.get("allowed_tools", choice))
    elif (name := name_of(choice)) is not None:
        result = ToolChoice(forced=True, allowed=frozenset([name]), single=True)
    else:
        raise RequestError("tool_choice must be auto, none, required, allowed_tools or a named tool.", "tool_choice")
    if result.allowed and not result.allowed <= offered:
        raise RequestError("tool_choice names a function that is not in tools.", "tool_choice")
    if result.forced and (not offered or result.allowed == frozenset()):
        raise RequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
    return result


def _allowed_tools(fields: JsonValue) -> ToolChoice:
    listed = fields.get("tools") if isinstance(fields, dict) else None
    if not isinstance(listed, list) or fields.get("mode") not in ("auto", "required"):
        raise RequestError("allowed_tools needs a list of `tools`, and the `mode` auto or required.", "tool_choice")
    names = [name for name in map(name_of, listed) if name is not None]
    if len(names) < len(listed):
        raise RequestError("Every tool of allowed_tools needs a name.", "tool_choice")
    return ToolChoice(forced=fields["mode"] == "required", allowed=frozenset(names))
