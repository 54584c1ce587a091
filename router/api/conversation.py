"""The conversation to which chat completions, Responses and Messages are translated, and its token ids.

router/text/prompts has the steps from one to the other.
"""

from dataclasses import dataclass, field, replace

from router.api.schemas import ConversationFields, Reasoning, TemplateFields, Thinking, Tool
from router.errors import RequestError, context_exceeded
from router.json_types import Json
from router.text.prompts.chat import ChatOptions
from router.text.prompts.effort import ON
from router.text.prompts.messages import normalise
from router.text.vocabulary import Vocabulary

# Arguments of `apply_chat_template` itself, which a template's variables must not reach.
RESERVED = {
    *("self", "conversation", "conversations", "messages", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


@dataclass
class Conversation:
    """Messages, tools and the tool choice have the shapes of chat completions, which templates read."""

    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    options: ChatOptions = field(default_factory=ChatOptions)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    needs_documents: bool = False  # the template must show the variable `documents`
    param: str = "messages"  # the request's field for the messages

    def add_to_answer(self, *, text: str = "", reasoning: str = "", call: Json | None = None) -> None:
        """The other APIs send an answer in parts. Parts in a row are one assistant message."""
        if not (text or reasoning or call):
            return
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        answer = self.messages[-1]
        if text:
            answer["content"].append({"type": "text", "text": text})
        if reasoning:
            answer["reasoning_content"] = "\n".join(filter(None, [answer.get("reasoning_content"), reasoning]))
        if call:
            answer.setdefault("tool_calls", []).append(call)

    def continue_answer(self) -> None:
        """The model goes on with the last message."""
        self.options = replace(self.options, add_generation_prompt=False, continue_final_message=True)

    def encode(self, vocabulary: Vocabulary, limit: int | None = None) -> list[int]:
        """A conversation of more than `limit` tokens is refused."""
        try:
            return self._encode(vocabulary, limit)
        except RequestError as error:
            if error.param != "messages" or self.param == "messages":
                raise
            raise type(error)(error.message.replace("`messages`", f"`{self.param}`"), self.param) from None

    def _encode(self, vocabulary: Vocabulary, limit: int | None) -> list[int]:
        if not self.messages:
            raise RequestError("`messages` must hold at least one message.", "messages")
        if limit is not None and len(self.messages) > limit:
            raise context_exceeded(f"`messages` holds {len(self.messages)} messages", limit, "messages")
        if self.needs_documents and "documents" not in str(vocabulary.tokenizer.chat_template):
            raise RequestError("The model's chat template has no place for `documents`.", "documents")
        messages = [normalise(message, f"messages.{index}") for index, message in enumerate(self.messages)]
        return vocabulary.encode_chat(messages, self.tools or None, self.options, limit)


def empty_conversation(fields: TemplateFields, default_effort: str | None = None) -> Conversation:
    """With the template's options. Only `reasoning_effort` is refused where the model cannot follow it."""
    reserved = RESERVED & fields.chat_template_kwargs.keys()
    if reserved:
        raise RequestError(f"`chat_template_kwargs` may not set {min(reserved)}.", "chat_template_kwargs")
    named: Json = {"documents": fields.documents, "verbosity": fields.verbosity}
    options = ChatOptions(
        variables={name: value for name, value in named.items() if value} | fields.chat_template_kwargs,
        reasoning_effort=fields.reasoning_effort or _preferred_effort(fields) or default_effort,
        effort_is_preference=not fields.reasoning_effort,
    )
    return Conversation(options=options, needs_documents=bool(fields.documents))


def _preferred_effort(fields: TemplateFields) -> str | None:
    reasoning = fields.reasoning if isinstance(fields.reasoning, Reasoning) else Reasoning(enabled=fields.reasoning)
    thinking = fields.thinking.type != "disabled" if isinstance(fields.thinking, Thinking) else fields.thinking
    switches = (fields.enable_thinking, thinking, reasoning.enabled)
    if False in switches:
        return "none"
    return reasoning.effort or (ON if True in switches else None)


def conversation_of(body: ConversationFields) -> Conversation:
    if body.continue_final_message and body.add_generation_prompt:
        raise RequestError("`continue_final_message` rules out `add_generation_prompt`.", "continue_final_message")
    conversation = empty_conversation(body)
    conversation.messages = [message.model_dump() for message in body.messages]
    conversation.tools = [_tool(tool) for tool in body.tools]
    if body.continue_final_message:
        conversation.continue_answer()
    elif body.add_generation_prompt is False:
        conversation.options = replace(conversation.options, add_generation_prompt=False)
    return conversation


def _tool(tool: Tool) -> Json:
    """With `name` and `description` first: templates print the keys in order, and models were trained on that one."""
    fields = getattr(tool, tool.type).model_dump(exclude_none=True)
    first = {key: fields[key] for key in ("name", "description") if key in fields}
    return {"type": tool.type, tool.type: first | fields}
