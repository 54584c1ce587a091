"""The key never follows a redirect to another origin. Two servers on loopback differ by their ports."""

import asyncio
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import pytest

from lapstrake.cli import main
from lapstrake.client import AsyncConversation, Conversation, ServerError
from tests.loopback import served

KEY = "key-of-the-test"


@contextmanager
def listening(status=None, onward=""):
    """Yields its URL, and the path and key of each request. With `status` it redirects to `onward`/moved."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append((self.path, self.headers.get("Authorization")))
            self.send_response(404 if self.path == "/moved" else status)
            self.send_header("Location", f"{onward}/moved")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_POST = answer

    with served(Handler) as url:
        yield url, seen


def blocking(url):
    with suppress(ServerError):
        Conversation(url, api_key=KEY).generate([1])


def asynchronous(url):
    with suppress(ServerError):
        asyncio.run(AsyncConversation(url, api_key=KEY).generate([1]))


CALLERS = {
    "Conversation": blocking,
    "AsyncConversation": asynchronous,
    "status": lambda url: main(["status", url]),
    "chat": lambda url: main(["chat", url]),
    "bench": lambda url: main(["bench", url]),
    "bench --model": lambda url: main(["bench", url, "--model", "m"]),
}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("LAPSTRAKE_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
@pytest.mark.parametrize("caller", CALLERS)
def test_the_key_stays_at_its_origin(caller, status):
    with listening() as (other, seen_there), listening(status, other) as (url, seen_here):
        CALLERS[caller](url)
    assert {key for _, key in seen_here} == {f"Bearer {KEY}"}
    assert not any(key for _, key in seen_there)


@pytest.mark.parametrize("call", [blocking, asynchronous])
def test_the_client_keeps_its_key_within_the_origin(call):
    with listening(303) as (url, seen):
        call(url)
    assert seen == [("/generate", f"Bearer {KEY}"), ("/moved", f"Bearer {KEY}")]
