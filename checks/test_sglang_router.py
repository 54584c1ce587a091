"""A rollout and a weight update behind PyPI's sglang-router, unmodified, in a network namespace that has only loopback.

Install `sglang-router` apart, put it on PATH, and run `make test-all`. The shards are on two Ray nodes.
"""

import os
import socket
import sys
from pathlib import Path

import pytest

from checks.programs import program, running
from checks.sealed import run_sealed
from tests import oracle, serving
from tests.checkpoints import shortened, write_checkpoint
from tests.ports import free_port
from tests.serving import Server, until
from tests.trainer import Trainer, halves

PROMPT = oracle.prompt(9)


@pytest.mark.exhaustive
def test_a_rollout_and_an_update_pass_through_sglangs_router(tmp_path):
    command = [sys.executable, "-m", "checks.test_sglang_router", program("sglang-router")]
    assert "version 1 served" in run_sealed(command, tmp_path)["output"]


def assert_rolls_out(router, folder, version):
    params = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True, "top_k": -1, "no_stop_trim": True}
    body = {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True, "return_routed_experts": True}
    for answer in (router.call("/generate", body), list(router.events("/generate", body))[-1]):
        meta = answer["meta_info"]
        logprobs, tokens, _ = zip(*meta["output_token_logprobs"])
        oracle.assert_matches(oracle.greedy(folder, PROMPT, 5), tokens, logprobs)
        assert meta["weight_version"] == version
        assert "routed_experts" not in meta, "this release passes the field on: update docs/rollouts.md"
    chat = {"model": "rl", "messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "ignore_eos": True}
    assert router.call("/v1/chat/completions", chat)["usage"]["completion_tokens"] == 2
    print(f"version {version} served")


def train_behind(router, service, old, new):
    """As slime does: it registers the engine, finds it again through the router, and sends it the weights directly."""
    router.call("/workers", {"url": service.url, "worker_type": "regular"}, status=202)
    (worker,) = until(lambda: [each for each in router.call("/workers")["workers"] if each["is_healthy"]], seconds=120)
    assert_rolls_out(router, old, "default")
    engine = Server(worker["url"])
    with Trainer(engine, "slime-pp_0") as trainer:
        engine.call("/pause_generation", {})
        router.call("/flush_cache", {})
        for bucket in halves(new):
            trainer.send(bucket, weight_version="1", flush_cache=False)
        engine.call("/continue_generation", {})
    assert_rolls_out(router, new, "1")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main(sglang_router):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    config, tensors = shortened("qwen3_moe")
    old = write_checkpoint(Path.cwd() / "old", config, tensors)
    new = write_checkpoint(Path.cwd() / "new", config, {key: 1.25 * each for key, each in tensors.items()})
    port = free_port()
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    with serving.site() as site, running(Path.cwd() / "router.log", sglang_router, "launch", *options) as alive:
        site.add_node(second=1)
        shards = [{"layers": "0"} | serving.ON_HEAD, {"layers": "1", "resources": {"second": 1}}]
        service = site.start("rl", old, shards, prefix="/", open_controls=True, backend="transformers")
        until(lambda: alive() and is_listening(port))
        train_behind(Server(f"http://127.0.0.1:{port}"), service, old, new)


if __name__ == "__main__":
    main(*sys.argv[1:])
