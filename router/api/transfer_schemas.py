"""The bodies with which trainers announce a process group and its broadcasts, in SGLang's and in vLLM's words."""

import base64
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import Field

from router.api.schemas import BaseSchema, List, Name
from router.errors import RequestError
from shards.protocol.trainers import ITEM_BYTES, Bucket, Group, TensorSpec

MAX_TENSOR_BYTES = 64 << 30
NCCL_ID_BYTES = 128
VLLM_GROUP = "vllm"  # its protocol has one group, with no name
VLLM_PACK_BYTES = 1 << 30
ONE_PACK = 1 << 62

Host = Annotated[str, Field(min_length=1, max_length=255)]
Port = Annotated[int, Field(ge=1, le=65535)]
Rank = Annotated[int, Field(ge=1, le=1 << 20)]
Shape = Annotated[List[Annotated[int, Field(ge=0, le=MAX_TENSOR_BYTES)]], Field(max_length=8)]
Selector = Literal["all", "target"]  # the third is a draft model


class _Membership(BaseSchema):
    rank_offset: Rank
    world_size: Rank
    backend: Literal["nccl", "gloo"] = "nccl"

    def _group(self, name: str, address: str, port: int) -> Group:
        if self.rank_offset >= self.world_size:
            raise RequestError("`rank_offset` must be below `world_size`, which counts the trainer.", "rank_offset")
        return Group(name, address.strip("[]"), port, self.rank_offset, self.world_size, self.backend)


class InitGroupRequest(_Membership):
    master_address: Host
    master_port: Port
    group_name: Name = "weight_update_group"

    def group(self) -> Group:
        return self._group(self.group_name, self.master_address, self.master_port)


class DestroyGroupRequest(BaseSchema):
    group_name: Name = "weight_update_group"


class BeginUpdateRequest(BaseSchema):
    selector: Selector = "all"


class BucketRequest(BaseSchema):
    names: List[Name]
    dtypes: List[Name]
    shapes: List[Shape]
    group_name: Name = "weight_update_group"
    weight_version: Name | int | None = None
    flush_cache: bool = True
    abort_all_requests: bool = False
    load_format: Literal["flattened_bucket"] | None = None
    selector: Selector = "all"

    def bucket(self) -> Bucket:
        tensors = _tensors(self.names, self.dtypes, self.shapes, "dtypes")
        return Bucket(self.group_name, tensors, ONE_PACK if self.load_format else 0)


class _Packing(BaseSchema):
    """vLLM takes these with the group or with each bucket, by its version."""

    packed: bool | None = None
    packed_buffer_size_bytes: Annotated[int, Field(ge=1, le=MAX_TENSOR_BYTES)] = VLLM_PACK_BYTES
    packed_num_buffers: int = 2  # concerns only the sender

    @property
    def pack_bytes(self) -> int | None:
        if self.packed is None:
            return None
        return self.packed_buffer_size_bytes if self.packed else 0


class InitInfo(_Membership, _Packing):
    master_address: Host = ""
    master_port: Port = 0
    nccl_unique_id_b64: Name = ""

    def group(self) -> Group:
        unique_id = self._unique_id()
        if not (unique_id or (self.master_address and self.master_port)):
            raise RequestError("Send `master_address` and `master_port`, or `nccl_unique_id_b64`.", "init_info")
        group = self._group(VLLM_GROUP, self.master_address, self.master_port)
        return group._replace(is_bare_nccl=self.backend == "nccl", unique_id=unique_id, pack_bytes=self.pack_bytes or 0)

    def _unique_id(self) -> bytes:
        if not self.nccl_unique_id_b64:
            return b""
        with suppress(ValueError):
            unique_id = base64.b64decode(self.nccl_unique_id_b64, validate=True)
            if len(unique_id) == NCCL_ID_BYTES and self.backend == "nccl":
                return unique_id
        raise RequestError(f"`nccl_unique_id_b64` must be NCCL's {NCCL_ID_BYTES} bytes in base64.", "init_info")


class InitEngineRequest(BaseSchema):
    init_info: InitInfo


class StartUpdateRequest(BaseSchema):
    is_checkpoint_format: Literal[True] = True  # the other is vLLM's own layout


class UpdateInfo(_Packing, StartUpdateRequest):
    names: List[Name]
    dtype_names: List[Name]
    shapes: List[Shape]

    def bucket(self) -> Bucket:
        return Bucket(VLLM_GROUP, _tensors(self.names, self.dtype_names, self.shapes, "dtype_names"), self.pack_bytes)


class UpdateInfoRequest(BaseSchema):
    update_info: UpdateInfo


class FinishUpdateRequest(BaseSchema):
    weight_version: Name | int | None = None


def _tensors(names: list[str], dtypes: list[str], shapes: list[list[int]], dtypes_param: str) -> list[TensorSpec]:
    if not len(names) == len(dtypes) == len(shapes):
        raise RequestError(f"`names`, `{dtypes_param}` and `shapes` must be of one length.", "names")
    tensors = []
    for name, dtype, shape in zip(names, dtypes, shapes):
        tensor = TensorSpec(name, dtype.removeprefix("torch."), tuple(shape))
        if tensor.dtype not in ITEM_BYTES:
            raise RequestError(f"The dtype of {name[:200]!r} must be one of {', '.join(ITEM_BYTES)}.", dtypes_param)
        if tensor.nbytes > MAX_TENSOR_BYTES:
            raise RequestError(f"The tensor {name[:200]!r} is larger than {MAX_TENSOR_BYTES >> 30} GiB.", "shapes")
        tensors.append(tensor)
    return tensors
