"""From a request's conversation to its token ids. router/text/prompts has the steps."""

from router.api.schemas import ConversationFields, Function
from router.errors import RequestError, context_exceeded
from router.json_types import Json
from router.text.prompts.chat import ChatOptions
from router.text.prompts.messages import normalise
from router.text.vocabulary import Vocabulary

# Arguments of `apply_chat_template` itself, which a template's variables must not reach.
RESERVED = {
    *("self", "conversation", "conversations", "messages", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


def tools_of(body: ConversationFields) -> list[Json] | None:
    return [tool.model_dump(exclude_none=True) | {"function": _function(tool.function)} for tool in body.tools] or None


def _function(function: Function) -> Json:
    """With `name` and `description` first: templates print the keys in order, and models were trained on that one."""
    fields = function.model_dump(exclude_none=True)
    return {key: fields[key] for key in ("name", "description") if key in fields} | fields


def encode_conversation(body: ConversationFields, vocabulary: Vocabulary, limit: int | None = None) -> list[int]:
    """A conversation of more than `limit` tokens is refused."""
    if not body.messages:
        raise RequestError("`messages` must hold at least one message.", "messages")
    reserved = RESERVED & body.chat_template_kwargs.keys()
    if reserved:
        raise RequestError(f"`chat_template_kwargs` may not set {min(reserved)}.", "chat_template_kwargs")
    if body.continue_final_message and body.add_generation_prompt:
        raise RequestError("`continue_final_message` rules out `add_generation_prompt`.", "continue_final_message")
    if limit is not None and len(body.messages) > limit:
        raise context_exceeded(f"`messages` holds {len(body.messages)} messages", limit, "messages")
    messages = [normalise(message.model_dump(), f"messages.{index}") for index, message in enumerate(body.messages)]
    options = ChatOptions(
        variables=body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
        add_generation_prompt=not body.continue_final_message and body.add_generation_prompt is not False,
        continue_final_message=body.continue_final_message,
    )
    return vocabulary.encode_chat(messages, tools_of(body), options, limit)
