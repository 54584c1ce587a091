"""`lapstrake batch` and `lapstrake.LLM`. The quick tests reach a front end over a shard that computes nothing."""

import json
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import lapstrake
from lapstrake.cli import main
from lapstrake.commands import batch
from lapstrake.commands.batch_files import read_requests
from shards.protocol.errors import SetupError
from tests import oracle
from tests.local_app import LocalApp
from tests.loopback import served
from tests.ports import free_port
from tests.serving import until

HELLO = [{"role": "user", "content": "Hello\u2028 é"}]


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    app = LocalApp(tmp_path_factory.mktemp("batch"), {})
    yield app
    app.close()


@pytest.fixture
def service(app, monkeypatch):
    """The application over HTTP. `statuses` answer the next requests in its place, and then `refuses` does."""
    monkeypatch.setattr(batch, "RETRY_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "other.invalid")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")  # it must not be taken
    state = SimpleNamespace(bodies=[], statuses=[], refuses=lambda body: False)
    turn = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with turn:
                if data and (state.statuses or state.refuses(json.loads(data))):
                    status, content = state.statuses.pop() if state.statuses else 503, b'{"error": {}}'
                else:
                    state.bodies += [json.loads(data)] if data else []
                    response = app.runner.run(app.client.request(self.command, self.path, content=data))
                    status, content = response.status_code, response.content
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = answer

    with served(Handler) as state.url:
        yield state


def line(number, **body):
    body = {"model": "m", "messages": HELLO, "max_tokens": number} | body
    request = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(request, ensure_ascii=False) + "\n"


def run(tmp_path, text, *options):
    (tmp_path / "in.jsonl").write_text(text)
    return main(["batch", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl"), *options])


def results(tmp_path):
    return {each["custom_id"]: each["response"] for each in map(json.loads, (tmp_path / "out.jsonl").open())}


def test_an_interrupted_run_is_resumed_and_no_request_runs_twice(service, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(batch, "PATIENCE_SECONDS", -1)
    text = "".join(map(line, range(1, 6)))
    service.refuses = lambda body: body["max_tokens"] > 2
    assert run(tmp_path, text, "--url", service.url, "--concurrency", "1") == 1
    assert "run the same command again" in capsys.readouterr().err
    with (tmp_path / "out.jsonl").open("a") as file:
        file.write('{"id": "batch_req_0", "custom_id": "r3", "resp')  # as a kill leaves it
    service.refuses = lambda body: False
    service.statuses = [429, 429]
    assert run(tmp_path, text, "--url", service.url) == 0
    assert sorted(body["max_tokens"] for body in service.bodies) == [1, 2, 3, 4, 5]
    lengths = [(id, each["body"]["usage"]["completion_tokens"]) for id, each in results(tmp_path).items()]
    assert lengths == [(f"r{number}", number) for number in range(1, 6)]
    assert "5/5" in capsys.readouterr().err


def test_a_failed_request_is_recorded_and_can_be_mended_but_a_done_one_cannot_change(service, tmp_path, capsys):
    assert run(tmp_path, line(1) + line(2, temperature=-1), "--url", service.url) == 1
    assert "1 of 2 requests failed" in capsys.readouterr().err
    assert [each["status_code"] for each in results(tmp_path).values()] == [200, 400]
    assert run(tmp_path, line(1) + line(2), "--url", service.url) == 0
    before = results(tmp_path)
    assert run(tmp_path, line(1, seed=1) + line(2), "--url", service.url) == 1
    assert "Line 1 of" in capsys.readouterr().err and results(tmp_path) == before


@pytest.mark.parametrize("content", ["my notes", line(1)])
def test_another_file_is_not_overwritten(tmp_path, capsys, content):
    (tmp_path / "out.jsonl").write_text(content)
    assert run(tmp_path, line(1)) == 1
    assert "no result of a batch" in capsys.readouterr().err and (tmp_path / "out.jsonl").read_text() == content


@pytest.mark.parametrize(
    "data",
    [
        (line(1) + "\n" + line(2)).replace("\n", "\r\n").encode("utf-8-sig"),
        (line(1) + line(2)).encode("utf-16"),
        json.dumps([json.loads(line(1)), json.loads(line(2))], indent=2).encode(),
    ],
    ids=["windows", "powershell", "array"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    found = [(each.custom_id, each.body["messages"]) for each in read_requests(tmp_path / "in")]
    assert found == [("r1", HELLO), ("r2", HELLO)]


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        (line(1), "same `custom_id` as line 1"),
        (line(2)[:30], "not valid JSON"),
        (line(2).replace("chat/completions", "embeddings"), "needs a `url`"),
        (line(2, stream=True), "`stream`"),
        ('{"prompt": "a"}', "no `body`"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, third, cause):
    (tmp_path / "in").write_text(line(1) + "\n" + third)
    with pytest.raises(SetupError, match=f"Line 3 .*{cause}"):
        read_requests(tmp_path / "in")


def test_llm_returns_an_output_for_each_prompt_in_order(service, app, monkeypatch):
    monkeypatch.setattr("lapstrake.llm.OwnServer", lambda args: SimpleNamespace(url=service.url, key=""))
    llm = lapstrake.LLM(Path("m"), layers=["0-7"])
    outputs = llm.generate(["ab", [1, 2, 3]], max_tokens=2, n=2, logprobs=0)
    assert [each.prompt_token_ids for each in outputs] == [app.tokenizer.encode("ab"), [1, 2, 3]]
    assert [(each.token_ids, each.logprobs) for each in outputs[1].outputs] == [([64, 64], [-0.5, -0.5])] * 2
    (reply,) = llm.chat(HELLO, max_tokens=3)
    assert reply.text == app.tokenizer.decode([64] * 3)
    with pytest.raises(SetupError, match="did you mean `dtype`"):
        lapstrake.LLM("m", dtypes="float32")


@pytest.mark.exhaustive
def test_the_grpo_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["grpo.py"])
    runpy.run_path(str(Path(__file__).parent.parent / "examples" / "grpo.py"), run_name="__main__")
    steps = [each.split() for each in capsys.readouterr().out.splitlines() if each.startswith("step")]
    assert float(steps[0][3]) < 0.3 and float(steps[-1][3]) > 0.7
    assert max(float(step[5]) for step in steps) < 1e-4


@pytest.mark.exhaustive
def test_a_batch_starts_its_own_service_which_ends_with_it(checkpoint, tmp_path):
    folder, prompt = checkpoint("qwen3_moe"), oracle.prompt(9)
    body = {"model": "another", "prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    requests = [{"custom_id": "short", "url": "/v1/completions", "body": body}]
    long = body | {"max_tokens": 4000, "n": 16, "ignore_eos": True}
    requests += [{"custom_id": "long", "url": "/v1/completions", "body": long}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, requests)))
    options = ["in.jsonl", "-o", "out.jsonl", "--model", str(folder), "--concurrency", "1", "--dtype", "float32"]
    options += ["--backend", "transformers"]
    child = subprocess.Popen([sys.executable, "-m", "lapstrake.cli", "batch", *options], cwd=tmp_path)
    until(lambda: child.poll() is not None or ((tmp_path / "out.jsonl").exists() and results(tmp_path)))
    started = psutil.Process(child.pid).children(recursive=True)
    child.kill()
    child.wait()
    (choice,) = results(tmp_path)["short"]["body"]["choices"]
    assert choice["token_ids"] == oracle.greedy(folder, prompt, 4).tokens
    until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started))
