"""The body of POST /v1/responses, and its translation to a conversation."""

import base64
import json
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from router.api.agent import OMITTED, AgentRequest, function_tool, objects_in, only_text, string_at
from router.api.conversation import Conversation, empty_conversation
from router.api.responses.store import History, NotStored, response_of_item
from router.api.schemas import MAX_TOOLS, Count, List, Name
from router.errors import ContextExceeded, RequestError
from router.json_types import Json, JsonValue
from router.text.prompts.messages import TEXT_PARTS
from router.text.replies.grammar import ANY_OBJECT
from router.text.vocabulary import Vocabulary

ROLES = ("user", "assistant", "system", "developer")
CARRIED_PREFIX = "lapstrake:"  # of an `encrypted_content` of ours, which is only encoded
MAX_REFERENCED_RESPONSES = 1024


class TextFormat(BaseModel):
    model_config = ConfigDict(extra="allow")  # for the response to repeat
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json | None = Field(default=None, alias="schema")


class TextConfig(BaseModel):
    model_config = ConfigDict(strict=True)
    format: TextFormat | None = None
    verbosity: Name | None = None


class ResponsesRequest(AgentRequest):
    input: str | List[Json] = []
    instructions: str = ""
    previous_response_id: Name = ""
    max_output_tokens: Count | None = None
    tools: Annotated[List[Json], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Annotated[List[Name], Field(max_length=64)] = []
    top_logprobs: Literal[0] = 0
    metadata: Annotated[dict[Name, Name], Field(max_length=64, fail_fast=True)] = {}
    store: bool = True
    background: bool = False

    @property
    def response_schema(self) -> Json | None:
        format = self.text.format
        if format is None or format.type == "text":
            return None
        if format.type == "json_schema" and format.schema_ is None:
            raise RequestError("`text.format` of the type json_schema needs a `schema`.", "text.format")
        return ANY_OBJECT if format.type == "json_object" else format.schema_


class ToolName(NamedTuple):
    namespace: str
    name: str

    @classmethod
    def at(cls, fields: Json, param: str) -> "ToolName":
        return cls(string_at(fields, "namespace", param, default=""), string_at(fields, "name", param))

    @property
    def flat(self) -> str:
        """As the model knows it."""
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class Translation:
    def __init__(self, body: ResponsesRequest, history: History) -> None:
        """Raises `NotStored` if `history` lacks a response that the body refers to."""
        body.verbosity = body.text.verbosity or body.verbosity
        self.conversation: Conversation = replace(empty_conversation(body), param="input")
        self.tool_names: dict[str, ToolName] = {}  # by flat name
        self.skipped: list[str] = []
        located = _resolve_items(body, history)
        self.items = [item for item, _ in located]
        for tool, param in objects_in(body.tools, "tools"):
            self._add_tool(tool, param)
        if body.instructions:
            self.conversation.messages.append({"role": "system", "content": body.instructions})
        for item, param in located:
            self._add_item(item, param)
        self.conversation.tool_choice = _tool_choice(body.tool_choice)
        self.conversation.parallel_tool_calls = body.parallel_tool_calls

    def _add_tool(self, tool: Json, param: str, namespace: str = "", about_namespace: str = "") -> None:
        kind = string_at(tool, "type", param)
        if kind not in ("function", "custom", "namespace"):  # OpenAI runs it, or has built it into the model
            self.skipped.append(kind)
            return
        name = ToolName(namespace, string_at(tool, "name", param))
        description = "\n".join(filter(None, [about_namespace, string_at(tool, "description", param, default="")]))
        if kind == "namespace":
            for index, (member, path) in enumerate(objects_in(tool.get("tools"), f"{param}.tools")):
                self._add_tool(member, path, name.flat, about_namespace="" if index else description)
            return
        if self.tool_names.setdefault(name.flat, name) != name:
            raise RequestError(f"`{param}` and another tool have one name, once namespaces are written out.", param)
        if len(self.conversation.tools) >= MAX_TOOLS:
            raise RequestError(f"`tools` holds more than {MAX_TOOLS} tools.", "tools")
        if kind == "custom":
            custom = {"name": name.flat, "description": description, "format": tool.get("format")}
            self.conversation.tools.append({"type": "custom", "custom": custom})
        else:
            parameters = tool.get("parameters")
            self.conversation.tools.append(function_tool(name.flat, description, parameters, f"{param}.parameters"))

    def _add_item(self, item: Json, param: str) -> None:
        conversation = self.conversation
        match string_at(item, "type", param, default="message"):
            case "message":
                self._add_message(item, param)
            case "reasoning":
                conversation.add_to_answer(reasoning=_reasoning(item, param))
            case "function_call":
                function = {"name": ToolName.at(item, param).flat, "arguments": item.get("arguments")}
                conversation.add_to_answer(call={"id": string_at(item, "call_id", param), "function": function})
            case "custom_tool_call":
                custom = {"name": ToolName.at(item, param).flat, "input": string_at(item, "input", param)}
                conversation.add_to_answer(call={"id": string_at(item, "call_id", param), "custom": custom})
            case "function_call_output" | "custom_tool_call_output":
                result = _text(item.get("output"), f"{param}.output", in_result=True)
                call_id = string_at(item, "call_id", param, default="")
                conversation.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case "additional_tools" | "tool_search_output":
                for tool, path in objects_in(item.get("tools"), f"{param}.tools"):
                    self._add_tool(tool, path)
            case "compaction" | "compaction_trigger":
                raise RequestError(f"`{param}` needs OpenAI's compaction, which this server does not offer.", param)
            case hosted:
                self.skipped.append(hosted)

    def _add_message(self, item: Json, param: str) -> None:
        role = item.get("role")
        if role not in ROLES:
            raise RequestError(f"`{param}.role` must be one of {', '.join(ROLES)}.", f"{param}.role")
        if item.get("content") is None and role != "assistant":
            raise RequestError(f"`{param}.content` is missing.", f"{param}.content")
        text = _text(item.get("content"), f"{param}.content")
        if role == "assistant":
            self.conversation.add_to_answer(text=text)
        else:
            self.conversation.messages.append({"role": role, "content": text})

    def drop_oldest_turns(self, vocabulary: Vocabulary, limit: int) -> None:
        """As few as bring the prompt within `limit` tokens. The leading instructions and the last turn stay."""
        messages = self.conversation.messages
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

        def fits(start: int) -> bool:
            self.conversation.messages = messages[: starts[0]] + messages[start:]
            try:
                self.conversation.encode(vocabulary, limit)
            except ContextExceeded:
                return False
            return True

        if starts and not fits(starts[0]):
            start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
            self.conversation.messages = messages[: starts[0]] + messages[start:]


def _resolve_items(body: ResponsesRequest, history: History) -> list[tuple[Json, str]]:
    """The previous response's items and then the body's, each with its path, and with no references left."""
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    located = objects_in(given, "input")
    references = {param: string_at(item, "id", param) for item, param in located if _is_reference(item)}
    wanted = {response_of_item(item_id): param for param, item_id in references.items()}
    if len(wanted) > MAX_REFERENCED_RESPONSES:
        raise RequestError(f"`input` refers to items of more than {MAX_REFERENCED_RESPONSES} responses.", "input")
    if body.previous_response_id:
        wanted[body.previous_response_id] = "previous_response_id"
    if missing := wanted.keys() - history.outputs.keys():
        raise NotStored.of(list(wanted), body.previous_response_id, param=wanted[min(missing)])

    outputs: Mapping[str, list[Json]] = {name: json.loads(output) for name, output in history.outputs.items()}
    by_id = {item["id"]: item for output in outputs.values() for item in output}
    for param, item_id in references.items():
        if item_id not in by_id:
            raise NotStored.of([], "", param)
    earlier = json.loads(history.input) + outputs[body.previous_response_id] if body.previous_response_id else []
    return [
        *((item, "previous_response_id") for item in earlier),
        *((by_id[references[param]] if param in references else item, param) for item, param in located),
    ]


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") == "allowed_tools":
        listed = objects_in(choice.get("tools"), "tool_choice.tools")
        tools = [{"name": ToolName.at(*each).flat} for each in listed if each[0].get("type") in ("function", "custom")]
        return choice | {"tools": tools}
    if choice.get("type") not in ("function", "custom"):
        raise RequestError("`tool_choice` may name only a function or a custom tool: no other runs.", "tool_choice")
    return {"name": ToolName.at(choice, "tool_choice").flat}


def _text(content: JsonValue, param: str, in_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part, path in objects_in(content, param):
        kind = string_at(part, "type", path)
        if kind in TEXT_PARTS:
            texts.append(string_at(part, TEXT_PARTS[kind], path))
        elif in_result:
            texts.append(OMITTED.format(kind[:64].removeprefix("input_")))
        else:
            raise only_text(kind, path)
    return "\n".join(filter(None, texts))


def carry(reasoning: str) -> str:
    """For clients that send back only a reasoning item's `encrypted_content`."""
    return CARRIED_PREFIX + base64.b64encode(reasoning.encode()).decode()


def _reasoning(item: Json, param: str) -> str:
    def text_of(key: str) -> str:
        parts = objects_in(item.get(key), f"{param}.{key}")
        return "\n".join(string_at(part, "text", path, default="") for part, path in parts)

    if text := text_of("content"):
        return text
    carried = string_at(item, "encrypted_content", param, default="")
    if carried.startswith(CARRIED_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(carried.removeprefix(CARRIED_PREFIX)).decode()
    return text_of("summary")
