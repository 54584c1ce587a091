"""Gives an argument that was written as text the type that its tool's schema asks for."""

import re
from contextlib import suppress
from functools import cached_property
from urllib.parse import unquote

from router.json_types import Json, JsonValue
from router.text.replies.values import Number, loads, loads_python

Kinds = frozenset[str]

MAX_DEPTH = 64  # of references and unions, below which a schema admits anything
MAX_PARTS = 256  # of one schema, in which properties and listed strings are looked for
TELLING_LENGTH = len("false") + 1  # text of this length is no constant, so its first character tells its type
ITEM = "item"  # the key under which `Parameters.inside` has the entries of a list
# An integer is a "number" but no "fraction". An enum's strings are "listed", and `type: string` admits both kinds.
_KINDS_OF_TYPE = {
    "string": {"string", "listed"},
    "integer": {"number"},
    "number": {"number", "fraction"},
    "boolean": {"boolean"},
    "null": {"null"},
    "array": {"array"},
    "object": {"object"},
}
ANY: Kinds = frozenset().union(*_KINDS_OF_TYPE.values())
# Where a schema has no type, these keywords show the one that its author had in mind.
_IMPLIED = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "additionalProperties", "required"),
}
_KIND_BY_START = {"[": "array", "{": "object"} | dict.fromkeys("-0123456789", "number")
_LOOSE_NUMBER = re.compile(r"(?:\+|(-))?([0-9]*)(?:\.([0-9]*))?([eE][-+]?[0-9]+)?")
_LOOSE_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class Parameters:
    """One tool's schema. A client wrote it, so any part may have any shape and size: each is read only once."""

    def __init__(self, schema: JsonValue, outer: "Parameters | None" = None) -> None:
        """With `outer`, `schema` describes a value inside that one."""
        self.schema = schema
        self._root: JsonValue = outer._root if outer else schema
        # By the id of a part of the root.
        self._kinds: dict[int, Kinds] = outer._kinds if outer else {}
        self._strings: dict[int, set[str]] = outer._strings if outer else {}
        self._targets: dict[int, JsonValue] = outer._targets if outer else {}
        self._inner: dict[tuple[str, bool], Parameters] = {}  # kept, so that no id is used again

    @cached_property
    def declared(self) -> frozenset[str]:
        return frozenset(key for part in self._root_parts for key in _members(part, "properties"))

    def cast(self, key: str, text: str, python: bool = False, is_string: bool | None = None) -> JsonValue:
        """python: the format may write True and None. is_string: what the model itself said, if it did."""
        schemas = self._schemas_of(key)
        kinds = self._kinds_of_any(schemas, depth=0)
        if "listed" in kinds and self._is_listed(schemas, text):
            return text
        if "string" in kinds and is_string is not False:
            # Templates write no other value with whitespace around it, and no string in quotes.
            if is_string or kinds <= _KINDS_OF_TYPE["string"] or text != text.strip():
                return text
            return next((value for value in _readings(text, python) if _kind(value) in kinds - {"listed"}), text)
        for value in _readings(text, python=True) + _loose_readings(text.strip()):
            if isinstance(value, str):
                if "string" in kinds or self._is_listed(schemas, value):
                    return value
            elif _kind(value) in kinds:
                return value
            elif isinstance(value, Number) and "number" in kinds:
                return Number(re.sub(r"\.0+\Z", "", value.text))  # 3.0, where an integer is wanted
        return text  # the client's validation can tell the model what is wrong with it

    def admits(self, key: str, kind: str) -> bool:
        return kind in self._kinds_of_any(self._schemas_of(key), depth=0)

    def stays_text(self, key: str, first: str, is_string: bool | None) -> bool:
        """Whether `cast` makes a string of every text that has TELLING_LENGTH and starts with this character."""
        if is_string is False or not self.admits(key, "string"):
            return False
        return bool(is_string) or first not in _KIND_BY_START or not self.admits(key, _KIND_BY_START[first])

    def is_container(self, key: str, bracket: str, is_string: bool | None) -> bool:
        """Whether text that starts with this bracket can only be meant as a list or an object."""
        return self.admits(key, _KIND_BY_START[bracket]) and (is_string is False or not self.admits(key, "listed"))

    def empty_value(self, key: str) -> JsonValue:
        """What an element with nothing in it stands for."""
        empty: Json = {"listed": "", "array": [], "object": {}, "null": None}
        return next((value for kind, value in empty.items() if self.admits(key, kind)), "")

    def inside(self, key: str, is_list: bool) -> "Parameters":
        """The members of the object at `key`, or the entries of the list there."""
        if (key, is_list) not in self._inner:
            schemas = self._schemas_of(key)
            schema: Json = {"anyOf": schemas}
            if is_list:
                parts = self._parts(schemas)
                items = [each for part in parts for each in (part.get("items"), *_list(part, "prefixItems")) if each]
                schema = {"properties": {ITEM: {"anyOf": items}}}
            self._inner[key, is_list] = Parameters(schema, outer=self)
        return self._inner[key, is_list]

    def target(self, schema: Json) -> JsonValue:
        """What the `$ref` of this part points at. None where it has none, or points outside the schema."""
        if id(schema) not in self._targets:
            self._targets[id(schema)] = _follow(self._root, schema.get("$ref"))
        return self._targets[id(schema)]

    @cached_property
    def _root_parts(self) -> list[Json]:
        return self._parts([self.schema])

    def _parts(self, schemas: list[JsonValue]) -> list[Json]:
        """The schemas and, breadth first, those that they refer to or combine."""
        parts: dict[int, Json] = {}
        queue = schemas[:MAX_PARTS]
        for schema in queue:
            if isinstance(schema, dict) and id(schema) not in parts:
                parts[id(schema)] = schema
                for more in ([self.target(schema)], *(_list(schema, key) for key in ("allOf", "anyOf", "oneOf"))):
                    queue += filter(None, more[: MAX_PARTS - len(queue)])
        return list(parts.values())

    def _schemas_of(self, key: str) -> list[Json]:
        if key in self.declared:
            found = [_members(part, "properties").get(key) for part in self._root_parts]
        else:
            found = [part.get("additionalProperties") for part in self._root_parts]
        return [schema for schema in found if isinstance(schema, dict)]

    def _is_listed(self, schemas: list[Json], text: str) -> bool:
        for part in self._parts(schemas):
            if id(part) not in self._strings:
                self._strings[id(part)] = {option for option in _options(part) if isinstance(option, str)}
            if text in self._strings[id(part)]:
                return True
        return False

    def _kinds_of_any(self, schemas: list[JsonValue], depth: int) -> Kinds:
        return frozenset().union(*(self._kinds_of(schema, depth) for schema in schemas)) or ANY

    def _kinds_of(self, schema: JsonValue, depth: int) -> Kinds:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return ANY
        if id(schema) in self._kinds:
            return self._kinds[id(schema)]
        self._kinds[id(schema)] = ANY  # what a cycle of references finds
        kinds = _of_types(_list(schema, "type") or [schema.get("type")])
        kinds &= frozenset(map(_kind, _options(schema))) or ANY
        for part in [self.target(schema), *_list(schema, "allOf")]:
            kinds &= self._kinds_of(part, depth + 1)
        for key in ("anyOf", "oneOf"):
            kinds &= self._kinds_of_any(_list(schema, key), depth + 1)
        if kinds == ANY:
            kinds = _of_types([name for name, keywords in _IMPLIED.items() if any(key in schema for key in keywords)])
        if schema.get("nullable") is True:
            kinds |= {"null"}
        self._kinds[id(schema)] = kinds
        return kinds


