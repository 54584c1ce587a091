"""The terms in which a reply format is described. Every pattern looks at no more than `scanner.REACH` characters."""

from typing import Literal, NamedTuple

NAME = r"""[^\s<>{}\[\]"\\]{1,128}"""
NAMED = f"(?P<name>{NAME})"
# Bounded, so that text which only looks like the start of a marker is not held back for long.
GAP = r"\s{0,32}"
REPLY_END = r"(?![\s\S])"  # unlike \Z, a partial match knows that more text could change it
ID = "\0"  # in a Spelling, the place of the id that the model gives its call
KEY = "\1"  # in a TagSpelling's `after`, the place of the argument's key
GEMMA_QUOTE = '<|"|>'
MINIMAX_PREFIX = "]<]minimax[>["  # M3 writes this token before every tag of a call

Notation = Literal["object", "keywords", "elements"]  # arguments that are neither JSON nor tags: see notations.py


class TagSpelling(NamedTuple):
    """The literal text around one argument that a grammar forces as text."""

    before_key: str
    after_key: str
    close: str
    after: str
    python: bool = False  # a value may be spelled as Python prints it
    after_json_key: str = ""  # in place of `after_key`, where the tag says that the value is no string


# A grammar for a custom tool's input cannot be enforced inside a JSON string. The input then stands in these tags.
RAW_INPUT = TagSpelling(before_key="<raw ", after_key=">\n", close="\n</raw>", after="")


class Spelling(NamedTuple):
    """The literal text around calls that a grammar forces."""

    begin: str
    before_name: str
    after_name: str
    after_arguments: str
    between: str | None  # None: one call per reply
    end: str
    id_pattern: str = ""  # of what stands at ID
    # With neither of these two, the arguments are JSON.
    tags: TagSpelling | None = None
    notation: Notation | None = None

    def literals(self) -> list[str]:
        quotes = [GEMMA_QUOTE] if self.notation == "object" else []
        return [each for each in (*self, *(self.tags or ()), *quotes) if isinstance(each, str)]


class Thought(NamedTuple):
    """The literal text around reasoning, for a grammar."""

    open: str = "<think>"
    close: str = "</think>"
    resume: str = ""  # starts the message after it
    answer: str = ""  # stands before an answer
    skipped_by_close: bool = False  # a model that chooses not to think starts with `close`


class Delimiters(NamedTuple):
    """The patterns around reasoning, or around an answer that has markup of its own."""

    open: str
    close: str
    anywhere: bool = False  # otherwise it counts only before any text: later on, the model is talking about it


class Tags(NamedTuple):
    """The patterns of arguments that are written as text."""

    open: str  # has the group `key`, and may have `string`, which is "true" or "false"
    close: str
    next_call: str  # anything that starts a call, even a malformed one
    padded: bool = False  # a value has a new line on each side
    python: bool = False  # a value may be spelled as Python prints it


class CallSyntax(NamedTuple):
    """One way to write a call: a head, then JSON, tags or a notation, then a foot.

    The head's group `name` is the tool; without it, the JSON holds both name and arguments.
    The head's group `sure` is the marker that makes it a call beyond doubt. Where that is missing, it is a call only
    if it names an offered tool and nothing but calls follows. The group `hint` shows that name ahead of the JSON.
    """

    head: str
    foot: str = ""
    tags: Tags | None = None
    anywhere: bool = True  # otherwise only before any text, or straight after a call
    needs_foot: bool = False  # nothing else tells it from JSON in an answer
    notation: Notation | None = None


class Markup(NamedTuple):
    name: str | None
    calls: tuple[CallSyntax, ...]
    spelling: Spelling
    thought: Thought = Thought()
    reasoning: Delimiters | None = None
    answer: Delimiters | None = None
    noise: str = ""  # the pattern of markup that means nothing to a client

    def patterns(self) -> list[str]:
        patterns = [self.noise]
        for span in filter(None, (self.reasoning, self.answer)):
            patterns += [span.open, span.close]
        for syntax in self.calls:
            patterns += [syntax.head, syntax.foot]
            if syntax.tags:
                patterns += [syntax.tags.open, syntax.tags.close]
        return patterns
