"""The format that an answer must have, under the names that OpenAI, vLLM and SGLang give it."""

import json
from collections.abc import Callable
from typing import NamedTuple

from router.api.http import MAX_NESTING, is_too_deep
from router.api.schemas import SamplingFields, TextRequest
from router.errors import RequestError
from router.json_types import Json, JsonValue
from router.text.replies.grammar import ANY_OBJECT
from router.text.replies.text_formats import TextFormat


class AnswerFormat(NamedTuple):
    """The arguments of `Grammars.write` that have these names. One of the first two is set."""

    schema: Json | None = None
    text_format: TextFormat | None = None
    schema_param: str = ""


def answer_format(
    fields: SamplingFields, schema: Json | None = None, schema_param: str = "response_format", prefix: str = ""
) -> AnswerFormat | None:
    """`schema` is the one in the API's own field, `schema_param`. `prefix` is the path to `fields` in the body."""
    schemas = {schema_param: schema, f"{prefix}json_schema": fields.json_schema}
    texts: dict[str, tuple[Callable[[JsonValue, str], TextFormat], JsonValue]] = {
        f"{prefix}regex": (TextFormat.of_regex, fields.regex),
        f"{prefix}ebnf": (TextFormat.of_grammar, fields.ebnf),
    }
    if isinstance(fields, TextRequest):
        structured = fields.structured_outputs
        schemas |= {
            "guided_json": fields.guided_json,
            "structured_outputs.json": structured.json_,
            "structured_outputs.json_object": ANY_OBJECT if structured.json_object else None,
        }
        texts |= {
            "guided_regex": (TextFormat.of_regex, fields.guided_regex),
            "guided_choice": (TextFormat.of_choice, fields.guided_choice),
            "guided_grammar": (TextFormat.of_grammar, fields.guided_grammar),
            "structured_outputs.regex": (TextFormat.of_regex, structured.regex),
            "structured_outputs.choice": (TextFormat.of_choice, structured.choice),
            "structured_outputs.grammar": (TextFormat.of_grammar, structured.grammar),
        }
    given = [param for param, value in schemas.items() if value not in (None, "")]
    given += [param for param, (_, value) in texts.items() if value]
    if not given:
        return None
    if len(given) > 1:
        raise RequestError(f"`{given[0]}` and `{given[1]}` both give the answer's format: send one.", given[1])
    (param,) = given
    if param in schemas:
        return AnswerFormat(schema=_read_schema(schemas[param], param), schema_param=param)
    read, value = texts[param]
    return AnswerFormat(text_format=read(value, param))


def _read_schema(schema: JsonValue, param: str) -> Json:
    """A schema may come as its JSON text."""
    if isinstance(schema, dict):
        return schema
    try:
        schema = json.loads(schema)
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict) or is_too_deep(schema):
        raise RequestError(f"`{param}` must be a JSON object, nested at most {MAX_NESTING} deep.", param)
    return schema
