"""Named keys and other origins over HTTP, with two front ends in this process."""

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request

from lapstrake.settings import Settings
from router.api.keys_file import KeysFile
from router.api.origin import allow_origins
from router.errors import RequestError
from router.link.directory import Keys
from shards.protocol.errors import SetupError
from tests.local_app import LocalApp
from tests.local_cluster import until
from tests.test_resuming import Connection

COMPLETIONS = "/v1/completions"
KEYS = """\
alice: {key: [a-old, a-new]}
bob: {key: b}
carol: {key: c, prefix_cache: shared}
one at a time: {key: one, max_running_requests: 1}
thrifty: {key: few, tokens_per_minute: 1}
"""
ENDLESS = {"prompt": "a", "max_tokens": 100_000, "stream": True}


class Keyed(LocalApp):
    def __init__(self, folder):
        self.path = folder / "keys.yaml"
        self.path.write_text(KEYS)
        super().__init__(folder, {}, keys=("user", "admin"), keys_file=KeysFile(str(self.path)))
        self.second = self.runner.run(self.add_front_end())

    def send(self, path, body=None, key="", app=None, method=None, **headers):
        client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app or self.app), base_url="http://api")
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        return self.runner.run(client.request(method or ("POST" if body else "GET"), path, json=body, headers=headers))

    def rewrite(self, text, announcing=2):
        """So many front ends tell the router."""
        self.path.write_text(text)
        for _ in range(2):
            self.access.keys_file.poll()
        for service in self.services[:announcing]:
            service.engine.announce_keys()

    def metric(self, name, app=None, **labels):
        """The sum of the matching series, once both front ends have reported."""
        self.runner.run(until(lambda: not any(service.engine.pending_report.calls for service in self.services)))
        families = text_string_to_metric_families(self.send("/metrics", key="user", app=app).text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"lapstrake_{name}"]
        values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        assert values, (name, labels)
        return sum(values)


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    keyed = Keyed(tmp_path_factory.mktemp("keyed"))
    yield keyed
    keyed.close()


@pytest.fixture
def app(keyed):
    yield keyed
    keyed.rewrite(KEYS)


async def streaming(front_end, key, body=ENDLESS, last_id=""):
    connection = Connection(front_end, COMPLETIONS, body, last_id, key)
    await until(lambda: connection.text)
    return connection


def test_the_files_keys_and_the_environments_open_the_api_in_either_header(app):
    for key in ("a-old", "a-new", "b", "user", "admin"):
        assert app.send("/v1/models", key=key).status_code == 200
        assert app.send("/v1/models", key="dummy", x_api_key=key).status_code == 200
    for key in ("", "alice", "a-", "B"):
        assert app.send("/v1/models", key=key, x_api_key=key).status_code == 401


def test_a_file_locks_a_service_without_an_api_key_and_opens_no_control(app):
    def status(check, key):
        try:
            check(Request({"type": "http", "headers": [(b"x-api-key", key.encode())]}))
        except RequestError as error:
            return error.status
        return 200

    only_the_file = app.access._replace(keys=Keys)
    assert [status(only_the_file.user, key) for key in ("", "user", "b")] == [401, 401, 200]
    guarded = app.access._replace(open_controls=False)
    assert [status(guarded.admin, key) for key in ("b", "admin")] == [401, 200]


def test_a_revoked_key_is_refused_but_its_stream_goes_on(app):
    stream = app.runner.run(streaming(app.app, "b"))
    app.rewrite(KEYS.replace("{key: b}", "{key: b2}"))
    assert [app.send("/v1/models", key=key).status_code for key in ("b", "b2")] == [401, 200]
    length = len(stream.text)
    app.runner.run(until(lambda: len(stream.text) > length))
    app.runner.run(stream.leave())


def test_a_wrong_file_shows_in_the_status_and_the_metrics_of_every_front_end(app):
    app.rewrite(KEYS + "dave: d", announcing=1)
    (error,) = app.send("/v1/status", key="b", app=app.second).json()["config_errors"]
    assert "line 6" in error and app.metric("config_errors", app.second) == 1
    app.rewrite(KEYS)
    assert app.metric("config_errors") == 0


def test_a_keys_prefix_cache_is_its_own_unless_it_is_shared(app):
    def cached(key, **fields):
        answer = app.send(COMPLETIONS, {"prompt": "private words " * 3, "max_tokens": 1} | fields, key).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("b", "b", "a-new", "user", "c", "admin")] == [0, 32, 0, 0, 32, 32]
    assert [cached("b", cache_salt="x"), cached("b", cache_salt="x"), cached("c", cache_salt="x")] == [0, 32, 0]
    assert cached("user", cache_salt="bob") == 0
    cached("user", cache_salt="stored")
    assert app.added[0].salt == "stored", "prefix stores written with the environment's key stay valid"


