"""Reads calls whose arguments are text in tags.

Nothing in a value is escaped, so a tag there may be markup or the value's own. A call that is well formed in one
reading gets that reading. A slip is mended only where the rest of the call leaves one reading; else the call is text.
"""

from itertools import pairwise
from typing import NamedTuple

import regex

from router.json_types import Json
from router.text.replies.markup import GAP, CallSyntax, Tags
from router.text.replies.parameters import Parameters
from router.text.replies.scanner import Marker, Scanner, Wait, marker
from router.text.replies.values import unique

_LAST_CLOSING_TAG = regex.compile(r"</[^<>]{0,128}>?\s*\Z")
_NEXT_WORD = regex.compile(r" *+([<\n]|[\w-]*)")


class Extent(NamedTuple):
    body: str  # between the head and the foot
    foot: str  # empty: the call never ended
    after: str  # text that had to be read to be sure of the end


class Argument(NamedTuple):
    tag: regex.Match  # that opens it
    text: str


def call_markers(syntax: CallSyntax, tags: Tags) -> Marker:
    """Any markup inside or after a call, with a named group for each kind."""
    head = syntax.head if syntax.anywhere else tags.next_call + syntax.head
    return marker(
        f"(?P<head>{head})|(?P<next>{tags.next_call})"
        f"|(?P<close>{tags.close}{GAP})?(?P<foot>{syntax.foot})|(?P<close>{tags.close})|(?P<open>{tags.open})"
    )


def scan_extent(scanner: Scanner, syntax: CallSyntax, tags: Tags, eager: bool) -> Wait[Extent]:
    """Finds the end of a call whose head has been taken.

    A foot ends the call only once the next call or the end of the reply follows: a closing tag after it shows that it
    was part of a value. With `eager`, the first foot after a closed value is taken at once.
    """
    wanted = call_markers(syntax, tags)
    pieces: list[str] = []
    foot_at = None  # in `pieces`, the foot that ends the call unless more of a value follows
    firm = False  # that foot follows a closed value, or the head
    in_value = False
    quoted = 0  # whole calls that are open inside a value
    while found := (yield from scanner.until(wanted, pieces.append)):
        starts_call = found["head"] is not None or found["next"] is not None
        if foot_at is not None:
            if firm and (starts_call or found["open"]):
                break
            if starts_call and not quoted and _blank_after(pieces, foot_at):
                break
        if found["close"]:
            pieces.append(scanner.take(len(found["close"])))
            if not quoted:
                foot_at = None
        if not found["close"] or found["foot"]:
            pieces.append(scanner.take(len(found["foot"] or found.group())))
        if found["head"] is not None:
            quoted += 1
        elif found["open"]:
            in_value = True
        elif found["foot"] and quoted:
            quoted -= 1
        elif found["foot"] and (foot_at is None or not firm):
            foot_at = len(pieces) - 1
            firm = bool(found["close"]) or not in_value
            if firm and eager:
                break
    if foot_at is not None:
        after = "".join(pieces[foot_at + 1 :])
        if found or not scanner.cut_off or (firm and not after.strip()):
            return Extent("".join(pieces[:foot_at]), pieces[foot_at], after)
    return Extent("".join(pieces), "", "")


def _blank_after(pieces: list[str], at: int) -> bool:
    """Looks from the end, so that asking again costs nothing once there is text."""
    return all(pieces[index].isspace() for index in range(len(pieces) - 1, at, -1))


