"""Text to tokens and back. Decoding goes through each token's bytes, so it costs the same at any length."""

import re
from typing import Any

from jinja2 import TemplateError

from router.errors import RequestError, context_exceeded

# Byte-level BPE spells a printable byte as itself, and the others as the code points from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, allow_control_tokens: bool = False) -> None:
        self.tokenizer, self.size = tokenizer, size
        self.allow_control_tokens = allow_control_tokens
        added = tokenizer.added_tokens_decoder
        self.special = frozenset(tokenizer.all_special_ids) | {index for index, each in added.items() if each.special}
        self._bytes = {index: each.content.encode() for index, each in added.items()}
        self._count = len(tokenizer)  # the model's vocabulary may be padded beyond it
        pieces = "".join(tokenizer.convert_ids_to_tokens(self.encode("a b", False)))
        self._byte_level = "Ġ" in pieces
        # SentencePiece puts a space before the first word, and takes it off again when decoding.
        self.pads_start = pieces.startswith("▁")

    def encode(self, text: str, add_special_tokens: bool, param: str = "prompt", limit: int | None = None) -> list[int]:
        """Text of more than `limit` tokens is refused."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(f"`{param}` holds half of a surrogate pair, which is not text.", param) from None
        ids = list(self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
        if limit is not None and len(ids) > limit:
            raise context_exceeded(f"`{param}` has {len(ids)} tokens", limit, param)
        return ids

    def check(self, ids: list[int], param: str) -> list[int]:
        if ids and not (min(ids) >= 0 and max(ids) < self.size):
            raise RequestError(f"`{param}` holds a token id outside 0 to {self.size - 1}.", param)
        return ids

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            piece = (self.tokenizer.convert_ids_to_tokens(token) if token < self._count else None) or ""
            if self._byte_level and all(char in _BYTE_OF for char in piece):
                self._bytes[token] = bytes(map(_BYTE_OF.__getitem__, piece))
            elif re.fullmatch("<0x[0-9A-F]{2}>", piece):
                self._bytes[token] = bytes.fromhex(piece[3:5])
            else:
                self._bytes[token] = piece.replace("▁", " ").encode()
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
        return text.removeprefix(" ") if self.pads_start else text

    def encode_chat(
        self, messages: list[dict[str, Any]], tools: list[dict] | None, limit: int | None = None, /, **options: Any
    ) -> list[int]:
        """`options` are add_generation_prompt, continue_final_message and the template's own variables."""
        if not self.tokenizer.chat_template:
            if tools:
                raise RequestError("The model has no chat template, so it cannot be told of `tools`.", "tools")
            return self.encode("\n".join(message["content"] for message in messages), True, "messages", limit)
        try:
            text = self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        except Exception as error:
            # A template's own complaint is worth passing on; transformers' may quote the conversation.
            cause = str(error)[:200] if isinstance(error, TemplateError) else type(error).__name__
            raise RequestError(f"The model's chat template cannot render `messages`: {cause}", "messages") from None
        return self.encode(text, False, "messages", limit)  # the template writes the special tokens itself
