"""Writes the rules for one tool's arguments in Gemma's notation, or as Python's keywords.

Both readers also take JSON for any value. So a value that the notation cannot enforce exactly is forced as JSON.
"""

import json
import re

from router.json_types import Json, JsonValue
from router.text.replies.lark_terms import MAX_GROWTH, Lengths, Terms, json_rule
from router.text.replies.markup import GEMMA_QUOTE
from router.text.replies.parameters import Parameters
from router.text.replies.tag_schema import (
    MAX_WORDS,
    Inexact,
    branches_of,
    keywords_of,
    lengths_of,
    properties_of,
    require_standalone_values,
    standalone,
)

MAX_DEPTH = 4  # of Gemma's lists and objects, which ends a schema that refers to itself
MAX_ITEMS = 256  # that a bound on a list may name
_BARE_KEY = re.compile(r"[\w.$@-]+")
_SCALARS = ("integer", "number", "boolean", "null")
_PYTHON_TYPES: dict[str, list[type]] = {
    "string": [str],
    "integer": [int],
    "number": [int, float],
    "boolean": [bool],
    "null": [type(None)],
}
_SINGLE_QUOTED = r"SINGLE_QUOTED: /'([^'\\]|\\[^uUx])*'/"


class _TooLarge(Exception):
    pass


class _Rules:
    def __init__(self, terms: Terms, name: str, schema: Json) -> None:
        self._terms = terms
        self._name = name
        self._parameters = Parameters(schema)
        self._rules: list[str] = []
        self._room = MAX_GROWTH * len(json_rule(schema))

    def write(self) -> list[str]:
        """The first rule has the given name."""
        try:
            require_standalone_values(self._parameters)
            body = self._arguments()
        except (Inexact, _TooLarge):
            self._rules = [f"{self._name}_json: {json_rule(self._parameters.schema)}"]
            body = self._as_json(f"{self._name}_json")
        return [f"{self._name}: {body}", *self._rules]

    def _arguments(self) -> str:
        raise NotImplementedError

    def _as_json(self, rule: str) -> str:
        return rule

    def _define(self, body: str) -> str:
        self._room -= len(body)
        if self._room < 0:
            raise _TooLarge
        name = f"{self._name}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _json(self, schema: JsonValue) -> str:
        return self._define(json_rule(standalone(self._parameters, [schema])))

    def _members(self, values: dict[str, str], required: list[str], assign: str, separator: str) -> str:
        """The members in order, with a separator between any two that are present."""
        if not all(map(_BARE_KEY.fullmatch, values)):
            raise Inexact
        rest = ""  # the members after this one, each after a separator
        starts: list[str] = []  # a list of members may start at any optional one, up to the first that is required
        for key, value in reversed(values.items()):
            member = f"{json.dumps(key + assign, ensure_ascii=False)} {value}"
            starts = [f"{member} {rest}", *([] if key in required else starts)]
            rest = self._define(f"({json.dumps(separator)} {member}){'' if key in required else '?'} {rest}")
        return f"({' | '.join(starts)}){'' if required else '?'}" if starts else ""


class KeywordRules(_Rules):
    """`(port='Bergen', nights=2)`. A value is JSON or, if simple, as Python prints it."""

    def _arguments(self) -> str:
        schema = self._parameters.schema
        values = {key: self._value(each) for key, each in properties_of(schema).items()}
        return f'"(" {self._members(values, schema.get("required", []), "=", ", ")} ")"'

    def _as_json(self, rule: str) -> str:
        return f'"(" {rule} ")"'

    def _value(self, schema: JsonValue) -> str:
        choices = [self._json(schema)]
        for branch in branches_of(self._parameters, schema):
            plain_type = branch.get("type", "string") if keywords_of(branch) <= {"type"} else None
            if plain_type == "string":
                choices.append("SINGLE_QUOTED")
                self._rules.append(_SINGLE_QUOTED)
            elif plain_type == "boolean":
                choices += ['"True"', '"False"']
            elif plain_type == "null":
                choices.append('"None"')
            simple = [word for word in _words(branch) if word.isprintable() and not re.search(r"['\\]", word)]
            choices += [json.dumps(f"'{word}'", ensure_ascii=False) for word in simple]
        return self._define(" | ".join(choices))


