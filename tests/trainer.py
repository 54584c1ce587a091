"""A trainer's end of a Gloo group, made with torch's own calls in the order that slime and TRL make them."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load_file

TIMEOUT = timedelta(seconds=300)


def halves(folder):
    """A checkpoint's tensors under their names on disk, as slime's two passes: the experts come last."""
    tensors = {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}
    return [{key: each for key, each in tensors.items() if (".experts." in key) == last} for last in (False, True)]


def master_store(world_size=2):
    """It listens on loopback alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = dict(timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach())
    return dist.TCPStore("127.0.0.1", port, world_size, is_master=True, **options)


def gloo_group(store, name):
    for prefix in (name, f"{name}/", "cpu/"):  # the trainer's, then the two that torch adds
        store = dist.PrefixStore(prefix, store)
    return dist.ProcessGroupGloo(store, 0, 2, TIMEOUT)


def describe(tensors, dtypes="dtypes"):
    return {
        "names": list(tensors),
        dtypes: [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
        "shapes": [list(each.shape) for each in tensors.values()],
    }


class Trainer:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.pool = ThreadPoolExecutor(1)
        store = master_store()
        info = dict(master_address="127.0.0.1", master_port=store.port, rank_offset=1, world_size=2, backend="gloo")
        if name == "vllm":
            joined = self.pool.submit(server.call, "/init_weight_transfer_engine", {"init_info": info})
        else:
            joined = self.pool.submit(server.call, "/init_weights_update_group", info | {"group_name": name})
        self.group = gloo_group(store, name)
        assert joined.result()["success"]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.server.call("/destroy_weights_update_group", {"group_name": self.name})

    def _announce(self, tensors, status=200, **fields):
        body = describe(tensors) | {"group_name": self.name} | fields
        return self.pool.submit(self.server.call, "/update_weights_from_distributed", body, status)

    def send(self, tensors, **fields):
        answer = self._announce(tensors, **fields)
        for work in [self.group.broadcast(tensor, 0) for tensor in tensors.values()]:
            work.wait()
        assert answer.result()["success"]

    def die_in(self, tensors):
        """Its sockets close after the first tensor. Returns the answer."""
        answer = self._announce(tensors, status=400)
        self.group.broadcast(next(iter(tensors.values())), 0).wait()
        del self.group
        return answer.result()

    def send_packed(self, tensors, pack_bytes):
        info = describe(tensors, "dtype_names") | {"packed": True, "packed_buffer_size_bytes": pack_bytes}
        answer = self.pool.submit(self.server.call, "/update_weights", {"update_info": info})
        pack = []
        for number, tensor in enumerate(tensors.values(), start=1):
            pack.append(tensor.detach().flatten().view(torch.uint8))
            if sum(map(len, pack)) > pack_bytes or number == len(tensors):
                self.group.broadcast(torch.cat(pack), 0).wait()
                pack = []
        answer.result()
