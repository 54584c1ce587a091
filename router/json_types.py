"""Names for JSON whose shape a client, a chat template or a file decides."""

from typing import Any, TypeAlias

JsonValue: TypeAlias = Any
Json: TypeAlias = dict[str, JsonValue]  # a JSON object
