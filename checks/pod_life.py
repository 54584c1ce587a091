"""A RayService's workers, started by KubeRay's command with the shipped environment. It needs namespaces of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from ray import serve

from checks.machines import HEAD, add_machine, become_head
from checks.manifests import container, environment, groups
from checks.programs import ROOT
from tests.serving import Server, site, until, write_toy_model
from tests.test_recovery import TOY, undisturbed_stream

SERVES_TRIES = 3  # by default


def start_pod(name, subnet, cluster, variables):
    address, inside = add_machine(name, subnet)
    options = f"--address={cluster.address} --node-ip-address={address} --labels=pod=worker --block"
    # A small store, and the agents' ports, without which a raylet on a busy machine may give up on them.
    options += " --object-store-memory=100000000 --dashboard-agent-grpc-port=20001 --dashboard-agent-listen-port=52365"
    options += " --metrics-export-port=20003 --runtime-env-agent-port=20004"
    ray = Path(sys.executable).with_name("ray")
    command = [*inside, "/bin/bash", "-c", "--", f"ulimit -n 1024; {ray} start {options}"]
    return address, subprocess.Popen(command, env=os.environ | variables)


def failed_starts(app):
    details = serve.context._get_global_client().get_serve_details()["applications"][app]
    assert details["status"] != "DEPLOY_FAILED", details["message"]
    return len(details["deployments"].get("layers-0-7", {}).get("recent_dead_replicas", []))


def main(folder):
    become_head()
    head_group, worker_group, *_ = groups(yaml.safe_load((ROOT / "deploy/cpu/rayservice.yaml").read_text()))
    head_variables, worker_variables = (
        {name: value for name, value in environment(group).items() if name.startswith("RAY_")}
        for group in (head_group, worker_group)
    )
    weights = write_toy_model(folder) / "toy.json"
    weights.rename(folder / "later")
    with site(head_variables, node_ip_address=HEAD) as head:
        address, first = start_pod("first", 1, head.cluster, worker_variables)
        shard = {"layers": "0-7", "label_selector": {"pod": "worker"}}
        server = head.start("pods", folder, [shard], wait=False, **TOY)
        until(lambda: failed_starts("pods") > SERVES_TRIES)
        (folder / "later").rename(weights)
        server.wait_for(1)
        probe = container(worker_group)["livenessProbe"]["httpGet"]
        Server(f"http://{address}:{probe['port']}").call(probe["path"])  # with no token, as the kubelet asks

        start_pod("second", 2, head.cluster, worker_variables)
        (evicted,) = server.shards().values()
        with undisturbed_stream(server):
            first.terminate()  # all that the kubelet does
            until(lambda: server.shards("draining"))
            until(lambda: [s for s in server.shards().values() if s["running"] and s["pid"] != evicted["pid"]])
        first.wait(300)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
