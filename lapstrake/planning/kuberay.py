"""A plan as a RayService: the router and the front end on the head, and one worker pod for each machine."""

from importlib.metadata import version

import yaml

from lapstrake.planning.devices import MIB, Device
from lapstrake.planning.plan import MACHINE_LABEL, Plan
from lapstrake.retries import TRIES_VARIABLE, UNLIMITED
from router.json_types import Json, JsonValue
from shards.protocol.messages import cdiv
from shards.protocol.timeouts import DRAIN_SECONDS, FINISH_SECONDS

NAME = "lapstrake"  # of the service, and of its Secret
ROUTER = {"lapstrake/role": "router"}
GPU = "nvidia.com/gpu"
GPU_MEMORY = "nvidia.com/gpu.memory"  # a node's label, in MiB
HOST_BYTES_PER_GPU = 16 << 30
CORES_PER_DEVICE = 2
PORTS = {"gcs-server": 6379, "dashboard": 8265, "serve": 8000}
HEALTH = {"path": "/api/healthz", "port": 52365}  # Ray's agent: the raylet, and on the head the control store too
VOLUME = "/models"
TOKEN_FOLDER = "/etc/lapstrake/hub"
NODE_DRAIN_SECONDS = int(DRAIN_SECONDS) + 5  # as long as Serve gives a shard to stop, so that it begins at once
ENVIRONMENT = {
    "HF_HOME": VOLUME,
    "HF_TOKEN_PATH": f"{TOKEN_FOLDER}/token",  # unlike a variable, a mounted Secret follows its changes
    "NUMBA_CACHE_DIR": f"{VOLUME}/kernels/numba",
    "TRITON_CACHE_DIR": f"{VOLUME}/kernels/triton",
    TRIES_VARIABLE: str(UNLIMITED),  # KubeRay never sends an unchanged config again
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(NODE_DRAIN_SECONDS),  # `ray start` drains its node at SIGTERM
}


def ray_service(plan: Plan, args: Json, image: str | None = None, cores: int | None = None) -> Json:
    gpu_sizes = {device.size for device in plan.goal.devices if device.is_gpu}
    image = image or f"lapstrake:{'cuda' if gpu_sizes else 'cpu'}"
    args = args | {"router": {"label_selector": ROUTER} | args.get("router", {})}
    args.setdefault("weights_archive", f"{VOLUME}/weights-archive")
    cluster = {
        "rayVersion": version("ray"),
        "authOptions": {"mode": "token", "secretName": NAME},
        "headGroupSpec": {"labels": ROUTER, "rayStartParams": {"num-cpus": "0"}, "template": _head(image)},
        "workerGroupSpecs": [
            {
                "groupName": machine,
                "labels": {MACHINE_LABEL: machine},
                "replicas": 1,
                "minReplicas": 1,
                "maxReplicas": 1,
                "template": _worker(
                    image, devices, plan.host_weights(machine), cores, _affinity(devices, gpu_sizes, plan.goal.survive)
                ),
            }
            for machine, devices in plan.machines.items()
        ],
    }
    # A stream ends with its proxy, so none runs beside a shard.
    config = {"proxy_location": "HeadOnly"} | plan.serve_config(args, pinned=True, host="0.0.0.0")
    spec = {
        "serveConfigV2": yaml.safe_dump(config, sort_keys=False),
        "rayClusterDeletionDelaySeconds": FINISH_SECONDS,  # after an upgrade, for the old cluster's streams
        "rayClusterConfig": cluster,
    }
    return {"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": {"name": NAME}, "spec": spec}


def _secret(variable: str, key: str, optional: bool = True) -> Json:
    source = {"name": NAME, "key": key} | ({"optional": True} if optional else {})
    return {"name": variable, "valueFrom": {"secretKeyRef": source}}