def read_arguments(body: str, syntax: CallSyntax, tags: Tags, parameters: Parameters) -> Json:
    """Raises ValueError where the body is malformed or has two readings."""
    quotes_call = any(found["head"] for found in call_markers(syntax, tags).whole.finditer(body))
    found = list(marker(f"{tags.open}|{tags.close}").whole.finditer(body))
    arguments = _balanced(body, found)
    if arguments is None:
        if quotes_call:
            raise ValueError("the tags of two calls are mixed")
        arguments = _unbalanced(body, found, tags, parameters)
    elif not quotes_call:
        inner = {_key(tag) for tag in found if tag["key"]} - {_key(argument.tag) for argument in arguments}
        if inner & parameters.declared:
            raise ValueError("a value may have swallowed an argument")
    pairs = []
    for tag, text in arguments:
        opening = tag.group()
        last_tag = opening[opening.rindex("<") :].strip()  # an opening may be several tags, as GLM's is
        if text.lstrip().startswith(last_tag):
            raise ValueError("the opening tag is doubled")
        if tags.padded:
            text = text.removeprefix("\n").removesuffix("\n")  # further whitespace is the value's own
        pairs.append((_key(tag), parameters.cast(_key(tag), text, tags.python, said_string(tag))))
    return unique(pairs)


def said_string(tag: regex.Match) -> bool | None:
    """Whether the value is a string, where its opening tag says so."""
    return {"true": True, "false": False}.get(tag.groupdict().get("string"))


def _key(tag: regex.Match) -> str:
    return tag["key"].strip()


def _balanced(body: str, found: list[regex.Match]) -> list[Argument] | None:
    """The arguments, if every tag has its partner and only whitespace stands between the outermost."""
    arguments = []
    stack: list[regex.Match] = []
    end = 0
    for tag in found:
        if not stack and (not tag["key"] or body[end : tag.start()].strip()):
            return None
        if tag["key"]:
            stack.append(tag)
            continue
        opening = stack.pop()
        if not stack:
            arguments.append(Argument(opening, body[opening.end() : tag.start()]))
            end = tag.end()
    return None if stack or body[end:].strip() else arguments


def _unbalanced(body: str, found: list[regex.Match], tags: Tags, parameters: Parameters) -> list[Argument]:
    """The arguments, where a closing tag is missing or a value mentions a tag."""
    if not found or not found[0]["key"] or body[: found[0].start()].strip():
        raise ValueError("text stands before the first argument")
    # An opening tag is certain at the start, and straight after a closing one.
    certain = {0} | {
        index
        for index, (before, tag) in enumerate(pairwise(found), start=1)
        if tag["key"] and not before["key"] and not body[before.end() : tag.start()].strip()
    }
    missing = parameters.declared - {_key(found[index]) for index in certain}
    has_lines = "\n" in body[: found[0].start()]
    openings = []
    for index, tag in enumerate(found):
        if not tag["key"]:
            continue
        in_place = not has_lines or body[tag.start() - 1] == "\n"
        if index in certain or (in_place and _key(tag) in missing):
            openings.append(tag)
        elif _key(tag) in missing or (has_lines and in_place) or not parameters.declared:
            raise ValueError("a tag may open an argument, or be part of a value")
    if parameters.declared and not all(_key(tag) in parameters.declared for tag in openings):
        raise ValueError("a tag may be part of a value")
    ends = [tag.start() for tag in openings[1:]] + [len(body)]
    return [
        Argument(tag, _value(body[tag.end() : end], _key(tag), tags, parameters)) for tag, end in zip(openings, ends)
    ]


def _value(text: str, key: str, tags: Tags, parameters: Parameters) -> str:
    """From the text between an opening tag and the next argument."""
    closings = list(marker(tags.close).whole.finditer(text))
    if closings and not text[closings[-1].end() :].strip():
        for closing in closings[:-1]:
            if tags.padded and text[closing.start() - 1] != "\n":
                continue  # the format's own would start a line
            word = _NEXT_WORD.match(text, closing.end())[1]
            if word in ("<", "\n") or word in parameters.declared:
                raise ValueError("the tag may be doubled, or an argument without its opening tag may follow")
        return text[: closings[-1].start()]
    last = _LAST_CLOSING_TAG.search(text[-256:])
    misspelt = last and any(word in last.group() for word in ("param", "arg", key))
    if closings or misspelt or not text.strip():
        raise ValueError("the value has no clear end")
    return text if tags.padded else text.removesuffix("\n")
