"""Writes the grammar of one reply in llguidance's dialect of Lark."""

import json
import re

from router.agents.families import Spelling, Thought

# Between two JSON tokens: one space, or one indented new line. With more, small models pad without end.
WHITESPACE = r"\x20|\n[\x20\t]{0,24}"


def json_rule(schema: dict) -> str:
    # Replaces the client's own options, which could ask llguidance to approximate.
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": WHITESPACE}})


class LarkWriter:
    def __init__(self, special: dict[str, int]) -> None:
        """special: the tokens that llguidance matches by id only, never by their text."""
        self._special = special
        longest_first = sorted(special, key=len, reverse=True)
        self._cut = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    def literal(self, text: str) -> str:
        parts = filter(None, self._cut.split(text))
        return " ".join(f"<[{self._special[p]}]>" if p in self._special else json.dumps(p) for p in parts)

    def answer(self, header: str, schema: dict) -> list[str]:
        return [f"answer: {self.literal(header)} value", f"value: {json_rule(schema)}"]

    def calls(self, spelling: Spelling, functions: dict[str, dict], parallel: bool) -> list[str]:
        more = f"({self.literal(spelling.between)} call)*" if parallel and spelling.between is not None else ""
        heads = [self.literal(spelling.before_name + name + spelling.after_name) for name in functions]
        choices = " | ".join(f"{head} arguments_{i}" for i, head in enumerate(heads))
        return [
            f"calls: {self.literal(spelling.begin)} call {more} {self.literal(spelling.end)}",
            f"call: ({choices}) {self.literal(spelling.after_arguments)}",
            *(f"arguments_{i}: {json_rule(schema)}" for i, schema in enumerate(functions.values())),
        ]

    def thought(self, thought: Thought) -> list[str]:
        """The rest of an open thought, up to where the answer starts."""
        closing = thought.close.strip()
        after = self.literal(thought.resume) if thought.resume else r"/\n{1,2}/?"
        if not any(part in self._special for part in self._cut.split(closing)):
            return [f"thought: musing {after}", f"musing[lazy]: /(?s:.*)/ {json.dumps(closing)}"]
        # Spelled out in ordinary tokens, the marker would end the thought for the parser but not for the grammar.
        return [
            f"thought: MUSING {self.literal(closing)} {after}",
            f"MUSING: /(?s:.*)/ & ~(/(?s:.*)/ {json.dumps(closing)} /(?s:.*)/)",
        ]