def _pod(image: str, container: Json, **spec: JsonValue) -> Json:
    common = {
        "name": "ray",
        "image": image,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": "models", "mountPath": VOLUME},
            {"name": "shared-mem", "mountPath": "/dev/shm"},
            {"name": "hub-token", "mountPath": TOKEN_FOLDER, "readOnly": True},
        ],
        # KubeRay's own liveness probe leaves a dead node for ten minutes. Here only a start may take that long.
        "startupProbe": _probe(failures=120),
        "livenessProbe": _probe(failures=12),
        "readinessProbe": _probe(failures=3),
    }
    environment = [*container.get("env", ()), *({"name": name, "value": value} for name, value in ENVIRONMENT.items())]
    token = {"secretName": NAME, "optional": True, "items": [{"key": "hf_token", "path": "token"}]}
    spec |= {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": NODE_DRAIN_SECONDS + 15,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "fsGroup": 1000,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [common | container | {"env": environment}],
        "volumes": [
            {"name": "models", "persistentVolumeClaim": {"claimName": f"{NAME}-models"}},
            {"name": "shared-mem", "emptyDir": {"medium": "Memory"}},
            {"name": "hub-token", "secret": token},
        ],
    }
    return {"metadata": {"labels": {"app.kubernetes.io/part-of": NAME}}, "spec": spec}


def _probe(failures: int) -> Json:
    return {"httpGet": HEALTH, "periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": failures}


def _head(image: str) -> Json:
    container = {
        "ports": [{"name": name, "containerPort": port} for name, port in PORTS.items()],
        "env": [_secret("LAPSTRAKE_API_KEY", "api_key", optional=False), _secret("LAPSTRAKE_ADMIN_KEY", "admin_key")],
        "resources": {"limits": {"cpu": "2", "memory": "8Gi"}},
    }
    pod = _pod(image, container)
    pod["metadata"]["annotations"] = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    return pod


def _worker(image: str, devices: list[Device], host_weights: int, cores: int | None, affinity: Json) -> Json:
    num_gpus = sum(device.is_gpu for device in devices)
    memory = host_weights + sum(HOST_BYTES_PER_GPU if device.is_gpu else device.size for device in devices)
    requests = {"cpu": str((cores or CORES_PER_DEVICE) * len(devices))}
    limits = {"memory": f"{cdiv(memory, MIB)}Mi"} | (requests if cores else {})
    tolerated = ["lapstrake/preemptible"]
    if num_gpus:
        limits[GPU] = str(num_gpus)
        tolerated.append(GPU)
    return _pod(
        image,
        {"resources": {"limits": limits, "requests": requests}},
        # KubeRay sends traffic to every ready worker, and counts those for its own `Ready`. Nothing opens this gate.
        readinessGates=[{"conditionType": "lapstrake/takes-traffic"}],
        tolerations=[{"key": key, "operator": "Exists"} for key in tolerated],
        affinity=affinity,
    )


def _affinity(devices: list[Device], gpu_sizes: set[int], survive: int) -> Json:
    others = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"ray.io/node-type": "worker"}},
        "matchLabelKeys": ["ray.io/cluster"],
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": [others]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": others}]}
    affinity: Json = {"podAntiAffinity": required if survive else preferred}
    gpu = next((device for device in devices if device.is_gpu), None)
    if gpu and len(gpu_sizes) > 1:
        affinity["nodeAffinity"] = _gpu_size_affinity(gpu.size, gpu_sizes)
    return affinity


def _gpu_size_affinity(size: int, sizes: set[int]) -> Json:
    """Nodes whose GPUs are large enough, but not those that a larger shard needs."""
    bounds = {"Gt": size // MIB - 1}
    larger = [other // MIB for other in sizes if other // MIB > size // MIB]
    if larger:
        bounds["Lt"] = min(larger)
    terms = [{"key": GPU_MEMORY, "operator": operator, "values": [str(bound)]} for operator, bound in bounds.items()]
    return {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": terms}]}}
