"""Loading by hub id, from a hub of our own on the loopback interface."""

import errno
import hashlib
import json
import logging
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from safetensors.torch import save_file

from lapstrake import build as build_service
from lapstrake.retries import TRIES_VARIABLE
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.index import INDEX, SINGLE
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from shards.protocol.messages import Weights
from shards.protocol.options import ShardOptions
from shards.runtime.shard import plan_range
from tests import hops
from tests.checkpoints import build, write_checkpoint
from tests.hub_cache import share_blobs, shared_blob_copy
from tests.test_families import PROMPTS
from tests.test_files import FILES

MODEL, COMMIT = "tiny/mixtral", "c0ffee00" * 5


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        model, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        status, body, headers = 200, b"", {"X-Repo-Commit": COMMIT}
        hub.asked.append(name)
        if hub.refusal:
            status, headers = hub.refusal
        elif hub.outages.get(name):
            hub.outages[name] -= 1
            status, headers = 400, {}  # a failure that the hub's client does not retry by itself
        elif model != MODEL or revision not in ("main", COMMIT):
            status, headers = 404, {"X-Error-Code": "RepoNotFound" if model != MODEL else "RevisionNotFound"}
        elif not (hub.folder / name).is_file():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            body = (hub.folder / name).read_bytes()
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
            if wanted := self.headers.get("Range"):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
            elif self.command == "GET":
                hub.downloads.append(name)
                hub.on_download(name)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "remote")
    server.downloads, server.outages = [], {}
    server.asked = []
    server.on_download = lambda name: None
    server.refusal = None  # or the status and headers of every answer
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    settings = dict(  # what HF_ENDPOINT and its kin become when the client is imported
        ENDPOINT=url,
        HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
        HF_HUB_CACHE=str(tmp_path / "cache"),
        HF_HUB_OFFLINE=False,
        HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        HF_HUB_DISABLE_TELEMETRY=True,
    )
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("shards.checkpoint.hub.RETRY_SECONDS", (0, 0))
    yield server
    server.shutdown()
    server.server_close()


def test_a_shard_downloads_only_its_files_and_then_needs_no_hub(hub, checkpoint, monkeypatch):
    head = hops.load(MODEL, (0, 1))
    assert hub.downloads == ["config.json", INDEX, FILES[0]]
    assert head.info.model_identity["revision"] == COMMIT
    hops.load(MODEL, (2, 7))
    assert sorted(hub.downloads[3:]) == FILES[1:]
    hub.shutdown()
    hub.server_close()
    route = [(head, (0, 1)), (hops.load(MODEL, (2, 7)), (2, 7))]
    hops.assert_like_transformers(checkpoint("mixtral"), route, PROMPTS[:1], 2)


def test_files_download_at_once_under_one_bar(hub, checkpoint, monkeypatch, caplog):
    all_begun = threading.Barrier(len(FILES), timeout=60)
    hub.on_download = lambda name: name in FILES and all_begun.wait()
    monkeypatch.setattr("shards.checkpoint.progress.LEAST_SECONDS", 0)
    monkeypatch.setattr("shards.checkpoint.read_ahead.LEAST_BYTES", 0)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 50_000)
    with caplog.at_level(logging.INFO, "lapstrake"):
        shard = hops.load(MODEL)
    assert not all_begun.broken
    for label in ("Downloading", "Loading"):
        percents = [int(each) for each in re.findall(rf"{label} layers 0-7: +(\d+)%\|.* left", caplog.text)]
        assert len(percents) > len(FILES) and percents == sorted(percents) and percents[-1] == 100
    hops.assert_like_transformers(checkpoint("mixtral"), [(shard, (0, 7))], PROMPTS[:1], 2)


def test_the_builder_outlasts_a_refusal_where_serve_is_told_to_keep_trying(hub, monkeypatch):
    pauses = []

    def pause(seconds):
        pauses.append(seconds)
        hub.refusal = BAD_TOKEN if len(pauses) < 8 else None

    monkeypatch.setattr("lapstrake.retries.time", SimpleNamespace(sleep=pause))
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    hub.refusal = BAD_TOKEN
    with pytest.raises(SetupError, match="Invalid credentials"):
        build_service({"model": MODEL})
    monkeypatch.setenv(TRIES_VARIABLE, "1000")
    build_service({"model": MODEL})
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60]
    with pytest.raises(SetupError, match="end it at 7"):  # trying again would not mend this
        build_service({"model": MODEL, "shards": [{"layers": "0-8"}]})


