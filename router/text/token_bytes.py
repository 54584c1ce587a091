"""Each token's bytes, for byte-level BPE and for SentencePiece with byte fallback.

Logprobs report these bytes, and tokenizers has no call that gives them: its decoders return text, with U+FFFD for part
of a character.
"""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BYTE_LEVEL_SPACE = "Ġ"
SENTENCEPIECE_SPACE = "▁"
BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")

# Byte-level BPE spells a printable byte as itself, and the others as the code points from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)}


class TokenBytes(dict[int, bytes]):
    """By token id. An entry is made when it is first read."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        super().__init__({token: added.content.encode() for token, added in tokenizer.added_tokens_decoder.items()})
        self._tokenizer = tokenizer
        self._num_tokens = len(tokenizer)
        # How it spells a space tells the scheme, also for a checkpoint's own tokenizer, which has no decoder to ask.
        spelling = "".join(tokenizer.convert_ids_to_tokens(tokenizer("a b", add_special_tokens=False)["input_ids"]))
        self._is_byte_level = BYTE_LEVEL_SPACE in spelling
        # SentencePiece puts a space before the first word, and takes it off again when decoding.
        self.adds_prefix_space = spelling.startswith(SENTENCEPIECE_SPACE)

    def __missing__(self, token: int) -> bytes:
        self[token] = self._look_up(token)
        return self[token]

    def _look_up(self, token: int) -> bytes:
        if token >= self._num_tokens:  # the model's vocabulary may be padded beyond the tokenizer's
            return b""
        piece = self._tokenizer.convert_ids_to_tokens(token) or ""
        if self._is_byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if match := BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace(SENTENCEPIECE_SPACE, " ").encode()
