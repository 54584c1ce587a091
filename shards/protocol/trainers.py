"""What the router and the workers say of weights that a trainer broadcasts."""

import math
from typing import NamedTuple

# By torch's names.
ITEM_BYTES = {
    "float64": 8,
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float8_e8m0fnu": 1,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
}


class Group(NamedTuple):
    """A trainer's process group. The trainer is rank 0, and the whole service is one rank."""

    name: str
    address: str
    port: int
    rank: int
    world_size: int
    backend: str  # "gloo" or "nccl"
    is_bare_nccl: bool = False  # vLLM's kind: a communicator with no torch.distributed around it
    unique_id: bytes = b""  # of such a communicator, where the trainer has no store to tell it
    pack_bytes: int = 0  # for buckets that do not say


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class Bucket(NamedTuple):
    """The tensors that a trainer is about to broadcast, in order."""

    group: str
    tensors: list[TensorSpec]
    pack_bytes: int | None = 0  # a broadcast ends with the tensor that takes it past this size; 0: one for each tensor


class Transfer(NamedTuple):
    """How far a trainer has got. It is kept with the `Pause`, and so outlives the router."""

    receiver: str = ""  # the worker that is in the trainer's groups
    node_id: str = ""  # its node, whose staging folder has all that has arrived
    update: str = ""  # the one that is arriving, as "<number>-<random>"; empty if there is none
    number: int = 0  # of the latest update
    version: str | None = None  # the name that it will take
    is_bracketed: bool = False  # the trainer has said that it begins, so it will say when it ends
    ended_by: str = ""  # the call that last committed, and why that was refused: a call may be sent twice
    refusal: str = ""
