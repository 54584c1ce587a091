"""What the commands and `lapstrake.client` make of failures and proxies, against small servers on loopback."""

import asyncio
import io
import json
import socket
import urllib.error
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import aiohttp
import pytest

from lapstrake.cli import main
from lapstrake.client import AsyncConversation, Conversation, ServerError
from tests.loopback import served

KEY = "key-of-the-test"
STATUS = {"model": "m", "shards": [], "routes": [], "missing_layers": []}


@contextmanager
def serving(body=b"", status=200, missing_bytes=0):
    """Answers /v1/status as Lapstrake does, and all else with `body`. Yields its URL and the requests' targets."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append(self.path)
            if self.path.endswith("/v1/status"):
                self.send(200, json.dumps(STATUS).encode(), 0)
            else:
                self.send(status, body, missing_bytes)

        def send(self, status, body, missing_bytes):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + missing_bytes))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

        do_GET = do_POST = answer

    with served(Handler) as url:
        yield url, seen


@contextmanager
def mute(listens):
    """The URL of a port that refuses connections or, if it `listens`, never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        yield f"http://127.0.0.1:{port.getsockname()[1]}"


def events(*payloads):
    lines = [payload if isinstance(payload, str) else json.dumps(payload) for payload in payloads]
    return "".join(f": a comment\n\ndata: {line}\n\n" for line in lines).encode()


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("LAPSTRAKE_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))


def test_chat_prints_the_reasoning_apart_and_takes_long_events(capsys):
    long = "x" * 1_000_000
    body = events(delta(reasoning="Hm"), delta(reasoning="m."), delta(content=long), delta("stop"), "[DONE]")
    with serving(body) as (url, _):
        assert main(["chat", url]) == 0
    assert capsys.readouterr() == (f"{long}\n", "Hmm.\n")


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (dict(body=events({"error": {"message": "A shard was lost."}})), "The answer failed: A shard was lost."),
        (dict(body=events(delta(content="a"))), "broke off"),
        (dict(body=events(delta(content="a")), missing_bytes=9), "broke off"),
        (dict(body=events("<html>")), "does not answer as Lapstrake does"),
        (dict(body=b'{"error": {"message": "Too long."}}', status=400), "answers 400: Too long."),
        (dict(body=b"<html>", status=502), "(status 502)"),
        (dict(status=401), "refuses the key"),
    ],
)
def test_chat_names_the_cause_of_a_failure(capsys, response, cause):
    with serving(**response) as (url, _):
        assert main(["chat", url]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("listens", "cause"), [(False, "(Connection refused)"), (True, "(timed out)")])
def test_status_names_the_cause_of_silence(capsys, monkeypatch, listens, cause):
    if listens:
        monkeypatch.setattr("lapstrake.commands.remote.STATUS_TIMEOUT_SECONDS", 0.05)
    with mute(listens) as url:
        assert main(["status", url]) == 1
    assert cause in capsys.readouterr().err


def test_a_command_takes_the_proxy_but_not_to_loopback(monkeypatch):
    with serving() as (proxy, seen_by_proxy), serving() as (url, _):
        monkeypatch.setenv("http_proxy", proxy.removeprefix("http://"))
        monkeypatch.setenv("no_proxy", "other.invalid")
        assert main(["status", "--json", "http://service.invalid"]) == 0
        assert main(["status", "--json", url]) == 0
    assert seen_by_proxy == ["http://service.invalid/v1/status"]


def test_bench_does_not_print_the_key(capsys):
    with serving(status=401) as (url, _):
        assert main(["bench", url]) == 1
    error = capsys.readouterr().err
    assert "401" in error
    assert KEY not in error


def blocking(url, **options):
    Conversation(url, **options).generate([1])


def asynchronous(url, **options):
    asyncio.run(AsyncConversation(url, **options).generate([1]))


@pytest.mark.parametrize(
    ("call", "refused"), [(blocking, urllib.error.URLError), (asynchronous, aiohttp.ClientConnectorError)]
)
def test_the_client_raises_the_errors_that_programs_catch(call, refused):
    with mute(listens=False) as url, pytest.raises(refused):
        call(url)
    with mute(listens=True) as url, pytest.raises(TimeoutError):
        call(url, timeout=0.05)
    with serving(b"Bad gateway", status=502) as (url, _), pytest.raises(ServerError) as caught:
        call(url)
    assert (caught.value.status, caught.value.message) == (502, "Bad gateway")
