"""Restates a tool's schema for formats that write arguments as text in tags, so that a grammar can enforce it there.

llguidance enforces schemas on JSON only, and in a tag a string has no quotes. So each value is split into the strings
that it may be, and the rest, which is JSON. Where that cannot be done exactly, the call's arguments are forced as JSON.
"""

import json
import re
from typing import NamedTuple

from router.json_types import Json, JsonValue
from router.text.replies.lark_terms import Lengths
from router.text.replies.markup import NAME
from router.text.replies.parameters import Parameters

MAX_PROPERTIES = 128
MAX_BRANCHES = 32  # of one value, with the references and unions on the way to them
MAX_WORDS = 1024  # of one enum
MAX_MIN_LENGTH = 64

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable", "$comment", "$schema"}
_ANNOTATIONS |= {"readOnly", "writeOnly", "contentMediaType", "contentEncoding"}
_DEFINITIONS = ("$defs", "definitions")
# These mean something else, or nothing, once a value's schema stands alone.
_TIED_TO_ROOT = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)|"\$id":')


class Inexact(Exception):
    """Tags would admit more than the schema does, or less."""


class Value(NamedTuple):
    """What one argument may be."""

    lengths: Lengths | None  # the least and most length of a free string; None if it cannot be one
    words: list[str]  # the strings of an enum
    others: list[Json]  # the schemas of what is no string

    def admits(self, type: str) -> bool:
        """Whether any value of this type will do."""
        return any(schema.get("type") == type and not schema.keys() & {"enum", "const"} for schema in self.others)


def arguments_of(parameters: Parameters) -> dict[str, Value]:
    """What each of a tool's arguments may be. Raises Inexact."""
    require_standalone_values(parameters)
    return {key: value_of(parameters, key) for key in properties_of(parameters.schema)}


def require_standalone_values(parameters: Parameters) -> None:
    if _TIED_TO_ROOT.search(json.dumps(parameters.schema)):
        raise Inexact


def properties_of(schema: Json) -> Json:
    """The properties of an object that is nothing but a list of them. Raises Inexact."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if (
        keywords_of(schema) - {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
        or schema.get("additionalProperties", "properties" not in schema) is not False
        or not isinstance(properties, dict)
        or len(properties) > MAX_PROPERTIES
        or not all(re.fullmatch(NAME, key) and key.isprintable() for key in properties)
        or not isinstance(required, list)
        or not all(isinstance(key, str) and key in properties for key in required)
    ):
        raise Inexact
    return properties


def value_of(parameters: Parameters, key: str) -> Value:
    """What the argument `key` may be. Raises Inexact."""
    lengths = []
    words: list[str] = []
    others: list[Json] = []
    for branch in branches_of(parameters, parameters.schema["properties"][key]):
        keywords = keywords_of(branch)
        type = branch.get("type")
        if keywords - {"type"} in ({"enum"}, {"const"}):
            options = branch.get("enum", [branch.get("const")])
            if not isinstance(options, list) or len(options) > MAX_WORDS:
                raise Inexact
            if type in (None, "string"):
                words += [option for option in options if isinstance(option, str)]
            rest = [option for option in options if not isinstance(option, str)]
            if type != "string" and rest:
                others.append({"type": type, "enum": rest} if type else {"enum": rest})
        elif type not in (None, "string"):
            others.append(branch)
        elif not keywords or (type and keywords <= {"type", "minLength", "maxLength"}):
            lengths.append(lengths_of(branch))
        else:
            raise Inexact
    if not lengths:
        if not (words or others):
            raise Inexact
        return Value(lengths=None, words=words, others=others)
    # Free text may look like any other value, and is then read as one. So that value must need no check.
    is_bounded = lengths != [(0, None)]
    for other in others:
        needs_check = other.get("type") != "null" and (is_bounded or keywords_of(other) != {"type"})
        if needs_check or "enum" in other:
            raise Inexact
    if len(lengths) > 1 or words:
        raise Inexact
    return Value(lengths=lengths[0], words=[], others=others)


def standalone(parameters: Parameters, others: list[Json]) -> Json:
    """One schema for `others`, with the definitions that they may refer to."""
    schema: Json = {"anyOf": others}
    if '"$ref"' in json.dumps(others):
        schema |= {key: parameters.schema[key] for key in _DEFINITIONS if key in parameters.schema}
    return schema


def branches_of(parameters: Parameters, schema: JsonValue) -> list[Json]:
    """Schemas of at most one type each, of which a value must fit one. A `oneOf` that may overlap is refused anyway."""
    branches = []
    queue = [schema]
    for schema in queue:
        if not isinstance(schema, dict) or len(queue) > MAX_BRANCHES:
            raise Inexact
        keywords = keywords_of(schema)
        if keywords == {"$ref"}:
            queue.append(parameters.target(schema))
        elif keywords in ({"anyOf"}, {"oneOf"}, {"allOf"}):
            parts = schema[min(keywords)]
            if not isinstance(parts, list) or (keywords == {"allOf"} and len(parts) != 1):
                raise Inexact
            queue += parts
        elif isinstance(schema.get("type"), list):
            branches += [schema | {"type": type} for type in schema["type"][:MAX_BRANCHES]]
        else:
            branches.append(schema)
    return branches


def lengths_of(schema: Json) -> Lengths:
    least = schema.get("minLength", 0)
    most = schema.get("maxLength")
    if type(least) is not int or not 0 <= least <= MAX_MIN_LENGTH:
        raise Inexact
    if most is not None and (type(most) is not int or not least <= most < 1 << 31):
        raise Inexact
    return least, most


def keywords_of(schema: Json) -> set[str]:
    """The schema's keywords that may constrain a value."""
    return {key for key in schema if key not in _ANNOTATIONS and not key.startswith("x-")}
