"""Real Ray clusters and Serve applications on loopback, for end-to-end tests."""

import base64
import http.client
import json
import os
import signal
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import openai
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.cluster_utils import Cluster

from lapstrake import graph, own_cluster
from lapstrake.settings import Settings
from shards.actor.worker import Worker
from shards.protocol.messages import NAMESPACE
from tests import workers
from tests.checkpoints import build, write_checkpoint
from tests.ports import free_port

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
ON_HEAD = {"resources": {"node:__internal_head__": 0.01}}


def until(condition, seconds=300):
    """The condition's first true value. The limit only ends a test that has already failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return value


class Server:
    def __init__(self, url, key=None):
        self.url, self.key = url, key
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

    def open(self, path, body=None, key=None, headers=()):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        key = self.key if key is None else key
        headers = {"Content-Type": "application/json", **dict(headers)}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        try:
            return OPENER.open(urllib.request.Request(self.url + path, data, headers), timeout=900)
        except urllib.error.HTTPError as response:
            return response

    def call(self, path, body=None, status=200, key=None):
        """A GET without a body, else a POST. Returns JSON where it can."""
        with self.open(path, body, key) as response:
            text = response.read().decode()
            assert response.status == status, text
            return json.loads(text) if "json" in response.headers.get("Content-Type", "") else text

    def events(self, path, body):
        with self.open(path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: ") and line.strip() != b"data: [DONE]":
                    yield json.loads(line[6:])

    def resumed_events(self, path, body):
        """As `events`, for a client that sends its request again whenever its front end dies."""
        last_id = ""
        while True:
            with (
                suppress(http.client.IncompleteRead, ConnectionResetError),
                self.open(
                    path, body | {"stream": True, "resumable": True}, headers={"Last-Event-ID": last_id}
                ) as lines,
            ):
                assert lines.status == 200 or lines.read() == b"Internal Server Error", lines.status
                for line in lines:
                    if line.startswith(b"id: "):
                        id = line[4:].strip().decode()
                    elif line == b"data: [DONE]\n":
                        return
                    elif line.startswith(b"data: ") and line.endswith(b"\n"):
                        last_id = id
                        yield json.loads(line[6:])

    def shards(self, state="ready"):
        """By name. Empty while the router is away."""
        with self.open("/v1/shards") as response:
            entries = json.load(response)["shards"] if response.status == 200 else []
        return {entry["shard"]: entry for entry in entries if entry["state"] == state}

    def status(self):
        """None while the router or the front end is away."""
        with self.open("/v1/status") as response:
            return json.load(response) if response.status == 200 else None

    def wait_for(self, count):
        until(lambda: len(self.shards()) == count)

    def wait_until_idle(self):
        until(lambda: not any(shard["running"] or shard["cache_used"] for shard in self.shards().values()))

    def metric(self, name, **labels):
        """The sum of the matching series."""
        families = text_string_to_metric_families(self.call("/metrics"))
        samples = [sample for family in families for sample in family.samples if sample.name == f"lapstrake_{name}"]
        assert samples, f"no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Site:
    """A cluster with Serve running. Each application gets the route prefix /NAME unless told otherwise."""

    def __init__(self, cluster, port):
        self.cluster, self.port = cluster, port

    def start(self, name, folder, ranges, worker_class=Worker, prefix=None, key=None, wait=True, **args):
        """`ranges` holds "0-4", or a shard's settings."""
        shards = [{"layers": each} if isinstance(each, str) else each for each in ranges]
        shards = [{"device": "cpu", "threads": 1, "cache_gib": 0.02} | shard for shard in shards]
        args = {"model": str(folder), "served_model_name": name, "dtype": "float32", "shards": shards} | args
        args.setdefault("recovery_timeout_s", 900)  # however slowly a worker starts again
        prefix = prefix or f"/{name}"
        target = serve.RunTarget(graph.assemble(Settings.read(args), worker_class), name, prefix)
        serve.run_many([target], wait_for_applications_running=wait)
        server = Server(f"http://127.0.0.1:{self.port}{prefix.rstrip('/')}", key)
        if wait:
            server.wait_for(sum(n if isinstance(n := shard.get("replicas", 1), int) else 1 for shard in shards))
        return server

    def stop(self, *names, wait=True):
        for name in names:
            serve.delete(name, wait)

    def add_node(self, environment=(), **resources):
        """`environment` reaches this node's processes alone."""
        with mock.patch.dict(os.environ, environment):
            return self.cluster.add_node(num_cpus=0, object_store_memory=100 << 20, resources=resources)


@contextmanager
def logs_past_capsys():
    """Ray's threads print the cluster's logs at any moment, to whatever `sys.stdout` and `sys.stderr` are then.

    Inside this block they go to the real stderr, which pytest shows with a failure and `capsys` does not read.
    """
    original = ray._private.worker.print_worker_logs

    def print_logs(lines, stream, ignore_prefix=False):
        original(lines, sys.__stderr__, ignore_prefix)

    with mock.patch.object(ray._private.worker, "print_worker_logs", print_logs):
        yield


@contextmanager
def site(environment=None, **head):
    """One at a time in a process. `environment` reaches every process of the cluster."""
    root = str(Path(__file__).parent.parent)
    path = os.pathsep.join([root, *filter(None, [os.environ.get("PYTHONPATH")])])
    head = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 200 << 20} | head
    environment = {"PYTHONPATH": path} | (environment or {})
    with mock.patch.dict(os.environ, environment), own_cluster.patient_raylets(), logs_past_capsys():
        with own_cluster.without_api_server():
            cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            ray.init(cluster.address)
            port = free_port()
            serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
            yield Site(cluster, port)
        finally:
            ray.shutdown()
            cluster.shutdown()


def rows_of(fields):
    """Routed experts in SGLang's form."""
    return np.frombuffer(base64.b64decode(fields["routed_experts"]), "<i4").reshape(fields["routed_experts_shape"])


def write_toy_model(folder, number=1):
    """For `workers.Toy`. The front end reads its tokenizer and its shape, and `number` stands for its weights."""
    config, tensors = build("mixtral", num_experts_per_tok=1, max_position_embeddings=workers.TOY_CONTEXT)
    write_checkpoint(folder, config, tensors)
    (folder / "toy.json").write_text(json.dumps(number))
    return folder


@contextmanager
def stopped_replica(app, deployment):
    """Inside this block, the shard's replica neither kills its worker nor starts another."""
    details = serve.context._get_global_client().get_serve_details()
    (replica,) = details["applications"][app]["deployments"][deployment]["replicas"]
    pid = replica["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def workers_of(app):
    named = ray.util.list_named_actors(all_namespaces=True)
    names = [each["name"] for each in named if each["namespace"] == NAMESPACE]
    return [ray.get_actor(name, NAMESPACE) for name in names if name.startswith(f"{app}/")]


def kill_router_replica(app):
    """With it goes its actor."""
    (name, *_) = (
        actor["name"]
        for actor in ray.util.list_named_actors(all_namespaces=True)
        if actor["name"].startswith(f"SERVE_REPLICA::{app}#router#")
    )
    ray.kill(ray.get_actor(name, "serve"))
