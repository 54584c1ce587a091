"""A request's tokens, as the sampling penalties read them."""

from collections.abc import Iterable

import numpy as np


class TokenCounts:
    """How often each token occurs in a sequence that grows and shrinks index its end."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}  # by token, in order of first occurrence
        self._table = np.zeros((2, 64), np.int64)  # each slot's token, and its count

    def push(self, token: int) -> None:
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == self._table.shape[1]:
            self._table = np.concatenate([self._table, np.zeros_like(self._table)], axis=1)
        self._table[0, slot] = token
        self._table[1, slot] += 1

    def pop(self, token: int) -> None:
        """Undoes the last push. A token whose count falls to 0 is therefore in the last slot."""
        slot = self._slots[token]
        self._table[1, slot] -= 1
        if not self._table[1, slot]:
            del self._slots[token]

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct tokens, and their counts."""
        tokens, counts = self._table[:, : len(self._slots)].copy()
        return tokens, counts


class History:
    """Counts incrementally, so that sampling does not scan the context. Counting is lazy."""

    def __init__(self, tokens: Iterable[int], prompt_len: int) -> None:
        self._tokens = list(tokens)
        self._prompt_len = prompt_len
        self._num_counted = 0
        self._seen = TokenCounts()
        self._generated = TokenCounts()

    def write(self, position: int, tokens: list[int]) -> None:
        """Replaces the tokens from `position` on, which rolls back rejected drafts."""
        self._count_to(min(position, self._num_counted))
        self._tokens[position:] = tokens

    def seen(self, position: int) -> np.ndarray:
        """The distinct tokens before `position`, those of the prompt included."""
        self._count_to(position)
        return self._seen.read()[0]

    def generated(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The distinct tokens between the prompt and `position`, and their counts."""
        self._count_to(position)
        return self._generated.read()

    def output_tail(self, position: int, count: int) -> tuple[int, ...]:
        """The last `count` tokens before `position`, or fewer where the output has no more."""
        return tuple(self._tokens[max(self._prompt_len, position - count) : position])

    def _count_to(self, position: int) -> None:
        position = min(position, len(self._tokens))
        for index in range(self._num_counted, position):
            self._seen.push(self._tokens[index])
            if index >= self._prompt_len:
                self._generated.push(self._tokens[index])
        for index in reversed(range(position, self._num_counted)):
            self._seen.pop(self._tokens[index])
            if index >= self._prompt_len:
                self._generated.pop(self._tokens[index])
        self._num_counted = position
