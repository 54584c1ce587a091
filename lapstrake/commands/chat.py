"""`lapstrake chat [URL]`: one message for each line. Only answers go to standard output."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lapstrake.commands.remote import Remote, add_url
from lapstrake.commands.terminal import escape_controls
from shards.protocol.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of each answer; default: the server's")
    parser.add_argument("--temperature", type=float, help="default: the model's")


def run(args: argparse.Namespace) -> int:
    remote = Remote(args.url)
    live = sys.stdin.isatty()
    model = remote.status()["model"]
    fields = {name: value for name in ("max_tokens", "temperature") if (value := getattr(args, name)) is not None}
    opening = [{"role": "system", "content": args.system}] if args.system else []
    messages = opening
    if live:
        _note(f"{escape_controls(model)}. /new starts over, Ctrl-C stops an answer, Ctrl-D leaves.")
    for line in _lines(live):
        if line == "/new":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _answer(remote, fields | {"messages": asked})}]
        except (SetupError, KeyboardInterrupt) as error:
            if not live:
                raise
            _note(f"{str(error) or 'Stopped.'} This turn is forgotten.")
    return 0


def _lines(live: bool) -> Iterator[str]:
    if live:
        with suppress(ImportError):
            import readline  # noqa: F401  gives `input` editing and history
    try:
        while True:
            if line := input("\n> " if live else "").strip():
                yield line
    except EOFError:
        return
    except UnicodeDecodeError:
        raise SetupError(f"The input is not {sys.stdin.encoding} text: convert it.") from None


def _answer(remote: Remote, body: dict[str, Any]) -> str:
    text = ""
    thinking = False
    reason = None
    try:
        for event in remote.events("/v1/chat/completions", body):
            for choice in event["choices"]:
                thought, content = (choice["delta"].get(key) or "" for key in ("reasoning", "content"))
                if thought or (thinking and content):
                    thinking = not content
                    _note(escape_controls(thought, keep="\n\t"), end="" if thinking else "\n")
                print(escape_controls(content, keep="\n\t"), end="", flush=True)
                text = text + content
                reason = choice["finish_reason"]
    finally:
        if text or reason:
            print(flush=True)
    if reason in ("length", "abort"):
        _note("The answer was cut at its token limit." if reason == "length" else "The server aborted the answer.")
    return text


def _note(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