class GemmaRules(_Rules):
    """`{nights:2,port:<|"|>Bergen<|"|>}`. Keys are sorted, as Gemma's template shows them."""

    def _arguments(self) -> str:
        return self._object(self._parameters.schema, depth=0)

    def _object(self, schema: Json, depth: int) -> str:
        properties = properties_of(schema)
        values = {key: self._value(properties[key], depth + 1) for key in sorted(properties, key=str.lower)}
        return f'"{{" {self._members(values, schema.get("required", []), ":", ",")} "}}"'

    def _value(self, schema: JsonValue, depth: int) -> str:
        try:
            branches = filter(_is_possible, branches_of(self._parameters, schema))
            choices = [self._branch(branch, depth) for branch in branches]
        except Inexact:
            choices = []
        return self._define(" | ".join(choices)) if choices else self._json(schema)

    def _branch(self, schema: Json, depth: int) -> str:
        quote = self._terms.literal(GEMMA_QUOTE)
        keywords = keywords_of(schema) - {"type"}
        type = schema.get("type")
        if (words := _words(schema)) and all(word and GEMMA_QUOTE not in word for word in words):
            return f"{quote} ({' | '.join(json.dumps(word, ensure_ascii=False) for word in words)}) {quote}"
        if type in _SCALARS:
            return self._json(schema)
        if type == "string" and keywords <= {"minLength", "maxLength"}:
            return self._string(lengths_of(schema))
        if type is None and not keywords:
            return self._anything()
        if type == "array" and keywords <= {"items", "minItems", "maxItems"} and depth < MAX_DEPTH:
            return self._list(schema, depth)
        if type == "object" and depth < MAX_DEPTH:
            return self._object(schema, depth)
        raise Inexact

    def _string(self, lengths: Lengths) -> str:
        text, rule = self._terms.text_until(GEMMA_QUOTE, lengths)
        self._rules.append(rule)
        return f"{self._terms.literal(GEMMA_QUOTE)} {text}"

    def _list(self, schema: Json, depth: int) -> str:
        least = schema.get("minItems", 0)
        most = schema.get("maxItems", MAX_ITEMS)
        if type(least) is not int or type(most) is not int or not (0 <= least <= most and 1 < most <= MAX_ITEMS):
            raise Inexact
        item = self._value(schema.get("items", {}), depth + 1)
        more = f"{{{max(least - 1, 0)},{most - 1 if 'maxItems' in schema else ''}}}"
        return f'"[" ({item} ("," {item}){more}){"" if least else "?"} "]"'

    def _anything(self) -> str:
        self._rules += [
            f'anything: {self._string((0, None))} | any_scalar | "[" any_items? "]" | "{{" any_members? "}}"',
            f"any_scalar: {json_rule({'type': list(_SCALARS)})}",
            'any_items: anything ("," anything)*',
            'any_members: ANY_KEY anything ("," ANY_KEY anything)*',
            r"ANY_KEY: /[\w.$@-]{1,128}:/",
        ]
        return "anything"


def _words(schema: Json) -> list[str]:
    """The strings of an enum that admits nothing else."""
    options = schema.get("enum", [schema.get("const")])
    is_enum = keywords_of(schema) - {"type"} in ({"enum"}, {"const"}) and schema.get("type") in (None, "string")
    if not is_enum or not isinstance(options, list) or len(options) > MAX_WORDS:
        return []
    words = [option for option in options if isinstance(option, str)]
    return words if schema.get("type") or len(words) == len(options) else []


def _is_possible(schema: Json) -> bool:
    """False where an enum lists nothing of the type, as happens to one of several types beside an enum."""
    options = schema.get("enum")
    types = _PYTHON_TYPES.get(str(schema.get("type")))
    return not types or not isinstance(options, list) or any(type(option) in types for option in options)