def test_offline_mode_names_the_file_it_lacks(hub, monkeypatch):
    hops.load(MODEL, (0, 1))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=f"{FILES[2]}.*unset HF_HUB_OFFLINE"):
        hops.load(MODEL, (7, 7))


def test_planning_downloads_no_weights_even_from_a_single_file(hub, checkpoint):
    (hub.folder / INDEX).unlink()
    save_file(build("mixtral")[1], hub.folder / SINGLE)
    plan_range(ModelConfig.read(Source(MODEL)), ShardOptions(MODEL))
    assert hub.downloads == ["config.json"]
    hops.assert_like_transformers(checkpoint("mixtral"), [(hops.load(MODEL), (0, 7))], PROMPTS[:1], 2)


@pytest.mark.parametrize(("model", "revision"), [("tiny/other", None), (MODEL, "v9"), ("/no/such/folder", None)])
def test_an_unknown_model_is_named(hub, model, revision):
    with pytest.raises(SetupError, match=f"'{model}' is neither a folder nor readable on the hub.*{revision or ''}"):
        Source(model, revision)


def test_a_stale_index_on_the_hub_gives_way_to_the_one_file(hub, checkpoint):
    save_file(build("mixtral")[1], hub.folder / SINGLE)
    for name in FILES:
        (hub.folder / name).unlink()
    for _ in range(2):
        hops.assert_like_transformers(checkpoint("mixtral"), [(hops.load(MODEL), (0, 7))], PROMPTS[:1], 2)


def test_an_unquantised_model_that_is_cached_needs_no_word_on_nvidias_file(hub):
    for name in (INDEX, *FILES):
        Source(MODEL).path(name)
    hub.refusal = BAD_TOKEN
    hub.asked.clear()
    hops.load(MODEL)
    assert hub.asked == ["config.json"]


def test_a_file_that_the_hub_lacks_is_named(hub):
    (hub.folder / FILES[0]).unlink()
    with pytest.raises(SetupError, match=f"{FILES[0]}' is missing"):
        hops.load(MODEL)


def test_an_outage_is_retried_and_never_taken_for_an_absent_file(hub):
    hub.outages["generation_config.json"] = 5
    with pytest.raises(SetupError, match=r"Could not download 'generation_config\.json'.*answered 400"):
        Source(MODEL).json("generation_config.json")
    assert Source(MODEL).json("generation_config.json")["eos_token_id"] == 258
    assert Source(MODEL).json("absent.json") == {}