@pytest.mark.parametrize("stream", [False, True])
def test_a_limit_holds_across_front_ends_with_a_status_of_429(app, stream):
    body = {"prompt": "a", "stream": stream}
    running = app.runner.run(streaming(app.app, "one"))
    refusal = app.send(COMPLETIONS, body, "one", app.second)
    assert (refusal.status_code, refusal.json()["error"]["type"]) == (429, "rate_limit_error")
    assert app.metric("key_requests_running", key="one at a time") == 1
    app.runner.run(running.leave())
    assert app.send(COMPLETIONS, body, "one", app.second).status_code == 200
    assert app.metric("admission_rejections_total") == 0, "the queue was never full"


def test_retry_after_says_when_the_tokens_are_back(app):
    assert app.send(COMPLETIONS, {"prompt": [1], "max_tokens": 999}, "few").status_code == 200
    refusal = app.send("/generate", {"input_ids": [1]}, "few", app.second)
    assert refusal.status_code == 429 and 59_000 < int(refusal.headers["Retry-After"]) <= 60_000


def test_usage_by_key_is_what_the_clients_were_told_whichever_front_end_answers(app):
    app.rewrite(KEYS + "dave: {key: d}")
    assert app.metric("key_generation_tokens_total", key="dave") == 0
    bodies = [
        {"prompt": "the same words " * 3, "n": 3, "max_tokens": 4},
        {"prompt": ["the same words " * 3, "b"], "max_tokens": 900, "stop": "aaa"},
    ]
    told = [app.send(COMPLETIONS, body, "d", front).json()["usage"] for body in bodies for front in (None, app.second)]
    app.send(COMPLETIONS, {"prompt": "a", "n": 0}, "d")
    for front in (None, app.second):
        counted = [
            app.metric(f"key_{kind}_tokens_total", front, key="dave") for kind in ("prompt", "generation", "cached")
        ]
        assert counted == [
            sum(usage["prompt_tokens"] for usage in told),
            sum(usage["completion_tokens"] for usage in told),
            sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in told),
        ]
        assert [app.metric("key_calls_total", front, key="dave", status=code) for code in ("200", "400")] == [4, 1]


def test_a_resumed_stream_is_counted_once_and_no_limit_refuses_it(app):
    app.rewrite(KEYS + "erin: {key: e, max_running_requests: 1}")
    body = {"prompt": [1, 2, 3], "max_tokens": 600, "stream": True, "resumable": True}

    async def scenario():
        first = await streaming(app.app, "e", body)
        await first.leave()
        other = await streaming(app.app, "e", ENDLESS | {"prompt": [1]})
        await Connection(app.second, COMPLETIONS, body, first.events[-1][0], "e").whole()
        await other.leave()

    app.runner.run(scenario())
    assert app.metric("key_prompt_tokens_total", key="erin") == 3 + 1


PAGE = "https://chat.example.com"


def test_only_listed_origins_may_read_answers_and_none_may_use_a_control(app):
    def allowed(front_end, origin):
        asks = dict(
            access_control_request_method="POST", access_control_request_headers="authorization, x-stainless-os"
        )
        preflight = app.send(COMPLETIONS, app=front_end, method="OPTIONS", origin=origin, **asks)
        answers = [app.send(COMPLETIONS, {"prompt": "a"}, key, front_end, origin=origin) for key in ("b", "wrong")]
        return [each.headers.get("access-control-allow-origin") for each in (preflight, *answers)]

    opened = allow_origins(app.app, [PAGE])
    assert allowed(opened, PAGE) == [PAGE] * 3
    assert allowed(opened, f"{PAGE}.evil.example") == allowed(allow_origins(app.app, []), PAGE) == [None] * 3
    assert app.send("/flush_cache", key="admin", app=opened, origin=PAGE).status_code == 403


def test_origins_are_spelled_as_browsers_do():
    def origins(*given):
        return Settings.read({"model": "m", "allowed_origins": list(given)}).allowed_origins

    assert Settings.read({"model": "m"}).allowed_origins == []
    assert origins(" HTTPS://Chat.example.com:443/", "http://[::1]:3000", "*") == [PAGE, "http://[::1]:3000", "*"]
    for wrong in ("chat.example.com", f"{PAGE}/app", "https://*.example.com", "null"):
        with pytest.raises(SetupError, match="is no origin"):
            origins(wrong)
