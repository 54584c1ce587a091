"""Three Ray nodes in network namespaces, and the link between two of them is cut and mended.

    sender (10.77.1.2) ── head (10.77.0.1) ── receiver (10.77.2.2)

The head's namespace forwards between the other two, so turning that off drops their packets without a word, while
both still reach the head. This module must run in namespaces of its own: see test_broken_link.py.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checks.machines import HEAD, add_machine, become_head, forward
from tests import oracle
from tests.serving import ON_HEAD, site, until

PROMPTS, PROMPT_TOKENS = 6, 300
# Ray sends objects below 100 KiB through the router. A tiny model's activations must go from node to node too.
SMALL_OBJECTS = {"max_direct_call_object_size": 4096}


def add_node(name, subnet, cluster):
    """A Ray node with the resource `name`, on a machine of its own."""
    address, inside = add_machine(name, subnet)
    options = {
        "address": cluster.address,
        "node-ip-address": address,
        "num-cpus": 0,
        "object-store-memory": 100 << 20,
        "resources": json.dumps({name: 1}),
        # Given its agents' ports, a raylet does not wait for them, which a busy machine starts slowly.
        "dashboard-agent-grpc-port": 20001,
        "dashboard-agent-listen-port": 20002,
        "metrics-export-port": 20003,
        "runtime-env-agent-port": 20004,
    }
    ray = Path(sys.executable).with_name("ray")
    subprocess.run([*inside, ray, "start", *(f"--{key}={value}" for key, value in options.items())], check=True)


def complete(server, folder, seed):
    """Several prompts at once, so that both copies get some. Each answer must be transformers'."""
    prompts = [oracle.prompt(PROMPT_TOKENS, seed + index) for index in range(PROMPTS)]
    body = {"prompt": prompts, "temperature": 0, "max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
    choices = server.call("/v1/completions", body)["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        assert choice["token_ids"] == oracle.greedy(folder, prompt, 2).tokens


def main(folder):
    become_head()
    with site(node_ip_address=HEAD, _system_config=SMALL_OBJECTS) as head, ThreadPoolExecutor() as pool:
        add_node("sender", 1, head.cluster)
        add_node("receiver", 2, head.cluster)
        shards = [
            {"name": "sender", "layers": "0-3", "resources": {"sender": 1}},
            {"name": "receiver", "layers": "4-7", "resources": {"receiver": 1}},
            {"name": "copy", "layers": "4-7"} | ON_HEAD,
        ]
        server = head.start("cut", folder, shards, router=ON_HEAD, hang_timeout_s=4, backend="transformers")

        def receiver_steps():
            return server.metric("shard_step_seconds_count", shard="receiver")

        complete(server, folder, seed=0)
        assert receiver_steps() > 0
        pids = {shard["pid"] for shard in server.shards().values()}

        forward(False)
        pool.submit(complete, server, folder, seed=10).result(timeout=200)
        assert server.metric("links_broken") == 1
        assert server.metric("recoveries_total") > 0
        assert "do not reach receiver" in server.shards()["sender"]["reason"]
        server.call("/health")

        forward(True)
        until(lambda: server.metric("links_broken") == 0, 200)
        before = receiver_steps()
        complete(server, folder, seed=20)
        assert receiver_steps() > before
        assert {shard["pid"] for shard in server.shards().values()} == pids, "a healthy shard was restarted"


if __name__ == "__main__":
    main(sys.argv[1])
