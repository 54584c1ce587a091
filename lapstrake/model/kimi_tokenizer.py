"""Kimi's tokenizer, built from tiktoken.model with the `tokenizers` library.

The checkpoint's own class is remote code that wraps tiktoken, and grammars cannot be enforced with it.
"""

import base64
from pathlib import Path

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from router.json_types import Json
from shards.protocol.errors import SetupError

MODULES = ("tokenization_kimi.", "tokenization_moonshot.")  # Kimi K2's, and Moonlight's
RESERVED_IDS = 256  # follow the ranks, and hold the control tokens

# How Kimi splits text into words. It stands in the checkpoint's code, and in none of its data.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: str) -> dict[bytes, int]:
        """transformers would need the tiktoken package. A line is a token in base64, and its rank."""
        words = Path(path).read_bytes().split()
        try:
            pairs = zip(words[::2], words[1::2], strict=True)
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        except ValueError:
            ranks = {}
        if not ranks or sorted(ranks.values()) != list(range(len(ranks))):
            raise SetupError(f"The file {path!r} is not a list of tokens and ranks: download it again.")
        return ranks


def is_kimi(tokenizer_config: Json) -> bool:
    return any(module in str(tokenizer_config.get("auto_map")) for module in MODULES)


def build(ranks: Path, tokenizer_config: Json) -> PreTrainedTokenizerFast:
    backend = _Converter(vocab_file=str(ranks), pattern=PATTERN).converted()
    first = backend.get_vocab_size()
    named = {int(index): token for index, token in tokenizer_config["added_tokens_decoder"].items()}
    if first != min(named):
        raise SetupError(
            f"The file {str(ranks)!r} has {first} tokens, but {min(named)} are expected: download it again."
        )
    added = []
    for index in range(first, max(first + RESERVED_IDS, max(named) + 1)):
        token = named.get(index, {"content": f"<|reserved_token_{index}|>"})
        added.append(AddedToken(token["content"], special=token.get("special", True), normalized=False))
    backend.add_tokens(added)
    roles = ("bos_token", "eos_token", "unk_token", "pad_token")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=tokenizer_config.get("chat_template"),
        **{role: _content(tokenizer_config[role]) for role in roles if tokenizer_config.get(role)},
    )


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]
