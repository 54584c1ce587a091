"""A trainer's side of a weight update over torch.distributed."""

import socket
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor

from lapstrake.client import post_json
from shards.actor.transfer.groups import TIMEOUT, TorchGroup, loopback_if

BUCKET_BYTES = 512 << 20
ANSWER_SECONDS = 5  # after a collective has failed: the service can often say why
NamedTensors = list[tuple[str, Tensor]]


class WeightSender:
    """A process group of this process and one service. It leaves the trainer's own groups alone."""

    def __init__(
        self,
        url: str,
        *,
        backend: Literal["gloo", "nccl"] = "gloo",
        address: str = "127.0.0.1",
        api_key: str | None = None,
    ) -> None:
        """`address` is this machine's, as the shards reach it. `api_key` is the admin key."""
        self._url = url.rstrip("/")
        self._api_key = api_key
        self._name = f"lapstrake-{uuid.uuid4().hex[:8]}"
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        store = dist.TCPStore(  # by itself it would listen on every address
            address,
            port,
            world_size=2,
            is_master=True,
            timeout=TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        body = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": 2, "backend": backend}
        with loopback_if(address):
            self._group: TorchGroup = _together(
                partial(self._post, "/init_weights_update_group", body | {"group_name": self._name}),
                partial(TorchGroup, store, self._name, rank=0, world_size=2, backend=backend),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self._post("/destroy_weights_update_group", {"group_name": self._name})
        finally:
            self._group.close()

    def send(self, tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]], version: str | int) -> None:
        """Replaces all weights, as with `model.state_dict()`. Generation goes on until the last tensor has arrived."""
        self._post("/begin_weight_update", {})
        for bucket in _buckets(tensors.items() if isinstance(tensors, Mapping) else tensors):
            body = {
                "names": [name for name, _ in bucket],
                "dtypes": [str(tensor.dtype) for _, tensor in bucket],
                "shapes": [list(tensor.shape) for _, tensor in bucket],
                "group_name": self._name,
                "weight_version": version,
            }
            _together(partial(self._post, "/update_weights_from_distributed", body), partial(self._broadcast, bucket))
        self._post("/end_weight_update", {})

    def _broadcast(self, bucket: NamedTensors) -> None:
        for _, tensor in bucket:
            self._group.broadcast(tensor.detach().to(self._group.device).contiguous().view(-1).view(torch.uint8))

    def _post(self, path: str, body: dict[str, Any]) -> None:
        post_json(self._url + path, body, self._api_key)


def _buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[NamedTensors]:
    bucket: NamedTensors = []
    size = 0
    for name, tensor in tensors:
        bucket.append((name, tensor))
        size += tensor.nbytes
        if size > BUCKET_BYTES:
            yield bucket
            bucket = []
            size = 0
    if bucket:
        yield bucket


def _together(call: Callable[[], None], collective: Callable[[], Any]) -> Any:
    """Each waits for the other. If the call is refused, the collective is left to its timeout on a daemon thread."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # each thread has its own

    def on_this_gpu() -> Any:
        with torch.cuda.device(gpu):
            return collective()

    answer = _in_background(call)
    result = _in_background(on_this_gpu)
    wait([answer, result], return_when=FIRST_EXCEPTION)
    wait([answer], timeout=ANSWER_SECONDS)
    if answer.done():
        answer.result()
    return result.result()


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