def test_a_cache_of_shared_blobs_serves_at_every_start(hub, checkpoint, tmp_path, monkeypatch):
    hops.load(MODEL, (0, 1))
    share_blobs(tmp_path / "cache")
    snapshot = Source(MODEL).folder
    assert (snapshot / FILES[0]).resolve().is_relative_to(tmp_path / "cache" / "blobs")
    shards = [hops.load(MODEL)]  # some files are shared, and the others are still to come
    share_blobs(tmp_path / "cache")
    shards += [hops.load(MODEL), hops.load(snapshot)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shards.append(hops.load(MODEL))
    for shard in shards:
        hops.assert_like_transformers(checkpoint("mixtral"), [(shard, (0, 7))], PROMPTS[:1], 2)
    assert sorted(hub.downloads) == sorted(["config.json", INDEX, *FILES])


def test_a_snapshot_of_shared_blobs_serves_as_a_weight_update(hub, tmp_path):
    shard = hops.load(hub.folder)
    config, tensors = build("mixtral")
    write_checkpoint(hub.folder, config, {key: tensor.flip(0) for key, tensor in tensors.items()})
    hops.load(MODEL)
    modes = {path: path.lstat().st_mode for path in (tmp_path / "cache").rglob("*")}
    snapshot = shared_blob_copy(MODEL, tmp_path / "other")
    assert {path: path.lstat().st_mode for path in (tmp_path / "cache").rglob("*")} == modes
    assert (snapshot / FILES[0]).resolve().is_relative_to(tmp_path / "other" / "blobs")
    shard.load_weights(Weights(1, "new", str(snapshot)))
    hops.assert_like_transformers(hub.folder, [(shard, (0, 7))], PROMPTS[:1], 2)


def test_a_folder_inside_a_snapshot_is_a_checkpoint_too(hub, tmp_path):
    (hub.folder / "step-9").mkdir()
    (hub.folder / "step-9" / "config.json").write_text('{"step": 9}')
    folder = Source(MODEL).path("step-9/config.json").parent
    share_blobs(tmp_path / "cache")
    assert Source(str(folder)).json("config.json") == {"step": 9}


@pytest.mark.parametrize("name", ["{blob}", "../../../blobs/{short}", "store/{short}", "link"])
def test_an_index_may_not_leave_a_snapshot(hub, tmp_path, name):
    hops.load(MODEL)
    share_blobs(tmp_path / "cache")
    snapshot = Source(MODEL).folder
    blob = (snapshot / FILES[0]).resolve()
    (snapshot / "store").symlink_to(tmp_path / "cache" / "blobs")
    (snapshot / "link").symlink_to("../../blobs/link")
    (snapshot / "../../blobs/link").symlink_to(hub.folder / FILES[0])
    name = name.format(blob=blob, short=f"{blob.parent.name}/{blob.name}")
    files = json.loads((snapshot / INDEX).read_text())["weight_map"]
    files = {key: name if file == FILES[0] else file for key, file in files.items()}
    (snapshot / INDEX).unlink()
    (snapshot / INDEX).write_text(json.dumps({"weight_map": files}))
    with pytest.raises(SetupError, match="outside the checkpoint's folder"):
        hops.load(snapshot)


SPENT = (402, {"X-Error-Code": "EgressLimitReached", "X-Error-Message": "You have used 2 TB of 1 TB."})
BAD_TOKEN = (401, {"X-Error-Message": "Invalid credentials in Authorization header"})
REFUSALS = [
    (SPENT, "allowance is used up .*402: You have used 2 TB of 1 TB"),
    ((402, {}), "allowance is used up"),
    (BAD_TOKEN, "401: Invalid credentials.*HF_TOKEN"),
    ((401, {"X-Error-Code": "GatedRepo"}), "gated .*HF_TOKEN"),
    ((403, {"X-Error-Message": "This token may not read gated repositories"}), "403: This token may not.*HF_TOKEN"),
]
HIDDEN = [((401, {}), "401.*HF_TOKEN"), ((404, {"X-Error-Code": "RepoNotFound"}), "404.*HF_TOKEN")]


@pytest.mark.parametrize(("refusal", "cause"), REFUSALS)
def test_a_refusal_gives_its_cause_at_once(hub, refusal, cause):
    hub.refusal = refusal
    with pytest.raises(SetupError, match=cause):
        Source(MODEL)
    assert hub.asked == ["config.json"]


@pytest.mark.parametrize(("refusal", "cause"), REFUSALS + HIDDEN)
def test_a_refusal_is_never_taken_for_an_absent_file(hub, refusal, cause):
    Source(MODEL)
    hub.refusal = refusal
    with pytest.raises(SetupError, match=f"generation_config.json.*{cause}"):
        Source(MODEL).json("generation_config.json")
    with pytest.raises(SetupError, match=cause):
        hops.load(MODEL)
    hub.refusal = None
    assert Source(MODEL).json("generation_config.json")["eos_token_id"] == 258


def test_a_cached_model_serves_whatever_the_hub_answers(hub):
    digests = hops.load(MODEL).info.digests
    hub.refusal = BAD_TOKEN
    assert hops.load(MODEL).info.digests == digests


def test_offline_mode_says_which_optional_file_it_goes_without(hub, monkeypatch, caplog):
    Source(MODEL).json("absent.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Source(MODEL).json("generation_config.json") == Source(MODEL).json("absent.json") == {}
    assert "generation_config.json of tiny/mixtral is not cached" in caplog.text
    assert "absent.json of" not in caplog.text


def test_an_optional_file_whose_blob_is_gone_is_fetched_again_or_named(hub):
    path = Source(MODEL).path("generation_config.json")
    path.resolve().unlink()
    with pytest.raises(SetupError, match=r"generation_config\.json.*leads nowhere"):
        Source(str(path.parent)).json(path.name)
    assert Source(MODEL).json(path.name)["eos_token_id"] == 258


def test_a_full_disk_is_not_blamed_on_the_network(hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("shards.checkpoint.hub.hf_hub_download", full)
    with pytest.raises(SetupError, match=r"cache cannot be written \(No space left"):
        Source(MODEL)
