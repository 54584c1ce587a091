"""Makes tool calls of the finished text of a call. An empty list means that the text is malformed."""

from collections.abc import Collection
from typing import Literal, NamedTuple

import regex

from router.json_types import Json, JsonValue
from router.text.replies.parameters import Parameters
from router.text.replies.schemas import restate
from router.text.replies.values import dumps, loads
from router.text.tools import as_function, is_custom, name_of

_PLAIN_NAME = regex.compile(r"[\w.:/-]{1,128}")
_ENVELOPE_KEYS = {"name", "arguments", "parameters", "id", "type"}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object; from a reply parser, the text itself for a custom tool


class Part(NamedTuple):
    """A stretch of a reply. In order, the parts hold each of its characters once."""

    # The last three are markup: either edge of a thought, the start of an answer, and any other.
    kind: Literal["content", "reasoning", "calls", "thought", "answer", "markup"]
    text: str  # empty for the edge of a thought that only the end of the reply closed
    calls: tuple[ToolCall, ...] = ()
    otherwise: Literal["content", "reasoning"] | None = None  # what doubtful calls are, if more text follows them


class Begun(NamedTuple):
    """The start of a call that is still being read. The next Part says what it came to."""

    name: str


class Piece(NamedTuple):
    """More of that call's JSON, between its outer braces."""

    text: str


Event = Part | Begun | Piece


class Tools:
    """The tools that a request offers."""

    def __init__(self, tools: list[Json], allowed: Collection[str] | None = None) -> None:
        """A call of a tool that is not `allowed` is no call."""
        functions = [tool.get("function", tool) for tool in map(as_function, tools)]
        self._schemas = {function.get("name"): function.get("parameters") for function in functions}
        self._allowed = allowed
        self._parameters: dict[str, Parameters] = {}
        self._enforced: dict[str, Parameters] = {}
        self.names = [name for name in self._schemas if isinstance(name, str) and name]
        self.custom = {name_of(tool) for tool in tools if is_custom(tool)}

    def resolve(self, name: str) -> str:
        """Several templates show tools in a namespace, which models then write before the name."""
        bare = name.removeprefix("functions.")
        return bare if name not in self._schemas and bare in self._schemas else name

    def offers(self, name: str) -> bool:
        return self.resolve(name) in self._schemas

    def parameters(self, name: str) -> Parameters:
        name = self.resolve(name)
        if name not in self._parameters:
            self._parameters[name] = Parameters(self._schemas.get(name))
        return self._parameters[name]

    def enforced_parameters(self, name: str) -> Parameters:
        """As a grammar has them."""
        if name not in self._enforced:
            self._enforced[name] = Parameters(restate(self._schemas.get(name) or {}))
        return self._enforced[name]

    def accepts(self, name: str, sure: bool = True) -> bool:
        """A `sure` call (see `CallSyntax`) may name an unknown tool, for the client to refuse."""
        if self._allowed is not None:
            return self.resolve(name) in self._allowed
        return self.offers(name) or (sure and bool(_PLAIN_NAME.fullmatch(name)))

    def call(self, name: JsonValue, arguments: JsonValue, sure: bool = True) -> ToolCall:
        """Raises ValueError."""
        if not isinstance(name, str) or not self.accepts(name, sure):
            raise ValueError("not a tool's name")
        if isinstance(arguments, str):
            arguments = loads(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        try:
            call = ToolCall(self.resolve(name), dumps(arguments))
        except RecursionError:
            raise ValueError("nested too deeply") from None
        "".join(call).encode()  # raises for half a surrogate pair, which could not be sent
        return call


def read_json(name: str | None, text: str, tools: Tools, sure: bool) -> list[ToolCall]:
    """The arguments of the tool `name` or, with no name, one or more objects that hold both."""
    try:
        value = loads(text)
        if name is not None:
            return [tools.call(name, value, sure)]
        items = value if isinstance(value, list) else [value]
        return [tools.call(*unpack(item, tools, sure), sure) for item in items]
    except ValueError:
        return []


def unpack(item: JsonValue, tools: Tools, sure: bool = True) -> tuple[str, JsonValue]:
    """The name and the arguments in a call's object. Raises ValueError."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("no name")
    name = function["name"]
    # A brace that closes early leaves an argument beside the others.
    strays = function.keys() - _ENVELOPE_KEYS
    if strays and (not sure or strays & tools.parameters(name).declared):
        raise ValueError("an argument stands outside the arguments")
    given = [function[key] for key in ("arguments", "parameters") if key in function]
    if len(given) == 1:
        return name, given[0]
    if sure and function.keys() == {"name"}:
        return name, {}
    raise ValueError("no arguments, or two sets of them")
