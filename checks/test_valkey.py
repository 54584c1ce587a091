"""The prefix store in a real Valkey or Redis server."""

import socket
from contextlib import contextmanager

import pytest
import redis

from checks.programs import program, running
from shards.store import client as client_module
from shards.store.client import StoreClient, open_storage
from tests import oracle
from tests.ports import free_port
from tests.serving import until
from tests.test_store_storage import entry, key

SIZE = 1000


@contextmanager
def server(tmp_path, port, *options):
    command = [program("valkey-server", "redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", *options]
    with running(tmp_path / "log", *command) as alive:

        def listens():
            with socket.socket() as probe:
                return alive() and probe.connect_ex(("127.0.0.1", port)) == 0

        until(listens)
        yield


def connect(url, entries=100):
    return StoreClient(open_storage(url, capacity=entries * (SIZE + 28), timeout=60), timeout=60)


def write(client, numbers):
    for number in numbers:
        client.write({key(number): entry(SIZE)})
    client.flush()


def stored(client, count):
    found = client.read({key(number): SIZE for number in range(count)})
    assert all(each == entry(SIZE) for each in found.values())
    return [number for number in range(count) if key(number) in found]


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setattr(client_module, "REST_SECONDS", 0)
    return free_port()


def test_two_services_keep_one_bound_and_leave_other_data_alone(tmp_path, port):
    with server(tmp_path, port):
        own = redis.Redis("127.0.0.1", port)
        own.set("theirs", "kept")
        first, second = (connect(f"redis://127.0.0.1:{port}", entries=10) for _ in range(2))
        write(first, [*range(8), 7, 7])
        assert stored(second, 1) == [0]
        write(second, range(8, 13))
        assert first.has([key(0), key(1)]) == [True, False]
        assert stored(first, 600) == [0, *range(4, 13)]
        own.set(f"lapstrake:prefixes:{key(4)}", "foreign")
        own.delete(f"lapstrake:prefixes:{key(5)}")  # as the server's own eviction would
        assert stored(first, 13) == [0, *range(6, 13)]
        write(first, range(20, 30))
        assert stored(first, 30) == list(range(20, 30)) and own.get("theirs") == b"kept"


def test_a_dead_or_full_server_is_a_miss_and_a_restarted_one_is_used_again(tmp_path, port, caplog):
    client = connect(f"redis://127.0.0.1:{port}")
    write(client, [0])
    assert stored(client, 1) == [] and "so prefixes are recomputed" in caplog.text
    for _ in range(2):
        with server(tmp_path, port):
            assert stored(client, 2) == []
            write(client, [0])
            redis.Redis("127.0.0.1", port).config_set("maxmemory", 1)
            write(client, [1])
            assert stored(client, 2) == [0]


def test_the_password_may_come_from_the_environment_and_is_never_logged(tmp_path, port, monkeypatch, caplog):
    with server(tmp_path, port, "--requirepass", "right-word"):
        write(connect(f"redis://:wrong-word@127.0.0.1:{port}"), [0])
        assert f"127.0.0.1:{port} failed" in caplog.text and "wrong-word" not in caplog.text
        monkeypatch.setenv("LAPSTRAKE_PREFIX_STORE_PASSWORD", "right-word")
        write(client := connect(f"redis://127.0.0.1:{port}/3"), [1])
        assert stored(client, 2) == [1]


@pytest.mark.exhaustive  # tests/test_rollouts.py serves from a folder
def test_a_hybrid_service_is_stopped_and_another_cut_goes_on_from_its_prefixes(site, checkpoint, tmp_path, port):
    folder, prompt = checkpoint("qwen3_5_moe"), oracle.prompt(70)
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    with server(tmp_path, port):
        for ranges, cached_tokens in ((["0-7"], 0), (["0-2", "3-7"], 64)):
            service = site.start("stored", folder, ranges, prefix_store=f"redis://127.0.0.1:{port}")
            answer = service.call("/v1/completions", body)
            site.stop("stored")
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached_tokens
            assert answer["choices"][0]["token_ids"] == oracle.greedy(folder, prompt, 4).tokens
