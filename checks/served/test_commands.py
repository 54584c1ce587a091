"""`lapstrake status` and `lapstrake chat` against a real service."""

import io
import json
import os
import pty
import subprocess
import sys

import pytest

from checks.served.parrot import KEY, NAME, PHRASE
from lapstrake.cli import main
from lapstrake.commands import status
from tests.ports import free_port
from tests.serving import until


@pytest.fixture
def server(service):
    return service[0]


@pytest.fixture
def run(monkeypatch, capsys):
    def command(*argv, typed="", key=KEY):
        monkeypatch.setenv("LAPSTRAKE_API_KEY", key)
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        return main(list(argv)), *capsys.readouterr()

    return command


def printable(text):
    return text.replace("\n", "").isprintable()


def test_status_shows_shards_and_routes(server, run):
    code, out, _ = run("status", server.url)
    assert code == 0
    assert out.startswith(r"<i>parrot</i>\x1b]0;title\x07: serving")
    assert [line.split()[3] for line in out.splitlines() if "█" in line] == ["ready", "ready"]
    assert "next request  layers-0-39 [0-39] -> layers-30-60 [40-60]" in out
    until(lambda: "unplaced: A replica waits for a node with 2 <i>crane</i>." in run("status", server.url)[1])
    assert "Layers 0-29, 40-60 have no second copy." in out
    assert json.loads(run("status", f"{server.url}/v1/", "--json")[1])["model"] == NAME


def test_status_shows_a_running_request(server, run):
    events = server.events("/v1/completions", {"prompt": "a", "max_tokens": 3000})
    next(events)
    out = run("status", server.url)[1]
    events.close()
    assert "1 running     layers-0-39 [0-39] -> layers-30-60 [40-60]" in out


def test_no_field_of_a_shard_reaches_the_terminal_raw(server):
    told = server.call("/v1/status")
    for entry in (told["shards"][0], told["next_route"][0]):
        entry |= {"shard": PHRASE, "reason": PHRASE, "state": PHRASE, "node_id": "\x1b[2J"}
    assert all(line.isprintable() for line in status.describe(told))


def test_chat_prints_answers_harmlessly_and_keeps_the_history(server, run):
    def prompt_tokens(typed):
        before = server.metric("prompt_tokens_total")
        code, out, err = run("chat", server.url, "--max-tokens", "2", typed=typed)
        return server.metric("prompt_tokens_total") - before, code, out, err

    one, code, out, err = prompt_tokens("hello\n")
    assert (code, out) == (0, (r'<img src=x onerror="document.title=1"><b>é</b>\x1b[2J\x9b1m\r' + "\n") * 2 + "\n")
    assert "cut at its token limit" in err
    assert prompt_tokens("hello\n\n/new\nhello\n")[0] == 2 * one
    assert prompt_tokens("hello\nhello\n")[0] > 3 * one


def test_chat_at_a_terminal_goes_on_after_a_refused_turn(server):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "lapstrake.cli", "chat", server.url, "--max-tokens", "4000"]
    os.write(ours, b"long " * 40 + b"\n\x04")
    environment = os.environ | {"LAPSTRAKE_API_KEY": KEY}
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True, env=environment, timeout=120)
    os.close(ours), os.close(theirs)
    assert done.returncode == 0
    assert "answers 400" in done.stderr and "This turn is forgotten." in done.stderr
    assert printable(done.stderr)


@pytest.mark.parametrize("name", ["status", "chat"])
def test_each_fault_gets_one_sentence(server, run, name):
    for url, key, cause in [
        (server.url, "", "needs a key: set LAPSTRAKE_API_KEY"),
        (server.url, "wröng", "refuses the key"),
        (server.url, "two\nlines", "control character"),
        (server.url.removesuffix("/here"), KEY, "its route prefix"),
        (f"127.0.0.1:{free_port()}", KEY, "Connection refused"),
        ("file:///nothing", KEY, "not understood"),
        ("http://127.0.0.1:port", KEY, "not understood"),
    ]:
        code, out, err = run(name, url, key=key)
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert cause in err


def test_status_fails_while_layers_are_missing(service, run):
    server, without = service
    with without("layers-30-60"):
        code, out, _ = run("status", server.url)
    assert code == 1
    assert "not serving, layers 40-60 are missing" in out
