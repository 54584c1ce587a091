"""Writes the grammar of one reply in llguidance's dialect of Lark."""

import json
from contextlib import suppress

from router.json_types import Json
from router.text.replies.lark_notations import GemmaRules, KeywordRules
from router.text.replies.lark_terms import MAX_GROWTH, Terms, json_rule, without
from router.text.replies.markup import GEMMA_QUOTE, ID, KEY, RAW_INPUT, Spelling, TagSpelling, Thought
from router.text.replies.parameters import Parameters
from router.text.replies.tag_schema import Inexact, Value, arguments_of, standalone
from router.text.replies.text_formats import TextFormat
from router.text.tools import INPUT

Arguments = Json | TextFormat  # a function's schema, or the grammar of a custom tool's input

_GEMMA_INPUT = TagSpelling(before_key="{", after_key=f":{GEMMA_QUOTE}", close=GEMMA_QUOTE, after="}")


class LarkWriter:
    def __init__(self, special: dict[str, int]) -> None:
        """special: the tokens that llguidance matches by id only, never by their text."""
        self._terms = Terms(special)
        self.literal = self._terms.literal

    def answer(self, header: str, rule: str) -> list[str]:
        return [f"answer: {self.literal(header)} value", f"value: {rule}"]

    def call_token(self, spelling: Spelling) -> str | None:
        """The special token with which calls begin, if they begin with one."""
        return self._terms.leading_special(spelling.begin + spelling.before_name)

    def text(self, thought: Thought, spelling: Spelling) -> list[str]:
        """Free text, which calls may follow."""
        if thought.answer:  # it is a message of its own, which ends as a thought does
            opening, closing, resume = map(self.literal, (thought.answer, thought.close, thought.resume))
            return [f"text: {opening} /(?s:.*)/ ({closing} ({resume} calls)?)?"]
        # Spelled out in ordinary tokens, the marker would begin calls for the parser but not for the grammar.
        return ["text: PROSE? calls?", f"PROSE: /(?s:.+)/ & {without(self.call_token(spelling) or '')}"]

    def calls(self, spelling: Spelling, functions: dict[str, Arguments], parallel: bool) -> list[str]:
        between = self.literal(spelling.between or "")
        end = self.literal(spelling.end)
        if spelling.between == "\n":
            # Step writes none, and Nemotron 3 writes one after its last call too, which must not force another call.
            between += "?"
            end = end or between
        more = f"({between} call)*" if parallel and spelling.between is not None else ""
        heads = [self._head(spelling, name) for name in functions]
        choices = " | ".join(f"{head} arguments_{i}" for i, head in enumerate(heads))
        gap = r"/\n{1,2}/?" if spelling.tags else ""  # their templates start a new line first
        rules = [
            f"calls: {gap} {self.literal(spelling.begin)} call {more} {end}",
            f"call: ({choices}) {self.literal(spelling.after_arguments)}",
        ]
        for index, arguments in enumerate(functions.values()):
            rules += self._arguments(index, arguments, spelling)
        return list(dict.fromkeys(rules))  # tools share the rules for free text

    def _arguments(self, index: int, arguments: Arguments, spelling: Spelling) -> list[str]:
        name = f"arguments_{index}"
        tags = spelling.tags
        if isinstance(arguments, TextFormat):
            tags = tags or (_GEMMA_INPUT if spelling.notation == "object" else RAW_INPUT)
            opening = self.literal(tags.before_key + INPUT + tags.after_key)
            closing = self.literal(tags.close + tags.after.replace(KEY, INPUT))
            return [f"{name}: {opening} input_{index} {closing}", f"input_{index}: {arguments.rule}"]
        if spelling.notation == "object":
            return GemmaRules(self._terms, name, arguments).write()
        if spelling.notation == "keywords":
            return KeywordRules(self._terms, name, arguments).write()
        as_json = json_rule(arguments)
        if tags is None:
            return [f"{name}: {as_json}"]
        with suppress(Inexact):
            rules = self._tagged(index, Parameters(arguments), tags)
            if sum(map(len, rules)) <= MAX_GROWTH * len(as_json):
                return rules
        gap = self.literal(tags.after) if tags.after.isspace() else ""
        return [f"{name}: object_{index} {gap}", f"object_{index}: {as_json}"]

    def _tagged(self, index: int, parameters: Parameters, tags: TagSpelling) -> list[str]:
        """The arguments in the schema's order. Raises Inexact."""
        rules = []
        sequence = []
        for position, (key, value) in enumerate(arguments_of(parameters).items()):
            if value.lengths and not value.others and parameters.admits(key, "null") and tags.after_json_key:
                value = value._replace(others=[{}])  # it has no type, and free text would be marked as a string
            choices, definitions = self._value(f"value_{index}_{position}", value, parameters, tags)
            optional = "" if key in parameters.schema.get("required", ()) else "?"
            bodies = [f"{self.literal(tags.before_key + key + after_key)} {body}" for after_key, body in choices]
            sequence.append(f"(({' | '.join(bodies)}) {self.literal(tags.after.replace(KEY, key))}){optional}")
            rules += definitions
        return [f"arguments_{index}: {' '.join(sequence)}", *rules]

    def _value(
        self, name: str, value: Value, parameters: Parameters, tags: TagSpelling
    ) -> tuple[list[tuple[str, str]], list[str]]:
        """Each way to write it (how its opening tag ends, and the rest up to its closing tag), and the rules needed."""
        if any(not word or not word.isprintable() or tags.close.strip() in word for word in value.words):
            raise Inexact
        close = self.literal(tags.close)
        choices = []
        rules = []
        if value.lengths:
            nulls = ("null", "None") if tags.python else ("null",)
            has_null = value.admits("null") and not tags.after_json_key
            text, rule = self._terms.text_until(tags.close, value.lengths, nulls if has_null else ())
            choices.append((tags.after_key, text))
            rules.append(rule)
            if not tags.after_json_key:  # free text covers every other value
                return choices, rules
        words = list(value.words)
        if tags.python and value.admits("boolean"):
            words += ["True", "False"]
        if tags.python and value.admits("null"):
            words.append("None")
        if words:
            listed = " | ".join(json.dumps(word, ensure_ascii=False) for word in words)
            choices.append((tags.after_key, f"({listed}) {close}"))
        if value.others:
            choices.append((tags.after_json_key or tags.after_key, f"{name} {close}"))
            rules.append(f"{name}: {json_rule(standalone(parameters, value.others))}")
        return choices, rules

    def _head(self, spelling: Spelling, name: str) -> str:
        around_id = (spelling.before_name + name + spelling.after_name).split(ID)
        return f" /{spelling.id_pattern}/ ".join(map(self.literal, around_id))

    def thought(self, thought: Thought) -> list[str]:
        """The rest of an open thought, up to where the answer starts."""
        closing = thought.close.strip()
        after = self.literal(thought.resume) if thought.resume else r"/\n{1,2}/?"
        if not self._terms.has_special(closing):
            return [f"thought: musing {after}", f"musing[lazy]: /(?s:.*)/ {json.dumps(closing)}"]
        # Spelled out in ordinary tokens, the marker would end the thought for the parser but not for the grammar.
        return [
            f"thought: MUSING {self.literal(closing)} {after}",
            f"MUSING: /(?s:.*)/ & {without(closing)}",
        ]
