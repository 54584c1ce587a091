"""Speculation by prompt lookup: where the text repeats itself, guess that it goes on as it did before."""

GRAM = 3  # tokens that index an earlier place
SHORTEST_MATCH = 5  # a wrong draft reads more experts for nothing, so short matches are not worth it
LONGEST_DRAFT = 23
REACH = 16384  # tokens of the prompt that are looked through


class NgramDrafter:
    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens  # the request's own list, which grows
        self.places: dict[tuple[int, ...], int] = {}  # where the token after each gram last stood
        self.indexed = max(GRAM, len(tokens) - REACH)  # indexed on first use: in a full batch that is never
        self.needed = SHORTEST_MATCH  # rises when drafts fail, which is the back-off
        self.source = 0  # offset of the last match from the end of the tokens

    def _index(self) -> None:
        tokens = self.tokens
        for place in range(self.indexed, len(tokens)):
            self.places[tuple(tokens[place - GRAM : place])] = place
        self.indexed = max(self.indexed, len(tokens))

    def _match(self, place: int) -> int:
        """How many tokens before `place` equal the last ones."""
        length = 0
        most = min(place, max(self.needed, LONGEST_DRAFT))
        while length < most and self.tokens[place - 1 - length] == self.tokens[-1 - length]:
            length += 1
        return length

    def _best_match(self) -> tuple[int, int]:
        """Its length, and the place after it."""
        self._index()
        end = len(self.tokens)
        places = (end + self.source if self.source else 0, self.places.get(tuple(self.tokens[-GRAM:]), 0))
        return max(((self._match(place), place) for place in places), key=lambda found: found[0])

    def is_promising(self) -> bool:
        """Whether there may be a draft after one more token."""
        match, _ = self._best_match()
        return match + 1 >= self.needed

    def propose(self, most: int) -> list[int]:
        """The longer the match so far, the longer the draft."""
        match, place = self._best_match()
        if match < self.needed:
            return []
        self.source = place - len(self.tokens)
        return self.tokens[place : place + min(match, most, LONGEST_DRAFT)]

    def learn(self, drafted: int, accepted: int) -> None:
        if 3 * accepted < drafted:
            self.needed = min(2 * self.needed, 256)
        elif accepted == drafted:
            self.needed = max(SHORTEST_MATCH, self.needed // 2)
