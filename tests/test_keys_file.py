"""The file of named keys, as people write it and change it."""

import os

import pytest

from lapstrake.commands.check import check
from lapstrake.commands.serve_config import make_paths_absolute
from router.api.keys_file import MAX_BYTES, KeysFile
from router.limits import Quota
from shards.protocol.errors import SetupError

CLEAN = """\
alice:
  key: hush-1
  max_running_requests: 8
  tokens_per_minute: 200000
search team:
  key: [hush-2, "007"]
  prefix_cache: shared
"""
EXPECTED = {
    "hush-1": (Quota("alice", 8, 200_000), True),
    "hush-2": (Quota("search team"), False),
    "007": (Quota("search team"), False),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.yaml"


def load(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return KeysFile(str(path))


def read(keys):
    return {caller.secret: (caller.quota, caller.has_private_cache) for caller in keys.callers.all}


def settle(keys):
    """Returns whether anything changed."""
    return any([keys.poll(), keys.poll()])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "  \r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n# ours\n" + CLEAN.replace("hush-1", "' hush-1 '  # until May").rstrip(),
        CLEAN.replace('"007"', "007").replace("shared", "Shared\n  tokens_per_minute:"),
        *(CLEAN.replace("200000", count) for count in ("200_000", "200,000", "200 000", '"200000"', "0200000")),
        CLEAN.replace("  max_running_requests: 8", "  <<: &small {max_running_requests: 8, tokens_per_minute: 1}"),
        '{"alice": {"key": "hush-1", "max_running_requests": 8, "tokens_per_minute": 200000},\n'
        ' "search team": {"key": ["hush-2", "007"], "prefix_cache": "shared"}}',
    ],
)
def test_spellings_give_the_same_keys(path, text):
    assert read(load(path, text)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- hush-1", "line 1: write each name"),
        ("hush-1: alice", "line 1: a name needs `key: SECRET`"),
        ("alice:\n  key:hush-1", "line 2: a name needs `key: SECRET`"),
        ("alice:\n  key:\n", "line 1: this name has no `key`"),
        ("alice:\n  key: [hush-1, null]", "line 2: a key has"),
        ("alice:\n  key: ''", "line 2: a key has"),
        ("alice:\n  key: “hush-1”", "curly quotes"),
        ("alice:\n  key: Bearer hush-1", "without spaces"),
        ("alice:\n  key: ${hush}", "variables are not expanded"),
        ("alice:\n  key: !env hush", "line 2: expected plain text"),
        ("alice:\n  key: *hush", "not valid YAML at line 2"),
        ("alice:\n\tkey: hush-1", "line 2: replace its tabs"),
        (CLEAN.replace("key: hush", "key:\xa0hush"), "no-break spaces"),
        (f"```yaml\n{CLEAN}```", "remove the lines with ```"),
        ("\n", "is empty"),
        ("alice:\n  hush-1: key", "line 2: this field is unknown"),
        (CLEAN.replace("tokens_per_minute", "tokens_per_min"), "line 4: this field is unknown; use tokens_per_minute"),
        *((CLEAN.replace("200000", n), "line 4: `tokens_per_minute`") for n in ("0", "-1", "200.000", "1,5", "2k")),
        (CLEAN.replace("shared", "true"), "line 7: `prefix_cache` must be private or shared"),
        (CLEAN.replace("search team", "alice"), "line 5: this name stands twice"),
        (CLEAN.replace("hush-2", "hush-1"), "line 6: this key stands twice"),
        (CLEAN.replace("alice", "anonymous"), "reserved"),
        (CLEAN.replace("alice", '"a\\nb"'), "printable"),
        (CLEAN.replace("alice", "Zoë").encode("cp1252"), "save it as UTF-8"),
        ("a: &a {<<: *a}", "nested too deeply"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than 1 MiB", id="large"),
    ],
)
def test_a_fault_is_named_without_quoting_a_key(path, text, cause):
    with pytest.raises(SetupError) as raised:
        load(path, text)
    message = str(raised.value).replace(str(path), "")
    assert cause in message and "hush" not in message


def test_a_half_written_file_never_takes_effect(path):
    keys = load(path, CLEAN)
    path.write_text("alice:\n  key: hu")
    assert not keys.poll() and read(keys) == EXPECTED
    path.write_text("alice:\n  key: hush-3")
    assert settle(keys) and list(read(keys)) == ["hush-3"]
    assert not settle(keys)


@pytest.mark.parametrize("spoil", [lambda path: path.write_text("alice: ["), os.unlink])
def test_a_wrong_or_missing_file_changes_nothing_until_it_is_mended(path, spoil):
    keys = load(path, CLEAN)
    spoil(path)
    assert settle(keys) and "stay in force" in keys.error and read(keys) == EXPECTED
    assert not settle(keys)
    path.write_text(CLEAN)
    assert settle(keys) and keys.error is None


def test_commenting_out_the_last_key_revokes_it(path):
    keys = load(path, "alice: {key: hush-1}")
    path.write_text("# alice: {key: hush-1}")
    assert settle(keys) and read(keys) == {}


def test_a_kubernetes_secret_is_followed_through_its_links(path, tmp_path):
    """The kubelet swaps a link to a folder, and the two files may agree in size and time."""
    for version in "12":
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys").write_text(f"alice: {{key: hush-{version}}}")
        os.utime(tmp_path / version / "keys", (0, 0))
        (tmp_path / f"..data{version}").symlink_to(version)
    path.symlink_to("..data1/keys")
    keys = KeysFile(str(path))
    (tmp_path / "..data2").replace(tmp_path / "..data1")
    assert settle(keys) and list(read(keys)) == ["hush-2"]


def test_the_commands_read_it_before_ray_starts_and_from_their_own_folder(path, checkpoint, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.write_text("alice: hush-1")
    args = {"model": str(checkpoint("mixtral")), "keys_file": path.name}
    config = {"applications": [{"import_path": "lapstrake:build", "args": args}]}
    with pytest.raises(SetupError, match="is wrong at line 1"):
        check(config, local=True)
    make_paths_absolute(config)
    assert args["keys_file"] == str(path)
