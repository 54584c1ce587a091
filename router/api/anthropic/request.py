"""The body of POST /v1/messages, and its translation to a conversation."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from router.api.agent import OMITTED, AgentRequest, function_tool, objects_in, only_text, string_at
from router.api.conversation import Conversation, empty_conversation
from router.api.schemas import MAX_TOOLS, Count, List, Name, Reasoning, Stops
from router.errors import RequestError
from router.json_types import Json, JsonValue

# Claude Code starts its system prompt with this line, which differs between requests and would spoil every prefix hit.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
# The calls and results of tools that Anthropic's servers ran.
HOSTED_BLOCK = re.compile(r"\w+_tool_(use|result)")


class Message(BaseModel):
    model_config = ConfigDict(strict=True)
    role: Literal["user", "assistant", "system"]
    content: str | List[Json]


class ToolChoice(BaseModel):
    model_config = ConfigDict(strict=True)
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    model_config = ConfigDict(strict=True)
    effort: Name | None = None
    format: OutputFormat | None = None


class MessagesRequest(AgentRequest):
    messages: List[Message]
    system: str | List[Json] = ""
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: Annotated[List[Json], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`


class Translation:
    def __init__(self, body: MessagesRequest) -> None:
        if body.output_config.effort:
            body.reasoning = Reasoning(effort=body.output_config.effort)
        self.conversation: Conversation = empty_conversation(body, default_effort="none")  # as Anthropic's default is
        self.skipped: list[str] = []
        self._add_tools(body)
        self._add_system(body.system, "system")
        for index, message in enumerate(body.messages):
            add = {"system": self._add_system, "user": self._add_user, "assistant": self._add_assistant}[message.role]
            add(message.content, f"messages.{index}.content")
        if not body.messages:
            raise RequestError("`messages` must hold at least one message.", "messages")
        for last in self.conversation.messages[-1:]:
            if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
                self.conversation.continue_answer()

    def _add_tools(self, body: MessagesRequest) -> None:
        conversation = self.conversation
        for tool, param in objects_in(body.tools, "tools"):
            kind = string_at(tool, "type", param, default="custom")
            if kind != "custom":  # Anthropic runs it, or has built its schema into the model
                self.skipped.append(kind)
                continue
            name = string_at(tool, "name", param)
            description = string_at(tool, "description", param, default="")
            schema = tool.get("input_schema")
            conversation.tools.append(function_tool(name, description, schema, f"{param}.input_schema"))
        choice = body.tool_choice
        if choice.type == "tool" and not choice.name:
            raise RequestError("`tool_choice` of the type tool needs a `name`.", "tool_choice.name")
        named = {"type": "function", "function": {"name": choice.name}}
        choices: Json = {"auto": "auto", "none": "none", "any": "required", "tool": named}
        conversation.tool_choice = choices[choice.type]
        conversation.parallel_tool_calls = not choice.disable_parallel_tool_use

    def _add_system(self, content: JsonValue, param: str) -> None:
        texts = [BILLING_HEADER.sub("", _text(block, path)) for block, path in _blocks(content, param)]
        if text := _join(texts):
            self.conversation.messages.append({"role": "system", "content": text})

    def _add_user(self, content: JsonValue, param: str) -> None:
        """Results come first, since templates want them right after their calls."""
        messages = self.conversation.messages
        blocks = _blocks(content, param)
        texts = []
        for block, path in blocks:
            if block.get("type") != "tool_result":
                texts.append(_text(block, path))
                continue
            parts = _blocks(block.get("content"), f"{path}.content")
            result = _join([_text(part, part_path, in_result=True) for part, part_path in parts])
            if block.get("is_error") is True:
                result = f"Error: {result}"
            messages.append({"role": "tool", "tool_call_id": string_at(block, "tool_use_id", path), "content": result})
        if texts or not blocks:
            messages.append({"role": "user", "content": _join(texts)})

    def _add_assistant(self, content: JsonValue, param: str) -> None:
        for block, path in _blocks(content, param):
            kind = string_at(block, "type", path)
            if kind == "thinking":
                self.conversation.add_to_answer(reasoning=string_at(block, "thinking", path, default=""))
            elif kind == "tool_use":
                function = {"name": string_at(block, "name", path), "arguments": block.get("input")}
                self.conversation.add_to_answer(call={"id": string_at(block, "id", path), "function": function})
            elif kind == "redacted_thinking" or HOSTED_BLOCK.fullmatch(kind[:128]):
                self.skipped.append(kind)
            else:
                self.conversation.add_to_answer(text=_text(block, path))


def _blocks(content: JsonValue, param: str) -> list[tuple[Json, str]]:
    return [({"type": "text", "text": content}, param)] if isinstance(content, str) else objects_in(content, param)


def _join(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))


def _text(block: Json, param: str, in_result: bool = False) -> str:
    kind = string_at(block, "type", param)
    if kind == "text":
        return string_at(block, "text", param)
    if kind == "tool_reference":
        return string_at(block, "tool_name", param)
    source = block.get("source")
    if kind == "search_result":
        body = [_text(part, path, in_result) for part, path in _blocks(block.get("content"), f"{param}.content")]
        return _join([string_at(block, "title", param, ""), string_at(block, "source", param, ""), *body])
    if kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        parts = _blocks(source.get("data", source.get("content")), f"{param}.source")
        body = [_text(part, path, in_result) for part, path in parts]
        return _join([string_at(block, "title", param, ""), string_at(block, "context", param, ""), *body])
    if in_result:
        return OMITTED.format(kind[:64])
    raise only_text(kind, param)
