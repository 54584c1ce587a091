"""The CPU manifest's own Serve config, with the real model, on a Ray node for each of its pods."""

import sys
from pathlib import Path

import pytest
import ray
import yaml
from ray import serve
from ray.cluster_utils import Cluster

from checks.manifests import container, groups, render
from checks.programs import ROOT, run
from lapstrake import own_cluster
from tests.ports import free_port
from tests.serving import Server, until

KEY = "key-of-the-check"


def add_pod(cluster, group, **options):
    """What KubeRay passes to `ray start`."""
    limits = container(group)["resources"]["limits"]
    cpus = int(group.get("rayStartParams", {}).get("num-cpus", limits["cpu"]))
    memory = int(limits["memory"][:-2]) << {"Mi": 20, "Gi": 30}[limits["memory"][-2:]]
    with own_cluster.patient_raylets():
        return cluster.add_node(
            num_cpus=cpus, memory=memory, labels=group["labels"], object_store_memory=100 << 20, **options
        )


@pytest.mark.exhaustive  # checks/test_kubernetes.py matches its shards to its pods without starting them
def test_the_cpu_manifest_answers_from_its_nodes(tmp_path, monkeypatch):
    service = render(ROOT / "deploy/cpu")["RayService"]
    config, port = yaml.safe_load(service["spec"]["serveConfigV2"]), free_port()
    config["http_options"] |= {"host": "127.0.0.1", "port": port}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("LAPSTRAKE_API_KEY", KEY)
    head_group, *worker_groups = groups(service)
    server, cluster, pods = Server(f"http://127.0.0.1:{port}", KEY), Cluster(), {}
    try:
        with own_cluster.without_api_server():
            head = add_pod(cluster, head_group, include_dashboard=False, dashboard_agent_listen_port=free_port())
        for group in worker_groups:
            for _ in range(group["replicas"]):
                agent = free_port()  # each pod would have the probe's port to itself
                pods[add_pod(cluster, group, dashboard_agent_listen_port=agent).node_id] = group, agent
        command = Path(sys.executable).with_name("serve"), "run", "--non-blocking", "--address", cluster.address
        run(*command, "serve.yaml", cwd=tmp_path)
        ray.init(cluster.address)

        def deployed():
            application = serve.status().applications["lapstrake"]
            assert application.status != "DEPLOY_FAILED", application
            return application.status == "RUNNING"

        until(deployed, 480)  # the first run downloads the model
        server.wait_for(len(pods))

        shards = server.shards().values()
        placed = {shard["node_id"]: shard["shard"] for shard in shards}
        assert placed == {node: f"{group['groupName']}-cpu0" for node, (group, _) in pods.items()}
        details = serve.context._get_global_client().get_serve_details()
        (router,) = details["applications"]["lapstrake"]["deployments"]["router"]["replicas"]
        assert [router["node_id"]] == list(details["proxies"]) == [head.node_id]
        for group, agent in pods.values():  # the kubelet has no token
            path = container(group)["readinessProbe"]["httpGet"]["path"]
            assert Server(f"http://127.0.0.1:{agent}").call(path).startswith("raylet: success")

        question = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
        server.call("/v1/chat/completions", question, status=401, key="")
        answer = server.call("/v1/chat/completions", question | {"max_tokens": 12, "temperature": 0})
        assert "Paris" in answer["choices"][0]["message"]["content"]
    finally:
        ray.shutdown()
        cluster.shutdown()
