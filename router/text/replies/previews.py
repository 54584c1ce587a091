"""Shows a call's arguments before the reader has seen its end, for calls in JSON or in tags.

Slips in those are mended by looking at the whole call. A preview goes only as far as the text is regular, so that what
it wrote is the start of the arguments, unless the call turns out malformed. The rest follows when the call ends.
"""

from collections.abc import Callable

from router.text.replies.calls import Begun, Event, Piece, Tools
from router.text.replies.markup import GAP, NAMED, CallSyntax, Tags
from router.text.replies.notations import Literals, Members, TextValue, read_object
from router.text.replies.parameters import Parameters
from router.text.replies.scanner import Scanner, Sink, Wait, marker
from router.text.replies.tagged import call_markers, said_string

_ENVELOPE = marker(
    rf'\{{{GAP}(?:"(?:type|id)"{GAP}:{GAP}"[^"\\]{{0,64}}"{GAP},{GAP}){{0,2}}'
    rf'"name"{GAP}:{GAP}"{NAMED}"{GAP},{GAP}"(?:arguments|parameters)"{GAP}:'
)
_NEW_LINE = marker(r"\n")
_CONTAINER = marker(rf"{GAP}(?P<bracket>[\[{{])")


class Preview:
    """Runs a parser over text that is pushed to it, until the parser returns or raises ValueError."""

    def __init__(self, parse: Callable[[Scanner], Wait[None]]) -> None:
        self._scanner = Scanner()
        self._parser: Wait[None] | None = parse(self._scanner)

    def feed(self, text: str) -> None:
        if self._parser is None:
            return
        self._scanner.add(text)
        try:
            next(self._parser)
        except (StopIteration, ValueError):
            self._parser = None


def preview_json(scanner: Scanner, name: str | None, tools: Tools, emit: Callable[[Event], None]) -> Wait[None]:
    """The arguments of the tool `name` or, with no name, an object that holds both."""
    if name is None:
        envelope = yield from scanner.peek(_ENVELOPE)
        if not envelope:
            return
        scanner.take(len(envelope.group()))
        name = envelope["name"]
    if tools.accepts(name):
        emit(Begun(tools.resolve(name)))
        yield from read_object(scanner, tools.parameters(name), lambda text: emit(Piece(text)))


def preview_tags(scanner: Scanner, syntax: CallSyntax, tags: Tags, parameters: Parameters, sink: Sink) -> Wait[None]:
    """A value has certainly ended only where its closing tag is followed by an opening one."""
    opening = marker(GAP + tags.open)
    markup = marker(rf"\n?(?:{call_markers(syntax, tags).whole.pattern})")
    closing = marker(f"{GAP}{tags.close}(?={GAP}{tags.open})")
    members = Members(sink)
    while tag := (yield from scanner.peek(opening)):
        scanner.take(len(tag.group()))
        key = tag["key"].strip()
        members.add(key)
        if tags.padded:
            yield from scanner.accept(_NEW_LINE)
        container = yield from scanner.peek(_CONTAINER)
        if container and parameters.is_container(key, container["bracket"], said_string(tag)):
            yield from Literals(scanner, sink).value()
            if not (yield from scanner.accept(closing)):
                return
            continue
        value = TextValue(parameters, key, sink, tags.python, said_string(tag))
        yield from scanner.until(markup, value.add)
        end = yield from scanner.accept(closing)
        if not end:
            return
        if end.startswith("\n") and not tags.padded:
            value.add("\n")
        value.close()
