"""Text to tokens and back. Decoding goes through each token's bytes, so it costs the same at any length."""

from functools import cached_property
from typing import TYPE_CHECKING

from router.errors import RequestError, context_exceeded
from router.text.prompts.chat import ChatFormat, ChatOptions
from router.text.prompts.control import MARK, ControlTokens, LiteralEncoder
from router.text.prompts.messages import Json
from router.text.prompts.pieces import encode_in_pieces, refuse_if_far_over
from router.text.token_bytes import TokenBytes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Messages longer than this are counted before they are rendered too, since rendering copies them many times.
LONG_CONVERSATION_CHARACTERS = 1 << 20


class Vocabulary:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", size: int, allow_control_tokens: bool = False) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self.allow_control_tokens = allow_control_tokens
        added = tokenizer.added_tokens_decoder
        self.special = frozenset(tokenizer.all_special_ids) | {index for index, token in added.items() if token.special}
        self._bytes = TokenBytes(tokenizer)
        self.adds_prefix_space = self._bytes.adds_prefix_space

    def encode(self, text: str, add_special_tokens: bool, param: str = "prompt", limit: int | None = None) -> list[int]:
        """Raw text, in which a control token's spelling is that token. Text of more than `limit` tokens is refused."""
        ids = encode_in_pieces(self._tokenize, text, param, limit)
        if add_special_tokens:
            ids = self._with_special_tokens(ids)
        return _within(limit, ids, param)

    def encode_chat(
        self,
        messages: list[Json],
        tools: list[Json] | None,
        options: ChatOptions | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """`messages` are as `router.text.prompts.messages.normalise` leaves them."""
        # Templates trim text, and cut reasoning out of the assistant's. The rest all reaches the prompt.
        kept_text = "".join(message["content"].strip() for message in messages if message["role"] != "assistant")
        if limit is not None and len(kept_text) > LONG_CONVERSATION_CHARACTERS:
            refuse_if_far_over(self._tokenize, kept_text, "messages", limit)
        prompt = self._chat.prompt(messages, tools, options or ChatOptions())
        ids = encode_in_pieces(self._tokenize_marked, prompt, "messages", limit)
        if not self.tokenizer.chat_template:  # a template writes the special tokens itself
            ids = self._with_special_tokens(ids)
        return _within(limit, ids, "messages")

    @cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self.tokenizer)

    @cached_property
    def _literal(self) -> LiteralEncoder:
        return LiteralEncoder(self.tokenizer, self._control)

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, None if self.allow_control_tokens else self._control)

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _tokenize_marked(self, prompt: str) -> list[int]:
        if not hasattr(self.tokenizer, "backend_tokenizer"):  # `LiteralEncoder` needs a Rust tokenizer to copy
            return [token for part in prompt.split(MARK) for token in self._tokenize(part)]
        if MARK not in prompt:
            ids = self._tokenize(prompt)
            if self.allow_control_tokens or self._control.are_all_spelt(ids, prompt):
                return ids
        return self._literal.encode(prompt)

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        before, after = self._special_affixes
        return before + ids + after

    @cached_property
    def _special_affixes(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after any text."""
        bare = self._tokenize("a")
        framed = self._tokenize("a", add_special_tokens=True)
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    def check(self, ids: list[int], param: str) -> list[int]:
        if ids and not (min(ids) >= 0 and max(ids) < self.size):
            raise RequestError(f"`{param}` holds a token id outside 0 to {self.size - 1}.", param)
        return ids

    def bytes_of(self, token: int) -> bytes:
        return self._bytes[token]

    def text_of(self, token: int) -> str:
        """One token alone. Part of a character is spelled out, so that different tokens stay different."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        kept = [token for token in ids if token not in self.special] if skip_special_tokens else ids
        text = b"".join(map(self.bytes_of, kept)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_prefix_space else text


def _within(limit: int | None, ids: list[int], param: str) -> list[int]:
    if limit is not None and len(ids) > limit:
        raise context_exceeded(f"`{param}` has {len(ids)} tokens", limit, param)
    return ids
