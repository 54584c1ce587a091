"""vLLM's kind of group, which TRL makes: an NCCL communicator with no torch.distributed around it."""

import ctypes
import pickletools
import time

import torch
import torch.distributed as dist
from torch import Tensor

from shards.actor.transfer.groups import TIMEOUT

ID_BYTES = 128
ID_KEY = "broadcast_from/0/0"  # the first object that rank 0 puts in the store
UINT8 = 1  # NCCL's enumerations
FLOAT32 = 7
SUM = 0
POLL_SECONDS = 0.001


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * ID_BYTES),)


def read_unique_id(store: dist.Store) -> bytes:
    """The trainer stores it as a pickle. That is only scanned for the id's bytes: loading it would run its code."""
    for _, argument, _ in pickletools.genops(store.get(ID_KEY)):
        if isinstance(argument, bytes) and len(argument) == ID_BYTES:
            return argument
    raise ValueError("the trainer's store holds no NCCL id")


class BareNcclGroup:
    device = torch.device("cuda")

    def __init__(self, unique_id: bytes, rank: int, world_size: int) -> None:
        self._library = ctypes.CDLL("libnccl.so.2")  # torch has loaded it
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._stream = torch.cuda.current_stream()
        self._communicator = ctypes.c_void_p()
        greeting = torch.zeros(1, device=self.device)  # each of vLLM's ranks begins with this all-reduce
        identity = _UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRank", ctypes.byref(self._communicator), world_size, identity, rank)
        self._collective("ncclAllReduce", greeting, FLOAT32, SUM)

    def broadcast(self, data: Tensor) -> None:
        """uint8, from rank 0, in place."""
        self._collective("ncclBroadcast", data, UINT8, 0)

    def close(self) -> None:
        self._call("ncclCommAbort", self._communicator)

    def _collective(self, name: str, data: Tensor, dtype: int, operation_or_root: int) -> None:
        pointer = ctypes.c_void_p(data.data_ptr())
        count = ctypes.c_size_t(data.numel())
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        self._call(name, pointer, pointer, count, dtype, operation_or_root, self._communicator, stream)
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while not self._stream.query():  # NCCL has no timeout of its own
            if time.monotonic() > deadline:
                raise TimeoutError(f"{name} did not end")
            time.sleep(POLL_SECONDS)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")
