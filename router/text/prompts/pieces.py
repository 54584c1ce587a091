"""Tokenises long text piece by piece, so that time follows the limit on tokens and memory follows one piece.

A tokenizer holds over a hundred bytes of memory for each byte of the text that it is given.
"""

import re
from collections.abc import Callable, Iterator

from router.errors import RequestError, context_exceeded

Tokenize = Callable[[str], list[int]]

PIECE_CHARACTERS = 1 << 16
WORD_END = re.compile(r"(?<=[^\W_])(?=[\s,.，。、])")
# How far a word's end is looked for, and how much text on each side shows whether a cut there changes a token.
REACH_CHARACTERS = 256
# A cut at any other place changes the tokens next to it. This is far more than it adds to their number.
TOKENS_PER_CUT = 64


def encode_in_pieces(tokenize: Tokenize, text: str, param: str, limit: int | None) -> list[int]:
    """The ids that `tokenize(text)` gives. It stops with a refusal once they are over `limit` and more would follow."""
    _check_unicode(text, param)
    ids: list[int] = []
    for piece in _pieces(tokenize, text):
        if limit is not None:
            _count_roughly(tokenize, piece, param, limit, before=len(ids))
        ids += tokenize(piece)
    return ids


def refuse_if_far_over(tokenize: Tokenize, text: str, param: str, limit: int) -> None:
    _check_unicode(text, param)
    _count_roughly(tokenize, text, param, limit, before=0)


def _pieces(tokenize: Tokenize, text: str) -> Iterator[str]:
    """Cuts only where that changes no token. So a text without words stays in one piece."""
    start = 0
    for near in range(PIECE_CHARACTERS, len(text) - 2 * REACH_CHARACTERS, PIECE_CHARACTERS):
        found = WORD_END.search(text, near, near + REACH_CHARACTERS)
        if found:
            cut = found.start()
            left = text[cut - REACH_CHARACTERS : cut]
            right = text[cut : cut + REACH_CHARACTERS]
            if tokenize(left) + tokenize(right) == tokenize(left + right):
                yield text[start:cut]
                start = cut
    yield text[start:]


def _count_roughly(tokenize: Tokenize, text: str, param: str, limit: int, before: int) -> None:
    """Refuses where a lower bound on the tokens is over the limit. A text of under two pieces is not counted."""
    at_least = before
    for end in range(PIECE_CHARACTERS, len(text) - PIECE_CHARACTERS, PIECE_CHARACTERS):
        if at_least > limit:
            break
        at_least += len(tokenize(text[end - PIECE_CHARACTERS : end])) - TOKENS_PER_CUT
    if at_least > limit:
        raise context_exceeded(f"`{param}` has at least {at_least} tokens", limit, param)


def _check_unicode(text: str, param: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise RequestError(f"`{param}` holds half of a surrogate pair, which is not text.", param)
