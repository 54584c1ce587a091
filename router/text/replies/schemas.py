"""Restates a JSON schema in the keywords that llguidance has, for what pydantic writes and llguidance refuses."""

from router.json_types import Json, JsonValue
from router.text.replies.parameters import Parameters

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_HEX = "[0-9a-f]"
_PATTERN_OF_FORMAT = {
    f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
    for version in range(1, 9)
}
_UUID = f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$"
# pydantic 2.12 starts a Decimal's pattern with this lookahead, which asks for a digit.
_DECIMAL_LOOKAHEAD = "^(?!^[-+.]*$)"
_NOT_ENFORCED = ("uniqueItems", "contentSchema")
_HOLDS_SCHEMAS = ("items", "additionalItems", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLDS_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LENGTHS = {"minLength", "maxLength"}
MAX_LISTED_KEYS = 4096  # of all maps of one schema whose keys are an enum


def restate(schema: Json) -> Json:
    """A copy. docs/agents.md lists the few places where it admits more than the schema."""
    root = dict(schema)
    maps = _Maps(root, Parameters(schema))
    pending = [root]

    def copy(child: JsonValue) -> JsonValue:
        if isinstance(child, dict):
            child = dict(child)
            pending.append(child)
        return child

    while pending:
        node = pending.pop()
        for key in _HOLDS_SCHEMAS:
            if key in node:
                node[key] = list(map(copy, node[key])) if isinstance(node[key], list) else copy(node[key])
        for key in _HOLDS_NAMED_SCHEMAS:
            if isinstance(node.get(key), dict):
                node[key] = {name: copy(child) for name, child in node[key].items()}
        for key in _NOT_ENFORCED:
            node.pop(key, None)
        _restate_format(node)
        maps.restate(node)
        _restate_tagged_union(node)
        _restate_decimal(node)
    return root


def _restate_format(node: Json) -> None:
    """In JSON Schema, a format that the validator does not know is an annotation."""
    if isinstance(node.get("format"), str) and node["format"] not in FORMATS:
        format = node.pop("format")
        if format in _PATTERN_OF_FORMAT:
            node.setdefault("pattern", _PATTERN_OF_FORMAT[format])


class _Maps:
    """Turns `propertyNames` of a map into properties or a pattern. Any other use stays, for llguidance to refuse."""

    def __init__(self, root: Json, references: Parameters) -> None:
        self._root = root
        self._references = references
        self._keys_left = MAX_LISTED_KEYS

    def restate(self, node: Json) -> None:
        names = node.get("propertyNames")
        if isinstance(names, dict) and "$ref" in names:
            names = self._references.target(names)
        if not isinstance(names, dict) or "properties" in node:
            return
        keywords = names.keys() - {"type", "title", "description"}
        if "patternProperties" in node:  # pydantic puts a key's pattern there, and no lengths can be added to it
            if keywords <= _LENGTHS:
                del node["propertyNames"]
            return
        values = node.get("additionalProperties", True)
        listed = names.get("enum", [names.get("const")])
        if keywords in ({"enum"}, {"const"}) and isinstance(listed, list) and 0 < len(listed) <= self._keys_left:
            self._keys_left -= len(listed)
            # pydantic lists the keys of `dict[IntEnum, ...]` as numbers.
            node["properties"] = dict.fromkeys(map(str, listed), self._shared(values))
            node["additionalProperties"] = False
        elif pattern := _key_pattern(names, keywords):
            node["patternProperties"] = {pattern: values}
            node["additionalProperties"] = False
        elif keywords - {"format"}:
            return
        del node["propertyNames"]

    def _shared(self, schema: JsonValue) -> Json:
        """A reference to it, since a copy for each key would multiply with every map inside a map."""
        if not isinstance(self._root.get("$defs"), dict):
            self._root["$defs"] = {}
        name = f"lapstrake.values.{self._keys_left}"
        self._root["$defs"][name] = schema
        return {"$ref": f"#/$defs/{name}"}


def _key_pattern(names: Json, keywords: set[str]) -> str | None:
    if keywords == {"pattern"} and isinstance(names["pattern"], str):
        return names["pattern"]
    if keywords == {"format"}:
        return (_PATTERN_OF_FORMAT | {"uuid": _UUID}).get(str(names["format"]))
    lengths = keywords - {"format"}
    if lengths and lengths <= _LENGTHS and all(type(names[key]) is int for key in lengths):
        return f"^(?s:.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}})$"
    return None


def _restate_tagged_union(node: Json) -> None:
    """A discriminator says that a tag tells the branches apart. pydantic needs the tag even where it has a default.

    A function as its discriminator leaves only a `oneOf` with a model among its branches, which may overlap.
    """
    discriminator = node.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if isinstance(tag, str) and "oneOf" in node and not node.keys() & {"anyOf", "required"}:
        node["anyOf"] = node.pop("oneOf")
        node["required"] = [tag]
    elif isinstance(node.get("oneOf"), list) and "anyOf" not in node and any(map(_is_reference, node["oneOf"])):
        node["anyOf"] = node.pop("oneOf")


def _is_reference(schema: JsonValue) -> bool:
    return isinstance(schema, dict) and "$ref" in schema


def _restate_decimal(node: Json) -> None:
    """llguidance has no lookahead. The number beside the string serves as well."""
    branches = node.get("anyOf")
    if isinstance(branches, list) and len(branches) > 1:
        node["anyOf"] = [branch for branch in branches if not _is_decimal_text(branch)] or branches


def _is_decimal_text(schema: JsonValue) -> bool:
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith(_DECIMAL_LOOKAHEAD)
