"""A plan as a RayService like those in deploy/: the router on the head, and one worker pod for each machine."""

from importlib.metadata import version

import yaml

from lapstrake.planning.devices import MIB, Device
from lapstrake.planning.plan import MACHINE_LABEL, Plan
from router.json_types import Json, JsonValue
from shards.protocol.messages import cdiv

NAME = "lapstrake"  # of the service, and of its Secret
ROUTER = {"lapstrake/role": "router"}
GPU = "nvidia.com/gpu"
GPU_MEMORY = "nvidia.com/gpu.memory"  # a node's label, in MiB
HOST_BYTES_PER_GPU = 16 << 30
CORES_PER_DEVICE = 2
PORTS = {"gcs-server": 6379, "dashboard": 8265, "serve": 8000}


def ray_service(plan: Plan, args: Json, image: str | None) -> Json:
    gpu_sizes = {device.size for device in plan.devices if device.kind == "gpu"}
    image = image or f"lapstrake:{'cuda' if gpu_sizes else 'cpu'}"
    config = plan.serve_config(args | {"router": {"label_selector": ROUTER}}, pinned=True, host="0.0.0.0")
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
                "template": _worker(image, devices, gpu_sizes, anti_affinity=plan.survive > 0),
            }
            for machine, devices in plan.machines.items()
        ],
    }
    # A stream ends with its proxy, so none runs beside a shard.
    serve = yaml.safe_dump({"proxy_location": "HeadOnly"} | config, sort_keys=False)
    spec = {"serveConfigV2": serve, "rayClusterConfig": cluster}
    return {"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": {"name": NAME}, "spec": spec}


def _secret(variable: str, key: str, optional: bool = True) -> Json:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": NAME, "key": key, "optional": optional}}}


def _pod(image: str, container: Json, **spec: JsonValue) -> Json:
    common = {
        "name": "ray",
        "image": image,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "models", "mountPath": "/models"}, {"name": "shared-mem", "mountPath": "/dev/shm"}],
    }
    environment = [*container.get("env", ()), _secret("HF_TOKEN", "hf_token")]
    spec |= {
        "automountServiceAccountToken": False,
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
        ],
    }
    return {"metadata": {"labels": {"app.kubernetes.io/part-of": NAME}}, "spec": spec}


def _head(image: str) -> Json:
    container = {
        "ports": [{"name": name, "containerPort": port} for name, port in PORTS.items()],
        "env": [_secret("LAPSTRAKE_API_KEY", "api_key", optional=False), _secret("LAPSTRAKE_ADMIN_KEY", "admin_key")],
        "resources": {"limits": {"cpu": "2", "memory": "8Gi"}},
    }
    pod = _pod(image, container)
    pod["metadata"]["annotations"] = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    return pod


def _worker(image: str, devices: list[Device], gpu_sizes: set[int], anti_affinity: bool) -> Json:
    gpus = [device for device in devices if device.kind == "gpu"]
    memory = sum(HOST_BYTES_PER_GPU if device.kind == "gpu" else device.size for device in devices)
    limits = {"memory": f"{cdiv(memory, MIB)}Mi"}
    tolerated = ["lapstrake/preemptible"]
    if gpus:
        limits[GPU] = str(len(gpus))
        tolerated.append(GPU)
    container = {
        "resources": {"limits": limits, "requests": {"cpu": str(CORES_PER_DEVICE * len(devices))}},
        # KubeRay's own readiness probe would wait for a proxy here.
        "readinessProbe": {
            "httpGet": {"path": "/api/local_raylet_healthz", "port": 52365},
            "periodSeconds": 5,
            "timeoutSeconds": 5,
        },
    }
    affinity: Json = {}
    if gpus and len(gpu_sizes) > 1:
        affinity["nodeAffinity"] = _gpu_size_affinity(gpus[0].size, gpu_sizes)
    if anti_affinity:
        others = {
            "topologyKey": "kubernetes.io/hostname",
            "labelSelector": {"matchLabels": {"ray.io/node-type": "worker"}},
            "matchLabelKeys": ["ray.io/cluster"],
        }
        affinity["podAntiAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": [others]}
    spec: Json = {"tolerations": [{"key": key, "operator": "Exists"} for key in tolerated]}
    if affinity:
        spec["affinity"] = affinity
    return _pod(image, container, **spec)


def _gpu_size_affinity(size: int, sizes: set[int]) -> Json:
    """Nodes whose GPUs are large enough, but not those that a larger shard needs."""
    bounds = {"Gt": size // MIB - 1}
    larger = [other // MIB for other in sizes if other // MIB > size // MIB]
    if larger:
        bounds["Lt"] = min(larger)
    terms = [{"key": GPU_MEMORY, "operator": operator, "values": [str(bound)]} for operator, bound in bounds.items()]
    return {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": terms}]}}
