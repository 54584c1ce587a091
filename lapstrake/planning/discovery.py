"""Finds the devices of this machine, or of each node of a Ray cluster."""

import re
import socket

import torch

from lapstrake.planning.devices import CUDA_CONTEXT_BYTES, PROCESS_BYTES, Device
from shards.protocol.errors import SetupError
from shards.runtime.gpus import probe
from shards.runtime.memory import GIB, free_bytes

FRONT_BYTES = GIB  # for the router, a front end and the proxy, and for what else starts meanwhile
HOST_BYTES_PER_GPU = 2 * PROCESS_BYTES  # its worker also loads CUDA's libraries


def machine_name() -> str:
    """The host's name, as it may stand in a shard's."""
    return re.sub("[^a-z0-9]+", "-", socket.gethostname().lower().partition(".")[0])[:24].strip("-") or "machine"


def local_devices(wanted: str = "auto") -> tuple[list[Device], str]:
    """The devices with their free memory, and a clause on why no GPU is among them. `wanted` is a shard's `device`."""
    machine = machine_name()
    cards, why_no_gpu = probe() if wanted != "cpu" else ([], "")
    if wanted == "cuda" and not cards:
        raise SetupError(f"--device cuda asks for a GPU, but {why_no_gpu}: change that, or leave it out.")
    if wanted == "auto" and why_no_gpu:
        cards = []
    # Ray hands out any of a node's GPUs, so each counts as the smallest. The probe's own context was on it.
    smallest = min((card.free_bytes for card in cards), default=0) + CUDA_CONTEXT_BYTES
    devices = [Device("gpu", smallest, machine)] * len(cards)
    if wanted != "cuda":
        free = free_bytes(torch.device("cpu")) - FRONT_BYTES - HOST_BYTES_PER_GPU * len(cards)
        devices.append(Device("cpu", max(0, free), machine))
    return devices, "" if cards else why_no_gpu


def cluster_devices(wanted: str = "auto") -> tuple[list[Device], dict[str, str]]:
    """The devices of the cluster that this process is connected to, and each machine's address.

    A node offers as many GPUs as Ray counts on it, and its CPU unless it was started with no cores, as heads are.
    """
    import ray

    nodes = {node["NodeManagerAddress"]: node for node in ray.nodes() if node["Alive"]}
    look = ray.remote(num_cpus=0, max_calls=1)(local_devices)
    looks = [
        look.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote("cpu" if wanted == "cpu" else "auto")
        for node in nodes.values()
    ]
    devices: list[Device] = []
    addresses: dict[str, str] = {}
    for (address, node), (found, _) in zip(nodes.items(), ray.get(looks)):
        machine = found[0].machine
        if machine in addresses:
            machine = f"{machine}-{len(addresses) + 1}"
        addresses[machine] = address
        gpus = [device for device in found if device.is_gpu][: int(node["Resources"].get("GPU", 0))]
        cpus = [device for device in found if not device.is_gpu and node["Resources"].get("CPU") and wanted != "cuda"]
        devices += [device._replace(machine=machine) for device in gpus + cpus]
    return devices, addresses