def _follow(root: JsonValue, reference: JsonValue) -> JsonValue:
    """Resolves a JSON pointer."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target = root
    try:
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            target = target[int(step) if isinstance(target, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _of_types(types: list[JsonValue]) -> Kinds:
    names = {name.lower() for name in types if isinstance(name, str)}
    return frozenset(kind for name in names for kind in _KINDS_OF_TYPE.get(name, ())) or ANY


def _options(schema: Json) -> list[JsonValue]:
    return [schema["const"]] if "const" in schema else _list(schema, "enum")


def _readings(text: str, python: bool) -> list[JsonValue]:
    """The text's value as JSON or else, with `python`, as a Python literal. Empty if it is neither."""
    for read in (loads, loads_python) if python else (loads,):
        with suppress(ValueError):
            return [read(text)]
    return []


def _loose_readings(text: str) -> list[JsonValue]:
    """Spellings that are taken only where the value cannot be any string: TRUE, 1 for true, +5, 007 and .5."""
    values: list[JsonValue] = [text]
    if text.lower() in _LOOSE_BOOLEANS:
        values.append(_LOOSE_BOOLEANS[text.lower()])
    number = _LOOSE_NUMBER.fullmatch(text)
    if number and (number[2] or number[3]):
        sign, whole, fraction, exponent = number.groups("")
        whole = whole.lstrip("0") or "0"
        fraction = f".{fraction}" if fraction else ""
        values.append(Number(sign + whole + fraction + exponent))
    return values


def _kind(value: JsonValue) -> str:
    """The kind of a value that a model wrote, or that an enum lists."""
    if isinstance(value, Number):
        return "number" if value.text.lstrip("-").isdigit() else "fraction"
    kinds = {str: "listed", int: "number", float: "fraction", bool: "boolean", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def _list(schema: Json, key: str) -> list[JsonValue]:
    return schema[key] if isinstance(schema.get(key), list) else []


def _members(schema: Json, key: str) -> Json:
    return schema[key] if isinstance(schema.get(key), dict) else {}
