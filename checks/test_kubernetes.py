"""The manifests, before a real API server that holds KubeRay's CRD. There is no operator, so no pod starts."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from checks.manifests import container, environment, groups, render, render_with_components
from checks.programs import ROOT, program, run, running
from checks.test_published_configs import PUBLISHED, keys_of
from deploy import generate
from lapstrake.config_file import applications
from router.scheduling.routes import held_by_fewer
from shards.checkpoint.index import INDEX
from tests.cases import sample
from tests.ports import free_port
from tests.serving import until

CRD = Path(os.environ.get("LAPSTRAKE_RAYSERVICE_CRD") or ROOT.parent / "shared/data/ray.io_rayservices.yaml")
NUM_LAYERS = {"cpu": 24, "gpu": 94}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not CRD.is_file():
        pytest.skip("KubeRay's RayService CRD is absent: set LAPSTRAKE_RAYSERVICE_CRD to its file")
    etcd, apiserver, client, openssl = map(program, ("etcd", "kube-apiserver", "kubectl", "openssl"))
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},check,1,system:masters\n")
    (folder / "kubeconfig").touch()  # so that nothing can reach the developer's own cluster
    run(openssl, "genrsa", "-out", folder / "accounts.key", "2048")

    def call(*arguments, documents=()):
        command = [
            client, "--kubeconfig=kubeconfig", "--cache-dir=cache", f"--server=https://127.0.0.1:{port}",
            "--certificate-authority=certs/apiserver.crt", f"--token={token}", *arguments,
        ]  # fmt: skip
        text = yaml.safe_dump_all(documents)
        return subprocess.run(command, input=text, capture_output=True, text=True, cwd=folder, timeout=120)

    with (
        running(
            folder / "etcd.log", etcd, f"--listen-client-urls={store}", f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ) as etcd_lives,
        running(
            folder / "apiserver.log", apiserver, f"--etcd-servers={store}", "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1", f"--secure-port={port}", "--endpoint-reconciler-type=none",
            "--cert-dir=certs", "--token-auth-file=tokens.csv", "--service-account-issuer=check",
            "--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.0.0.0/24", "--disable-admission-plugins=ServiceAccount",
        ) as apiserver_lives,
    ):  # fmt: skip
        until(lambda: etcd_lives() and apiserver_lives() and call("get", "--raw=/readyz").returncode == 0)
        for step in (
            ("create", "-f", CRD.absolute()),
            ("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted"),
        ):
            assert (result := call(*step)).returncode == 0, result.stderr
        until(lambda: call("get", "--raw=/apis/ray.io/v1/rayservices").returncode == 0)
        yield call


def submit(kubectl, documents):
    """The API server's complaint, if any."""
    result = kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", documents=documents)
    assert result.returncode or result.stdout.count("created") == len(documents)
    return result.stderr if result.returncode else None


def pods(service):
    """The CRD checks only a template's shape. As a pod, its mounts, probes and privileges are checked too."""
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{index}"}, "spec": group["template"]["spec"]}
        for index, group in enumerate(groups(service))
    ]


def assert_shards_have_nodes(service, num_layers, copies):
    """The Serve config is only a string to Kubernetes, and a selector that matches nothing waits for ever."""
    ((_, settings),) = applications(yaml.safe_load(service["spec"]["serveConfigV2"]))
    head, *workers = groups(service)
    assert settings.router.label_selector.items() <= head["labels"].items()
    shards = settings.named_shards(num_layers)
    for shard in shards:
        (group,) = [group for group in workers if shard.label_selector.items() <= group["labels"].items()]
        resources = container(group)["resources"]
        limits = resources.get("requests", {}) | resources["limits"]  # as KubeRay reads them
        assert group["replicas"] >= shard.replicas
        assert float(limits["cpu"]) >= shard.num_cpus
        assert float(limits.get("nvidia.com/gpu", 0)) >= (shard.num_gpus or 0)
    assert not held_by_fewer(copies, [shard.layers for shard in shards for _ in range(shard.replicas)], num_layers)


@pytest.mark.parametrize("name", NUM_LAYERS)
def test_the_manifests_are_accepted(kubectl, name):
    documents = render(ROOT / "deploy" / name)
    assert submit(kubectl, [*documents.values(), *pods(documents["RayService"])]) is None


@pytest.mark.parametrize("name", NUM_LAYERS)
def test_the_components_are_accepted(kubectl, name, tmp_path):
    documents = render_with_components(name, tmp_path)
    assert documents["RayService"]["spec"]["rayClusterConfig"]["gcsFaultToleranceOptions"]["redisAddress"]
    del documents["PodMonitor"], documents["PrometheusRule"]  # their CRDs are the Prometheus operator's
    assert submit(kubectl, list(documents.values())) is None


