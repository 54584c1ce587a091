"""What a client may ask an answer to match, other than a JSON schema: a regex, a choice of strings, or a grammar."""

import json
from typing import NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from router.errors import RequestError

# A pattern is unfolded only when the reply reaches it, which is on the router's loop.
MAX_PATTERN_LENGTH = 4096
MAX_GRAMMAR_LENGTH = 1 << 16
MAX_GBNF_RULES = 512  # their conversion to Lark takes time in the square of this


class TextFormat(NamedTuple):
    lark: str  # a whole grammar
    param: str  # the request's field, for error messages

    @classmethod
    def of_regex(cls, pattern: str, param: str) -> "TextFormat":
        _check_text(pattern, MAX_PATTERN_LENGTH, param)
        return cls(f"start: /{regex_to_lark(pattern)}/", param)

    @classmethod
    def of_choice(cls, choices: list[str], param: str) -> "TextFormat":
        _check_text("".join(choices), MAX_GRAMMAR_LENGTH, param)
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in dict.fromkeys(choices) if choice)
        return cls(f"start: CHOICE{'?' if '' in choices else ''}\nCHOICE: {options}", param)

    @classmethod
    def of_grammar(cls, source: str, param: str) -> "TextFormat":
        """Lark, which starts at the rule `start`, or else EBNF as llama.cpp has it (GBNF), which starts at `root`."""
        _check_text(source, MAX_GRAMMAR_LENGTH, param)
        if is_lark_syntax(source) or "::=" not in source:
            return cls(source, param)
        if source.count("::=") > MAX_GBNF_RULES:
            raise RequestError(f"{param} cannot be enforced: it has more than {MAX_GBNF_RULES} rules.", param)
        try:
            return cls(gbnf_to_lark(source), param)
        except Exception as error:  # the converter raises the base class
            raise RequestError(f"{param} is not valid EBNF: {str(error)[:200]}", param) from None

    @property
    def rule(self) -> str:
        """For use inside another grammar. Its names stay its own, and its lines keep their numbers."""
        return f"%lark {{ {self.lark}\n}}"


def _check_text(text: str, limit: int, param: str) -> None:
    if not text:
        raise RequestError(f"{param} is empty.", param)
    if len(text) > limit:
        raise RequestError(f"{param} cannot be enforced: it has more than {limit} characters.", param)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{param} holds half of a surrogate pair, which is not text.", param) from None
