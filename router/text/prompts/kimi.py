"""Tools for Kimi K2.5 and later, which were trained on TypeScript declarations.

The checkpoint's tokenizer code writes them, and passes them to the template. Where it cannot, the template shows JSON.
"""

import json

from router.json_types import Json, JsonValue

VARIABLE = "tools_ts_str"
INDENT = "  "
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_A_UNION = {name: name for name in ("string", "number", "boolean", "null")}
_IN_A_UNION |= {"integer": "number", "object": "{}", "array": "Array<any>"}


def with_sorted_keys(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return {key: with_sorted_keys(value[key]) for key in sorted(value)}
    return [with_sorted_keys(each) for each in value] if isinstance(value, list) else value


def declare_tools(tools: list[Json]) -> str:
    """Empty where a schema has no such form."""
    try:
        functions = "\n".join(_Function(tool["function"]).declaration() for tool in tools)
    except (ValueError, LookupError, TypeError, AttributeError):  # a client wrote the schemas
        return ""
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _Function:
    def __init__(self, function: Json) -> None:
        self._function = function
        self._definitions: Json = {}
        self._refers_to_itself = False

    def declaration(self) -> str:
        parameters = self._function.get("parameters") or {}
        argument = self._object(parameters, indent="")
        parts = []
        if self._refers_to_itself:
            declared = self._properties(parameters, list(parameters.get("properties", {})), INDENT)
            parts.append(f"interface parameters {_braces(declared, indent='')}\n")
            argument = "parameters"
        for name, schema in list(self._definitions.items()):
            parts.append(f"{_description(schema, indent='')}interface {name} {self._type(schema, indent='')}\n")
        parts.append(
            f"{_description(self._function, indent='')}type {self._function['name']} = (_: {argument}) => any;"
        )
        return "".join(parts)

    def _type(self, schema: Json | bool, indent: str) -> str:
        if isinstance(schema, bool) or not schema:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(branch, indent) for branch in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{option}"' if isinstance(option, str) else str(option) for option in schema["enum"])
        name = schema["type"]
        if isinstance(name, list):
            return " | ".join(_IN_A_UNION[each] for each in name)
        if name == "object":
            return self._object(schema, indent)
        if name == "array":
            return self._array(schema.get("items") or {}, indent)
        return "number" if name == "integer" else name

    def _reference(self, pointer: str) -> str:
        if pointer == "#":
            self._refers_to_itself = True
            return "parameters"
        name = pointer.removeprefix("#/$defs/")
        if name == pointer or name not in self._definitions:
            raise ValueError("a reference leads nowhere")
        return name

    def _array(self, items: Json | bool, indent: str) -> str:
        inner = indent + INDENT
        if comments := _comments(items, inner):
            return f"Array<\n{comments}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _object(self, schema: Json, indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner = indent + INDENT
        required = set(schema.get("required", ()))
        required_first = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        members = self._properties(schema, required_first, inner)
        others = schema.get("additionalProperties")
        if others is not None:
            members.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braces(members, indent)

    def _properties(self, schema: Json, names: list[str], indent: str) -> list[str]:
        required = set(schema.get("required", ()))
        members = []
        for name in names:
            value = schema["properties"][name]
            comments = _comments(value, indent)
            default = value.get("default") if isinstance(value, dict) else None
            if default is not None:
                shown = str(default) if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
                comments += f"{indent}// Default: {shown}\n"
            members.append(f"{comments}{indent}{name}{'' if name in required else '?'}: {self._type(value, indent)}")
        return members


def _braces(members: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


def _description(schema: Json, indent: str) -> str:
    text = schema.get("description")
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _comments(schema: Json | bool, indent: str) -> str:
    """The description, and the bounds of a plain type."""
    if isinstance(schema, bool):
        return ""
    keywords = () if schema.keys() & {"$ref", "anyOf", "enum"} else _BOUNDS.get(str(schema.get("type")), ())
    bounds = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in keywords if keyword in schema)
    return _description(schema, indent) + (f"{indent}// {bounds}\n" if bounds else "")
