"""The prefix store's format, its folder and its client. checks/test_valkey.py has the server."""

import logging
import os
import shutil
import threading
import zlib

import pytest

from lapstrake.settings import Settings
from shards.protocol.errors import SetupError
from shards.protocol.options import ShardOptions
from shards.store import client as client_module
from shards.store.client import StoreClient, open_client
from shards.store.entries import Entry, decode, encode, key_of
from shards.store.folder import FolderStorage
from shards.store.host import HostMemory

TAG = bytes(range(16))


def key(number):
    return key_of(b"namespace", b"digest", number, "full", "block")


def entry(size=5):
    return Entry(TAG, memoryview(b"x" * size))


def test_version_1_is_laid_out_as_the_manual_says():
    name = key(3)
    assert name == "712351a68b60fafd58c34bc7cd7fccfb4201a8f9"  # from b2sum
    checksum = zlib.crc32(name.encode() + TAG + b"xxxxx").to_bytes(4, "little")
    data = b"LAPS\x01\0\0\0" + TAG + checksum + b"xxxxx"
    assert encode(name, entry()) == data and decode(name, data, 5) == entry()


def test_any_changed_byte_and_any_other_length_or_key_is_a_miss():
    data = encode(key(0), entry())
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    for damaged in (*flipped, *(data[:end] for end in range(len(data))), data + b"\n", None):
        assert decode(key(0), damaged, 5) is None
    assert decode(key(1), data, 5) is None


def test_a_folder_evicts_the_least_recently_used_and_nothing_that_is_not_ours(tmp_path):
    storage = FolderStorage(str(tmp_path), capacity=20 * 8192)
    storage.put({key(number): bytes(8192) for number in range(10)})
    for path in tmp_path.glob("*/*/*"):
        os.utime(path, (0, 0))
    theirs = [tmp_path / "notes.txt", tmp_path / "prefixes" / key(0)[:2] / "notes.txt"]
    for path in theirs:
        path.write_text("mine")
        os.utime(path, (0, 0))
    storage.get([key(0)])
    FolderStorage(str(tmp_path), capacity=20 * 8192).put({key(number): bytes(8192) for number in range(10, 27)})
    kept = storage.has([key(number) for number in range(27)])
    assert kept[0] and all(kept[10:]) and 18 <= sum(kept) <= 20
    assert all(path.exists() for path in theirs)


def test_a_full_disk_is_logged_once_and_can_still_be_read(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(client_module, "REST_SECONDS", 0)
    caplog.set_level(logging.INFO, "lapstrake")
    client = StoreClient(FolderStorage(str(tmp_path), 1 << 20), timeout=600)
    full = tmp_path / "prefixes" / key(1)[:2] / key(1)
    full.parent.mkdir(parents=True)
    full.symlink_to("/dev/full")
    for number in (0, 1, 1):
        client.write({key(number): entry()})
    client.flush()
    assert client.read({key(0): 5}) == {key(0): entry()}
    assert len(caplog.messages) == 1 and "No space left" in caplog.text
    client.write({key(2): entry()})
    client.flush()
    assert caplog.messages[-1].endswith("works again")


class Hung:
    name = "hung"

    def __init__(self):
        self.released, self.calls = threading.Event(), 0

    def get(self, keys):
        self.calls += 1
        self.released.wait()

    put = has = get


def test_a_store_that_hangs_reads_as_empty_and_is_then_left_alone(monkeypatch):
    monkeypatch.setattr(client_module, "REST_SECONDS", 1e9)
    client = StoreClient(storage := Hung(), timeout=0.01)
    try:
        assert [client.read({key(0): 5}) for _ in range(3)] == [{}] * 3
        assert client.has([key(0)]) == [False] and storage.calls <= 1
    finally:
        storage.released.set()


def test_writes_to_a_store_that_hangs_are_dropped_past_a_bound(monkeypatch):
    monkeypatch.setattr(client_module, "MAX_QUEUED_BYTES", 12)
    client = StoreClient(storage := Hung(), timeout=600)
    for number in range(9):
        client.write({key(number): entry()})
    storage.released.set()
    client.flush()
    assert storage.calls == 3


@pytest.mark.parametrize(
    ("written", "read"),
    [(" /mnt/kv ", "/mnt/kv"), ("~/kv", "~/kv"), ("Valkey://:pw@host/2", "redis://:pw@host/2"), (None, None)],
)
def test_the_setting_as_people_write_it(written, read):
    settings = Settings.read({"model": "m", "prefix_store": written})
    assert settings.prefix_store == read and ":pw@" not in repr(settings)


@pytest.mark.parametrize(
    ("written", "cause"),
    [("kv", "absolute"), ("host:6379", "redis://HOST"), ("s3://:pw@kv", "must start"), ("redis://:pw@h:x", "port")],
)
def test_a_wrong_setting_names_its_cause_and_no_password(written, cause):
    with pytest.raises(SetupError, match=f"`prefix_store` is wrong: .*{cause}") as raised:
        Settings.read({"model": "m", "prefix_store": written})
    assert "pw" not in str(raised.value)


def test_only_a_gpu_shard_keeps_entries_in_host_memory_by_default(tmp_path):
    entry = Entry(bytes(16), memoryview(b"body"))
    assert open_client(ShardOptions("m", device="cuda")) is None
    for device, is_kept in (("cuda", True), ("cpu", False)):
        client = open_client(ShardOptions("m", device=device, prefix_store=str(tmp_path)))
        client.write({"ab": entry})
        client.flush()
        shutil.rmtree(tmp_path / "prefixes")
        assert (client.has(["ab"]), client.read({"ab": 4})) == ([is_kept], {"ab": entry} if is_kept else {})


def test_host_memory_evicts_the_least_recently_used():
    memory = HostMemory(capacity=3500)
    entry = Entry(bytes(16), memoryview(bytes(1000)))
    memory.put({"a": entry, "b": entry})
    memory.put({"b": entry})
    memory.get(["a"])
    memory.put({"c": entry})
    assert memory.get(["a", "b", "c"]).keys() == {"a", "c"}
