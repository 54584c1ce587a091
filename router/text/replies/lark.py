"""Writes the grammar of one reply in llguidance's dialect of Lark."""

import json
import re
from contextlib import suppress

from router.json_types import Json
from router.text.replies.markup import ID, Spelling, TagSpelling, Thought
from router.text.replies.parameters import Parameters
from router.text.replies.tag_schema import Inexact, Value, arguments_of, standalone

# Between two JSON tokens: one space, or one indented new line. With more, small models pad without end.
WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
MAX_GROWTH = 16  # of a schema that is restated for tags, where each value needs its own copy of the definitions


def json_rule(schema: Json) -> str:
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
        return " ".join(f"<[{self._special[part]}]>" if part in self._special else json.dumps(part) for part in parts)

    def answer(self, header: str, schema: Json) -> list[str]:
        return [f"answer: {self.literal(header)} value", f"value: {json_rule(schema)}"]

    def calls(self, spelling: Spelling, functions: dict[str, Json], parallel: bool) -> list[str]:
        more = ""
        if parallel and spelling.between is not None:
            more = f"({self.literal(spelling.between)} call)*"
        heads = [self._head(spelling, name) for name in functions]
        choices = " | ".join(f"{head} arguments_{i}" for i, head in enumerate(heads))
        gap = r"/\n{1,2}/?" if spelling.tags else ""  # their templates start a new line first
        rules = [
            f"calls: {gap} {self.literal(spelling.begin)} call {more} {self.literal(spelling.end)}",
            f"call: ({choices}) {self.literal(spelling.after_arguments)}",
        ]
        for index, schema in enumerate(functions.values()):
            rules += self._arguments(index, schema, spelling.tags)
        return list(dict.fromkeys(rules))  # tools share the rules for free text

    def _arguments(self, index: int, schema: Json, tags: TagSpelling | None) -> list[str]:
        as_json = json_rule(schema)
        if tags is None:
            return [f"arguments_{index}: {as_json}"]
        with suppress(Inexact):
            rules = self._tagged(index, Parameters(schema), tags)
            if sum(map(len, rules)) <= MAX_GROWTH * len(as_json):
                return rules
        return [f"arguments_{index}: object_{index} {self.literal(tags.after)}", f"object_{index}: {as_json}"]

    def _tagged(self, index: int, parameters: Parameters, tags: TagSpelling) -> list[str]:
        """The arguments in the schema's order. Raises Inexact."""
        rules = []
        sequence = []
        for position, (key, value) in enumerate(arguments_of(parameters).items()):
            if value.lengths:
                body, definitions = self._free_text(value, tags)
            else:
                body, definitions = self._fixed(f"value_{index}_{position}", value, parameters, tags)
            optional = "" if key in parameters.schema.get("required", ()) else "?"
            opening = self.literal(tags.before_key + key + tags.after_key)
            sequence.append(f"({opening} {body} {self.literal(tags.after)}){optional}")
            rules += definitions
        return [f"arguments_{index}: {' '.join(sequence)}", *rules]

    def _free_text(self, value: Value, tags: TagSpelling) -> tuple[str, list[str]]:
        """Text up to its closing tag, and the rule for it."""
        assert value.lengths
        least, most = value.lengths
        name = f"text_{least}_{'any' if most is None else most}"
        upper_bound = "" if most is None else most
        text = f"/(?s:.{{{least},{upper_bound}}})/"
        if value.admits("null") and value.lengths != (0, None):
            name += "_or_null"
            text = f'({text} | "null"' + (' | "None")' if tags.python else ")")
        ordinary = self._cut.split(tags.close)[0]
        if ordinary != tags.close:  # a special token ends it
            rule = f"{name.upper()}: ({text} & {_without(tags.close.strip())}) {self.literal(ordinary)}"
            return f"{name.upper()} {self.literal(tags.close.removeprefix(ordinary))}", [rule]
        # A lazy match, since llguidance gives up on a bounded text that is intersected and then followed by a literal.
        close = json.dumps(tags.close)
        too_soon = f" & ~(/(?s:.{{0,{least - 1}}})/ {close} /(?s:.*)/)" if least else ""
        return name, [f"{name}[lazy]: ({text} {close}){too_soon}"]

    def _fixed(self, name: str, value: Value, parameters: Parameters, tags: TagSpelling) -> tuple[str, list[str]]:
        """One of an enum's strings or a JSON value, with its closing tag, and the rule for the JSON."""
        if any(not word or not word.isprintable() or tags.close.strip() in word for word in value.words):
            raise Inexact
        words = list(value.words)
        if tags.python and value.admits("boolean"):
            words += ["True", "False"]
        if tags.python and value.admits("null"):
            words.append("None")
        choices = [json.dumps(word, ensure_ascii=False) for word in words]
        rules = []
        if value.others:
            choices.append(name)
            rules.append(f"{name}: {json_rule(standalone(parameters, value.others))}")
        return f"({' | '.join(choices)}) {self.literal(tags.close)}", rules

    def _head(self, spelling: Spelling, name: str) -> str:
        around_id = (spelling.before_name + name + spelling.after_name).split(ID)
        return f" /{spelling.id_pattern}/ ".join(map(self.literal, around_id))

    def thought(self, thought: Thought) -> list[str]:
        """The rest of an open thought, up to where the answer starts."""
        closing = thought.close.strip()
        after = self.literal(thought.resume) if thought.resume else r"/\n{1,2}/?"
        if not any(part in self._special for part in self._cut.split(closing)):
            return [f"thought: musing {after}", f"musing[lazy]: /(?s:.*)/ {json.dumps(closing)}"]
        # Spelled out in ordinary tokens, the marker would end the thought for the parser but not for the grammar.
        return [
            f"thought: MUSING {self.literal(closing)} {after}",
            f"MUSING: /(?s:.*)/ & {_without(closing)}",
        ]


def _without(text: str) -> str:
    return f"~(/(?s:.*)/ {json.dumps(text)} /(?s:.*)/)"
