"""JSON whose numbers stay as they were written, since a float would change 9007199254740993 or 0.10000000000000001."""

import ast
import json
import re
from dataclasses import dataclass
from typing import NoReturn

from router.json_types import Json, JsonValue

PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
# An unclosed string runs to the end, so that no text is searched twice.
_PYTHON_ONLY = re.compile(r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|\b(?:True|False|None)\b""", re.DOTALL)


@dataclass(frozen=True)
class Number:
    """A JSON number, as it was written."""

    text: str


def loads(text: str) -> JsonValue:
    """Raises ValueError. Takes a raw new line or tab in a string, which models write in long ones."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def loads_python(text: str) -> JsonValue:
    """A value as Python prints it, which is how some templates show arguments. Raises ValueError."""
    try:
        return loads(_PYTHON_ONLY.sub(lambda found: json.dumps(ast.literal_eval(found.group())), text))
    except SyntaxError:
        raise ValueError("not a Python value") from None


def dumps(value: JsonValue) -> str:
    if isinstance(value, Number):
        return value.text
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dumps(key)}: {dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dumps, value)) + "]"
    return _ENCODER.encode(value)


def unique(pairs: list[tuple[str, JsonValue]]) -> Json:
    """Raises ValueError for a key with two different values: nothing says which one was meant."""
    members: Json = {}
    for key, value in pairs:
        if members.setdefault(key, value) != value:
            raise ValueError("a key is given twice")
    return members


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=_refuse, object_pairs_hook=unique, strict=False
)
