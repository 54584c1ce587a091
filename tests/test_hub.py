"""Loading by hub id, from a hub of our own on the loopback interface."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from safetensors.torch import save_file

from shards.checkpoint import source
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.checkpoint.tensors import INDEX, SINGLE
from shards.errors import SetupError
from shards.options import ShardOptions
from shards.shard import plan_range
from tests import hops
from tests.checkpoints import build
from tests.test_families import PROMPTS
from tests.test_files import FILES

MODEL, COMMIT = "tiny/mixtral", "c0ffee00" * 5


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        model, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        status, body, headers = 200, b"", {"X-Repo-Commit": COMMIT}
        if hub.outages.get(name):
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
    monkeypatch.setattr(source, "RETRY_SECONDS", (0, 0))
    yield server
    server.shutdown()
    server.server_close()


def test_a_shard_downloads_only_its_files_and_then_needs_no_hub(hub, checkpoint, monkeypatch):
    head = hops.load(MODEL, (0, 1))
    assert hub.downloads == ["config.json", INDEX, FILES[0]]
    assert head.info.identity["revision"] == COMMIT
    hops.load(MODEL, (2, 7))
    assert hub.downloads[3:] == FILES[1:]
    hub.shutdown()
    hub.server_close()
    route = [(head, (0, 1)), (hops.load(MODEL, (2, 7)), (2, 7))]
    hops.assert_like_transformers(checkpoint("mixtral"), route, PROMPTS[:1], 2)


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


def test_a_file_that_the_hub_lacks_is_named(hub):
    (hub.folder / FILES[0]).unlink()
    with pytest.raises(SetupError, match=f"{FILES[0]}' is missing"):
        hops.load(MODEL)


def test_an_outage_is_retried_and_never_taken_for_an_absent_file(hub):
    hub.outages["generation_config.json"] = 5
    with pytest.raises(SetupError, match=r"Could not download 'generation_config\.json'"):
        Source(MODEL).json("generation_config.json")
    assert Source(MODEL).json("generation_config.json")["eos_token_id"] == 258
    assert Source(MODEL).json("absent.json") == {}
