"""`lapstrake chat [URL]`: one message for each line. Only answers go to standard output."""

import argparse
import asyncio
import sys
from collections.abc import Iterator
from contextlib import aclosing, suppress

from lapstrake.commands.remote import Json, Remote, add_url
from lapstrake.commands.terminal import escape_controls
from shards.protocol.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of each answer; default: the server's")
    parser.add_argument("--temperature", type=float, help="default: the model's")


def run(args: argparse.Namespace) -> int:
    remote = Remote(args.url)
    is_interactive = sys.stdin.isatty()
    model = remote.status()["model"]
    options = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    fields = {name: value for name, value in options.items() if value is not None}
    system = [{"role": "system", "content": args.system}] if args.system else []
    history = system
    if is_interactive:
        _note(f"{escape_controls(model)}. /new starts over, Ctrl-C stops an answer, Ctrl-D leaves.")
    for line in _lines(is_interactive):
        if line == "/new":
            history = system
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            answer = asyncio.run(_print_answer(remote, fields | {"messages": messages}))
        except (SetupError, KeyboardInterrupt) as error:
            if not is_interactive:
                raise
            _note(f"{str(error) or 'Stopped.'} This turn is forgotten.")
        else:
            history = [*messages, {"role": "assistant", "content": answer}]
    return 0


def _lines(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  gives `input` editing and history
    try:
        while True:
            line = input("\n> " if is_interactive else "").strip()
            if line:
                yield line
    except EOFError:
        return
    except UnicodeDecodeError:
        raise SetupError(f"The input is not {sys.stdin.encoding} text: convert it.") from None


async def _print_answer(remote: Remote, body: Json) -> str:
    """Prints the answer as it comes, and returns it without its reasoning."""
    text = ""
    is_reasoning = False
    finish_reason = None
    try:
        async with aclosing(remote.events("/v1/chat/completions", body)) as events:
            async for event in events:
                for choice in event["choices"]:
                    reasoning = choice["delta"].get("reasoning") or ""
                    content = choice["delta"].get("content") or ""
                    if reasoning:
                        _note(escape_controls(reasoning, keep="\n\t"), end="")
                        is_reasoning = True
                    if is_reasoning and content:
                        _note("")  # ends the reasoning's line
                        is_reasoning = False
                    print(escape_controls(content, keep="\n\t"), end="", flush=True)
                    text += content
                    finish_reason = choice["finish_reason"]
    finally:
        if text or finish_reason:
            print(flush=True)
    if finish_reason == "length":
        _note("The answer was cut at its token limit.")
    elif finish_reason == "abort":
        _note("The server aborted the answer.")
    return text


def _note(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
