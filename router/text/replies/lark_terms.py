"""The smallest parts of a grammar in llguidance's dialect of Lark: literals, JSON values and free text."""

import json
import re

from router.json_types import Json

# Between two JSON tokens: one space, or one indented new line. With more, small models pad without end.
WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
MAX_GROWTH = 16  # of a schema that is restated value by value, where each needs its own copy of the definitions

Lengths = tuple[int, int | None]  # the least and the most


def json_rule(schema: Json) -> str:
    # Replaces the client's own options, which could ask llguidance to approximate.
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": WHITESPACE}})


def without(text: str) -> str:
    return f"~(/(?s:.*)/ {json.dumps(text)} /(?s:.*)/)"


class Terms:
    def __init__(self, special: dict[str, int]) -> None:
        """special: the tokens that llguidance matches by id only, never by their text."""
        self._special = special
        longest_first = sorted(special, key=len, reverse=True)
        self._cut = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    def has_special(self, text: str) -> bool:
        return bool(self._cut.search(text))

    def leading_special(self, text: str) -> str | None:
        found = self._cut.match(text)
        return found.group() if found else None

    def literal(self, text: str) -> str:
        parts = filter(None, self._cut.split(text))
        return " ".join(f"<[{self._special[part]}]>" if part in self._special else json.dumps(part) for part in parts)

    def text_until(self, close: str, lengths: Lengths, nulls: tuple[str, ...] = ()) -> tuple[str, str]:
        """Free text, or one of `nulls`, and then `close`. Returns the term, and the rule that it needs."""
        least, most = lengths
        name = f"text_{least}_{'any' if most is None else most}"
        upper_bound = "" if most is None else most
        text = f"/(?s:.{{{least},{upper_bound}}})/"
        if nulls and lengths != (0, None):
            name += "_or_null"
            text = f"({' | '.join([text, *map(json.dumps, nulls)])})"
        if self.has_special(close):
            ordinary = self._cut.split(close)[0]
            rule = f"{name.upper()}: ({text} & {without(close.strip())}) {self.literal(ordinary)}"
            return f"{name.upper()} {self.literal(close.removeprefix(ordinary))}", rule
        # A lazy match, since llguidance gives up on a bounded text that is intersected and then followed by a literal.
        quoted = json.dumps(close)
        too_soon = f" & ~(/(?s:.{{0,{least - 1}}})/ {quoted} /(?s:.*)/)" if least else ""
        return name, f"{name}[lazy]: ({text} {quoted}){too_soon}"
