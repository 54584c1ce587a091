"""A reply's blocks as output items, and the events that build those."""

from collections.abc import Iterator

from router.api.reply import Block, ReplyEvent
from router.api.responses.request import ToolName, carry
from router.json_types import Json

ITEM_STATUS = {"open": "in_progress", "whole": "completed", "cut off": "incomplete", "malformed": "incomplete"}
# By an item's type: the prefix of its id, the stem of its text's events, and the field that holds the whole text.
ITEM_TYPES = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class ItemWriter:
    def __init__(self, token: str, tool_names: dict[str, ToolName], carries_reasoning: bool) -> None:
        """`token` is the response's. With `carries_reasoning`, a reasoning item has `encrypted_content`."""
        self._token = token
        self._tool_names = tool_names
        self._carries_reasoning = carries_reasoning

    def item(self, block: Block, is_empty: bool = False) -> Json:
        """`is_empty`: as it was at its start."""
        kind = _item_type(block)
        text = "" if is_empty else block.text
        item: Json = {"id": self._id(block), "type": kind, "status": ITEM_STATUS["open" if is_empty else block.state]}
        if block.kind == "call":
            namespace, name = self._tool_names.get(block.name, ToolName("", block.name))
            _, _, field = ITEM_TYPES[kind]
            item |= {"call_id": block.call_id, "name": name, field: text}
            return item | {"namespace": namespace} if namespace else item
        item["content"] = [] if is_empty else [_part(block, text)]
        if block.kind == "text":
            return item | {"role": "assistant"}
        if self._carries_reasoning and not is_empty:
            item["encrypted_content"] = carry(text)
        return item | {"summary": []}

    def events(self, event: ReplyEvent) -> Iterator[tuple[str, Json]]:
        """The type and the fields of each."""
        block = event.block
        _, stem, field = ITEM_TYPES[_item_type(block)]
        has_part = block.kind != "call"
        place: Json = {"item_id": self._id(block), "output_index": block.index}
        if has_part:
            place["content_index"] = 0
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if event.kind == "start":
            yield "response.output_item.added", {"output_index": block.index, "item": self.item(block, is_empty=True)}
            if has_part:
                yield "response.content_part.added", place | {"part": _part(block, "")}
        elif event.kind == "delta":
            yield f"{stem}.delta", place | logprobs | {"delta": event.text}
        else:
            yield f"{stem}.done", place | logprobs | {field: block.text}
            if has_part:
                yield "response.content_part.done", place | {"part": _part(block, block.text)}
            yield "response.output_item.done", {"output_index": block.index, "item": self.item(block)}

    def _id(self, block: Block) -> str:
        prefix, _, _ = ITEM_TYPES[_item_type(block)]
        return f"{prefix}_{self._token}_{block.index}"


def _item_type(block: Block) -> str:
    if block.kind == "call":
        return "custom_tool_call" if block.is_custom else "function_call"
    return "message" if block.kind == "text" else "reasoning"


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