@pytest.mark.parametrize("name", NUM_LAYERS)
def test_every_layer_has_two_pods(name):
    assert_shards_have_nodes(render(ROOT / "deploy" / name)["RayService"], NUM_LAYERS[name], copies=2)


@pytest.mark.parametrize("name", NUM_LAYERS)
def test_only_the_router_is_scraped_and_with_its_key(name, tmp_path):
    documents = render_with_components(name, tmp_path)
    monitor, (head, *workers) = documents["PodMonitor"]["spec"], groups(documents["RayService"])
    (endpoint,), wanted = monitor["podMetricsEndpoints"], monitor["selector"]["matchLabels"].items()

    def selected(group, kind):  # KubeRay adds the node type
        return wanted <= (group["template"]["metadata"]["labels"] | {"ray.io/node-type": kind}).items()

    assert selected(head, "head") and not any(selected(group, "worker") for group in workers)
    ports = {port["name"]: port["containerPort"] for port in container(head)["ports"]}
    config = yaml.safe_load(documents["RayService"]["spec"]["serveConfigV2"])
    assert ports[endpoint["port"]] == config["http_options"]["port"]
    sources = {variable["name"]: variable.get("valueFrom") for variable in container(head)["env"]}
    assert sources["LAPSTRAKE_API_KEY"]["secretKeyRef"] == endpoint["authorization"]["credentials"]


def weightless_qwen(folder):
    """The model that deploy/gpu's was tuned from, with the published tensor names of its smaller sibling."""
    config = PUBLISHED / "configs/Qwen--Qwen3-235B-A22B-FP8.json"
    if not config.is_file():
        pytest.skip(f"no published configs in {PUBLISHED}")
    shutil.copy(config, folder / "config.json")
    entries = json.loads((PUBLISHED / "shapes/Qwen3-30B-A3B-2507-FP8.json").read_text())["tensors"]
    keys = [key for entry in entries for key in keys_of(entry | {"layers": entry["layers"] and range(94)})]
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(keys, "absent.safetensors")}))
    return folder


@pytest.mark.parametrize("name", sample(NUM_LAYERS, ["cpu"]))
def test_the_manifests_are_the_planners(name, tmp_path):
    planned = generate.manifest(name, weightless_qwen(tmp_path) if name == "gpu" else None)
    assert (ROOT / "deploy" / name / "rayservice.yaml").read_text() == planned, "run python -m deploy.generate"


@pytest.mark.parametrize("name", NUM_LAYERS)
def test_only_the_head_can_be_behind_the_serve_service(name):
    """KubeRay makes it of the ready pods, and of the head's ports whose names begin with "serve"."""
    head, *workers = groups(render(ROOT / "deploy" / name)["RayService"])
    assert all(group["template"]["spec"]["readinessGates"] for group in workers)
    assert "readinessGates" not in head["template"]["spec"]
    assert [port["containerPort"] for port in container(head)["ports"] if port["name"].startswith("serve")] == [8000]


@pytest.mark.parametrize("name", NUM_LAYERS)
def test_what_a_new_pod_would_have_to_make_again_lies_on_the_volume(name):
    service = render(ROOT / "deploy" / name)["RayService"]
    ((_, settings),) = applications(yaml.safe_load(service["spec"]["serveConfigV2"]))
    for group in groups(service):
        (claim,) = [each["name"] for each in group["template"]["spec"]["volumes"] if "persistentVolumeClaim" in each]
        (volume,) = [each["mountPath"] for each in container(group)["volumeMounts"] if each["name"] == claim]
        variables = environment(group)
        folders = [variables[name] for name in ("HF_HOME", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR")]
        assert all(Path(folder).is_relative_to(volume) for folder in [*folders, settings.weights_archive])


def test_a_misspelt_field_is_refused(kubectl):
    service = render(ROOT / "deploy/cpu")["RayService"]
    worker = container(groups(service)[1])
    worker["readynessProbe"] = worker.pop("readinessProbe")
    complaint = submit(kubectl, [service])
    assert "unknown field" in complaint and "readynessProbe" in complaint


def test_a_pod_that_may_run_as_root_is_refused(kubectl):
    head, *_ = pods(render(ROOT / "deploy/cpu")["RayService"])
    head["spec"]["securityContext"] = {}
    assert "runAsNonRoot" in submit(kubectl, [head])


def test_a_planned_rayservice_is_accepted(kubectl, checkpoint, tmp_path):
    output, devices = tmp_path / "rayservice.yaml", ["--device", "24GiB"] * 2
    lapstrake = Path(sys.executable).with_name("lapstrake")
    run(lapstrake, "plan", checkpoint("qwen3_moe"), *devices, "--survive", "1", "--kuberay", "--output", output)
    documents = list(yaml.safe_load_all(output.read_text()))
    (service,) = [document for document in documents if document["kind"] == "RayService"]
    assert submit(kubectl, [*documents, *pods(service)]) is None
    assert_shards_have_nodes(service, 8, copies=2)
